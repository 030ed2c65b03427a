"""Every public call runs with its model and data on a second device."""

import copy
import inspect
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from torch import Tensor, nn

import feint
from feint import attacks, physical, poison, transfer

# Each breaks some of the images. All but L0 leave survivors too, so that the whole plan runs.
NORMS = {feint.Linf: 0.008, feint.L2: 0.08, feint.L1: 0.3, feint.L0: 1}
# Enough for every stage of a search to begin, on samples that are not broken at once.
QUERIES = 200

COVERED = set()


def covers(*calls):
    """Names the public calls that a test is for."""
    COVERED.update(calls)
    return lambda test: test


@dataclass
class Case:
    """A network and its samples on the device, and the same network on the CPU."""

    model: nn.Module
    x: Tensor
    y: Tensor
    on_cpu: nn.Module

    @classmethod
    def of(cls, build, shape, device):
        torch.manual_seed(0)
        model, x = build().eval(), torch.rand(6, *shape).mul(255).round() / 255
        with torch.no_grad():
            model[-1].bias -= model(x).mean(0)
        y = model(x).argmax(1)
        return cls(copy.deepcopy(model).to(device), x.to(device), y.to(device), model)

    def __iter__(self):
        return iter((self.model, self.x, self.y))

    def check(self, result, *, breaks=True):
        """The examples are where x is, and are within the threat and wrong on the CPU too."""
        assert result.adversarial.device == self.x.device
        examples, broken = result.adversarial.cpu(), torch.from_numpy(result.status == "broken")
        assert broken.any() or not breaks
        scores = self.on_cpu(examples).detach()
        own = scores.gather(1, self.y.cpu()[:, None])
        rivals = scores.scatter(1, self.y.cpu()[:, None], -torch.inf).amax(1, keepdim=True)
        assert (rivals >= own - 1e-5)[broken].all()
        if (eps := result.threat.eps) is not None:
            assert (result.distance[broken] <= np.max(eps)).all()


def convolutional():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(36, 4))


def dense():
    return nn.Sequential(nn.Linear(7, 12), nn.ReLU(), nn.Linear(12, 3))


@pytest.fixture
def images(device):
    return Case.of(convolutional, (3, 8, 8), device)


@pytest.fixture
def rows(device):
    return Case.of(dense, (7,), device)


def shown(outcome, folder):
    """Prints, saves and opens an outcome."""
    feint.save(outcome, folder / "run.feint")
    assert feint.load(folder / "run.feint").to_json() == outcome.to_json() and str(outcome)


@covers(feint.evaluate, *NORMS)
@pytest.mark.parametrize("has_eps", [True, False], ids=["eps", "smallest"])
@pytest.mark.parametrize("norm", NORMS)
def test_evaluate(images, norm, has_eps):
    eps = NORMS[norm] if has_eps else None
    images.check(feint.evaluate(*images, norm(eps), queries=QUERIES).result)


@covers(feint.save, feint.load, feint.save_page)
def test_a_report_is_shown_saved_and_opened(images, tmp_path):
    threat = feint.Linf(
        [0.02, 0.05], mask=torch.ones_like(images.x[0]), domain=(images.x[0] * 0, 1)
    )
    report = feint.evaluate(*images, threat, queries=QUERIES, checkpoint=tmp_path / "blocks")
    resumed = feint.evaluate(*images, threat, queries=QUERIES, checkpoint=tmp_path / "blocks")
    images.check(resumed.result)
    shown(report, tmp_path)
    feint.save_page(report, tmp_path / "page.html")
    assert len(report.result.to_frame()) == report.by_class["samples"].sum() == 6


def test_the_device_option_moves_a_model_and_gives_it_back(images, device):
    model, x, y = images.on_cpu, images.x.cpu(), images.y.cpu()
    result = feint.attack(model, x, y, feint.Linf(0.05), device=device, queries=QUERIES)
    Case(model, x, y, model).check(result)
    assert all(weights.is_cpu for weights in model.state_dict().values())


@covers(feint.Pixels)
def test_arrays_of_bytes_meet_a_model_on_the_device(images):
    x = images.x.mul(255).round().byte().cpu().numpy()
    result = feint.attack(images.model, x, None, feint.Linf(domain=feint.Pixels()), queries=QUERIES)
    assert result.adversarial.dtype == np.uint8 and (result.status == "broken").any()


def test_targets_and_harmful_classes(images):
    target = (images.y + 1) % 4
    images.check(feint.attack(*images, feint.L2(2), target=target, queries=QUERIES))
    report = feint.evaluate(*images, feint.Linf(0.05), harmful=int(images.y[0]), queries=QUERIES)
    assert len(report.violations) == 2


