"""Exact arithmetic on one block of samples: what the user gets back, and its true size."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from feint.threats.balls import Ball, L0Ball, LinfBall
from feint.threats.region import Region


class Lattice(NamedTuple):
    """The perturbations that the domain allows, exactly, in float64 and in the units of eps.

    Attributes:
        step: Each feature moves in multiples of this, or freely where it is 0.
        groups: The runs of features of which only one can move: the options of a category.
        own: The place in each group of the option that the sample has.
    """

    low: Tensor
    high: Tensor
    step: Tensor
    groups: list[slice]
    own: Tensor | None

    def of(self, rows: Tensor) -> "Lattice":
        own = None if self.own is None else self.own[rows]
        return Lattice(self.low[rows], self.high[rows], self.step[rows], self.groups, own)


@dataclass(frozen=True)
class Block:
    """Consecutive samples with their limits, each flattened to a row.

    Exact values are float64 in the domain's own measure: levels for 8-bit images, and the
    data's units otherwise.

    Attributes:
        inputs: The samples, in the user's dtype.
        low, high: The domain and the mask, as exact bounds that contain the inputs.
        levels: Exact values per unit of eps: 255 for 8-bit images, else 1.
        whole: Whether exact values must be whole numbers.
    """

    ball: Ball
    eps: float | None
    inputs: Tensor
    low: Tensor
    high: Tensor
    levels: int
    whole: bool

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def certifiable(self) -> bool:
        """Whether these limits hold all that the threat allows, so that a proof is about it."""
        return True

    @property
    def size_unit(self) -> int:
        return 1 if isinstance(self.ball, L0Ball) else self.levels

    @property
    def budget(self) -> float:
        """eps in exact values."""
        if self.eps is None:
            return math.inf
        if not self.whole:
            return self.eps
        return budget_in_levels(self.eps, self.size_unit, isinstance(self.ball, LinfBall))

    @property
    def radius(self) -> float:
        """The budget in the units of eps."""
        return self.budget / self.size_unit

    @property
    def lattice(self) -> Lattice:
        origin = self.exact(self.inputs)
        low, high = ((end - origin).cpu() / self.levels for end in (self.low, self.high))
        return Lattice(low, high, torch.full_like(low, self.whole / self.levels), [], None)

    @property
    def widest_lattice(self) -> Lattice:
        """The lattice without the bounds that a proof about weights must not rest on."""
        return self.lattice

    def exact(self, data: Tensor) -> Tensor:
        if self.levels > 1 and data.is_floating_point():
            return (data.double() * self.levels).round_()
        return data.double()

    def for_model(self, data: Tensor) -> Tensor:
        """The data in the units that the model takes."""
        if self.levels > 1 and not data.is_floating_point():
            return data.float() / self.levels
        return data

    def region(self, device: torch.device, dtype: torch.dtype) -> Region:
        """The domain and the mask, for searches. It has no radius."""
        origin = self.exact(self.inputs)
        low, high = (self.low - origin) / self.levels, (self.high - origin) / self.levels
        width = float((high - low).max())
        if not 0 < width < math.inf:
            width = 2 * float((origin - origin.mean(0)).abs().max() or origin.abs().max()) or 1.0
        tensors = (self.for_model(self.inputs), low, high)
        inputs, low, high = (tensor.to(dtype).to(device) for tensor in tensors)
        return Region(self.ball, width, inputs, low, high, None)

    def points(self, rows: Tensor, points: Tensor) -> Tensor:
        """What the model is given for a search's points."""
        return points

    def pull_back(self, rows: Tensor, slopes: Tensor) -> Tensor:
        """The model's gradient as one over a search's features."""
        return slopes

    def rates(self, rows: Tensor, slopes: Tensor) -> Tensor:
        """A linear function's slopes, per unit of the lattice."""
        return slopes

    def perturbations(self, rows: Tensor, examples: Tensor) -> Tensor:
        """The perturbations that a search would make to get these examples."""
        return (self.exact(examples) - self.exact(self.inputs[rows])) / self.levels

    def place(self, rows: Tensor, delta: Tensor) -> Tensor:
        """The examples at points of the lattice."""
        return self.realize(rows, delta)

    def realize(self, rows: Tensor, delta: Tensor) -> Tensor:
        """The examples, in the user's dtype, that perturbations become when rounded inwards."""
        inputs, low, high = self.inputs[rows], self.low[rows], self.high[rows]
        origin = self.exact(inputs)
        delta = delta.to(origin.device).double().mul(self.levels).nan_to_num_(0, 0, 0)
        delta = delta.clamp_(low - origin, high - origin)
        if self.whole:
            return self._on_grid(inputs, origin, delta)
        if self.eps is not None:
            delta = self.ball.shrink(delta, self.eps)
        examples = (origin + delta).clamp_(low, high).to(inputs.dtype)
        rounded = examples.double()
        beyond = ((rounded - origin).abs_() > delta.abs()) | (rounded < low) | (rounded > high)
        examples = torch.where(beyond, examples.nextafter(inputs), examples)
        return torch.where(delta == 0, inputs, examples)

    def _on_grid(self, inputs: Tensor, origin: Tensor, delta: Tensor) -> Tensor:
        delta = self.ball.round(self.ball.shrink(delta, self.budget), self.budget)
        moved = origin + delta
        if inputs.is_floating_point():
            moved /= self.levels
        return torch.where(delta == 0, inputs, moved.to(inputs.dtype))

    def mend(self, rows: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
        """Examples from elsewhere, rounded inwards, and whether that moved them by noise only."""
        inputs = self.inputs[rows]
        values = given.double() * (self.levels if given.is_floating_point() else 1)
        origin = self.exact(inputs)
        examples = self.realize(rows, (values - origin) / self.levels)
        if given.dtype == inputs.dtype and not (self.whole and given.is_floating_point()):
            examples = torch.where(self.admits(rows, given)[:, None], given, examples)
        floats = [data.dtype for data in (given, inputs) if data.is_floating_point()]
        rounding = max(torch.finfo(dtype).eps for dtype in (torch.float32, *floats))
        noise = 4 * rounding * (values.abs() + origin.abs()) + 1e-4 * (values - origin).abs().amax(
            1, True
        )
        return examples, ((self.exact(examples) - values).abs() <= noise + 1e-3 * self.whole).all(
            1
        ) & values.isfinite().all(1)

    def distance(self, rows: Tensor, examples: Tensor) -> Tensor:
        """The size of each example's perturbation, in the units of eps."""
        return self._exact_size(rows, self.exact(examples)) / self.size_unit

    def admits(self, rows: Tensor, examples: Tensor) -> Tensor:
        """Whether each example is within the budget, the domain and the mask, with no slack."""
        values = self.exact(examples)
        inside = ((values >= self.low[rows]) & (values <= self.high[rows])).all(1)
        return inside & (self._exact_size(rows, values) <= self.budget)

    def _exact_size(self, rows: Tensor, values: Tensor) -> Tensor:
        return self.ball.size(values - self.exact(self.inputs[rows]))


def budget_in_levels(eps: float, levels: int, per_feature: bool) -> float:
    """eps on a grid. 8 / 255 is 8 levels, whichever way its float was rounded."""
    budget = eps * levels
    if abs(budget - round(budget)) <= min(1e-6 * budget, 0.01):
        return float(round(budget))
    return float(math.floor(budget)) if per_feature else budget
