"""Step rules. One maps (walk, gradient) to the next perturbations, inside the region."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from feint.core import checks
from feint.search.state import Walk
from feint.threats.balls import L1Ball, LinfBall
from feint.threats.region import Region

Step = Callable[[Walk, Tensor], Tensor]


def _downhill(walk: Walk, start: Tensor, gradient: Tensor, length: Tensor) -> Tensor:
    """A steepest step in the threat's norm, projected."""
    direction = walk.region.ball.unit(gradient)
    return walk.region.project(torch.addcmul(start, direction, length, value=-1))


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

    def __call__(self, walk: Walk, gradient: Tensor) -> Tensor:
        eps = walk.region.eps
        length = self.share * eps if self.size is None else torch.full_like(eps, self.size)
        return _downhill(walk, walk.delta, gradient, length)


@dataclass(frozen=True)
class Momentum:
    """Feeds another step rule s = decay * s + g / |g|_1 (Dong and others, 2018)."""

    step: Step
    decay: float = 1.0

    def __post_init__(self) -> None:
        checks.positive("decay", self.decay, or_zero=True)

    def __call__(self, walk: Walk, gradient: Tensor) -> Tensor:
        velocity = L1Ball().unit(gradient)
        if walk.index:
            velocity.add_(walk.memory["velocity"], alpha=self.decay)
        walk.memory["velocity"] = velocity
        return self.step(walk, velocity)


@dataclass(frozen=True)
class Annealed:
    """Steps that fall from `start` times eps to 0, as (1 - progress) ** power."""

    start: float = 1.7
    power: float = 1.0

    def __call__(self, walk: Walk, gradient: Tensor) -> Tensor:
        region = walk.region
        if not isinstance(region.ball, LinfBall):
            gradient = unblocked(walk, gradient)
        length = region.eps * (self.start * (1 - walk.progress) ** self.power)
        return _downhill(walk, walk.delta, gradient, length)


@dataclass(frozen=True)
class Filled:
    """Another step rule, whose last step is followed by a stretch to the edge of the ball."""

    step: Step

    def __call__(self, walk: Walk, gradient: Tensor) -> Tensor:
        delta = self.step(walk, gradient)
        return delta if walk.index + 1 < walk.steps else stretched(walk.region, delta)


def stretched(region: Region, delta: Tensor) -> Tensor:
    """Perturbations scaled up until they use the whole budget, as far as the domain lets them."""
    if not region.ball.p:
        return delta
    # Under Linf, a feature that has gone a quarter of the way goes all of it.
    overshoot = {math.inf: 4, 2: 2}.get(region.ball.p, 1)
    size = region.ball.size(delta)[:, None].clamp(min=1e-20)
    return region.project(delta * (overshoot * region.eps / size))


def per_feature(region: Region, size: Tensor | float) -> Tensor | float:
    """How far each feature moves in an even perturbation of this size."""
    return size / region.origin.shape[1] ** (1 / max(1, region.ball.p))


def unblocked(walk: Walk, gradient: Tensor) -> Tensor:
    """The gradient without the entries that push against the box and would waste the step."""
    below, above = (walk.delta - walk.region.low).sign_(), (walk.delta - walk.region.high).sign_()
    return gradient.clamp(min=0).mul_(below).sub_(gradient.clamp(max=0).mul_(above))


@dataclass(frozen=True)
class Adaptive:
    """APGD's step (Croce and Hein, 2020).

    From a size of 2 eps: z = P(x + a step), and x' = P(x + 0.75 (z - x) + 0.25 (x - x_before)).
    At each checkpoint, a lane that has stalled halves its size and returns to its best point.
    """

    def __call__(self, walk: Walk, gradient: Tensor) -> Tensor:
        memory, delta, loss = walk.memory, walk.delta, walk.loss[:, None]
        if not walk.index:
            memory.update(size=2 * walk.region.eps, before=delta, last_loss=loss)
            memory.update(best=delta, best_gradient=gradient, best_loss=loss, checked_loss=loss)
            memory.update(
                falls=torch.zeros_like(loss), halved=torch.zeros_like(loss, dtype=torch.bool)
            )
        memory["falls"] = memory["falls"] + (loss < memory["last_loss"])
        memory["last_loss"] = loss
        better = loss < memory["best_loss"]
        for name, value in (("best", delta), ("best_gradient", gradient), ("best_loss", loss)):
            memory[name] = torch.where(better, value, memory[name])

        if interval := checkpoints(walk.steps).get(walk.index):
            stuck = ~memory["halved"] & (memory["best_loss"] >= memory["checked_loss"])
            halve = stuck | (memory["falls"] <= 0.75 * interval)
            memory.update(
                halved=halve, checked_loss=memory["best_loss"], falls=torch.zeros_like(loss)
            )
            memory["size"] = torch.where(halve, memory["size"] / 2, memory["size"])
            delta = torch.where(halve, memory["best"], delta)
            gradient = torch.where(halve, memory["best_gradient"], gradient)

        z = _downhill(walk, delta, gradient, memory["size"])
        if walk.index:
            z = walk.region.project(delta.lerp(z, 0.75).add_(delta - memory["before"], alpha=0.25))
        memory["before"] = delta
        return z


@cache
def checkpoints(steps: int) -> dict[int, int]:
    """APGD's checkpoints, each with the length of the interval that it ends.

    >>> list(checkpoints(100))
    [22, 41, 57, 70, 80, 87, 93, 99]
    """
    intervals, previous, percent, width = {}, 0, 22, 22
    while (step := -(-percent * steps // 100)) < steps:
        if step > previous:
            intervals[step], previous = step - previous, step
        width = max(width - 3, 6)
        percent += width
    return intervals
