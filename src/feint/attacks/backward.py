"""Gradient parts that change the backward pass under another part, and leave the logits alone."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any

from torch import Tensor

from feint.attacks.gradients import Estimate, Gradient
from feint.attacks.objectives import Objective
from feint.attacks.views import Wrapper
from feint.core import checks
from feint.errors import FeintWarning
from feint.models.backward.autograd_graph import favour_skips
from feint.models.backward.linbp import LinearActivations
from feint.models.backward.smoothing import OnActivations, SmoothInProportion
from feint.models.base import Loss, Modes
from feint.search.goal import Goal
from feint.search.state import Walk

NO_ACTIVATIONS = (
    "{method} found no activations to act on between the model's input and its logits, so it "
    "used the ordinary gradient."
)


def under_mode(
    mode: Callable[[], OnActivations],
    gradient: Gradient,
    walk: Walk,
    objective: Objective,
    delta: Tensor,
    *,
    name: str | None = None,
) -> Estimate:
    """`gradient`, taken under `mode`. With a method's `name`, it says if the mode did nothing."""
    made: list[OnActivations] = []
    concluded = 0

    def make() -> OnActivations:
        made.append(mode())
        return made[-1]

    def differentiate(
        rows: Tensor, points: Tensor, loss: Loss, modes: Modes, **options: Any
    ) -> Any:
        def then_loss(logits: Tensor, place: slice) -> Tensor:
            nonlocal concluded
            if concluded < len(made):
                made[-1].conclude(logits)
                concluded = len(made)
            return loss(logits, place)

        # The last mode sees each call first. LinBP's must, to find nodes that the others make.
        modes = [*modes, make] if isinstance(mode(), LinearActivations) else [make, *modes]
        return walk.search.differentiate(rows, points, then_loss, modes, **options)

    search = copy.copy(walk.search)
    search.differentiate = differentiate  # type: ignore[assignment]
    estimate = gradient(replace(walk, search=search), objective, delta)
    finding = NO_ACTIVATIONS.format(method=name)
    if name and not any(mode.acted for mode in made) and finding not in search.findings:
        search.findings.append(finding)
        warnings.warn(finding, FeintWarning, stacklevel=2)
    return estimate


@dataclass(frozen=True)
class Softened(Wrapper):
    """Smooths each activation's slope over `share` of the spread of that layer's values.

    Unlike `SmoothBackprop`'s one width, that suits a network whatever the scale of its layers.
    """

    share: float = 0.35

    def __post_init__(self) -> None:
        checks.positive("share", self.share)

    def __call__(self, walk: Walk, objective: Objective, delta: Tensor) -> Estimate:
        def mode() -> SmoothInProportion:
            return SmoothInProportion(repeat(self.share))

        return under_mode(mode, self.gradient, walk, objective, delta)


@dataclass(frozen=True)
class Skipping(Wrapper):
    """Multiplies the gradient of each residual branch by `factor` (SGM; Wu and others, 2020)."""

    factor: float = 0.65

    def __post_init__(self) -> None:
        checks.share("factor", self.factor)

    def __call__(self, walk: Walk, objective: Objective, delta: Tensor) -> Estimate:
        def damped(logits: Tensor, goal: Goal) -> Tensor:
            favour_skips(logits, self.factor)
            return objective(logits, goal)

        return self.gradient(walk, damped, delta)
