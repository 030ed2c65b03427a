"""Step rules that look for the smallest perturbation, and so set their own radius."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from feint.attacks.steps import Step
from feint.search.state import Walk
from feint.threats.balls import L0Ball, L2Ball

# In widths of the domain. It keeps a radius finite where there are no bounds.
_FARTHEST = 1e6


def cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


def adam(walk: Walk, gradient: Tensor, count: Tensor | int) -> tuple[Tensor, Tensor]:
    """Adam's mean gradient and its divisor, after `count` steps including this one."""
    memory = walk.memory
    if "mean" not in memory:
        memory.update(mean=torch.zeros_like(gradient), square=torch.zeros_like(gradient))
    mean = memory["mean"].lerp_(gradient, 0.1)
    square = memory["square"].mul_(0.999).addcmul_(gradient, gradient, value=0.001)
    # Both corrections for bias go into the divisor, which saves a pass over the mean.
    first, second = 1 - 0.9**count, (1 - 0.999**count) ** 0.5
    return mean, square.sqrt().add_(1e-8 * second).mul_(first / second)


def least_so_far(walk: Walk) -> Tensor:
    """The size of each lane's smallest success in this run, as a column."""
    if "kept_key" in walk.memory:
        return walk.memory["kept_key"][:, None]
    return torch.full_like(walk.delta[:, :1], torch.inf)


@dataclass(frozen=True)
class Linearised:
    """Jumps to the nearest point past the boundary, taking the loss as linear."""

    def __call__(self, walk: Walk, gradient: Tensor) -> Tensor:
        loss = walk.loss - (gradient * walk.delta).sum(1)
        drop = 1.0001 * loss + 2 * walk.search.judge.tolerance[walk.rows]
        return walk.region.project(walk.region.cheapest(gradient, drop[:, None]))


@dataclass(frozen=True)
class Shrinking:
    """Runs any step rule for a given eps inside a radius that follows the boundary.

    As in FMN, the radius falls after a success and rises after a failure, by a share that
    narrows geometrically from `start` to `end`. It begins at the sample's best distance so
    far, or else at a linear estimate. It grows quickly until the sample has an example, and
    falls ever faster during a streak of successes.
    """

    step: Step
    start: float = 0.1
    end: float = 0.003

    def __call__(self, walk: Walk, gradient: Tensor) -> Tensor:
        region, memory = walk.region, walk.memory
        known, beyond = walk.search.closest[walk.rows, None], walk.beyond()[:, None]
        least = least_so_far(walk).minimum(known)
        if not walk.index:
            memory["largest"] = region.diameter(_FARTHEST)
            memory["streak"] = torch.zeros_like(known)
            radius = known
            if known.isinf().any():
                guess = region.ball.size(Linearised()(walk, gradient))[:, None]
                guess = guess.where(guess > 0, torch.inf)
                guess = guess.minimum(0.1 * region.diameter(1))
                radius = known.where(known.isfinite(), guess)
        else:
            memory["streak"] = streak = (memory["streak"] + 1) * (beyond == memory["beyond"])
            share = self.start * (self.end / self.start) ** walk.progress
            haste = (1.5 ** (streak - 1).clamp(0, 20)).where(beyond, 1)
            factor = 1 + (share * haste).clamp(max=0.6)
            used = region.ball.size(walk.delta)[:, None] + isinstance(region.ball, L0Ball) / 2
            risen = memory["radius"] * factor.where(least.isfinite(), 1.4)
            radius = torch.where(beyond, memory["radius"].minimum(used) / factor, risen)
        memory["beyond"] = beyond
        # Only a smaller example is of use, and a wider ball would lead the run elsewhere. Under
        # L1 that is wanted: a wider ball is how a run comes upon other features.
        p = region.ball.p
        ceiling = (2 if p == 1 else 1.05) * least if p else (least - 1).clamp(min=1)
        memory["radius"] = radius = radius.minimum(memory["largest"]).minimum(ceiling)
        if isinstance(region.ball, L0Ball):
            radius = radius.round().clamp(min=1)
        return self.step(replace(walk, region=region.within(radius)), gradient)


@dataclass(frozen=True)
class DecoupledStep:
    """DDN's step: along the gradient, then rescaled to a radius that moves by `gamma`."""

    radius: float = 1.0
    gamma: float = 0.05

    def __call__(self, walk: Walk, gradient: Tensor) -> Tensor:
        ball = L2Ball()
        radius = walk.memory.get("radius", self.radius)
        radius = radius * torch.where(walk.beyond(), 1 - self.gamma, 1 + self.gamma)[:, None]
        walk.memory["radius"] = radius = radius.clamp(max=_FARTHEST * walk.region.width)
        delta = walk.delta - cosine(1, 0.01, walk.progress) * ball.unit(gradient)
        return walk.region.clip(ball.unit(delta) * radius)


