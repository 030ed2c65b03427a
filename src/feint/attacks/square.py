"""Square (Andriushchenko, Croce, Flammarion and Hein, 2020): random search on scores."""

import math
from bisect import bisect_left
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache

import torch
from torch import Tensor

from feint.attacks.descent import Descent
from feint.attacks.fixed_budget import Recipe
from feint.attacks.gradients import ScoresOnly
from feint.attacks.objectives import Margin
from feint.core import checks
from feint.search.search import Search
from feint.search.state import Walk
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
            label=self.name,
        )


def _as_images(search: Search, flat: Tensor) -> Tensor:
    """A view shaped (lanes, channels, height, width)."""
    shape, axis = search.shape or (1,), search.channel_axis
    if axis is None or len(shape) == 1:
        if len(shape) == 3:
            return flat.view(-1, *shape)
        return flat.view(len(flat), 1, -1, shape[-1])
    if axis == len(shape) - 1:
        return flat.view(len(flat), -1, shape[-2], shape[-1]).permute(0, 3, 1, 2)
    return flat.view(len(flat), math.prod(shape[: axis + 1]), -1, shape[-1])


def _signs(search: Search, like: Tensor) -> Tensor:
    return noise(like, search.generator).round_().mul_(2).sub_(1)


def at_pattern(walk: Walk) -> Tensor:
    delta = torch.zeros_like(walk.region.origin)
    images = _as_images(walk.search, delta)
    if walk.region.ball.p < 2:
        return _swap(walk, delta, 1)
    if isinstance(walk.region.ball, LinfBall):
        images.copy_(_signs(walk.search, images[:, :, :1]))
        return walk.region.project(delta * walk.region.eps)
    height, width = (max(1, side // 5) for side in images.shape[2:])
    down, across = images.shape[2] // height, images.shape[3] // width
    top, left = (images.shape[2] % height) // 2, (images.shape[3] % width) // 2
    signs = _signs(walk.search, images[:, :, :down, :across])
    grid = torch.kron(signs, _bump(height, width).to(delta).contiguous())
    images[:, :, top : top + down * height, left : left + across * width] = grid
    return walk.region.project(walk.region.ball.unit(delta) * walk.region.eps)


def _swap(walk: Walk, delta: Tensor, share: float) -> Tensor:
    """Under L0 and L1: trades a share of the changed features for others, at the domain's ends."""
    region, generator = walk.region, walk.search.generator
    ball = region.ball if isinstance(region.ball, L0Ball) else L0Ball()
    count = region.eps if ball is region.ball else (1.5 * region.eps / region.width).ceil()
    staying = (count - (share * count).round().clamp(min=1)).clamp(min=0)
    kept = ball.keep(delta, noise(delta, generator) * (delta != 0), staying)
    ends = region.clip(_signs(walk.search, delta) * region.width)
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
class Redraw:
    """Square's step. All lanes share a square's place, and each draws its own signs.

    Args:
        pace: How many of the paper's queries one step stands for, to fit its schedule into fewer.
    """

    share: float = 0.8
    pace: float = 1.0

    def __call__(self, walk: Walk, _: Tensor) -> Tensor:
        memory, loss = walk.memory, walk.loss.nan_to_num(torch.inf)
        if not walk.index:
            memory.update(best=walk.delta.clone(), best_loss=loss.clone())
        # Ties move too, or a plateau could never be crossed.
        better = (loss <= memory["best_loss"]).nonzero()[:, 0]
        memory["best"][better], memory["best_loss"][better] = walk.delta[better], loss[better]
        delta = memory["best"].clone()
        if walk.index == walk.steps - 1:
            return delta
        share = self.share / 2 ** bisect_left(_HALVINGS, walk.index * self.pace)
        if walk.region.ball.p < 2:
            return _swap(walk, delta, share)
        redraw = self._flip if isinstance(walk.region.ball, LinfBall) else self._move_mass
        return redraw(walk, delta, share)

    @staticmethod
    def _square(search: Search, images: Tensor, share: float, least: int, odd: bool) -> tuple:
        height, width = images.shape[2:]
        side = max(least, round(math.sqrt(share * height * width)))
        side += odd and side % 2 == 0
        if side > height:
            side = max(1, round(share * width))
        rows, columns = min(side, height), min(side, width)
        draws = torch.rand(2, generator=search.generator, device=images.device).tolist()
        top, left = int(draws[0] * (height - rows + 1)), int(draws[1] * (width - columns + 1))
        return (..., slice(top, top + rows), slice(left, left + columns))

    def _flip(self, walk: Walk, delta: Tensor, share: float) -> Tensor:
        search = walk.search
        images = _as_images(search, delta)
        square = self._square(search, images, share, 1, odd=False)
        low, high = (_as_images(search, end)[square] for end in (walk.region.low, walk.region.high))
        up = _signs(search, images[:, :, :1, :1]) > 0
        # A draw that changes nothing would waste its query.
        up ^= (torch.where(up, high, low) == images[square]).flatten(1).all(1)[:, None, None, None]
        images[square] = torch.where(up, high, low)
        return delta

    def _move_mass(self, walk: Walk, delta: Tensor, share: float) -> Tensor:
        search, eps = walk.search, walk.region.eps
        images = _as_images(search, delta)
        gaining, losing = (self._square(search, images, share, 3, odd=True) for _ in range(2))

        def mass(values: Tensor) -> Tensor:
            return values.square().sum((2, 3), keepdim=True)

        def unit(values: Tensor) -> Tensor:
            return values / mass(values).sqrt().clamp(min=1e-20)

        before, old = mass(images), unit(images[gaining])
        height, width = old.shape[2:]
        upright = height == 1 or float(noise(eps[:1], search.generator)) < 0.5
        bump = (_bump(width, height).T if upright else _bump(height, width)).to(delta)
        new = bump * _signs(search, before)
        new = torch.where(mass(new + old) > 1e-6, new + old, new)
        images[gaining] = images[losing] = 0
        unused = (eps[:, :, None, None] ** 2 - before.sum(1, keepdim=True)) / images.shape[1]
        images[gaining] = (
            unit(new) * (before - mass(images) + unused.clamp(min=0)).clamp(min=0).sqrt()
        )
        return walk.region.project(delta)
