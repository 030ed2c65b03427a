"""Reverse mode: adjoints df/dv flow back along the tape, one output per pass."""

import numpy as np

from feint.autodiff.tape import Tape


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


def jacobian(tape: Tape) -> np.ndarray:
    """Return the Jacobian, a row per pass."""
    return np.array([adjoints(tape, seed)[: len(tape.inputs)] for seed in tape.outputs])
