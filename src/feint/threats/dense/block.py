"""Exact arithmetic on a block of arrays or images."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from feint.threats.balls import Ball, L0Ball, LinfBall
from feint.threats.block import Lattice, LatticeBlock, budget_in_levels
from feint.threats.region import Region


def exact_values(data: Tensor, levels: int) -> Tensor:
    if levels > 1 and data.is_floating_point():
        return (data.double() * levels).round_()
    return data.double()


@dataclass(frozen=True)
class DenseBlock(LatticeBlock):
    """`inputs` and examples are in the user's dtype. A search's features are the model's own.

    Attributes:
        whole: Whether exact values must be whole numbers.
        lattices: The lattice, once a proof has asked for it. Copies at other budgets share it.
    """

    ball: Ball
    eps: float | None
    inputs: Tensor
    low: Tensor
    high: Tensor
    levels: int
    whole: bool
    lattices: list[Lattice] = field(default_factory=list)

    certifiable = True

    @property
    def lattice(self) -> Lattice:
        if not self.lattices:
            origin = self.exact(self.inputs)
            low, high = ((end - origin).cpu() / self.levels for end in (self.low, self.high))
            step = torch.full_like(low, self.whole / self.levels)
            self.lattices.append(Lattice(low, high, step, [], None))
        return self.lattices[0]

    @property
    def _size_unit(self) -> int:
        return 1 if isinstance(self.ball, L0Ball) else self.levels

    @property
    def budget(self) -> float:
        """eps in exact values."""
        if self.eps is None:
            return math.inf
        if not self.whole:
            return self.eps
        return budget_in_levels(self.eps, self._size_unit, isinstance(self.ball, LinfBall))

    @property
    def radius(self) -> float:
        return self.budget / self._size_unit

    def exact(self, data: Tensor) -> Tensor:
        return exact_values(data, self.levels)

    def for_model(self, data: Tensor) -> Tensor:
        if self.levels > 1 and not data.is_floating_point():
            return _divided(data.float(), self.levels)
        return data

    def region(self, device: torch.device, dtype: torch.dtype) -> Region:
        origin = self.exact(self.inputs)
        low, high = (_divided(end - origin, self.levels) for end in (self.low, self.high))
        width = float((high - low).max())
        if not 0 < width < math.inf:
            width = 2 * float((origin - origin.mean(0)).abs().max() or origin.abs().max()) or 1.0
        tensors = (self.for_model(self.inputs), low, high)
        inputs, low, high = (tensor.to(dtype).to(device) for tensor in tensors)
        return Region(self.ball, width, inputs, low, high, None)

    def points(self, rows: Tensor, points: Tensor) -> Tensor:
        return points

    def pull_back(self, rows: Tensor, slopes: Tensor) -> Tensor:
        return slopes

    def rates(self, rows: Tensor, slopes: Tensor) -> Tensor:
        return slopes

    def perturbations(self, rows: Tensor, examples: Tensor) -> Tensor:
        rows, examples = self._here(rows, examples)
        return _divided(self.exact(examples) - self.exact(self.inputs[rows]), self.levels)

    def place(self, rows: Tensor, delta: Tensor) -> Tensor:
        return self.realize(rows, delta)

    def realize(self, rows: Tensor, delta: Tensor) -> Tensor:
        rows, delta = self._here(rows, delta)
        inputs, low, high = self.inputs[rows], self.low[rows], self.high[rows]
        origin = self.exact(inputs)
        delta = delta.double().mul(self.levels).nan_to_num_(0, 0, 0)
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
            moved = _divided(moved, self.levels)
        return torch.where(delta == 0, inputs, moved.to(inputs.dtype))

    def mend(self, rows: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
        rows, given = self._here(rows, given)
        inputs = self.inputs[rows]
        values = given.double() * (self.levels if given.is_floating_point() else 1)
        origin = self.exact(inputs)
        examples = self.realize(rows, _divided(values - origin, self.levels))
        if given.dtype == inputs.dtype and not (self.whole and given.is_floating_point()):
            examples = torch.where(self.admits(rows, given)[:, None], given, examples)
        floats = [data.dtype for data in (given, inputs) if data.is_floating_point()]
        rounding = max(torch.finfo(dtype).eps for dtype in (torch.float32, *floats))
        noise = 4 * rounding * (values.abs() + origin.abs())
        noise += 1e-4 * (values - origin).abs().amax(1, keepdim=True)
        if self.whole:
            noise += 1e-3
        is_near = (self.exact(examples) - values).abs() <= noise
        return examples, (is_near & values.isfinite()).all(1)

    def distance(self, rows: Tensor, examples: Tensor) -> Tensor:
        rows, examples = self._here(rows, examples)
        return _divided(self._exact_size(rows, self.exact(examples)), self._size_unit)

    def admits(self, rows: Tensor, examples: Tensor) -> Tensor:
        rows, examples = self._here(rows, examples)
        values = self.exact(examples)
        inside = ((values >= self.low[rows]) & (values <= self.high[rows])).all(1)
        return inside & (self._exact_size(rows, values) <= self.budget)

    def _exact_size(self, rows: Tensor, values: Tensor) -> Tensor:
        return self.ball.size(values - self.exact(self.inputs[rows]))


def _divided(values: Tensor, divisor: int) -> Tensor:
    """Correctly rounded on any device. CUDA multiplies by the reciprocal of a Python number."""
    return values if divisor == 1 else values / values.new_full((), divisor)
