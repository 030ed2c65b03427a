"""FMN: the smallest perturbation under any norm."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from feint.attacks.descent import Descent
from feint.attacks.minimal_steps import FARTHEST, MinimalRecipe
from feint.attacks.objectives import Margin
from feint.attacks.steps import cosine
from feint.search.iterate import Iterate, StatefulStep
from feint.threats.balls import L2Ball


@dataclass(frozen=True)
class FMN(MinimalRecipe):
    """The fast minimum-norm attack (Pintor, Roli, Brendel and Biggio, 2021).

    DDN on the margin, with a projection for the rescaling and gamma on a cosine. Before the
    first success the radius is |d| + |margin| / |g|, in the dual norm; here that second term
    is 1 + gamma times as long, so that it crosses a flat boundary and does not only approach it.
    """

    steps: int = 100
    step_size: float = 1.0
    _: KW_ONLY
    gamma: float = 0.05

    norms = ("Linf", "L2", "L1", "L0")

    def recipe(self) -> Descent:
        return self.descent(Margin(), MinimumNormStep(self.step_size, self.gamma))


@dataclass
class FMNState:
    radius: Tensor
    largest: Tensor


@dataclass(frozen=True)
class MinimumNormStep(StatefulStep[FMNState]):
    size: float
    gamma: float

    def init(self, at: Iterate, gradient: Tensor) -> FMNState:
        return FMNState(torch.zeros_like(at.delta[:, :1]), at.region.diameter(FARTHEST))

    def update(self, state: FMNState, at: Iterate, gradient: Tensor) -> Tensor:
        ball, radius, least = at.region.ball, state.radius, at.least_size
        gamma = cosine(self.gamma, self.gamma / 50, at.progress)
        if ball.counts:
            fallen = (radius * (1 - gamma)).floor().minimum(radius - 1).clamp(min=0)
            risen = (radius * (1 + gamma)).floor().maximum(radius + 1)
        else:
            steepness = torch.linalg.vector_norm(gradient, ball.dual, 1).clamp(min=1e-30)
            reach = ball.size(at.delta) + at.margin.abs() / steepness * (1 + gamma)
            fallen = radius * (1 - gamma)
            risen = reach[:, None].where(least.isinf(), radius * (1 + gamma))
        radius = torch.where(at.is_adversarial(), fallen.minimum(least), risen)
        state.radius = radius.minimum(state.largest)
        length = cosine(self.size, self.size / 100, at.progress)
        return at.region.within(state.radius).project(at.delta - length * L2Ball().unit(gradient))
