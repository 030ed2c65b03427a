"""The pure descent, and the state that its parts keep."""

from dataclasses import replace

import pytest
import torch
from helpers import linear_case

import feint
from feint import attacks
from feint.attacks.descent import descend, plain_context
from feint.search.goal import Goal
from feint.threats import balls
from feint.threats.region import Region


def on_plain_tensors(method, model, x, y, ball, eps):
    context = plain_context(model, x, torch.Generator().manual_seed(0))
    return descend(method, context, Region.around(x, balls.BALLS[ball], eps, (0, 1)), Goal(y))


def test_a_descent_on_plain_tensors_perturbs_every_sample_and_leaves_the_model_alone():
    torch.manual_seed(0)
    model, x, y = torch.nn.Linear(6, 2), torch.rand(40, 6), torch.randint(2, (40,))
    assert (model(x).argmax(1) != y).any()
    delta = on_plain_tensors(attacks.PGD(5).recipe(), model, x, y, "Linf", 0.1)
    worst = (model.weight[1 - y] - model.weight[y]).sign()
    torch.testing.assert_close(x + delta, (x + 0.1 * worst).clamp(0, 1))
    assert model.training and model.weight.grad is None and not delta.requires_grad


def test_a_minimal_descent_gives_its_smallest_success():
    x, y = torch.tensor([[0.7, 0.3], [0.9, 0.2]]), torch.tensor([0, 0])
    context = plain_context(lambda batch: batch, x, torch.Generator())
    domain = Region(balls.L2Ball(), 1.0, x, -x, 1 - x, None)
    delta = descend(attacks.FMN().recipe(), context, domain, Goal(y))
    assert ((x + delta).argmax(1) == 1).all()
    torch.testing.assert_close(delta.norm(dim=1), (x[:, 0] - x[:, 1]) / 2**0.5, rtol=0.01, atol=0)


def test_two_momentums_keep_a_velocity_each():
    seen, gradients = [], torch.randn(4, 3, 5, generator=torch.Generator().manual_seed(0))

    def record(at, velocity):
        seen.append(velocity.clone())
        return at.delta

    def given(at, objective, delta):
        return torch.zeros(3, 2), torch.zeros(3), gradients[at.index].clone()

    step = attacks.Momentum(attacks.Momentum(record, 0.25), 0.5)
    method = attacks.Descent(gradient=given, step=step, steps=4)
    on_plain_tensors(method, None, torch.rand(3, 5), torch.zeros(3).long(), "Linf", 0.1)
    outer = inner = 0
    for gradient, velocity in zip(gradients, seen, strict=True):
        outer = 0.5 * outer + gradient / gradient.abs().sum(1, keepdim=True)
        inner = 0.25 * inner + outer / outer.abs().sum(1, keepdim=True)
        torch.testing.assert_close(velocity, inner)


def test_a_users_memory_shrinks_with_the_runs():
    model, x, y = linear_case()
    counts = []

    def step(walk, gradient):
        assert torch.equal(walk.memory.setdefault("own", walk.region.origin), walk.region.origin)
        counts.append(len(walk.delta))
        return attacks.Steepest(share=0.1)(walk, gradient)

    feint.attack(model, x, y, feint.Linf(0.1), attacks.Descent(step=step, steps=10))
    assert counts[-1] < counts[0]


@pytest.mark.parametrize("name", ["FGSM", "BIM", "PGD", "MIFGSM", "APGD", "Square"])
def test_every_attack_for_a_given_eps_can_do_without_its_early_stop(name):
    model, x, y = linear_case()
    method = getattr(attacks, name)(early_stop=False)
    method = replace(method, queries=30) if name == "Square" else method
    result = feint.attack(model, x, y, feint.Linf(0.1), method)
    steps = 30 if name == "Square" else method.steps
    assert (result.status == "broken").any()
    assert (result.queries[result.status == "broken"] > steps).all()


@pytest.mark.parametrize("seed", range(5))
def test_the_accelerators_projections_are_the_cpus(seed):
    def draws(*shape):
        return torch.rand(*shape, dtype=torch.float64, generator=generator)

    generator = torch.Generator().manual_seed(seed)
    reach = (draws(200, 9) * 4).round() * 10.0 ** (seed - 2) if seed % 2 else draws(200, 9) ** 4
    room = reach.minimum(reach.max() * draws(200, 9) * (draws(200, 9) < 0.8))
    reach = reach * room.sign()
    goal = 1.2 * draws(200, 1) ** 2 * room.sum(1, keepdim=True) * (draws(200, 1) < 0.95)

    def filled(solve):
        return (reach * solve(reach, room, goal)).minimum(room)

    def kept(solve):
        return (reach - solve(reach, room, goal)).clamp(min=0).minimum(room)

    torch.testing.assert_close(filled(balls._fill_by_sorting), filled(balls._fill))
    torch.testing.assert_close(kept(balls._threshold_by_sorting), kept(balls._threshold))
    wanted = goal.minimum(room.sum(1, keepdim=True))
    torch.testing.assert_close(kept(balls._threshold_by_sorting).sum(1, keepdim=True), wanted)


def test_rivals_are_found_among_more_classes_than_are_followed():
    torch.manual_seed(0)
    model, x = torch.nn.Linear(12, 3000), torch.rand(20, 12)
    with torch.no_grad():
        logits = model(x)
        y = logits.argmax(1)
        gaps = (model.weight[y, None] - model.weight).norm(dim=2)
        exact = ((logits.amax(1, True) - logits) / gaps).nan_to_num(torch.inf).amin(1)
    result = feint.attack(model, x, y, feint.L2(domain=None))
    torch.testing.assert_close(torch.tensor(result.distance).float(), exact, rtol=0.01, atol=1e-4)
