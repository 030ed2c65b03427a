"""Step rules. One maps (iterate, gradient) to the next perturbations, inside the region."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.core import checks
from feint.search.iterate import Iterate, StatefulStep, Step
from feint.threats.balls import L1Ball, LinfBall
from feint.threats.region import Region


def cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


@dataclass
class AdamState:
    """The running means of a gradient and of its square (Kingma and Ba, 2015)."""

    mean: Tensor
    square: Tensor

    @classmethod
    def at_rest(cls, like: Tensor) -> "AdamState":
        return cls(torch.zeros_like(like), torch.zeros_like(like))

    def update(self, gradient: Tensor, count: Tensor | int) -> tuple[Tensor, Tensor]:
        """The mean gradient and its divisor, after `count` steps including this one."""
        self.mean.lerp_(gradient, 0.1)
        self.square.mul_(0.999).addcmul_(gradient, gradient, value=0.001)
        # Both corrections for bias go into the divisor, which saves a pass over the mean.
        first, second = 1 - 0.9**count, (1 - 0.999**count) ** 0.5
        return self.mean, self.square.sqrt().add_(1e-8 * second).mul_(first / second)


def downhill(at: Iterate, start: Tensor, gradient: Tensor, length: Tensor) -> Tensor:
    """A steepest step in the threat's norm, projected."""
    direction = at.region.ball.unit(gradient)
    return at.region.project(torch.addcmul(start, direction, length, value=-1))


@dataclass(frozen=True)
class Steepest:
    """A step of constant size: the gradient's sign under Linf, and its direction under L2.

    Args:
        size: The size in the data's units. `None` takes `share` of eps.
    """

    size: float | None = None
    share: float = 0.25

    def __post_init__(self) -> None:
        checks.positive("The step size", self.share if self.size is None else self.size)

    def __call__(self, at: Iterate, gradient: Tensor) -> Tensor:
        eps = at.region.eps
        length = self.share * eps if self.size is None else torch.full_like(eps, self.size)
        return downhill(at, at.delta, gradient, length)


@dataclass
class MomentumState:
    velocity: Tensor


@dataclass(frozen=True)
class Momentum(StatefulStep[MomentumState]):
    """Feeds another step rule s = decay * s + g / |g|_1 (Dong and others, 2018)."""

    step: Step
    decay: float = 1.0

    def __post_init__(self) -> None:
        checks.positive("decay", self.decay, or_zero=True)

    def init(self, at: Iterate, gradient: Tensor) -> MomentumState:
        return MomentumState(torch.zeros_like(gradient))

    def update(self, state: MomentumState, at: Iterate, gradient: Tensor) -> Tensor:
        state.velocity = L1Ball().unit(gradient).add_(state.velocity, alpha=self.decay)
        return self.step(at, state.velocity)


@dataclass(frozen=True)
class Annealed:
    """Steps that fall from `start` times eps to 0, as (1 - progress) ** power."""

    start: float = 1.7
    power: float = 1.0

    def __call__(self, at: Iterate, gradient: Tensor) -> Tensor:
        region = at.region
        if not isinstance(region.ball, LinfBall):
            gradient = unblocked(at, gradient)
        length = region.eps * (self.start * (1 - at.progress) ** self.power)
        return downhill(at, at.delta, gradient, length)


@dataclass(frozen=True)
class Filled:
    """Another step rule, whose last step is followed by a stretch to the edge of the ball."""

    step: Step

    def __call__(self, at: Iterate, gradient: Tensor) -> Tensor:
        delta = self.step(at, gradient)
        return delta if at.index + 1 < at.steps else stretched(at.region, delta)


def stretched(region: Region, delta: Tensor) -> Tensor:
    """Perturbations scaled up until they use the whole budget, as far as the domain lets them."""
    if region.ball.counts:
        return delta
    # Under Linf, a feature that has gone a quarter of the way goes all of it.
    overshoot = {math.inf: 4, 2: 2}.get(region.ball.p, 1)
    size = region.ball.size(delta)[:, None].clamp(min=1e-20)
    return region.project(delta * (overshoot * region.eps / size))


def per_feature(region: Region, size: Tensor | float) -> Tensor | float:
    """How far each feature moves in an even perturbation of this size."""
    return size / region.origin.shape[1] ** (1 / max(1, region.ball.p))


def unblocked(at: Iterate, gradient: Tensor) -> Tensor:
    """The gradient without the entries that push against the box and would waste the step."""
    below, above = (at.delta - at.region.low).sign_(), (at.delta - at.region.high).sign_()
    return gradient.clamp(min=0).mul_(below).sub_(gradient.clamp(max=0).mul_(above))
