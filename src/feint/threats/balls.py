"""The geometry of each norm.

Perturbations are rows of a matrix. `low <= 0 <= high` bound each entry and may be infinite.
A radius is a column with one entry per row.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Generator, Tensor
from torch.nn import functional

from feint.core.arrays import Data, as_tensor, like
from feint.errors import InputError

_SOLVER_ROUNDS = 60


def norm(delta: Any, p: float) -> Data:
    """The p-norm of each sample, for p >= 1, infinity or 0. A flat vector is one sample.

    >>> [float(norm([1, 2, 3, -4], p)) for p in (0, 1, math.inf)]
    [4.0, 10.0, 4.0]
    >>> norm([[3, 4], [0, 1]], 2)
    array([5., 1.])
    """
    if not (p == 0 or p >= 1):
        raise InputError(f"p must be 0, at least 1 or infinity, not {p}.")
    values = delta if isinstance(delta, Tensor) else as_tensor(delta)
    if not values.is_floating_point():
        values = values.float() if values.is_mps else values.double()
    values = values.flatten(1) if values.ndim > 1 else values.flatten()
    # High powers overflow unless the largest entry is 1.
    scale = 1.0 if p in (0, 1, math.inf) else _peak(values).detach()
    sizes = torch.linalg.vector_norm(values / scale, p, -1, keepdim=True) * scale
    sizes = like(delta, sizes.squeeze(-1))
    return sizes if isinstance(delta, Tensor) else sizes[()]


def _peak(values: Tensor) -> Tensor:
    return values.abs().amax(-1, keepdim=True).clamp(min=torch.finfo(values.dtype).tiny)


def peak_of_one(values: Tensor) -> Tensor:
    """Each row scaled so that its largest magnitude is 1. A row of zeros stays one."""
    return values / _peak(values)


def _total(values: Tensor) -> Tensor:
    return values.sum(1, keepdim=True)


def _fill(rates: Tensor, caps: Tensor, goal: Tensor) -> Tensor:
    """The s at which the sum of min(s * rates, caps) reaches `goal`, or all caps are met.

    The sum is concave and piecewise linear, so Newton's method from 0 never overshoots.
    """
    if not rates.is_cpu:
        return _fill_by_sorting(rates, caps, goal)
    tiny = torch.finfo(rates.dtype).tiny
    tolerance = (1e-5 if rates.dtype == torch.float32 else 1e-12) * goal
    slope, missing, scale = _total(rates * caps.sign()), goal, torch.zeros_like(goal)
    for _ in range(_SOLVER_ROUNDS):
        unsolved = (missing > tolerance) & (slope > 0)
        if not unsolved.any():
            break
        scale = scale.where(~unsolved, scale + missing / slope.clamp(min=tiny)).clamp_(max=1e30)
        filled = (rates * scale).clamp_(max=caps)
        missing = goal - _total(filled)
        slope = _total(filled.sub_(caps).sign_().mul_(rates)).neg_()
    return scale


def _fill_by_sorting(rates: Tensor, caps: Tensor, goal: Tensor) -> Tensor:
    """The same without a loop, whose test would make an accelerator wait.

    A concave sum lies under the line of each of its pieces, so it is the last to reach `goal`.
    """
    rates = rates * caps.sign()
    order = (caps / rates).nan_to_num_(torch.inf, torch.inf).argsort(1)
    met = functional.pad(caps.gather(1, order).cumsum(1)[:, :-1], (1, 0))
    rising = rates.gather(1, order).flip(1).cumsum(1).flip(1)
    return ((goal - met) / rising).where(rising > 0, 0.0).amax(1, keepdim=True).clamp_(0, 1e30)


def _threshold(reach: Tensor, room: Tensor, radius: Tensor) -> Tensor:
    """The least k >= 0 at which the sum of clip(reach - k, 0, room) is at most `radius`.

    That sum is piecewise linear. Newton's method is kept in a bracket, since it is not convex.
    """
    if not reach.is_cpu:
        return _threshold_by_sorting(reach, room, radius)
    tolerance = (1e-4 if reach.dtype == torch.float32 else 1e-12) * radius
    below, above = torch.zeros_like(radius), reach.amax(1, keepdim=True)
    k = below
    for _ in range(_SOLVER_ROUNDS):
        over = (reach - k).clamp_(min=0)
        kept = torch.minimum(over, room)
        excess = _total(kept) - radius
        solved = (excess.abs() <= tolerance) | ((k == 0) & (excess < 0))
        if solved.all():
            break
        below, above = torch.where(excess > 0, k, below), torch.where(excess > 0, above, k)
        moving = _total(kept.sign()) - _total(over.sub_(kept).sign_())
        guess = k + excess / moving
        guess = torch.where((guess > below) & (guess < above), guess, (below + above) / 2)
        k = torch.where(solved, k, guess)
    return k


def _threshold_by_sorting(reach: Tensor, room: Tensor, radius: Tensor) -> Tensor:
    """As k falls, an entry begins to count at its reach, and stops growing `room` further on."""
    bends, order = torch.cat([reach, reach - room], 1).sort(dim=1, descending=True, stable=True)
    growing = torch.where(order < reach.shape[1], 1, -1).cumsum(1)
    sums = functional.pad((growing[:, :-1] * -bends.diff(dim=1)).cumsum(1), (1, 0))
    last = (sums <= radius).sum(1, keepdim=True).sub_(1).clamp_(min=0)
    bend, rate = bends.gather(1, last), growing.gather(1, last)
    return (bend - (radius - sums.gather(1, last)) / rate).where(rate > 0, 0.0).clamp_(min=0)


def _in_order(worth: Tensor, gains: Tensor, drop: Tensor) -> Tensor:
    """How much of `drop` is still missing at each entry's turn, taking the worthiest first."""
    order = worth.argsort(dim=1, descending=True, stable=True)
    before = functional.pad(gains.gather(1, order).cumsum(1)[:, :-1], (1, 0))
    return torch.empty_like(gains).scatter_(1, order, (drop - before).clamp_(min=0))


