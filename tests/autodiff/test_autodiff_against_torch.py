"""Every rule, and random compositions of rules, against PyTorch."""

import operator
import random

import numpy as np
import pytest
import scipy.special
import torch

from feint import autodiff
from feint.autodiff.rules import OPERATIONS

TOLERANCES = {"forward": 1e-12, "reverse": 1e-12, "symbolic": 1e-10, "numerical": 1e-6}
TORCH_NAMES = {"power": "pow", "expit": "sigmoid", "rint": "round"}


def torch_jacobian(function, point):
    x = torch.tensor(point, dtype=torch.float64)
    return torch.autograd.functional.jacobian(function, x).reshape(-1, len(point)).numpy()


@pytest.mark.parametrize("name", sorted({operation.name for operation in OPERATIONS.values()}))
def test_rule(name):
    ours = getattr(np, name, None) or getattr(scipy.special, name)
    theirs = getattr(torch, TORCH_NAMES.get(name, name))
    points = [(0.7, 0.3), (-0.4, 1.9), (2.3, -0.6)]
    with np.errstate(invalid="ignore"):
        points = [p[: ours.nin] for p in points if np.isfinite(ours(*p[: ours.nin]))]
    assert points
    for point in points:
        flat = name == "floor_divide"  # PyTorch has no derivative for it.
        expected = np.zeros((1, 2)) if flat else torch_jacobian(lambda x: theirs(*x), point)
        for mode, tolerance in TOLERANCES.items():
            result = autodiff.trace(ours, point, mode)
            assert result.value == pytest.approx(ours(*point), rel=1e-14)
            np.testing.assert_allclose(result.jacobian, expected, rtol=tolerance, atol=tolerance)


# Each takes NumPy or PyTorch and two earlier results, and is defined everywhere.
STEPS = [
    lambda m, a, b: a + b,
    lambda m, a, b: a - 0.3 * b,
    lambda m, a, b: a * b,
    lambda m, a, b: a / (2 + m.cos(b)),
    lambda m, a, b: 1 / (1 + a**2) - b,
    lambda m, a, b: m.sin(a) ** 3,
    lambda m, a, b: m.exp(-a * a),
    lambda m, a, b: m.log(1.5 + m.tanh(a)),
    lambda m, a, b: m.sqrt(a * a + 1),
    lambda m, a, b: (1.5 + m.sin(a)) ** m.arctan(b),
    lambda m, a, b: 2 ** m.cos(a),
    lambda m, a, b: abs(a - 0.123),
    lambda m, a, b: m.maximum(a, b),
    lambda m, a, b: a if a > b else -b,
]


@pytest.mark.parametrize("seed", range(40))
def test_random_program(seed):
    rng = random.Random(seed)
    point = tuple(rng.uniform(-2, 2) for _ in range(rng.randint(1, 4)))
    output_count = rng.randint(1, 3)
    program = [
        (rng.choice(STEPS), operator.itemgetter(*rng.choices(range(known), k=2)))
        for known in range(len(point), len(point) + 8)
    ]

    def run(module, inputs):
        values = list(inputs)
        for step, pick in program:
            values.append(step(module, *pick(values)))
        return values[-output_count:]

    expected = torch_jacobian(lambda x: torch.stack(run(torch, x)), point)
    for mode, tolerance in TOLERANCES.items():
        result = autodiff.trace(lambda *x: run(np, x), point, mode)
        np.testing.assert_allclose(result.value, run(np, point), rtol=1e-12)
        np.testing.assert_allclose(result.jacobian, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("mode", TOLERANCES)
def test_small_network(mode):
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(4, 3)), rng.normal(size=(2, 4))
    point = rng.normal(size=3)

    def ours(x):
        scores = np.exp(np.dot(second, np.maximum(first @ x, 0)))
        return scores / np.sum(scores)

    def theirs(x):
        return (torch.tensor(second) @ (torch.tensor(first) @ x).relu()).softmax(0)

    jacobian = autodiff.trace(ours, point, mode).jacobian
    assert np.abs(jacobian).max() > 0.01
    np.testing.assert_allclose(jacobian, torch_jacobian(theirs, point), atol=TOLERANCES[mode])
