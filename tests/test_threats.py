import itertools
import math

import numpy as np
import pytest
import torch
from scipy.optimize import minimize

import feint
from feint.threats.balls import L0Ball, L1Ball, L2Ball, LinfBall
from feint.threats.space import block_spans, space_for

NORMS = [feint.Linf, feint.L2, feint.L1, feint.L0]


def problem(seed, features=6):
    rng = np.random.default_rng(seed)
    x = rng.random(features).round(1)
    return 1.5 * rng.normal(size=features), -x, 1 - x


def project(ball, v, low, high, radius):
    rows = (torch.tensor(values)[None] for values in (v, low, high))
    return ball.project(*rows, torch.tensor([[radius]], dtype=torch.float64))[0].numpy()


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("ball", [LinfBall(), L2Ball(), L1Ball()], ids=type)
def test_projection_matches_a_solver(ball, seed):
    v, low, high = problem(seed)
    radius = 0.2 + 0.15 * seed
    # In magnitudes the constraints are smooth, and the answer keeps v's signs.
    room = np.where(v > 0, high, -low)
    slack = (
        (lambda m: radius - m)
        if ball.p == math.inf
        else lambda m: radius**ball.p - (m**ball.p).sum()
    )
    solved = minimize(
        lambda m: ((m - np.abs(v)) ** 2).sum(),
        np.zeros(len(v)),
        method="SLSQP",
        bounds=[(0, r) for r in room],
        constraints={"type": "ineq", "fun": slack},
        tol=1e-12,
    )
    assert project(ball, v, low, high, radius) == pytest.approx(np.sign(v) * solved.x, abs=1e-4)


@pytest.mark.parametrize("seed", range(10))
def test_l0_projection_matches_brute_force(seed):
    v, low, high = problem(seed)
    clipped, count = v.clip(low, high), seed % 4
    choices = [
        clipped * np.isin(range(6), kept) for kept in itertools.combinations(range(6), count)
    ]
    best = min(((choice - v) ** 2).sum() for choice in choices)
    assert ((project(L0Ball(), v, low, high, count) - v) ** 2).sum() == pytest.approx(best)


@pytest.mark.parametrize("ball", [LinfBall(), L2Ball(), L1Ball()], ids=type)
def test_random_starts_fill_the_ball_uniformly(ball):
    radius = torch.full((20_000, 1), 2.0)
    points = ball.sample(torch.empty(20_000, 3), radius, torch.Generator().manual_seed(0))
    assert ball.size(points).max() <= 2.0001
    assert (ball.size(points) < 1).float().mean() == pytest.approx(1 / 8, abs=0.01)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("norm", NORMS)
def test_any_perturbation_is_rounded_into_ball_domain_and_mask(norm, dtype):
    generator = torch.Generator().manual_seed(0)
    x = (0.15 + 0.5 * torch.rand(200, 2, 5, generator=generator)).to(dtype)
    low, mask = np.array([[0.1], [0.13]]), np.array([1, 1, 0, 1, 1])
    eps = 3 if norm is feint.L0 else 0.1
    block = space_for(x, norm(eps, domain=(low, 0.7), mask=mask)).block(slice(0, 200), eps)
    delta = torch.randn(200, 10, generator=generator) * torch.logspace(-3, 1, 200)[:, None]
    delta[0, :2] = torch.tensor([math.nan, math.inf])
    examples = block.realize(torch.arange(200), delta).reshape(x.shape)

    moved = (examples.double() - x.double()).numpy()
    assert examples.dtype == dtype
    assert (np.linalg.norm(moved.reshape(200, -1), block.ball.p, axis=1) <= eps).all()
    assert (examples.double().numpy() >= low).all() and (examples.double() <= 0.7).all()
    assert not moved[:, :, 2].any()
    assert block.admits(torch.arange(200), examples.flatten(1)).all()
    assert np.linalg.norm(moved[-1].ravel(), block.ball.p) > 0.3 * eps


def test_the_ball_is_closed_and_has_no_slack():
    block = space_for(torch.tensor([[0.5], [0.5]]), feint.Linf(0.25)).block(slice(0, 2), 0.25)
    edge = torch.tensor(0.75)
    examples = torch.stack([edge, edge.nextafter(torch.tensor(1.0))])[:, None]
    assert block.admits(torch.arange(2), examples).tolist() == [True, False]


@pytest.mark.parametrize("norm", [feint.L2, feint.L1])
def test_rounding_to_levels_keeps_a_thinly_spread_perturbation(norm):
    x = np.full((1, 400), 100, dtype=np.uint8)
    block = space_for(x, norm(8 / 255)).block(slice(0, 1), 8 / 255)
    thin = block.ball.unit(torch.ones(1, 400)) * 8 / 255
    examples = block.realize(torch.arange(1), thin)
    assert block.distance(torch.arange(1), examples) == pytest.approx(8 / 255)


@pytest.mark.parametrize("eps", [8 / 255, float(np.float32(8 / 255)), 8.9 / 255])
def test_a_linf_budget_is_whole_levels(eps):
    assert (
        space_for(np.zeros((1, 4), np.uint8), feint.Linf(eps)).block(slice(0, 1), eps).budget == 8
    )


@pytest.mark.parametrize(("shape", "axis"), [((3, 5, 5), None), ((5, 5, 3), None), ((3, 3, 3), -1)])
def test_l0_can_count_pixels(shape, axis):
    delta = torch.zeros(1, *shape)
    delta.movedim(1 if shape[1] > shape[0] else -1, 1)[0, :, 1, 2] = 1
    sizes = [
        space_for(delta, feint.L0(pixels=pixels), axis).ball.size(delta.flatten(1)).item()
        for pixels in (True, False)
    ]
    assert sizes == [1, 3]


def test_block_size_depends_only_on_a_samples_shape():
    assert block_spans((2500, 28, 28)) == [slice(0, 1000), slice(1000, 2000), slice(2000, 2500)]
    assert block_spans((100, 3, 224, 224))[0] == block_spans((9000, 3, 224, 224))[0]


def test_norm_of_the_worked_example():
    v = (1, 2, 3, -4)
    assert [feint.norm(v, p) for p in (1, 2, math.inf, 0)] == pytest.approx([10, 30**0.5, 4, 4])
    assert feint.norm(torch.tensor([[1e-30, 0], [3e30, 4e30]]), 2).tolist() == pytest.approx(
        [1e-30, 5e30], rel=1e-6, abs=0
    )
    with pytest.raises(feint.InputError, match="at least 1"):
        feint.norm(v, 0.5)


def test_a_threat_keeps_its_own_copy_of_arrays():
    mask = np.array([True, False])
    threat = feint.Linf(0.1, mask=mask)
    mask[1] = True
    assert threat == feint.Linf(0.1, mask=[1, 0]) != feint.Linf(0.1, mask=mask)


@pytest.mark.parametrize("domain", [(0, 1), feint.Columns.of(np.eye(3) / 2)])
def test_a_blocks_lattice_is_computed_once_for_all_budgets(domain):
    block = space_for(np.eye(3) / 2, feint.L2(domain=domain)).block(slice(0, 3), None)
    assert block.at(0.5).radius == 0.5 and block.at(0.5).lattice is block.at(1).lattice
