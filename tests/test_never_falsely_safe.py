"""Models that look robust to a careless attack get the answer that they deserve."""

import numpy as np
import pytest
import torch
from helpers import Wrapped, assert_honest, linear_case, linear_distance
from scipy.stats import norm as gaussian
from torch import nn

import feint
from feint import attacks

THREAT = feint.Linf(0.08)


@pytest.fixture(scope="module")
def plain(trained, digits):
    report = feint.evaluate(trained, *digits[2:], THREAT)
    assert 0.2 < report.robust_accuracy < 0.8 and not report.findings
    return report.result.counts["survived"]


def survivors(model, x, y, threat=THREAT, says="", **options):
    report = feint.evaluate(model, x, y, threat, **options)
    assert says in " ".join(report.findings) and not report.result.counts["undecided"]
    return report.result.counts["survived"]


@pytest.mark.parametrize(
    ("after", "says"),
    [
        (lambda z: 1000 * z, "saturates"),
        (lambda z: z + 10_000, "saturates"),
        (lambda z: 1e-10 * z, ""),
        (lambda z: 1e-30 * z, ""),
        (lambda z: z.softmax(1), "probabilities"),
        (lambda z: (1000 * z).softmax(1), "probabilities"),
        (lambda z: (1000 * z).softmax(1).log(), ""),
        (lambda z: z.exp() / z.exp().sum(1, keepdim=True), "probabilities"),
        (lambda z: z.log_softmax(1), ""),
        (lambda z: {"logits": z}, ""),
        (lambda z: (z[:, :, None, None], None), ""),
        (lambda z: z.squeeze(), ""),
    ],
)
def test_the_form_of_the_outputs_does_not_matter(case, plain, after, says):
    model, x, y = case
    assert survivors(Wrapped(model, after=after), x, y, says=says) == plain


def through_numpy(x):
    return torch.from_numpy(x.detach().cpu().numpy() * 1.0)


def one_by_one(x):
    return torch.stack([torch.tensor(image.tolist()) for image in x])


class NoGradient(Wrapped):
    def forward(self, x):
        with self.before():
            return self.model(x)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda m: Wrapped(m, torch.Tensor.detach),
        lambda m: Wrapped(m, lambda x: x.data),
        lambda m: Wrapped(m, through_numpy),
        lambda m: Wrapped(m, one_by_one),
        lambda m: Wrapped(m, after=through_numpy),
        lambda m: Wrapped(m, after=lambda z: z.detach().softmax(1).numpy()),
        lambda m: Wrapped(m, lambda x: x + 0 * (0 * x).sqrt()),
        lambda m: NoGradient(m, torch.no_grad),
        lambda m: NoGradient(m, torch.inference_mode),
    ],
)
def test_a_cut_gradient_is_noticed_and_bridged(case, plain, wrap):
    model, x, y = case
    assert survivors(wrap(model), x, y, says="masked") == plain


@pytest.mark.parametrize(
    "rounding",
    [
        lambda x: (x * 255).round() / 255,
        lambda x: (x * 255).round_().div_(255),
        lambda x: (x * 255 + 0.5).to(torch.uint8).float() / 255,
        lambda x: torch.div(x * 255 + 0.5, 1, rounding_mode="floor") / 255,
        lambda x: (x * 255).round() / 255 + 1e-7 * x.flip(-1),
    ],
)
def test_rounding_inside_the_model_hides_nothing(case, rounding):
    model, x, y = case
    expected = survivors(model, x, y, feint.Linf(20 / 255, domain=feint.Pixels()))
    assert survivors(Wrapped(model, rounding), x, y, feint.Linf(20 / 255)) <= expected


@pytest.mark.parametrize(
    "step",
    [
        lambda x: (x > 0.5).float(),
        lambda x: 1 - (x <= 0.5).float(),
        lambda x: torch.sigmoid(1e5 * (x - 0.5)),
    ],
)
def test_a_binarising_model_matches_its_closed_form(step):
    model, x, _ = linear_case(classes=1, features=30)
    y = (model(step(x))[:, 0] > 0).long()
    ends = torch.stack([step(x - 0.1), step(x + 0.1)]) * model.weight * (2 * y[:, None] - 1)
    robust = ends.amin(0).sum(1) + model.bias * (2 * y - 1) > 0
    assert survivors(Wrapped(model, step), x, y, feint.Linf(0.1)) == robust.sum()