def noise(like: Tensor, generator: Generator, *, normal: bool = False) -> Tensor:
    """Draws shaped as `like`: uniform on [0, 1), or standard normal."""
    empty = torch.empty(like.shape, dtype=like.dtype, device=like.device)
    return empty.normal_(generator=generator) if normal else empty.uniform_(generator=generator)


class Ball(ABC):
    p: float

    @property
    def counts(self) -> bool:
        """Whether a size is a number of features, each of which may move as far as it likes."""
        return self.p == 0

    @property
    def is_sparse(self) -> bool:
        """Whether the best perturbations change few features."""
        return self.p < 2

    @property
    def dual(self) -> float:
        """The norm in which a gradient says how much a step of size 1 can gain."""
        return 1 / (1 - 1 / self.p) if self.p > 1 else math.inf

    def size(self, delta: Tensor) -> Tensor:
        return torch.linalg.vector_norm(delta, self.p, 1)

    def unit(self, gradient: Tensor) -> Tensor:
        """The gradient as a step of size 1, however faint it is."""
        scaled = peak_of_one(gradient)
        return scaled.div_(self.size(scaled).clamp_(min=1)[:, None])

    @abstractmethod
    def project(self, delta: Tensor, low: Tensor, high: Tensor, radius: Tensor) -> Tensor:
        """The nearest point that is in both the ball and the box."""

    @abstractmethod
    def sample(self, like: Tensor, radius: Tensor, generator: Generator) -> Tensor:
        """A random point of the ball for each row of `like`."""

    def cheapest(self, gradient: Tensor, drop: Tensor, low: Tensor, high: Tensor) -> Tensor:
        """The smallest point of the box with gradient . delta <= -drop, or else the best try."""
        peak = _peak(gradient)
        slope, drop = gradient.abs() / peak, (drop / peak).clamp(0, 1e20)
        room = torch.where(gradient < 0, high, -low)
        # Without bounds, the steepest feature alone would do with half this much.
        room = room.where(room.isfinite(), 2 * drop) * slope.sign()
        return self._cheapest(slope, drop, room).copysign_(-gradient)

    @abstractmethod
    def _cheapest(self, slope: Tensor, drop: Tensor, room: Tensor) -> Tensor:
        """The same in magnitudes."""

    def shrink(self, delta: Tensor, radius: float) -> Tensor:
        """Moves float64 points towards 0 until any way of measuring puts them in the ball."""
        size = self.size(delta)[:, None]
        safe = radius * (1 - 1e-12)
        return delta * torch.where(size > safe, safe / size, 1)

    def round(self, delta: Tensor, radius: float) -> Tensor:
        """Rounds a point of the ball to whole numbers, keeping as much of its size as fits."""
        whole = delta.abs().floor()
        part, order = (delta.abs() - whole).sort(dim=1, descending=True, stable=True)
        price = ((whole + 1) ** self.p - whole**self.p).gather(1, order)
        # Rounding each entry to its nearest would erase a perturbation that is spread thinly.
        wanted = _total(delta.abs() ** self.p) - _total(whole**self.p)
        allowed = radius**self.p - _total(whole**self.p)
        bill = price.cumsum(1)
        up = (part > 1e-3) & (bill <= allowed) & ((part >= 0.5) | (bill - price / 2 <= wanted))
        return delta.sign() * whole.scatter_add(1, order, up.to(whole.dtype))


