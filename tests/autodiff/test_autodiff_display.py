"""Printing, plots and the studies behind them."""

import subprocess
import sys

import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch

from feint import autodiff
from feint.errors import InputError

EXAMPLE = "ln(a) + a*b - sin(b)"


def test_printing_shows_result_and_working():
    result = autodiff.trace(EXAMPLE, (2, 5))
    lines = [" ".join(line.split()) for line in repr(result).splitlines()]
    assert lines[:4] == ["Reverse mode, 1 pass", "", "value d/da d/db", "f 11.6521 5.5 1.71634"]
    assert lines[-1] == "v5 f = v4 - v3 11.6521 1"
    assert "<td>f = v4 - v3</td>" in result._repr_html_()


def test_printing_a_wide_jacobian_stays_short():
    assert len(repr(autodiff.trace(lambda x: x @ x, np.ones(500)))) < 500


def test_formulas_of_one_branch_say_so():
    assert "branch" in repr(autodiff.trace("abs(x)", -1, "symbolic"))
    assert "branch" in repr(autodiff.trace(lambda x: x if x > 0 else -x, -1, "symbolic"))
    assert "branch" not in repr(autodiff.trace("-x", -1, "symbolic"))


def test_inputs_named_like_nodes_do_not_confuse_the_table():
    table = autodiff.trace("sin(v1) * v1", 1).table
    assert table["expression"].tolist() == ["v1", "sin(v0)", "f = v1 * v0"]


def test_graph_has_a_box_per_node_and_an_arrow_per_use():
    figure = autodiff.trace(EXAMPLE, (2, 5)).plot_graph()
    assert isinstance(figure, Figure)
    (axes,) = figure.axes
    arrows = sum(isinstance(patch, FancyArrowPatch) for patch in axes.patches)
    assert (len(axes.patches) - arrows, arrows) == (7, 8)
    assert {"v2 = a * b", "adjoint 1.7163"} <= {text.get_text() for text in axes.texts}
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_graphs_that_cannot_be_drawn():
    with pytest.raises(InputError, match="records no graph"):
        autodiff.trace("x", 1, "numerical").plot_graph()
    with pytest.raises(InputError, match="199 nodes"):
        autodiff.trace(lambda x: x.sum(), np.ones(100)).plot_graph()


def test_errors_fall_with_the_order_of_each_scheme_until_round_off():
    errors = autodiff.difference_errors(np.exp, 1, h=[1e-2, 1e-3, 1e-14])
    assert errors["forward"][1e-3] == pytest.approx(np.e * 1e-3 / 2, rel=1e-3)
    assert errors["central"][1e-3] == pytest.approx(np.e * 1e-6 / 6, rel=1e-3)
    assert (errors.loc[1e-2] / errors.loc[1e-3]).tolist() == pytest.approx([10, 100], rel=0.01)
    assert (errors.loc[1e-14] > errors.loc[1e-3]).all()


def test_step_out_of_the_domain_leaves_a_gap():
    errors = autodiff.difference_errors(np.log, 0.05, h=[0.1])
    assert errors.isna().loc[0.1].to_dict() == {"forward": False, "central": True}


def test_derivative_swells_while_the_tape_grows_linearly():
    sizes = autodiff.expression_swell(depth=5)
    assert sizes["tape"].tolist() == [3, 6, 9, 12, 15]
    assert sizes["derivative"][1] == 2  # 4 - 8x
    assert (sizes["derivative"].pct_change().dropna() > 1).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"depth": 0}, "at least 1"), ({"depth": 40}, "too large"), ({"step": "x, x"}, "one output")],
)
def test_swell_refuses(options, message):
    with pytest.raises(InputError, match=message):
        autodiff.expression_swell(**options)


def test_plots_show_the_studies():
    (axes,) = autodiff.plot_difference_errors("x^3", 1, h=[0.25, 0.5]).axes
    assert [list(line.get_ydata()) for line in axes.lines] == [[0.8125, 1.75], [0.0625, 0.25]]
    assert (axes.get_xscale(), axes.get_yscale()) == ("log", "log")
    (axes,) = autodiff.plot_expression_swell(np.sin, depth=3).axes
    assert [list(line.get_ydata()) for line in axes.lines] == [[1, 4, 8], [1, 2, 3]]


@pytest.mark.filterwarnings("error::UserWarning")
def test_plot_of_errors_that_are_all_zero():
    assert autodiff.plot_difference_errors("3", 1)._repr_png_().startswith(b"\x89PNG")


def test_heavy_libraries_load_only_on_use():
    script = """
import sys
from feint import autodiff
autodiff.trace("x^2", 1)
assert not {"sympy", "pandas", "matplotlib", "torch"} & set(sys.modules)
autodiff.trace("x^2", 1).plot_graph()
assert "matplotlib.pyplot" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
