"""DDN: the smallest perturbation under L2."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from feint.attacks.descent import Descent
from feint.attacks.minimal_steps import FARTHEST, MinimalRecipe
from feint.attacks.objectives import LogOdds
from feint.attacks.steps import cosine
from feint.search.iterate import Iterate, StatefulStep
from feint.threats.balls import L2Ball


@dataclass(frozen=True)
class DDN(MinimalRecipe):
    """Decoupled direction and norm (Rony and others, 2019).

    d += a g / |g|, with a on a cosine from 1 to 0.01. Then d is rescaled to a radius that is
    multiplied by 1 - gamma after a success, and by 1 + gamma after a failure.
    """

    steps: int = 100
    _: KW_ONLY
    radius: float = 1.0
    gamma: float = 0.05

    norms = ("L2",)

    def recipe(self) -> Descent:
        return self.descent(LogOdds(), DecoupledStep(self.radius, self.gamma))


@dataclass
class DDNState:
    radius: Tensor


@dataclass(frozen=True)
class DecoupledStep(StatefulStep[DDNState]):
    radius: float
    gamma: float

    def init(self, at: Iterate, gradient: Tensor) -> DDNState:
        return DDNState(torch.full_like(at.delta[:, :1], self.radius))

    def update(self, state: DDNState, at: Iterate, gradient: Tensor) -> Tensor:
        factor = torch.where(at.is_adversarial(), 1 - self.gamma, 1 + self.gamma)
        state.radius = (state.radius * factor).clamp(max=FARTHEST * at.region.width)
        delta = at.delta - cosine(1, 0.01, at.progress) * L2Ball().unit(gradient)
        return at.region.clip(L2Ball().unit(delta) * state.radius)
