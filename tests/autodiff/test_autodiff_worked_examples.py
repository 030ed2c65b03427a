"""Examples whose every digit is known."""

import numpy as np
import pytest
import sympy

from feint import autodiff

MODES = ["forward", "reverse", "numerical", "symbolic"]


def two_inputs(x1, x2):
    return np.log(x1) + x1 * x2 - np.sin(x2)


def two_outputs(x):
    return np.log(x) + x, x - np.sin(x)


@pytest.mark.parametrize("function", [two_inputs, "ln(x1) + x1*x2 - sin(x2)"])
def test_tables_of_tangents_and_adjoints(function):
    forward = autodiff.trace(function, at=(2, 5), mode="forward").table.round(3)
    reverse = autodiff.trace(function, at=(2, 5), mode="reverse").table.round(3)
    assert list(forward.columns) == ["expression", "value", "d/dx1", "d/dx2"]
    assert list(forward.join(reverse["adjoint"]).itertuples(name=None)) == [
        ("v-1", "x1", 2.000, 1.000, 0.000, 5.500),
        ("v0", "x2", 5.000, 0.000, 1.000, 1.716),
        ("v1", "log(x1)", 0.693, 0.500, 0.000, 1.000),
        ("v2", "x1 * x2", 10.000, 5.000, 2.000, 1.000),
        ("v3", "sin(x2)", -0.959, 0.000, 0.284, -1.000),
        ("v4", "v1 + v2", 10.693, 5.500, 2.000, 1.000),
        ("v5", "f = v4 - v3", 11.652, 5.500, 1.716, 1.000),
    ]


@pytest.mark.parametrize(("mode", "passes"), list(zip(MODES, [2, 1, 4, 2], strict=True)))
def test_two_inputs(mode, passes):
    result = autodiff.trace(two_inputs, at=(2, 5), mode=mode)
    assert isinstance(result.value, float)
    assert round(result.value, 3) == 11.652
    assert result.jacobian.round(3).tolist() == [[5.5, 1.716]]
    assert (result.mode, result.passes) == (mode, passes)


@pytest.mark.parametrize(("mode", "passes"), list(zip(MODES, [1, 2, 2, 2], strict=True)))
def test_two_outputs(mode, passes):
    result = autodiff.trace(two_outputs, at=2, mode=mode)
    assert result.value.round(3).tolist() == [2.693, 1.091]
    assert result.jacobian.round(3).tolist() == [[1.5], [1.416]]
    assert result.passes == passes


def test_each_output_has_its_adjoints():
    table = autodiff.trace(two_outputs, at=2, mode="reverse").table
    assert table["adjoint f1"].tolist() == [1.5, 1, 0, 1, 0]
    assert table["adjoint f2"].round(3).tolist() == [1.416, 0, -1, 0, 1]


@pytest.mark.parametrize("mode", MODES)
def test_plane(mode):
    assert autodiff.trace(lambda x, y: 2 * x - y, (3, 7), mode).gradient.tolist() == [2, -1]


def test_auto_takes_the_fewest_passes():
    cases = [(two_inputs, (2, 5)), (two_outputs, 2), ("x*y, x/y", (1, 2))]
    results = [autodiff.trace(function, at) for function, at in cases]
    assert [(r.mode, r.passes) for r in results] == [("reverse", 1), ("forward", 1), ("forward", 2)]


def test_symbolic_formulas():
    x = sympy.Symbol("x")
    result = autodiff.trace(two_outputs, at=2, mode="symbolic")
    assert result.formulas == sympy.Matrix([1 / x + 1, 1 - sympy.cos(x)])
    assert result.table["expression"].to_dict() == {"df1/dx": "1 + 1/x", "df2/dx": "1 - cos(x)"}
    assert autodiff.trace("pi * x^3 / 3", 1, "symbolic").formulas[0] == sympy.pi * x**2


@pytest.mark.parametrize(
    ("scheme", "low", "row", "passes"),
    [
        ("forward", "f(x)", [0.5, 8, 15.625, 15.25], 3),
        ("central", "f(x-h)", [0.5, 3.375, 15.625, 12.25], 4),
    ],
)
def test_difference_quotients(scheme, low, row, passes):
    result = autodiff.trace("x^3 + y", (2, 0), "numerical", scheme=scheme, h=0.5)
    assert result.table.loc["df/dx", ["h", low, "f(x+h)", "value"]].tolist() == row
    assert result.passes == passes


def test_default_step_follows_the_size_of_the_input():
    assert autodiff.trace("x^2", 1e20, "numerical").gradient == pytest.approx([2e20], rel=1e-9)
