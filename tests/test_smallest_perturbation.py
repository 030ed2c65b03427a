"""The default search without eps, and fixed budgets under L1 and L0."""

import numpy as np
import pytest
import torch
from helpers import Wrapped, assert_honest, linear_case, linear_distance, size
from scipy.stats import norm as gaussian

import feint

NORMS = [feint.Linf, feint.L2, feint.L1, feint.L0]
every_norm = pytest.mark.parametrize("norm", NORMS)


def assert_near(distance, exact, slack=0.01):
    assert (distance >= exact * (1 - 1e-9)).all() and (distance <= exact * (1 + slack)).all()


@every_norm
@pytest.mark.parametrize("classes", [1, 2, 10, 50])
def test_linear_models_are_within_one_percent_of_the_closed_form(norm, classes):
    model, x, y = linear_case(classes, features=30, count=30, seed=classes)
    assert_near(feint.attack(model, x, y, norm()).distance, linear_distance(model, x, y, norm.name))


@pytest.mark.parametrize(("norm", "exact"), list(zip(NORMS, [1, 1.4, 1.75, 1], strict=True)))
@pytest.mark.parametrize("scale", [1e-4, 1, 1e5])
def test_the_worked_example_without_a_box_at_any_scale(norm, exact, scale):
    def model(x):
        return x @ torch.tensor([3.0, 4.0]) / scale

    result = feint.attack(model, torch.full((1, 2), float(scale)), [1], norm(domain=None))
    assert_near(result.distance, exact * (1 if norm is feint.L0 else scale * (1 - 1e-7)))


@every_norm
@pytest.mark.parametrize("target", [None, 3])
def test_examples_hold_singly_and_in_any_batch(case, norm, target):
    model, x, y = case
    x, y = x[:24], y[:24]
    result = feint.attack(model, x, y, norm(), target=target)
    assert_honest(result, model, x, y, norm(), target)
    assert result.success_rate == 1
    for batch in (1, 5):
        prediction = torch.cat([model(part).argmax(1) for part in result.adversarial.split(batch)])
        assert (prediction.numpy() == result.prediction).all()


@pytest.mark.parametrize("norm", NORMS[:3])
def test_examples_lie_on_the_boundary(case, norm):
    model, x, y = case
    result = feint.attack(model, x[:24], y[:24], norm())
    nearer = x[:24].lerp(result.adversarial, 0.99)
    assert (model(nearer).argmax(1) == y[:24])[result.status == "broken"].all()


@pytest.fixture(scope="module")
def curves(trained, digits):
    return {norm: feint.evaluate(trained, digits[2][:40], digits[3][:40], norm()) for norm in NORMS}


@every_norm
def test_the_curve_agrees_with_fixed_budgets(case, curves, norm):
    model, x, y = case
    report = curves[norm]
    assert report.robust_accuracy is None and not report.findings
    assert report.accuracy_at(0) == report.clean_accuracy
    for eps in (0.7 * report.median_distance, 1.3 * report.median_distance):
        threat = norm(round(eps) if norm is feint.L0 else eps)
        fixed = feint.evaluate(model, x[:40], y[:40], threat)
        assert_honest(fixed.result, model, x[:40], y[:40], threat)
        assert report.accuracy_at(threat.eps) == pytest.approx(fixed.robust_accuracy, abs=1.01 / 40)


@pytest.mark.parametrize("norm", [feint.L1, feint.L0])
@pytest.mark.parametrize("classes", [2, 10])
def test_sparse_budgets_are_exact_on_linear_models(norm, classes):
    model, x, y = linear_case(classes, features=60)
    exact = linear_distance(model, x, y, norm.name)
    eps = float(np.quantile(exact, 0.6, method="lower")) * (1 if norm is feint.L0 else 1.002)
    assert (feint.attack(model, x, y, norm(eps)).success == (exact <= eps)).all()


@pytest.mark.parametrize("norm", [feint.Linf, feint.L1])
@pytest.mark.parametrize(
    ("before", "after", "says"),
    [
        (None, lambda z: (1000 * z).softmax(1), "probabilities"),
        (None, lambda z: 1e-10 * z, ""),
        (torch.Tensor.detach, None, "masked"),
        (lambda x: (x * 4096).round() / 4096, None, "masked"),
    ],
)
def test_disguises_do_not_inflate_distances(case, curves, norm, before, after, says):
    model, x, y = case
    report = feint.evaluate(Wrapped(model, before, after), x[:40], y[:40], norm())
    assert report.median_distance == pytest.approx(curves[norm].median_distance, rel=0.03)
    assert says in " ".join(report.findings)


@every_norm
def test_a_numpy_function_gets_its_distances_from_scores(norm):
    model, x, y = linear_case(count=12)
    weight, bias = (p.detach().numpy() for p in model.parameters())

    def hidden(batch):
        return batch.astype(np.float32) @ weight.T + bias

    exact = linear_distance(model, x, y, norm.name)
    report = feint.evaluate(hidden, x.numpy(), y, norm())
    assert_near(report.result.distance, exact)
    assert "black-box" in report.findings[0]
    eps = float(np.quantile(exact, 0.5, method="lower")) * (1 if norm is feint.L0 else 1.01)
    assert (feint.attack(hidden, x.numpy(), y, norm(eps)).success == (exact <= eps)).all()


