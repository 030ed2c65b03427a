"""Exact arithmetic on a block of a table's rows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from feint.core.arrays import exact_device
from feint.threats.balls import Ball, L0Ball
from feint.threats.block import Lattice, LatticeBlock
from feint.threats.region import Region
from feint.threats.tabular.choices import Choice, Choices
from feint.threats.tabular.columns import FREE
from feint.threats.tabular.grid import Grid


@dataclass(frozen=True)
class TableBlock(LatticeBlock):
    """`inputs` and examples are exact values on the CPU, with NaN where one is missing.

    A search on a GPU works on a copy of the grid there. Apple's have no float64, so on those each
    point passes through the CPU, and `points` leaves it there.

    Attributes:
        widest: The grid without the bounds that the rows under test gave, if they gave any.
    """

    ball: Ball
    eps: float | None
    inputs: Tensor
    low: Tensor
    high: Tensor
    grid: Grid
    widest: Grid
    certifiable: bool

    levels = 1

    @property
    def lattice(self) -> Lattice:
        return self.grid.lattice

    @property
    def widest_lattice(self) -> Lattice:
        return self.widest.lattice

    @property
    def choices(self) -> list[Choice]:
        """The choices that can change."""
        return self.grid.table.open_choices

    @property
    def scale(self) -> Tensor:
        """A column's move counts for move * cost / scale."""
        return self.grid.scale

    @property
    def cost(self) -> Tensor:
        return self.grid.cost

    def option_costs(self, choice: Choice) -> Tensor:
        """What each row pays for each option: 0 for its own, and inf if it is out of reach."""
        options = Choices([choice], self.inputs.device)
        return options.costs(self.inputs, self.low, self.high, self.scale, self.cost)

    def exact(self, data: Tensor) -> Tensor:
        return data.double()

    def for_model(self, data: Tensor) -> Tensor:
        return data

    def region(self, device: torch.device, dtype: torch.dtype) -> Region:
        low, high, step, groups, _ = self.lattice
        # A free change needs room for steps. `snap` reads it against the perturbation's size.
        free = step == FREE
        low, high = (end.sign().where(free, end) for end in (low, high))
        spans = (high - low)[(high > low) & (high - low).isfinite()]
        # Outliers make a few columns hundreds of units wide, so the widest is no guide.
        width = float(spans.median()) if len(spans) else 1.0
        tensors = (torch.zeros_like(low), low, high, step * ~free)
        origin, low, high, step = (tensor.to(dtype).to(device) for tensor in tensors)
        # The copies are made now, so that no step has to wait for them.
        for grid in (self.grid, self.widest):
            grid.on(exact_device(low.device))
        return Region(self.ball, width, origin, low, high, None, step, tuple(groups))

    def points(self, rows: Tensor, points: Tensor) -> Tensor:
        device = exact_device(points.device)
        grid, rows, points = self.grid.on(device), rows.to(device), points.to(device).double()
        return grid.place(rows, grid.snap(rows, points, self.ball, self.eps))

    def pull_back(self, rows: Tensor, slopes: Tensor) -> Tensor:
        if rows.is_mps:
            return self.pull_back(rows.cpu(), slopes.cpu()).float().to(rows.device)
        rows = rows.to(slopes.device)
        rates = self.widest.on(slopes.device).rates(rows, slopes.double())
        return self.grid.on(slopes.device).directions(rows, rates)

    def rates(self, rows: Tensor, slopes: Tensor) -> Tensor:
        return self.widest.rates(*self._here(rows, slopes))

    def place(self, rows: Tensor, delta: Tensor) -> Tensor:
        return self.grid.place(*self._here(rows, delta))

    def realize(self, rows: Tensor, delta: Tensor) -> Tensor:
        rows, delta = self._here(rows, delta)
        delta = delta.double().nan_to_num(0, 0, 0)
        if self.eps is not None and not isinstance(self.ball, L0Ball):
            delta = self.ball.shrink(delta, self.eps)
        delta = self.grid.snap(rows, delta, self.ball, self.eps)
        if self.eps is not None and isinstance(self.ball, L0Ball):
            delta = self.ball.shrink(delta, self.eps)
        return self.grid.place(rows, delta)

    def perturbations(self, rows: Tensor, examples: Tensor) -> Tensor:
        rows, examples = self._here(rows, examples)
        delta = self.grid.moves(rows, examples)
        size = delta.abs().amax(1, keepdim=True).clamp(max=1)
        return (delta.sign() * size).where(self.lattice.step[rows] == FREE, delta)

    def distance(self, rows: Tensor, examples: Tensor) -> Tensor:
        rows, examples = self._here(rows, examples)
        return self.ball.size(self.grid.moves(rows, examples.double()))

    def admits(self, rows: Tensor, examples: Tensor) -> Tensor:
        rows, examples = self._here(rows, examples)
        valid = self.grid.holds(rows, examples.double())
        return valid & (self.distance(rows, examples) <= self.radius)

    def mend(self, rows: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
        rows, given = self._here(rows, given)
        inputs, grid = self.inputs[rows], self.grid
        move = given - inputs
        noise = 4 * torch.finfo(torch.float32).eps * (given.abs() + inputs.abs())
        noise += 1e-4 * move.abs()
        nearer = grid.stored(inputs + move.sign() * (move.abs() - noise).clamp(min=0))
        nearer = nearer.where(grid.plain & ~grid.whole & move.isfinite(), given)
        examples = given.where(self.admits(rows, given)[:, None], nearer)
        return examples, self.admits(rows, examples)