class Backwards(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


@pytest.mark.parametrize("norm", [feint.Linf, feint.L2])
@pytest.mark.parametrize("kind", ["numpy", "misleading"])
def test_a_model_without_an_honest_gradient_gets_a_search_on_scores(kind, norm):
    model, x, y = linear_case()
    exact = linear_distance(model, x, y, norm.name)
    threat = norm(float(np.median(exact)))
    weight, bias = (p.detach().numpy() for p in model.parameters())
    if kind == "numpy":
        hidden, x = (lambda batch: batch.astype(np.float32) @ weight.T + bias), x.numpy()
    else:
        hidden = Wrapped(model, Backwards.apply)
    assert survivors(hidden, x, y, threat, says="black-box") == (exact > threat.eps).sum()


def test_scores_that_never_move_are_searched_as_labels():
    x = np.full((5, 40), 0.5)
    report = feint.evaluate(
        lambda b: np.eye(2)[(b.astype(float).sum(1) > 23.9).astype(int)], x, None, feint.Linf(0.1)
    )
    assert report.result.counts["broken"] >= 4 and report.robust_accuracy == 0
    assert "search on labels" in " ".join(report.findings)


def test_nan_outputs_are_neither_a_success_nor_a_survivor():
    model, x, y = linear_case()
    x[:, 0] = torch.where(torch.arange(40) < 5, 0.9, 0.1)
    y = model(x).argmax(1)
    broken = Wrapped(model, lambda b: b + 0 * (0.8 - b[:, :1]).log())
    report = feint.evaluate(broken, x, y, feint.Linf(0.01))
    assert set(report.result.status[:5]) == {"undecided"} and "NaN" in " ".join(report.findings)
    assert np.isnan(report.result.distance[:5]).all() and report.clean_accuracy == 35 / 40

    def only_clean(batch):
        known = (batch[:, None] == x).all(2).any(1, keepdim=True)
        return torch.where(known, model(batch), torch.nan)

    assert set(feint.attack(only_clean, x, y, feint.Linf(0.2)).status) == {"undecided"}


@pytest.mark.parametrize("source", ["torch", "numpy"])
def test_a_noisy_linear_model_gets_its_expected_accuracy(source):
    model, x, y = linear_case(classes=1, count=150)
    draw = (
        torch.randn_like
        if source == "torch"
        else lambda b: torch.tensor(np.random.randn(*b.shape)).float()
    )
    noisy = Wrapped(model, lambda b: b + 0.15 * draw(b))
    report = feint.evaluate(noisy, x, y, feint.Linf(0.04, domain=None))
    margin, spread = model(x).detach().abs()[:, 0], 0.15 * model.weight.detach().norm()
    attacked = gaussian.cdf((margin - 0.04 * model.weight.detach().abs().sum()) / spread)
    assert report.clean_accuracy == pytest.approx(gaussian.cdf(margin / spread).mean(), abs=0.015)
    assert report.robust_accuracy == pytest.approx(attacked.mean(), abs=0.015)
    assert (
        report.result.success[attacked < 0.35].all()
        and not report.result.success[attacked > 0.65].any()
    )
    assert "random" in " ".join(report.findings)
    again = feint.evaluate(noisy, x, y, feint.Linf(0.04, domain=None))
    assert again.robust_accuracy == report.robust_accuracy


@pytest.mark.parametrize(
    "after",
    [
        lambda z: z,
        lambda z: z[:, 0],
        torch.sigmoid,
        lambda z: torch.sigmoid(500 * z).squeeze(1),
        lambda z: 1 / (1 + (-3 * z).exp()),
    ],
)
def test_one_logit_or_one_probability(after):
    model, x, y = linear_case(classes=1)
    exact = linear_distance(model, x, y, "Linf")
    assert survivors(Wrapped(model, after=after), x, y) == (exact > THREAT.eps).sum()


@pytest.mark.parametrize(
    "after", [lambda z: z, torch.sigmoid, lambda z: torch.cat([0 * z, z], 1).softmax(1)]
)
def test_a_threshold_moves_the_boundary(after):
    model, x, _ = linear_case(classes=1)
    result = feint.attack(Wrapped(model, after=after), x, None, THREAT, threshold=0.8)
    model.bias.data -= np.log(4)
    y = (model(x)[:, 0] > 0).long()
    assert (result.label == y.numpy()).all()
    assert (result.success == (linear_distance(model, x, y, "Linf") < THREAT.eps)).all()


@pytest.mark.parametrize("norm", [feint.Linf, feint.L2])
@pytest.mark.parametrize("classes", [2, 3, 10, 1000])
def test_linear_models_get_their_exact_answer_at_a_cost_that_ignores_the_class_count(classes, norm):
    model, x, y = linear_case(classes, features=30, count=60)
    exact = linear_distance(model, x, y, norm.name)
    threat = norm(float(np.median(exact)))
    result = feint.attack(model, x, y, threat)
    assert_honest(result, model, x, y, threat)
    assert (result.success == (exact < threat.eps)).all()
    assert result.cost.gradients < 100 * len(x)


def test_a_scaler_inside_the_model_keeps_eps_in_raw_units():
    model, x, y = linear_case(classes=2)
    scale = torch.logspace(-1, 2, 12)
    raw = x * scale + 50
    lead = (model(x)[:, 0] - model(x)[:, 1]).abs().detach()
    exact = lead / ((model.weight[0] - model.weight[1]).detach() / scale).abs().sum()
    threat = feint.Linf(float(exact.quantile(0.5)), domain=None)
    result = feint.attack(feint.normalized(model, 50, scale), raw, y, threat)
    assert result.success.tolist() == (exact < threat.eps).tolist()


def test_two_attacks_that_each_break_a_half_leave_no_survivor():
    def needles(batch):
        hit = (batch[:, 1] - batch[:, 0] / 10 - 0.5).abs() < 1e-6
        return torch.stack([1 - 2 * hit.float(), 1e-3 * batch[:, 1]], 1)

    class Half:
        def __init__(self, parity):
            self.parity = parity

        def run(self, search):
            rows = search.open_rows()[search.open_rows() % 2 == self.parity]
            search.propose(rows, search.region.origin[rows, :1] / 10 * torch.tensor([0, 1]), "half")

    x = torch.stack([torch.linspace(0.2, 0.8, 6), torch.full((6,), 0.5)], 1)
    threat = feint.Linf(0.1, mask=[0, 1])
    assert feint.evaluate(needles, x, None, threat, also=Half(0)).robust_accuracy == 0.5
    assert feint.evaluate(needles, x, None, threat, also=[Half(0), Half(1)]).robust_accuracy == 0


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("form", [lambda model: model, torch.jit.script])
def test_units_that_are_switched_off_are_seen_through(form):
    """Only the first feature matters, and only past a threshold that hides it from gradients."""
    model = nn.Sequential(nn.Linear(50, 2), nn.ReLU(), nn.Linear(2, 1)).requires_grad_(False)
    model[0].weight.copy_(torch.stack([torch.eye(50)[0], torch.full((50,), 0.02)]))
    model[0].bias.copy_(torch.tensor([-0.9, 0]))
    model[2].weight.copy_(torch.tensor([[100.0, 0.1]]))
    model[2].bias.fill_(-1)
    model, x, threat = form(model), torch.full((4, 50), 0.5), feint.L2(0.45)
    assert not feint.attack(model, x, None, threat, attacks.APGD()).success.any()
    assert all("smoothed" in method for method in feint.attack(model, x, None, threat).method)


def test_more_effort_never_leaves_more_survivors(case):
    model, x, y = case
    reports = [
        feint.evaluate(model, x[:16], y[:16], THREAT, effort=e)
        for e in ("quick", "standard", "thorough")
    ]
    assert reports[0].cost.gradients < reports[1].cost.gradients < reports[2].cost.gradients
    assert reports[2].result.success[reports[1].result.success].all()


@pytest.mark.parametrize("limit", [{"queries": 15}, {"time_limit": 1e-6}])
def test_a_search_that_is_cut_short_claims_no_survivors(case, limit):
    report = feint.evaluate(*case, THREAT, **limit)
    assert report.robust_accuracy == 0 and report.result.counts["undecided"]
    assert "cut the search short" in " ".join(report.findings)


def test_a_modest_cap_still_gives_the_answer(case, plain):
    assert survivors(*case, queries=150) <= plain + 1