def test_a_random_models_examples_are_wrong_in_most_calls():
    model, x, y = linear_case(classes=1, count=30)
    report = feint.evaluate(
        Wrapped(model, lambda b: b + 0.03 * torch.randn_like(b)), x, y, feint.L2()
    )
    broken = report.result.status == "broken"
    past = -(model(report.result.adversarial)[:, 0] * (2 * y - 1) / model.weight.norm()).detach()
    assert report.result.success.all() and "random" in report.findings[0]
    assert (gaussian.cdf(past / 0.03)[broken] > 0.5).all() and past[broken].median() < 0.03


@every_norm
def test_eight_bit_distances_are_whole_levels(case, curves, norm):
    model, x, y = case
    levels = (x[:40] * 255).round().byte()
    report = feint.evaluate(model, levels, y[:40], norm())
    examples, unit = report.result.adversarial, 1 if norm is feint.L0 else 255
    assert (model(examples / 255).argmax(1) != y[:40]).all()
    assert report.result.distance * unit == pytest.approx(size(examples, levels, norm.name))
    assert report.median_distance <= 1.02 * curves[norm].median_distance + 1 / 255


def test_a_sample_that_cannot_be_broken_is_undecided():
    model, x, y = linear_case(classes=2)
    mask = torch.arange(12) < 1
    ends = torch.stack([x.where(~mask, end) for end in (0.0, 1.0)])
    possible = (model(ends).argmax(2) != y).any(0).numpy()
    report = feint.evaluate(model, x, y, feint.L2(mask=mask))
    assert (report.result.status == np.where(possible, "broken", "undecided")).all()
    assert np.isnan(report.result.distance[~possible]).all() and 0 < possible.sum() < 40
    assert report.accuracy_at(100) == 0 and "No example" in report.findings[0]


def test_l0_counts_pixels():
    model, x, y = linear_case(classes=2, features=48)
    images, net = x.reshape(-1, 3, 4, 4), Wrapped(model, lambda b: b.flatten(1))
    result = feint.attack(net, images, y, feint.L0(pixels=True))
    w = (model.weight[y] - model.weight[1 - y]).detach()
    gains = (w.abs() * torch.where(w > 0, x, 1 - x)).reshape(-1, 3, 16).sum(1)
    lead = (model(x)[:, 0] - model(x)[:, 1]).abs()[:, None]
    exact = (gains.sort(descending=True).values.cumsum(1) <= lead).sum(1) + 1
    assert result.distance.tolist() == exact.tolist()
    assert (result.adversarial != images).any(1).sum((1, 2)).tolist() == exact.tolist()


@pytest.mark.parametrize("cap", [2, 30, 200])
def test_queries_is_a_hard_cap_without_eps(cap):
    model, x, y = linear_case(count=20)
    assert len(y.unique()) > 1  # So one query is enough: a sample of another class is an example.
    seen = []
    result = feint.attack(lambda b: seen.append(len(b)) or model(b), x, y, feint.L2(), queries=cap)
    assert result.queries.max() <= cap and result.queries.sum() == sum(seen)
    assert result.success.all() and ("cut the search short" in result.findings[-1])


@pytest.mark.parametrize("method", [None, feint.attacks.PGD(3)])
def test_a_list_of_eps_carries_examples_upward(case, method):
    model, x, y = case
    budgets = [0.1, 0, 0.03, 0.06]
    result = feint.attack(model, x, y, feint.Linf(budgets), method)
    assert_honest(result, model, x, y, feint.Linf(0.1))
    report = feint.Report(result)
    assert list(report.curve.index) == sorted(budgets) and report.curve.is_monotonic_decreasing
    assert (
        report.curve.iloc[0]
        == report.clean_accuracy
        > report.robust_accuracy
        == report.curve.iloc[-1]
    )
    for eps in budgets:
        assert report.accuracy_at(eps) == (result.distance > eps).mean()
        if method is None:
            assert (
                report.accuracy_at(eps)
                == feint.evaluate(model, x, y, feint.Linf(eps)).robust_accuracy
            )
    with pytest.raises(feint.InputError, match="does not know"):
        report.accuracy_at(0.2)


def test_a_list_of_eps_on_a_random_model():
    model, x, y = linear_case(classes=1, count=100)
    noisy = Wrapped(model, lambda b: b + 0.1 * torch.randn_like(b))
    report = feint.evaluate(noisy, x, y, feint.Linf([0.02, 0.06], domain=None), effort="quick")
    weight, margin = model.weight.detach(), model(x).detach().abs()
    for eps, accuracy in report.curve.items():
        expected = gaussian.cdf((margin - eps * weight.abs().sum()) / (0.1 * weight.norm())).mean()
        assert accuracy == pytest.approx(expected, abs=0.02)
