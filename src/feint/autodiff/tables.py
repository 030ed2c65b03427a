"""The working of each mode, as a data frame."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from feint.autodiff import modes
from feint.autodiff.numerical import Differences
from feint.autodiff.tape import Tape


def node_names(tape: Tape) -> dict[int, str]:
    """Map places to names, in order of depth. Inputs end at v0, and operations start at v1."""
    places = sorted(range(len(tape.nodes)), key=tape.depths().__getitem__)
    return {place: f"v{number}" for number, place in enumerate(places, 1 - len(tape.inputs))}


def node_table(
    tape: Tape, mode: str, inputs: Sequence[str], outputs: Sequence[str]
) -> pd.DataFrame:
    """List every variable, with its tangents in forward mode or its adjoints in reverse mode."""
    names = node_names(tape)
    columns: dict[str, Any] = {
        "expression": _expressions(tape, names, inputs, outputs),
        "value": [node.value for node in tape.nodes],
    }
    if mode == "forward":
        for place, name in enumerate(inputs):
            columns[f"d/d{name}"] = modes.tangents(tape, place)
    elif mode == "reverse":
        for place, name in zip(tape.outputs, outputs, strict=True):
            heading = f"adjoint {name}" if len(outputs) > 1 else "adjoint"
            columns[heading] = modes.adjoints(tape, place)
    return pd.DataFrame(columns).iloc[list(names)].set_axis(pd.Index(names.values(), name="node"))


def _expressions(
    tape: Tape, names: dict[int, str], inputs: Sequence[str], outputs: Sequence[str]
) -> list[str]:
    # An input reads better under its own name, unless that could be taken for a node's.
    if set(inputs).isdisjoint(names.values()):
        names = names | dict(enumerate(inputs))
    expressions = list(inputs)
    for node in tape.nodes[len(inputs) :]:
        operands = zip(node.arguments, node.sources, strict=True)
        expressions.append(
            node.operation.write([value if at is None else names[at] for value, at in operands])
        )
    for place, name in zip(tape.outputs[::-1], outputs[::-1], strict=True):
        expressions[place] = f"{name} = {expressions[place]}"
    return expressions


def difference_table(
    differences: Differences, inputs: Sequence[str], outputs: Sequence[str]
) -> pd.DataFrame:
    """List each difference quotient with the values that it came from."""
    columns = {
        "h": np.tile(differences.steps, len(outputs)),
        "f(x-h)" if differences.scheme == "central" else "f(x)": differences.low.ravel(),
        "f(x+h)": differences.high.ravel(),
        "value": differences.jacobian.ravel(),
    }
    return pd.DataFrame(columns, index=_derivatives(inputs, outputs))


def formula_table(
    formulas: Any, jacobian: np.ndarray, inputs: Sequence[str], outputs: Sequence[str]
) -> pd.DataFrame:
    """List each derivative's formula and value."""
    columns = {"expression": [str(formula) for formula in formulas], "value": jacobian.ravel()}
    return pd.DataFrame(columns, index=_derivatives(inputs, outputs))


def _derivatives(inputs: Sequence[str], outputs: Sequence[str]) -> pd.Index:
    return pd.Index([f"d{f}/d{x}" for f in outputs for x in inputs], name="derivative")
