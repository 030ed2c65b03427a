"""Automatic differentiation that shows its work.

>>> from feint import autodiff
>>> autodiff.trace("2*x - y", at={"x": 1, "y": 3}).jacobian
array([[ 2., -1.]])
"""

from feint.autodiff.api import trace
from feint.autodiff.result import Trace
from feint.autodiff.studies import (
    difference_errors,
    expression_swell,
    plot_difference_errors,
    plot_expression_swell,
)
from feint.autodiff.variable import array

__all__ = [
    "Trace",
    "array",
    "difference_errors",
    "expression_swell",
    "plot_difference_errors",
    "plot_expression_swell",
    "trace",
]
