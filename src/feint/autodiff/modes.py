"""The two modes of automatic differentiation.

Forward: dual numbers carry a tangent dv/dx beside each value, one input per pass.
Reverse: adjoints df/dv flow back along the tape, one output per pass.
"""

from typing import NamedTuple

import numpy as np

from feint.autodiff.tape import Node, Tape


class Dual(NamedTuple):
    """The number `value + tangent * e`, where e^2 = 0. A constant has no tangent."""

    value: float
    tangent: float = 0.0


def _step(node: Node, operands: list[Dual]) -> Dual:
    """f(a + a'e, b + b'e) = f(a, b) + (a' df/da + b' df/db) e."""
    values = [operand.value for operand in operands]
    tangent = 0.0
    for position, operand in enumerate(operands):
        if operand.tangent:
            tangent += operand.tangent * node.operation.slope(position, values)
    return Dual(node.operation.function(*values), tangent)


def tangents(tape: Tape, seed: int) -> list[float]:
    """Return the derivative of every node in the input at place `seed`."""
    inputs = [Dual(tape.nodes[place].value, float(place == seed)) for place in tape.inputs]
    return [dual.tangent for dual in tape.replay(inputs, Dual, _step)]


def forward_jacobian(tape: Tape) -> np.ndarray:
    """Return the Jacobian, a column per pass."""
    passes = (tangents(tape, seed) for seed in tape.inputs)
    return np.column_stack([[found[place] for place in tape.outputs] for found in passes])


def adjoints(tape: Tape, seed: int) -> list[float]:
    """Return the derivative of the node at place `seed` in every node."""
    adjoint = [0.0] * len(tape.nodes)
    adjoint[seed] = 1.0
    for place in range(seed, -1, -1):
        if adjoint[place]:
            for parent, slope in tape.nodes[place].slopes():
                # A variable that is used several times gets a share from each use.
                adjoint[parent] += adjoint[place] * slope
    return adjoint


def reverse_jacobian(tape: Tape) -> np.ndarray:
    """Return the Jacobian, a row per pass."""
    return np.array([adjoints(tape, seed)[: len(tape.inputs)] for seed in tape.outputs])