class LinfBall(Ball):
    p = math.inf

    def size(self, delta: Tensor) -> Tensor:
        return delta.abs().amax(1)

    def unit(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def project(self, delta: Tensor, low: Tensor, high: Tensor, radius: Tensor) -> Tensor:
        return delta.clamp(-radius, radius).clamp_(low, high)

    def sample(self, like: Tensor, radius: Tensor, generator: Generator) -> Tensor:
        return noise(like, generator).mul_(2).sub_(1).mul_(radius)

    def _cheapest(self, slope: Tensor, drop: Tensor, room: Tensor) -> Tensor:
        return room.minimum(_fill(slope, slope * room, drop))

    def shrink(self, delta: Tensor, radius: float) -> Tensor:
        return delta.clamp(-radius, radius)

    def round(self, delta: Tensor, radius: float) -> Tensor:
        return delta.round()


class L2Ball(Ball):
    p = 2

    def project(self, delta: Tensor, low: Tensor, high: Tensor, radius: Tensor) -> Tensor:
        # The answer is clip(s * delta), whose squared size is a sum of ramps in s squared.
        squares = _fill(delta.square(), delta.clamp(low, high).square_(), radius.square())
        return (delta * squares.clamp_(max=1).sqrt_()).clamp_(low, high)

    def _cheapest(self, slope: Tensor, drop: Tensor, room: Tensor) -> Tensor:
        return torch.minimum(slope * _fill(slope.square(), slope * room, drop), room)

    def sample(self, like: Tensor, radius: Tensor, generator: Generator) -> Tensor:
        length = radius * noise(radius, generator) ** (1 / like.shape[1])
        return self.unit(noise(like, generator, normal=True)).mul_(length)


class L1Ball(Ball):
    p = 1

    def project(self, delta: Tensor, low: Tensor, high: Tensor, radius: Tensor) -> Tensor:
        room = delta.clamp(low, high).abs_()
        reach = delta.abs().mul_(room.sign())
        kept = (reach - _threshold(reach, room, radius)).clamp_(min=0).clamp_(max=room)
        excess = _total(kept) - radius
        return (kept * torch.where(excess > 0, radius / (radius + excess), 1)).copysign_(delta)

    def sample(self, like: Tensor, radius: Tensor, generator: Generator) -> Tensor:
        draws = noise(like, generator).sub_(0.5)
        laplace = draws.abs().mul_(-2).clamp_(min=-1 + 1e-7).log1p_().copysign_(draws)
        length = radius * noise(radius, generator) ** (1 / like.shape[1])
        return self.unit(laplace).mul_(length)

    def _cheapest(self, slope: Tensor, drop: Tensor, room: Tensor) -> Tensor:
        return (_in_order(slope, slope * room, drop) / slope).nan_to_num_(0).minimum(room)


@dataclass(frozen=True)
class L0Ball(Ball):
    """Counts groups: a row is viewed as (before, channels, after), and channels count as one."""

    channels: int = 1
    after: int = 1
    p = 0

    def per_group(self, values: Tensor) -> Tensor:
        if self.channels == 1:
            return values
        return values.unflatten(1, (-1, self.channels, self.after)).sum(2).flatten(1)

    def per_feature(self, values: Tensor) -> Tensor:
        if self.channels == 1:
            return values
        groups = values.unflatten(1, (-1, 1, self.after))
        return groups.expand(-1, -1, self.channels, -1).flatten(1)

    def size(self, delta: Tensor) -> Tensor:
        return self.per_group(delta.abs()).sign().sum(1)

    def keep(self, delta: Tensor, worth: Tensor, radius: Tensor) -> Tensor:
        """Zeroes all but the `radius` groups that are worth most."""
        worth = self.per_group(worth)
        if not (delta.is_cpu and len(delta)):  # An accelerator sorts sooner than it tells a count.
            return self._first(delta, worth.argsort(dim=1, descending=True, stable=True), radius)
        most = int(radius.max().clamp(max=worth.shape[1]))
        return self._first(delta, worth.topk(most, 1).indices, radius)

    def _first(self, delta: Tensor, order: Tensor, radius: Tensor | float) -> Tensor:
        chosen = torch.arange(1, order.shape[1] + 1, device=delta.device) <= radius
        flags = delta.new_zeros(len(delta), delta.shape[1] // self.channels)
        return delta * self.per_feature(flags.scatter_(1, order, chosen.to(delta).expand_as(order)))

    def project(self, delta: Tensor, low: Tensor, high: Tensor, radius: Tensor) -> Tensor:
        clipped = delta.clamp(low, high)
        return self.keep(clipped, clipped * (2 * delta - clipped), radius)

    def sample(self, like: Tensor, radius: Tensor, generator: Generator) -> Tensor:
        return self.keep(noise(like, generator, normal=True), noise(like, generator), radius)

    def _cheapest(self, slope: Tensor, drop: Tensor, room: Tensor) -> Tensor:
        gains = self.per_group(slope * room)
        return room * self.per_feature(_in_order(gains, gains, drop).sign_())

    def shrink(self, delta: Tensor, radius: float) -> Tensor:
        # A stable sort breaks ties alike on every device.
        order = self.per_group(delta.abs()).argsort(dim=1, descending=True, stable=True)
        return self._first(delta, order, radius)

    def round(self, delta: Tensor, radius: float) -> Tensor:
        return delta.round()


BALLS: dict[str, Ball] = {"Linf": LinfBall(), "L2": L2Ball(), "L1": L1Ball(), "L0": L0Ball()}
