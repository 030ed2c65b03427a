"""The one fallback for gradients: the model's own, else straight through what cuts it."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from feint.core.findings import Finding
from feint.models.backward.bpda import BPDA
from feint.models.base import Modes
from feint.models.batching import is_out_of_memory

STRAIGHT_THROUGH = Finding(
    "straight_through",
    "Gradients are masked: a step inside the model, such as rounding, detach, no_grad, NumPy or "
    "a root at 0, cuts them. Feint passed the gradient straight through that step.",
)


@dataclass(frozen=True)
class GradientTrial:
    """One way to a model's gradient, and what it gave for some samples."""

    straight_through: bool
    gradient: Tensor

    @property
    def modes(self) -> Modes:
        return (BPDA,) if self.straight_through else ()

    @property
    def alive(self) -> int:
        """How many of the samples got a gradient that is not 0."""
        return int(self.gradient.any(1).sum())


def try_gradients(
    gradient_under: Callable[[Modes], Tensor], *, may_be_cut: bool = True, compare: bool = False
) -> tuple[list[GradientTrial], Exception | None]:
    """The ways that ran, the liveliest first, and the error of the first that did not.

    Args:
        gradient_under: The gradient at a few samples, under the given function modes.
        may_be_cut: False for a model that Feint wrote itself.
        compare: Try BPDA even if the model's own gradient is alive, and keep both if they differ.
    """
    trials: list[GradientTrial] = []
    failure = None
    for straight_through in (False, True) if may_be_cut else (False,):
        if trials and trials[0].alive and not compare:
            break
        try:
            gradient = gradient_under((BPDA,) if straight_through else ())
        except Exception as error:  # A function written for NumPy fails on tensors in any way.
            if is_out_of_memory(error):
                raise
            logging.getLogger("feint").debug("The model gave no gradient.", exc_info=error)
            failure = failure or error
            continue
        if not (trials and _alike(trials[0].gradient, gradient)):
            trials.append(GradientTrial(straight_through, gradient))
    return sorted(trials, key=lambda trial: -trial.alive), failure


def _alike(a: Tensor, b: Tensor) -> bool:
    return bool(((a - b).abs().amax(1) <= 0.01 * b.abs().amax(1)).all())