DEFENCES = {
    "rounds": lambda model: lambda x: model(x.mul(16).round() / 16),
    "detaches": lambda model: lambda x: model(x.detach()).detach().softmax(1),
    "labels": lambda model: lambda x: model(x).argmax(1),
    "noise": lambda model: lambda x: model(x + 1e-3 * torch.randn_like(x)),
}


@pytest.mark.parametrize(
    ("name", "eps"), [("rounds", 0.2), ("detaches", 0.2), ("labels", None), ("noise", 0.2)]
)
def test_functions_without_a_useful_gradient(rows, name, eps):
    queries = 900 if name == "noise" else QUERIES
    report = feint.evaluate(
        DEFENCES[name](rows.model), rows.x, rows.y, feint.L2(eps), queries=queries
    )
    assert report.result.adversarial.device == rows.x.device
    assert (report.result.status == "broken").any()


NAMED = [
    *(attacks.FGSM(), attacks.BIM(3), attacks.PGD(3), attacks.MIFGSM(3), attacks.APGD(5)),
    *(attacks.APGD(3, loss="dlr"), attacks.APGD(3, rivals=2), attacks.Square(10)),
    *(attacks.DIFGSM(3), attacks.MDIFGSM(3), attacks.LinBP(2), attacks.SmoothBackprop(2)),
    *(kind(2, draws=2) for kind in (attacks.BSR, attacks.MEF, attacks.PGN)),
    *(attacks.SmoothedGradient(2, draws=2), attacks.Transfer(2)),
    *(attacks.DDN(5), attacks.FMN(5), attacks.PDPGD(5), attacks.SigmaZero(5)),
    *(attacks.CarliniWagner(2, 0.1, rounds=1), attacks.PenaltyDescent(5)),
    *(attacks.HopSkipJump(2, queries=60), attacks.CoordinateSearch(30)),
    *(
        attacks.Descent(objective, gradient, step, steps=2)
        for objective, gradient, step in [
            (
                attacks.LogOdds(),
                attacks.FiniteDifferences(4, 0.5),
                attacks.Momentum(attacks.Annealed()),
            ),
            (attacks.Margin(), attacks.Averaged(attacks.Backprop(True), 2), attacks.Adaptive()),
            (
                attacks.DLR(),
                attacks.Blurred(attacks.Skipping(attacks.Backprop())),
                attacks.Steepest(),
            ),
        ]
    ),
]


@covers(feint.attack, *map(type, NAMED))
@pytest.mark.parametrize("method", NAMED, ids=lambda method: type(method).__name__)
def test_each_named_attack_in_each_of_its_norms(images, method):
    for norm, eps in NORMS.items():
        if norm.name in method.norms:
            images.check(feint.attack(*images, norm(eps), method), breaks=False)


@covers(feint.verify, feint.norm)
def test_verify(images):
    model, x, y = images
    examples = feint.attack(model, x, y, feint.Linf(0.05), attacks.FGSM()).adversarial
    for given in (examples, examples.cpu().numpy()):
        images.check(feint.verify(model, x, given, y, feint.Linf(0.05)))
    assert feint.norm(examples - x, np.inf).max() <= 0.05
    assert feint.norm(y, 1) == y.sum()


