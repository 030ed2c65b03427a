"""The kinds of function and point that `trace` takes, and those that it refuses."""

import copy
import math
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.special

from feint import autodiff
from feint.errors import InputError

EXACT_MODES = ["forward", "reverse", "symbolic"]
MODES = [*EXACT_MODES, "numerical"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("function", "at", "expected"),
    [
        (lambda x: x * x * x + x, 2, [[13]]),
        (lambda x: x * x if x > 0 else -3 * x, 2, [[4]]),
        (lambda x: x * x if x > 0 else -3 * x, -2, [[-3]]),
        (lambda x: 7, 2, [[0]]),
        (lambda x, y: (x, 7, x), (2, 3), [[1, 0], [0, 0], [1, 0]]),
        (lambda x: x**0, 0, [[0]]),
        (lambda x: x**1, 0, [[1]]),
        (lambda x: x**2, 0, [[0]]),
        (lambda x: x**3, -2, [[12]]),
        (lambda x: x**-2.0, -2, [[0.25]]),
        (lambda x: abs(x), 0, [[0]]),
        (lambda x, y: (max(x, y), min(x, y)), (1, 2), [[0, 1], [1, 0]]),
        (np.maximum, (1, 1), [[0.5, 0.5]]),
        (lambda x: np.float64(3) * x + np.int64(1) / x - np.float32(2) ** 2, 1, [[2]]),
        (lambda x: np.array([1, 2]) - x, 1, [[-1], [-1]]),
        (lambda x: (np.float64(1) < x) * x + (x <= 1) * x**2, 3, [[1]]),
        (lambda x: math.floor(x) * x + round(x, 1), 2.52, [[2]]),
        (lambda x: copy.deepcopy(x) * x, 3, [[6]]),
        (lambda x: np.minimum(x, np.inf), 3, [[1]]),
    ],
)
def test_known_jacobian(function, at, expected, mode):
    np.testing.assert_allclose(autodiff.trace(function, at, mode).jacobian, expected, atol=1e-8)


def update_in_place(x):
    x *= 2
    x[0] += x[1] ** 2
    return x


@pytest.mark.parametrize(
    "function",
    [
        np.mean,
        np.std,
        np.prod,
        np.cumsum,
        np.max,
        np.sort,
        np.linalg.norm,
        update_in_place,
        lambda x: x @ x,
        lambda x: np.outer(x, x).sum(axis=0),
        lambda x: np.average(x, weights=[1, 2, 3]),
        lambda x: np.exp(np.where(x > 0, x, 0)),
        lambda x: np.sin(np.clip(x, 0, 1)),
        lambda x: np.exp(np.array([x[0], x[1]])),
        lambda x: np.exp(autodiff.array([x[0], 1.0])),
        lambda x: np.polyval([1, 2, 3], x[0]),
        lambda x: np.sum([each**2 for each in x]),
    ],
)
def test_array_function(function):
    point = np.array([0.53, -1.22, 2.01])
    result = autodiff.trace(function, point)
    np.testing.assert_allclose(result.value, np.ravel(function(point.copy())))
    expected = autodiff.trace(function, point, "numerical").jacobian
    np.testing.assert_allclose(result.jacobian, expected, atol=1e-7)
    assert point.tolist() == [0.53, -1.22, 2.01]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("function", "at", "expected"),
    [
        (lambda x: x * x, np.int64(3), {"x": 6}),
        (lambda x: x * x, (3,), {"x": 6}),
        (lambda x, y: x * y, np.array([2, 3]), {"x": 3, "y": 2}),
        (lambda x, y: x * y, {"y": 3, "x": 2}, {"y": 2, "x": 3}),
        (lambda x, y: x * y, pd.Series({"x": 2, "y": 3}), {"x": 3, "y": 2}),
        (lambda x, y=5: x * y, 2, {"x": 5}),
        (lambda *x: x[0] * x[1], (2, 3), {"x1": 3, "x2": 2}),
        (lambda v: v[0] * v[1], (2, 3), {"v[0]": 3, "v[1]": 2}),
        (lambda v: 2 * v[0], [3], {"v[0]": 2}),
        (lambda w, b: w.sum() * b, ([[1, 2]], 4), {"w[0, 0]": 4, "w[0, 1]": 4, "b": 3}),
    ],
)
def test_forms_of_point(function, at, expected, mode):
    result = autodiff.trace(function, at, mode)
    assert result.inputs == tuple(expected)
    assert result.gradient == pytest.approx(list(expected.values()))


def long_loop(x):
    for _ in range(50_000):
        x = x * 1.00001 + 1
    return x


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_long_loop(mode):
    result = autodiff.trace(long_loop, 1, mode)
    assert result.gradient == pytest.approx([1.00001**50_000], rel=1e-10)
    assert "see .table" in repr(result)
    assert "table" not in vars(result)


