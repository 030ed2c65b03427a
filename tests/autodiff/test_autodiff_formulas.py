"""Formulas in strings."""

import math

import pytest

from feint import autodiff
from feint.errors import InputError


@pytest.mark.parametrize("mode", ["forward", "reverse", "numerical", "symbolic"])
@pytest.mark.parametrize(
    ("formula", "value", "slope"),
    [
        ("1 + 2*x^2", 19, 12),
        ("-x^2", -9, -6),
        ("x^2^0 - x/3/2", 2.5, 5 / 6),
        (" x**-1\n + 1", 4 / 3, -1 / 9),
        ("max(x, 2) * abs(-x) + min(x, 2)", 11, 6),
        ("np.sin(np.pi * x) + ln(e^x)", 3, 1 - math.pi),
        ("atan(x - 3) + sigmoid(x - 3)", 0.5, 1.25),
        ("2^3", 8, 0),
    ],
)
def test_value_and_slope(formula, value, slope, mode):
    result = autodiff.trace(formula, 3, mode)
    assert (result.value, *result.gradient) == pytest.approx((value, slope))


def test_unnamed_point_follows_the_alphabet():
    result = autodiff.trace("y + 2*x10 + 3*x2", at=(0, 0, 0))
    assert (result.inputs, result.gradient.tolist()) == (("x2", "x10", "y"), [3, 2, 1])


def test_named_point_sets_the_inputs_and_their_order():
    result = autodiff.trace("e * x", at={"x": 2, "unused": 1, "e": 5})
    assert (result.inputs, result.gradient.tolist()) == (("x", "unused", "e"), [5, 0, 2])


@pytest.mark.parametrize("formula", ["x*y, x - y", "[x*y, x - y]", ["x*y", "x - y"]])
def test_several_outputs(formula):
    assert autodiff.trace(formula, (2, 3)).jacobian.tolist() == [[3, 2], [1, -1]]


@pytest.mark.parametrize(
    ("formula", "at", "message"),
    [
        ("2x", 1, r"\* in every product"),
        ("", 1, "Cannot read"),
        ("sin(x", 1, "Cannot read"),
        ("x(x + 1)", 1, "not a known function"),
        ("sin(x, x)", 1, r"Call it as sin\(a\)"),
        ("x.real", 1, "cannot hold"),
        ("x[0]", 1, "cannot hold"),
        ("x + 'a'", 1, "cannot hold"),
        ("x + 1j", 1, "cannot hold"),
        ("x + y", 1, "inputs are x, y"),
        ("x + y", {"x": 1}, "no value for y"),
        ("x", {"x": [1, 2]}, "single numbers"),
        ("x + 9**9**9", 1, "too large"),
        ("x + 1e999", 1, "too large"),
        pytest.param("x + " + "9" * 400, 1, "too large", id="long number"),
        pytest.param("+".join(["x"] * 20_000), 1, "too long", id="long sum"),
    ],
)
def test_bad_formula(formula, at, message):
    with pytest.raises(InputError, match=message):
        autodiff.trace(formula, at)


@pytest.mark.parametrize("mode", ["auto", "numerical", "symbolic"])
def test_formula_is_not_run_as_python(tmp_path, mode):
    path = tmp_path / "written"
    with pytest.raises(InputError):
        autodiff.trace(f"x + open({str(path)!r}, 'w').write('a')", 1, mode)
    assert not path.exists()


def test_formula_deeper_than_the_recursion_limit():
    assert autodiff.trace("+".join(["x"] * 1500), 1).gradient == [1500]


@pytest.mark.parametrize(
    ("formula", "slope"), [("(2*x)^(9^9)", 2 * 9**9), ("((((2*x)^999)^999)^999)^999", 2 * 999**4)]
)
def test_symbolic_mode_does_not_expand_huge_powers(formula, slope):
    assert autodiff.trace(formula, 0.5, "symbolic").gradient == pytest.approx([slope])