@covers(feint.Columns)
@pytest.mark.parametrize(
    ("norm", "eps", "as_frame"),
    [(feint.Linf, 0.2, False), (feint.L0, 1, True), (feint.L1, None, False)],
)
def test_tables(rows, norm, eps, as_frame):
    x = rows.x.clone()
    x[:, 2:4], x[:, 4:] = x[:, 2:4].mul(4).round(), torch.eye(3, device=x.device).repeat(2, 1)
    x = pd.DataFrame(x.cpu().numpy()) if as_frame else x
    threat = norm(eps, domain=feint.Columns.of(x, categorical=[3], one_hot=[4, 5, 6]))
    report = feint.evaluate(rows.model, x, None, threat, queries=QUERIES // 2)
    assert (report.result.status == "broken").any() and len(report.columns) == 7
    if norm is feint.Linf:
        assert feint.attack(rows.model, x, None, threat, attacks.Square(5)).queries.any()
    checked = feint.verify(rows.model, x, report.result.adversarial, None, threat)
    assert np.array_equal(checked.status == "broken", report.result.status == "broken")


@covers(attacks.Exact)
@pytest.mark.parametrize("kind", [LogisticRegression, DecisionTreeClassifier, SVC])
def test_estimators_take_samples_from_the_device(rows, kind):
    estimator = kind(random_state=0).fit(rows.x.cpu().numpy(), rows.y.cpu().numpy())
    method = None if kind is SVC else attacks.Exact()
    there, here = (
        feint.attack(estimator, x, None, feint.Linf(0.2), method, queries=QUERIES)
        for x in (rows.x, rows.x.cpu())
    )
    assert there.adversarial.device == rows.x.device
    assert torch.equal(there.adversarial.cpu(), here.adversarial)


@covers(feint.normalized, feint.differentiable, feint.load_model)
def test_wrapped_and_loaded_models(rows, device, tmp_path):
    x, threat, method = rows.x, feint.Linf(0.3), attacks.PGD(3)
    rows.check(feint.attack(feint.normalized(rows.model, [0] * 7, 1), x, None, threat, method))

    weights = np.random.default_rng(0).normal(size=(7, 3))
    outside = feint.differentiable(lambda x: x @ weights, lambda x, slopes: slopes @ weights.T)
    assert (feint.attack(outside, x, None, threat, method).status == "broken").any()

    (tmp_path / "net.py").write_text("import torch\nbuild = lambda: torch.nn.Linear(7, 3)\n")
    loaded = feint.load_model(f"{tmp_path}/net.py:build")
    assert (feint.attack(loaded, x, None, threat, method, device=device).status == "broken").any()


@covers(transfer.craft, transfer.matrix, transfer.loss_slice)
def test_transfer(images, tmp_path):
    model, x, y = images
    threat, other = feint.Linf(0.05), copy.deepcopy(model)
    crafted = transfer.craft([model, other], x, y, threat, victim=images.on_cpu, steps=2)
    images.check(crafted)
    matrix = transfer.matrix({"a": model, "b": other}, x, y, threat, steps=2)
    line = transfer.loss_slice(model, other, x[:1], y[:1], threat, draws=2, points=5)
    for outcome in (crafted, matrix, line):
        shown(outcome, tmp_path)


@pytest.mark.parametrize("order", [1, -1])
def test_surrogates_need_not_share_a_device(rows, order):
    estimator = LogisticRegression().fit(rows.x.cpu().numpy(), np.arange(6) % 3)
    surrogates = [rows.model, rows.on_cpu, estimator][::order]
    rows.check(transfer.craft(surrogates, rows.x, rows.y, feint.L2(1), victim=rows.model, steps=2))


@covers(transfer.substitute)
def test_a_substitute_is_trained_and_attacked(rows, device, tmp_path):
    learnt = transfer.substitute(rows.model, rows.x, queries=24, epochs=1, device=device)
    crafted = transfer.craft(learnt, rows.x, rows.y, feint.Linf(0.3), victim=rows.model, steps=2)
    rows.check(crafted, breaks=False)
    shown(learnt, tmp_path)


@covers(poison.feature_collision)
@pytest.mark.parametrize("retrain", ["last", "all"])
@pytest.mark.parametrize("by_option", [False, True], ids=["there", "moved"])
def test_feature_collision(images, device, retrain, by_option, tmp_path):
    model, x, y = (images.on_cpu, images.x.cpu(), images.y.cpu()) if by_option else images
    y = torch.arange(6, device=x.device) % 2
    result = poison.feature_collision(
        model,
        targets=x[:1],
        bases=x[1:2],
        base_labels=1,
        train=(x, y),
        threat=feint.Linf(0.1),
        retrain=retrain,
        steps=2,
        epochs=1,
        device=device if by_option else None,
    )
    assert result.x.device == x.device and not torch.equal(result.x, x[1:2])
    shown(result, tmp_path)


@covers(poison.svm, poison.teach)
def test_poison_for_estimators(device, tmp_path):
    x = torch.rand(16, 2, generator=torch.Generator().manual_seed(0)).to(device)
    y, target = torch.arange(16, device=device) % 2, torch.ones(1, 2, device=device)
    poisoned = poison.svm(SVC(), train=(x[:8], y[:8]), validation=(x[8:], y[8:]), starts=1, steps=2)
    taught = poison.teach(LogisticRegression(), x, y, target, steps=2)
    for outcome in (poisoned, taught):
        assert outcome.x.device == device
        shown(outcome, tmp_path)


@covers(physical.rp2, physical.approach, physical.drive_by)
def test_stickers(images, tmp_path):
    model, x, y = images
    stickers = physical.rp2(model, x[y == y[0]], int(y[0]), steps=4)
    film = physical.approach(stickers.apply(x[0]), frames=4)
    drive = physical.drive_by(model, film, int(y[0]), every=2, size=8)
    assert stickers.apply(x[0]).device == x.device and len(drive.frames) == 2
    for outcome in (stickers, drive):
        shown(outcome, tmp_path)


def test_no_public_call_is_missing():
    """`autodiff` works on Python's and NumPy's numbers, and so has no device."""
    public = [
        getattr(module, name)
        for module in (feint, transfer, poison, physical)
        for name in module.__all__
    ]
    methods = [kind for kind in vars(attacks).values() if isinstance(kind, type)]
    calls = {
        *filter(inspect.isfunction, public),
        *(one for one in methods if hasattr(one, "norms")),
    }
    assert len(calls) > 40 and calls <= COVERED
