"""sigma-zero: the smallest perturbation under L0."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from feint.attacks.descent import Descent
from feint.attacks.minimal_steps import MinimalRecipe
from feint.attacks.objectives import Margin
from feint.attacks.steps import AdamState, cosine
from feint.search.iterate import Iterate, StatefulStep
from feint.threats.balls import L0Ball


@dataclass(frozen=True)
class SigmaZero(MinimalRecipe):
    """sigma-zero (Cinà and others, 2024).

    Minimises max(margin, 0) + mean(d^2 / (d^2 + sigma)), and zeroes the entries under a
    threshold that rises after a success and falls after a failure.
    """

    steps: int = 1000
    step_size: float = 1.0
    _: KW_ONLY
    sigma: float = 0.001
    threshold: float = 0.3

    norms = ("L0",)

    def recipe(self) -> Descent:
        return self.descent(Margin(), SigmaZeroStep(self.step_size, self.sigma, self.threshold))


@dataclass
class SigmaZeroState:
    adam: AdamState
    threshold: Tensor


@dataclass(frozen=True)
class SigmaZeroStep(StatefulStep[SigmaZeroState]):
    """Lengths are shares of the domain's width. A pixel's channels are zeroed together."""

    size: float = 1.0
    sigma: float = 0.001
    threshold: float = 0.3
    pace: float = 0.01

    def init(self, at: Iterate, gradient: Tensor) -> SigmaZeroState:
        threshold = torch.full_like(at.delta[:, :1], self.threshold)
        return SigmaZeroState(AdamState.at_rest(gradient), threshold)

    def update(self, state: SigmaZeroState, at: Iterate, gradient: Tensor) -> Tensor:
        ball, width, adversarial = at.region.ball, at.region.width, at.is_adversarial()
        assert isinstance(ball, L0Ball)
        d = at.delta / width
        of_count = d.div_(d.square().add_(self.sigma).square_()).mul_(2 * self.sigma / d.shape[1])
        total = of_count.addcmul_(gradient, width * ~adversarial)
        total = total.div_(total.abs().amax(1, True).clamp_(min=1e-30))
        mean, divisor = state.adam.update(total, at.index + 1)
        size = cosine(self.size, self.size / 10, at.progress)
        delta = at.region.clip(torch.addcdiv(at.delta, mean, divisor, value=-size * width))
        state.threshold = (state.threshold + self.pace * size * (2 * adversarial - 1)).clamp(0, 1)
        kept = (delta.abs() - state.threshold * width).sign_().add_(1).clamp_(max=1)
        return delta.mul_(ball.per_feature(ball.per_group(kept).sign()))
