"""PenaltyDescent, CarliniWagner and the other named attacks without eps."""

import math

import numpy as np
import pytest
import torch
from helpers import assert_honest, linear_case, linear_distance
from torch.nn.functional import cross_entropy

import feint
from feint import attacks
from feint.attacks.carlini_wagner import OBJECTIVES
from feint.search.goal import Goal

CW = attacks.CarliniWagner
PENALTY = attacks.PenaltyDescent(step_size=1e-3, c=2, objective=attacks.LogOdds())
# Each with its norm, and how far above a linear model's optimum its median may lie.
CASES = [
    (PENALTY, feint.L2, 1.1),
    (PENALTY, feint.Linf, 2.0),
    (PENALTY, feint.L1, 2.0),
    (CW(100, 0.05, rounds=7, c=0.01), feint.L2, 1.02),
    (CW(100, 0.02, c=0.01), feint.Linf, 1.2),
    (CW(60, 0.2, c=1), feint.L0, 1.5),
    (attacks.DDN(200), feint.L2, 1.02),
    (attacks.FMN(), feint.Linf, 1.1),
    (attacks.FMN(), feint.L2, 1.02),
    (attacks.FMN(), feint.L1, 1.2),
    (attacks.FMN(), feint.L0, 1.5),
    (attacks.PDPGD(), feint.L1, 1.1),
    (attacks.SigmaZero(200), feint.L0, 1.0),
]
every_case = pytest.mark.parametrize(
    ("method", "norm", "excess"), CASES, ids=[f"{m.name}-{n.name}" for m, n, _ in CASES]
)


@every_case
def test_a_linear_models_optimum_is_approached_and_never_beaten(method, norm, excess):
    model, x, y = linear_case(classes=2, count=20)
    result = feint.attack(model, x, y, norm(), method)
    ratio = result.distance / linear_distance(model, x, y, norm.name)
    assert np.nanmin(ratio) >= 1 and np.nanmedian(ratio) <= excess
    assert result.success_rate == 1


@every_case
@pytest.mark.parametrize("target", [None, 3])
def test_results_are_what_they_claim(case, method, norm, excess, target):
    model, x, y = case
    x, y, mask = x[:8], y[:8], torch.arange(64).reshape(8, 8) >= 8
    result = feint.attack(model, x, y, norm(mask=mask), method, target=target)
    assert_honest(result, model, x, y, norm(), target)
    assert result.success_rate >= 0.75 and torch.equal(result.attempt[..., 0, :], x[..., 0, :])


@every_case
def test_an_eps_is_respected_and_batches_change_nothing(method, norm, excess):
    model, x, y = linear_case(count=6, dtype=torch.float64)
    threat = norm(
        1 if norm is feint.L0 else float(np.median(linear_distance(model, x, y, norm.name)))
    )
    singly, together = (
        feint.attack(model, x, y, threat, method, batch_size=size) for size in (2, 6)
    )
    assert_honest(together, model, x, y, threat)
    assert torch.allclose(singly.adversarial, together.adversarial, atol=1e-6)
    assert set(together.status) == {"broken", "survived"}


@pytest.mark.parametrize("p", [1, 1.5, 2, 7, math.inf])
@pytest.mark.parametrize("targeted", [False, True])
def test_penalty_descent_follows_its_formula(p, targeted):
    model, x, y = linear_case(count=5, dtype=torch.float64)
    x[:, :2] = torch.tensor([0.0, 1.0])
    y = model(x).argmax(1)
    target = (y + 1) % 3 if targeted else None
    method = attacks.PenaltyDescent(4, 1e-4, c=5, p=p, tolerance=0, keep_path=True)
    result = feint.attack(model, x, y, feint.L2(), method, target=target)
    z = x.clone()
    for step in range(5):
        z.requires_grad_()
        loss = cross_entropy(model(z), target if targeted else y, reduction="none")
        value = torch.linalg.vector_norm(z - x, p, 1) + (5 if targeted else -5) * loss
        assert result.details["path"][:, step] == pytest.approx(z.detach().numpy())
        assert result.details["objective"][:, step] == pytest.approx(value.detach().numpy())
        z = (z - 1e-4 * torch.autograd.grad(value.sum(), z)[0]).detach().clamp(0, 1)
    assert result.attempt.numpy() == pytest.approx(result.details["path"][:, -1])


def test_penalty_descent_says_which_rule_stopped_each_sample():
    def model(x):
        # The second feature is frozen, and sets how steep the model is for the sample.
        return torch.stack([x[:, 1] * (x[:, 0] - 0.5) + 0.01, 0 * x[:, 0]], 1)

    x = torch.tensor([[0.52, 1], [0.9, 1], [0.9, 0.05], [0.9, 1e-9], [0.1, 1]])
    method = attacks.PenaltyDescent(30, 0.002, c=50, keep_path=True)
    result = feint.attack(model, x, [0] * 5, feint.L2(0.2, mask=[1, 0]), method)
    assert result.to_frame()["stop"].tolist() == ["success", "budget", "steps", "stalled", ""]
    assert result.status.tolist() == ["broken", *["survived"] * 3, "misclassified"]
    assert (
        np.isnan(result.details["path"][0, -1]).all()
        and not np.isnan(result.details["path"][2]).any()
    )


def test_penalty_descent_takes_the_users_objective():
    def towards_last(logits, goal):
        return -logits.log_softmax(1)[:, -1]

    x, method = torch.tensor([[0.6, 0.55, 0.5]]), attacks.PenaltyDescent(objective=towards_last)
    assert feint.attack(
        torch.nn.Identity(), 2 * x, [0], feint.L2(domain=None), method
    ).prediction == [2]


def test_carlini_wagners_objectives_match_their_formulas():
    logits = torch.tensor([[0.6, 0.3, 0.1]]).log()
    goal = Goal(torch.tensor([0]), target=torch.tensor([2]))
    values = [CW(objective=name).loss(logits, goal).item() for name in OBJECTIVES]
    assert values == pytest.approx([math.log(6), 0.5, math.log((1 + math.exp(0.5)) / 2), 0.4])
    assert CW(confidence=2).loss(logits, Goal(goal.label)).item() == pytest.approx(math.log(2) + 2)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_every_objective_reaches_a_target(objective):
    model, x, y = linear_case(count=8)
    method = CW(100, 0.05, rounds=6, c=1, objective=objective)
    assert feint.attack(model, x, y, feint.L2(), method, target=(y + 1) % 3).success.all()


@pytest.mark.parametrize("norm", [feint.L2, feint.Linf, feint.L0])
def test_confidence_is_the_least_margin_of_the_examples(norm):
    model, x, y = linear_case(classes=2, count=8)
    result = feint.attack(model, x, y, norm(), CW(100, 0.1, c=1, rounds=4, confidence=1.5))
    lead = result.scores[range(8), 1 - y] - result.scores[range(8), y]
    assert result.success.all() and 1.5 <= lead.min() < 2


@pytest.mark.parametrize("domain", [None, (-3, 5)])
def test_carlini_wagner_works_in_any_domain(domain):
    def model(x):
        return x @ torch.tensor([3.0, 4.0])

    result = feint.attack(model, torch.ones(1, 2), [1], feint.L2(domain=domain), CW(300, c=0.1))
    assert 1.4 <= result.distance[0] < 1.41