def doubling(x):
    for _ in range(200):
        x = x + x
    return x


def test_shared_results_are_visited_once():
    assert autodiff.trace(doubling, 1, "reverse").gradient == [2.0**200]


def test_symbolic_mode_refuses_what_would_swell():
    with pytest.raises(InputError, match="too large"):
        autodiff.trace(doubling, 1, "symbolic")


def test_function_runs_once():
    calls = []
    result = autodiff.trace(lambda x, y: calls.append(1) or x * y, (2, 3), "forward")
    assert result.table["d/dy"].tolist() == [0, 1, 2]
    assert len(calls) == 1


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("function", "at"),
    [(np.log, -1), (np.log, 0), (np.arcsin, 2), (lambda x: 1 / x, 0), (lambda x: x**0.5, -4)],
)
def test_point_outside_the_domain(function, at, mode):
    with pytest.raises(InputError, match="domain"):
        autodiff.trace(function, at, mode)


@pytest.mark.parametrize("mode", EXACT_MODES)
@pytest.mark.parametrize(
    ("function", "at", "message"),
    [
        (np.sqrt, 0, r"sqrt\(0\) has no finite derivative"),
        (lambda x: np.sqrt(x) ** 2, 0, r"sqrt\(0\) has no finite derivative"),
        (lambda x, y: x**y, (-2, 3), "make the exponent a constant"),
        (np.exp, 1000, r"exp\(1000\) is too large"),
        (lambda x: np.sin(x * 1e200 * 1e200), 0, "derivative is too large"),
    ],
)
def test_no_finite_result(function, at, message, mode):
    with pytest.raises(InputError, match=message):
        autodiff.trace(function, at, mode)


@pytest.mark.parametrize("mode", EXACT_MODES)
def test_unused_step_needs_no_derivative(mode):
    assert autodiff.trace(lambda x: (np.sqrt(x), 2 * x)[1], 0, mode).gradient == [2]


def test_zero_to_a_variable_power():
    for mode in ("forward", "reverse"):
        assert autodiff.trace("x^y", (0, 2), mode).gradient.tolist() == [0, 0]
    with pytest.raises(InputError, match="indeterminate"):
        autodiff.trace("x^y", (0, 2), "symbolic")


def store_as_float(x):
    out = np.zeros(1)
    out[0] = x
    return out


@pytest.mark.parametrize(
    "function",
    [math.sin, float, int, np.float64, store_as_float, scipy.special.gamma, lambda x: {x: x}[x]],
)
def test_untraceable_step_points_to_numerical_mode(function):
    with pytest.raises(InputError, match="mode='numerical'"):
        autodiff.trace(lambda x: function(x) * x, 1.5)
    assert autodiff.trace(lambda x: function(x) * x, 1.5, "numerical").gradient[0] > 0


@pytest.mark.parametrize(
    ("function", "at", "options", "message"),
    [
        (np.sin, 1, {"mode": "backward"}, "Unknown mode"),
        (np.sin, 1, {"h": 0.1}, "Add mode='numerical'"),
        (np.sin, 1, {"mode": "numerical", "h": 0}, "positive"),
        (np.sin, 1, {"mode": "numerical", "h": 1e-20}, "lost in rounding"),
        (np.sin, 1, {"mode": "numerical", "scheme": "back"}, "Unknown scheme"),
        (np.log, 1e-9, {"mode": "numerical"}, "smaller h"),
        (np.sin, math.nan, {}, "finite real"),
        (np.sin, "1", {}, "finite real"),
        (np.sin, 1j, {}, "finite real"),
        (np.sin, [[1], [2, 3]], {}, "finite real"),
        (np.sin, [], {}, "empty"),
        (lambda x, y: x, 1, {}, r"parameters \(x, y\)"),
        (lambda x, y: x, (1, 2, 3), {}, r"parameters \(x, y\)"),
        (lambda x: x, {"y": 1}, {}, r"parameters \(x\)"),
        (lambda x: None, 1, {}, "returned a NoneType"),
        (lambda x: [], 1, {}, "no outputs"),
        (lambda x: np.maximum(x, math.nan), 1, {}, "real numbers only"),
        (lambda x: autodiff.trace(lambda y: x * y, 1).value, 1, {}, "Do not nest"),
        (3, 1, {}, "Pass a function"),
    ],
)
def test_bad_input(function, at, options, message):
    with pytest.raises(InputError, match=message):
        autodiff.trace(function, at, **options)


def test_gradient_needs_one_output():
    with pytest.raises(InputError, match=r"Use \.jacobian"):
        _ = autodiff.trace("x, -x", 1).gradient


@pytest.mark.parametrize("mode", MODES)
def test_trace_survives_pickling(mode):
    result = autodiff.trace(lambda x, y: np.sin(x) * y, (1, 2), mode)
    assert pickle.loads(pickle.dumps(result)).table.equals(result.table)
