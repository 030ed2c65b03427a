"""PDPGD: the smallest perturbation under L1."""

import math
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from feint.attacks.descent import Descent
from feint.attacks.minimal_steps import MinimalRecipe
from feint.attacks.objectives import Margin
from feint.attacks.steps import AdamState
from feint.search.iterate import Iterate, StatefulStep


@dataclass(frozen=True)
class PDPGD(MinimalRecipe):
    """Primal-dual proximal gradient descent (Matyasko and Chau, 2021), under L1.

    Minimises |d| + c softplus(margin). c starts at `weight`, and its logarithm rises after a
    failure and falls after a success. L1's proximal step in Adam's metric has a closed form,
    which is used in place of the paper's inner iterations.
    """

    steps: int = 500
    step_size: float = 0.1
    _: KW_ONLY
    weight: float = 100.0

    norms = ("L1",)

    def recipe(self) -> Descent:
        return self.descent(Margin(), PrimalDualStep(self.step_size, self.weight))


@dataclass
class PrimalDualState:
    """`level` is the logarithm of c, and `price` a running mean of 1 / c."""

    adam: AdamState
    level: Tensor
    price: Tensor


@dataclass(frozen=True)
class PrimalDualStep(StatefulStep[PrimalDualState]):
    """Adam on softplus(margin), then soft thresholding in Adam's metric, by the step over c."""

    size: float
    weight: float
    pace: float = 0.1

    def init(self, at: Iterate, gradient: Tensor) -> PrimalDualState:
        level = torch.full_like(at.delta[:, :1], math.log(self.weight))
        return PrimalDualState(AdamState.at_rest(gradient), level, (-level).exp())

    def update(self, state: PrimalDualState, at: Iterate, gradient: Tensor) -> Tensor:
        mean, divisor = state.adam.update(gradient * at.loss.sigmoid()[:, None], at.index + 1)
        rate = divisor.reciprocal_().mul_(self.size * at.region.width * 0.01**at.progress)
        state.price = state.price.lerp((-state.level).exp(), 0.1)
        pace = self.pace * (1 - 0.9 * at.progress)
        state.level = (state.level + torch.where(at.is_adversarial(), -pace, pace)).clamp(-14, 14)
        moved = torch.addcmul(at.delta, mean, rate, value=-1)
        shrunk = moved.abs().addcmul_(rate, state.price, value=-1).clamp_(min=0)
        return at.region.clip(shrunk.copysign_(moved))