@dataclass(frozen=True)
class MinimumNormStep:
    """FMN's step: along the gradient, then projected onto a radius that moves by `gamma`."""

    size: float = 1.0
    gamma: float = 0.05

    def __call__(self, walk: Walk, gradient: Tensor) -> Tensor:
        region, ball, least = walk.region, walk.region.ball, least_so_far(walk)
        gamma = cosine(self.gamma, self.gamma / 50, walk.progress)
        radius = walk.memory.get("radius", torch.zeros_like(least))
        if isinstance(ball, L0Ball):
            fallen = (radius * (1 - gamma)).floor().minimum(radius - 1).clamp(min=0)
            risen = (radius * (1 + gamma)).floor().maximum(radius + 1)
        else:
            dual = 1 / (1 - 1 / ball.p) if ball.p > 1 else math.inf
            slope = torch.linalg.vector_norm(gradient, dual, 1).clamp(min=1e-30)
            reach = (ball.size(walk.delta) + walk.margin.abs() / slope * (1 + gamma))[:, None]
            fallen, risen = radius * (1 - gamma), reach.where(least.isinf(), radius * (1 + gamma))
        radius = torch.where(walk.beyond()[:, None], fallen.minimum(least), risen)
        if not walk.index:
            walk.memory["largest"] = region.diameter(_FARTHEST)
        walk.memory["radius"] = radius = radius.minimum(walk.memory["largest"])
        length = cosine(self.size, self.size / 100, walk.progress)
        return region.within(radius).project(walk.delta - length * L2Ball().unit(gradient))


@dataclass(frozen=True)
class SigmaZeroStep:
    """sigma-zero's step: Adam on the hinge plus a smooth count, then small entries are zeroed.

    Lengths are shares of the domain's width. With pixels, a pixel's channels are zeroed together.
    """

    size: float = 1.0
    sigma: float = 0.001
    threshold: float = 0.3
    pace: float = 0.01

    def __call__(self, walk: Walk, gradient: Tensor) -> Tensor:
        region, ball, width = walk.region, walk.region.ball, walk.region.width
        assert isinstance(ball, L0Ball)
        beyond, d = walk.beyond()[:, None], walk.delta / width
        count_slope = d.div_(d.square().add_(self.sigma).square_()).mul_(
            2 * self.sigma / d.shape[1]
        )
        total = count_slope.addcmul_(gradient, width * ~beyond)
        mean, divisor = adam(
            walk, total.div_(total.abs().amax(1, True).clamp_(min=1e-30)), walk.index + 1
        )
        size = cosine(self.size, self.size / 10, walk.progress)
        delta = region.clip(torch.addcdiv(walk.delta, mean, divisor, value=-size * width))
        threshold = walk.memory.get("threshold", self.threshold) + self.pace * size * (
            2 * beyond - 1
        )
        walk.memory["threshold"] = threshold = threshold.clamp(0, 1)
        kept = (delta.abs() - threshold * width).sign_().add_(1).clamp_(max=1)
        return delta.mul_(ball.per_feature(ball.per_group(kept).sign()))


@dataclass(frozen=True)
class PrimalDualStep:
    """PDPGD's step under L1: Adam on softplus(margin), then soft thresholding in Adam's metric.

    The threshold is the step over a multiplier c, whose logarithm follows the margin's sign.
    """

    size: float = 0.1
    weight: float = 100.0
    pace: float = 0.1

    def __call__(self, walk: Walk, gradient: Tensor) -> Tensor:
        region, memory = walk.region, walk.memory
        mean, divisor = adam(walk, gradient * walk.loss.sigmoid()[:, None], walk.index + 1)
        rate = divisor.reciprocal_().mul_(self.size * region.width * 0.01**walk.progress)
        level = memory.get("level", torch.full_like(walk.delta[:, :1], math.log(self.weight)))
        pace = self.pace * (1 - 0.9 * walk.progress)
        memory["level"] = (level + torch.where(walk.beyond()[:, None], -pace, pace)).clamp(-14, 14)
        memory["price"] = memory.get("price", (-level).exp()).lerp((-level).exp(), 0.1)
        moved = torch.addcmul(walk.delta, mean, rate, value=-1)
        return region.clip(
            moved.abs().addcmul_(rate, memory["price"], value=-1).clamp_(min=0).copysign_(moved)
        )
