"""The attack that `transfer.craft` runs by default."""

from dataclasses import dataclass

from torch import Tensor

from feint.attacks.descent import Descent
from feint.attacks.gradients import Backprop
from feint.attacks.objectives import LogOdds
from feint.attacks.sparse_steps import Accumulated, Sharp
from feint.attacks.steps import Filled, Momentum, Steepest
from feint.attacks.transforms import Warp
from feint.attacks.wrappers import Blurred, Partway, Skipping, Softened, Transformed
from feint.core import checks
from feint.search.iterate import Gradient, Step
from feint.search.search import Method, Search

_SMALL_SIDE, _PHOTO_SIDE = 24, 96


@dataclass(frozen=True)
class Transfer(Method):
    """Spends each gradient on a step of its own, through a fresh view of a softened surrogate.

    Activations are smoothed and residual branches damped in the backward pass. Pictures are
    warped at random, and photos are also mirrored and their gradient blurred. Large steps with
    momentum follow, and the last is stretched to the edge of the ball. It never stops early.

    Args:
        steps: The gradients per sample.
    """

    steps: int = 50

    norms = ("Linf", "L2", "L1", "L0")

    def __post_init__(self) -> None:
        checks.integer("steps", self.steps)

    def run(self, search: Search) -> Tensor:
        return self.recipe_for(search).run(search)

    def recipe_for(self, search: Search) -> Descent:
        gradient, step = self._gradient(search), Filled(self._step(search.region.ball.p))
        return Descent(
            LogOdds(), gradient, step, steps=self.steps, early_stop=False, label=self.name
        )

    def _gradient(self, search: Search) -> Gradient:
        layout, targeted = search.layout, search.goal.target is not None
        gradient: Gradient = Skipping(Softened(Backprop()))
        if not layout.holds_pictures(search.region.origin):
            return gradient
        if min(layout.size) < _PHOTO_SIDE:
            # In a tiny picture each pixel is a feature of its own, and resampling smears it.
            strength = min(1, min(layout.size) / _SMALL_SIDE)
            warp = Warp(0.1 * strength, 10 * strength, 0.05 * strength)
            return Transformed(gradient, warp, probability=0.9)
        gradient = Blurred(Transformed(gradient, Warp(mirror=True)), 0.65)
        # A target has to be reached at the far end, so that is where its gradient is taken.
        return gradient if targeted else Partway(gradient, 0.6)

    def _step(self, p: float) -> Step:
        if p == 0:
            return Accumulated(2, 0.1)
        if p == 1:
            return Momentum(Sharp(), 0.8)
        return Momentum(Steepest(share=max(0.3, 1 / self.steps)), 0.85)
