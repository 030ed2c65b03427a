"""What `trace` returns."""

from __future__ import annotations

import html
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from feint.errors import InputError

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from feint.autodiff.numerical import Differences
    from feint.autodiff.tape import Tape

_MAX_PRINTED_ROWS = 30
_MAX_PRINTED_COLUMNS = 10
_MAX_PRINTED_OPERATIONS = 500


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """A function's value and derivatives at a point, with the working.

    Attributes:
        value: A float if the function returns a bare number, else an array of shape (m,).
        jacobian: The derivatives, of shape (m, n): outputs by inputs.
        mode: The mode that ran, which is never "auto".
        passes: n in forward mode and m in reverse mode; the 2n or n + 1 values of the function
            that central or forward differences use; m * n symbolic differentiations.
        inputs: The names of the Jacobian's columns.
        formulas: In symbolic mode, the Jacobian as a SymPy matrix. Otherwise None.
    """

    value: float | np.ndarray
    jacobian: np.ndarray
    mode: str
    passes: int
    inputs: tuple[str, ...]
    formulas: Any = None
    _tape: Tape | None = None
    _differences: Differences | None = None

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of the Jacobian's rows: f, or f1, f2 and so on."""
        count = len(self.jacobian)
        return ("f",) if count == 1 else tuple(f"f{row + 1}" for row in range(count))

    @property
    def gradient(self) -> np.ndarray:
        """The derivatives of a function with one output, of shape (n,)."""
        if len(self.jacobian) != 1:
            raise InputError(
                f"A gradient needs one output, but there are {len(self.jacobian)}. Use .jacobian."
            )
        return self.jacobian[0]

    @cached_property
    def table(self) -> pd.DataFrame:
        """The working, built on first use.

        Forward and reverse mode list every variable with its tangents or adjoints. The other
        modes list every derivative with its formula or its difference quotient.
        """
        from feint.autodiff import tables

        if self._differences is not None:
            return tables.difference_table(self._differences, self.inputs, self.outputs)
        if self.formulas is not None:
            return tables.formula_table(self.formulas, self.jacobian, self.inputs, self.outputs)
        assert self._tape is not None
        return tables.node_table(self._tape, self.mode, self.inputs, self.outputs)

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each output, with its value and its derivative in each input."""
        import pandas as pd

        return pd.DataFrame(
            np.column_stack([np.ravel(self.value), self.jacobian]),
            index=list(self.outputs),
            columns=["value", *(f"d/d{name}" for name in self.inputs)],
        )

    def plot_graph(self) -> Figure:
        """Draw the computational graph, with each variable's value and tangents or adjoints."""
        from feint.autodiff.graph import draw_graph

        if self._tape is None:
            raise InputError("Numerical mode records no graph. Trace with mode='auto'.")
        return draw_graph(self._tape, self.mode, self.inputs, self.outputs)

    def _heading(self) -> str:
        mode = f"{self.mode.capitalize()} mode"
        if self._differences is not None:
            mode += f" ({self._differences.scheme} differences)"
        heading = f"{mode}, {self.passes:,} pass{'es' if self.passes > 1 else ''}"
        if self.formulas is not None and self._tape is not None and self._tape.is_piecewise():
            heading += "; the formulas hold on the branch taken at this point"
        return heading

    def _table_is_short(self) -> bool:
        """Decide without building the table, so that printing a long trace costs nothing."""
        if self.formulas is not None:
            from feint.autodiff.symbolic import count_operations

            if sum(map(count_operations, self.formulas)) > _MAX_PRINTED_OPERATIONS:
                return False
        elif self._tape is not None:
            return len(self._tape.nodes) <= _MAX_PRINTED_ROWS
        return self.jacobian.size <= _MAX_PRINTED_ROWS

    def _render(self, method: str) -> list[str]:
        frames = [self.to_frame(), *([self.table] if self._table_is_short() else [])]
        parts = [
            getattr(frame.rename_axis(None), method)(
                float_format="{:.6g}".format,
                max_rows=_MAX_PRINTED_ROWS,
                max_cols=_MAX_PRINTED_COLUMNS,
            )
            for frame in frames
        ]
        return parts if len(parts) > 1 else [*parts, "The working is long: see .table."]

    def __repr__(self) -> str:
        return "\n\n".join([self._heading(), *self._render("to_string")])

    def _repr_html_(self) -> str:
        parts = [f"<strong>{html.escape(self._heading())}</strong>", *self._render("to_html")]
        return "".join(f"<div>{part}</div>" for part in parts)
