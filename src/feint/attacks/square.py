"""Square (Andriushchenko, Croce, Flammarion and Hein, 2020): random search on scores."""

import math
from bisect import bisect_left
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache

import torch
from torch import Tensor

from feint.attacks.descent import Descent, Recipe
from feint.attacks.gradients import ScoresOnly
from feint.attacks.objectives import Margin
from feint.core import checks
from feint.search.iterate import Best, Iterate, StatefulStep
from feint.threats.balls import L0Ball, LinfBall, noise

_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)


@dataclass(frozen=True)
class Square(Recipe):
    """Redraws a random square of the perturbation, and keeps the change if the margin falls.

    Under Linf it starts from vertical stripes and draws squares at +-eps per channel. Under L2
    it starts from a grid of bumps, and moves one square's share of the budget to another.
    A sample that is no image counts as one row of pixels, so its squares are runs of features.

    Args:
        queries: How many points are tried per sample.
        share: The share of the pixels that the first squares cover. It halves as queries pass.
        early_stop: Drop a sample as soon as it is broken.
    """

    queries: int = 5000
    _: KW_ONLY
    share: float = 0.8
    restarts: int = 1
    early_stop: bool = True

    needs = "scores"

    def recipe(self) -> Descent:
        checks.integer("queries", self.queries)
        checks.positive("share", self.share)
        return Descent(
            Margin(),
            ScoresOnly(),
            Redraw(self.share),
            steps=self.queries,
            start=at_pattern,
            restarts=self.restarts,
            early_stop=self.early_stop,
        )


def _signs(at: Iterate, like: Tensor) -> Tensor:
    return noise(like, at.context.generator).round_().mul_(2).sub_(1)


def at_pattern(at: Iterate) -> Tensor:
    region, layout = at.region, at.context.layout
    if region.ball.is_sparse:
        return _swap(at, torch.zeros_like(region.origin), 1)
    images = layout.images(torch.zeros_like(region.origin))
    if isinstance(region.ball, LinfBall):
        images.copy_(_signs(at, images[:, :, :1]))
        return region.project(layout.rows(images) * region.eps)
    height, width = (max(1, side // 5) for side in images.shape[2:])
    down, across = images.shape[2] // height, images.shape[3] // width
    top, left = (images.shape[2] % height) // 2, (images.shape[3] % width) // 2
    signs = _signs(at, images[:, :, :down, :across])
    grid = torch.kron(signs, _bump(height, width).to(images).contiguous())
    images[:, :, top : top + down * height, left : left + across * width] = grid
    return region.project(region.ball.unit(layout.rows(images)) * region.eps)


def _swap(at: Iterate, delta: Tensor, share: float) -> Tensor:
    """Under L0 and L1: trades a share of the changed features for others, at the domain's ends."""
    region, generator = at.region, at.context.generator
    ball = region.ball if isinstance(region.ball, L0Ball) else L0Ball()
    count = region.eps if ball is region.ball else (1.5 * region.eps / region.width).ceil()
    staying = (count - (share * count).round().clamp(min=1)).clamp(min=0)
    kept = ball.keep(delta, noise(delta, generator) * (delta != 0), staying)
    ends = region.clip(_signs(at, delta) * region.width)
    held = ball.per_feature(ball.per_group(kept.abs()).sign())
    worth = noise(delta, generator) * (ends != 0) + 1e3 * held
    return region.project(ball.keep(ends.lerp(kept, held), worth, count))


@lru_cache(maxsize=64)
def _bump(height: int, width: int) -> Tensor:
    """Two peaks of opposite sign, one above the other, with a length of 1."""

    def peak(rows: int) -> Tensor:
        down, across = (torch.arange(size).sub(size // 2).abs() for size in (rows, width))
        heights = torch.arange(max(rows, width) // 2 + 1, 0, -1).pow(-2.0).cumsum(0).flip(0)
        values = heights[torch.maximum(down[:, None], across)]
        return values / values.norm()

    halves = [peak(height - height // 2)] + ([-peak(height // 2)] if height > 1 else [])
    return torch.cat(halves) / math.sqrt(len(halves))


@dataclass(frozen=True)
class Redraw(StatefulStep[Best]):
    """Square's step. All runs share a square's place, and each draws its own signs.

    Args:
        pace: How many of the paper's queries one step stands for, to fit its schedule into fewer.
    """

    share: float = 0.8
    pace: float = 1.0

    def init(self, at: Iterate, gradient: Tensor) -> Best:
        return Best.none_yet(at.delta)

    def update(self, state: Best, at: Iterate, gradient: Tensor) -> Tensor:
        loss = at.loss.nan_to_num(torch.inf)
        # Ties move too, or a plateau could never be crossed.
        state.take(loss, at.delta, better=loss <= state.key)
        if at.index == at.steps - 1:
            return state.delta
        share = self.share / 2 ** bisect_left(_HALVINGS, at.index * self.pace)
        if at.region.ball.is_sparse:
            return _swap(at, state.delta, share)
        images = at.context.layout.images(state.delta.clone())
        if isinstance(at.region.ball, LinfBall):
            return at.context.layout.rows(_flip(at, images, share))
        return at.region.project(at.context.layout.rows(_move_mass(at, images, share)))


def _square(at: Iterate, share: float, least: int, odd: bool) -> tuple:
    height, width = at.context.layout.size
    side = max(least, round(math.sqrt(share * height * width)))
    side += odd and side % 2 == 0
    if side > height:
        side = max(1, round(share * width))
    rows, columns = min(side, height), min(side, width)
    down, across = torch.rand(2, generator=at.context.host_generator).tolist()
    top, left = int(down * (height - rows + 1)), int(across * (width - columns + 1))
    return (..., slice(top, top + rows), slice(left, left + columns))


def _flip(at: Iterate, images: Tensor, share: float) -> Tensor:
    square = _square(at, share, 1, odd=False)
    low, high = (at.context.layout.images(end)[square] for end in (at.region.low, at.region.high))
    up = noise(images[:, :, :1, :1], at.context.generator) > 0.5
    # A draw that changes nothing would waste its query.
    up ^= (torch.where(up, high, low) == images[square]).flatten(1).all(1)[:, None, None, None]
    images[square] = torch.where(up, high, low)
    return images


def _move_mass(at: Iterate, images: Tensor, share: float) -> Tensor:
    gaining, losing = (_square(at, share, 3, odd=True) for _ in range(2))

    def mass(values: Tensor) -> Tensor:
        return values.square().sum((2, 3), keepdim=True)

    def unit(values: Tensor) -> Tensor:
        return values / mass(values).sqrt().clamp(min=1e-20)

    before, old = mass(images), unit(images[gaining])
    height, width = old.shape[2:]
    upright = height == 1 or torch.rand((), generator=at.context.host_generator) < 0.5
    bump = _bump(width, height).T if upright else _bump(height, width)
    new = bump.to(images, non_blocking=True) * _signs(at, before)
    new = torch.where(mass(new + old) > 1e-6, new + old, new)
    images[gaining] = images[losing] = 0
    unused = (at.region.eps[:, :, None, None] ** 2 - before.sum(1, keepdim=True)) / images.shape[1]
    freed = before - mass(images) + unused.clamp(min=0)
    images[gaining] = unit(new) * freed.clamp(min=0).sqrt()
    return images
