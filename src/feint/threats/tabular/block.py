"""Exact arithmetic on a block of a table's rows, and the space in which they are searched.

A search sees one feature for each column, in units of eps, and then one for each option that a
choice can move to, which runs from 0 to that move's cost. Its perturbations are free to be
fractional, but the model only ever sees the row that they snap to.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from feint.threats.balls import L0Ball, LinfBall
from feint.threats.block import Block, Lattice
from feint.threats.region import Region
from feint.threats.tabular.columns import FREE
from feint.threats.tabular.encoding import Choice, Table

_NOISE = 1e-9
# Whatever rounding leaves of a perturbation's size goes to its continuous part, up to this factor.
_MOST_STRETCH = 4


@dataclass(frozen=True)
class TableBlock(Block):
    """`inputs` and examples are exact values, with NaN where one is missing.

    Attributes:
        scale, cost: A column's move counts for move * cost / scale.
        widest: `low` and `high` without what the rows under test gave, if they gave any.
        has_guesses: Whether some column's range may hide a part of the model.
    """

    table: Table
    scale: Tensor
    cost: Tensor
    widest: tuple[Tensor, Tensor] | None
    has_guesses: bool

    @property
    def certifiable(self) -> bool:
        return not (self.table.narrowed or self.has_guesses)

    @cached_property
    def choices(self) -> list[Choice]:
        """The choices that can change."""
        return [choice for choice in self.table.choices if choice.offered.any()]

    @cached_property
    def _plain(self) -> Tensor:
        """Whether each column moves by itself, and not as part of a choice."""
        plain = torch.ones(self.inputs.shape[1], dtype=torch.bool)
        plain[[place for choice in self.table.choices for place in choice.columns]] = False
        return plain

    @cached_property
    def lattice(self) -> Lattice:
        low, high = (self._price(end - self.inputs) * self._plain for end in (self.low, self.high))
        step = self._price(torch.from_numpy(self.table.whole).double()).expand_as(low)
        costs = [self.option_costs(choice).nan_to_num(0, 0) for choice in self.choices]
        own = [choice.which(self.inputs.numpy()) for choice in self.choices]
        ends = np.cumsum([low.shape[1], *(cost.shape[1] for cost in costs)]).tolist()
        low, high = low.nan_to_num(0, 0, -math.inf), high.nan_to_num(0, math.inf)
        return Lattice(
            torch.cat([low, *map(torch.zeros_like, costs)], 1),
            torch.cat([high, *costs], 1),
            torch.cat([step, *costs], 1),
            [slice(*pair) for pair in pairwise(ends)],
            torch.tensor(np.array(own)).T if own else None,
        )

    @cached_property
    def widest_lattice(self) -> Lattice:
        if self.widest is None:
            return self.lattice
        low, high = self.widest
        low, high = low.where(self._plain, self.low), high.where(self._plain, self.high)
        return replace(self, low=low, high=high).lattice

    def option_costs(self, choice: Choice) -> Tensor:
        """What each row pays for each option: 0 for its own, and inf if it is out of reach."""
        options, own = torch.from_numpy(choice.options), self.inputs[:, choice.columns]
        allowed = torch.from_numpy(choice.offered).repeat(len(own), 1)
        for at, column in enumerate(choice.columns):
            value = options[:, at]
            allowed &= (value >= self.low[:, column, None]) & (value <= self.high[:, column, None])
        place = choice.columns[0]
        cost = (options[:, 0] - own[:, :1]).abs() * self.cost[place] / self.scale[place]
        cost = cost if choice.cost is None else torch.full_like(cost, choice.cost)
        mine = torch.from_numpy(choice.which(self.inputs.numpy()))
        return cost.where(allowed, torch.inf).scatter_(1, mine[:, None], 0.0)

    def _price(self, move: Tensor) -> Tensor:
        return move * self.cost / self.scale

    def region(self, device: torch.device, dtype: torch.dtype) -> Region:
        low, high, step, groups, _ = self.lattice
        # A free change needs room for steps. `_snap` reads it against the perturbation's size.
        free = step == FREE
        low, high = (end.sign().where(free, end) for end in (low, high))
        spans = (high - low)[(high > low) & (high - low).isfinite()]
        # Outliers make a few columns hundreds of units wide, so the widest is no guide.
        width = float(spans.median()) if len(spans) else 1.0
        tensors = (torch.zeros_like(low), low, high, step * ~free)
        origin, low, high, step = (tensor.to(device, dtype) for tensor in tensors)
        return Region(self.ball, width, origin, low, high, None, step, tuple(groups))

    def points(self, rows: Tensor, points: Tensor) -> Tensor:
        rows = rows.cpu()
        return self.place(rows, self._snap(rows, points.cpu()))

    def realize(self, rows: Tensor, delta: Tensor) -> Tensor:
        delta = delta.cpu().double().nan_to_num(0, 0, 0)
        if self.eps is not None and not isinstance(self.ball, L0Ball):
            delta = self.ball.shrink(delta, self.eps)
        delta = self._snap(rows, delta)
        if self.eps is not None and isinstance(self.ball, L0Ball):
            delta = self.ball.shrink(delta, self.eps)
        return self.place(rows, delta)

    def _snap(self, rows: Tensor, delta: Tensor) -> Tensor:
        """The nearest point of the lattice that is no larger."""
        low, high, step = (values[rows] for values in self.lattice[:3])
        allowed = self.ball.size(delta)[:, None] * (1 + _NOISE)
        if self.eps is not None:
            allowed = allowed.where(
                allowed > self.eps * (1 + 2 * _NOISE), allowed.clamp(max=self.eps)
            )
        free = step == FREE
        if free.any():
            delta = delta.where(~free, delta / delta.abs().amax(1, True).clamp(1e-300, 1) * FREE)
        delta = delta.clamp(low, high)
        for group in self.lattice.groups:
            share = (delta[:, group] / step[:, group]).nan_to_num(0)
            delta[:, group] *= torch.zeros_like(share).scatter_(1, share.argmax(1, True), 1.0)

        discrete = step > 0
        count = (delta.abs() / step).where(discrete, 0)
        below = (count + _NOISE).floor()
        down, up = self._counted(below, step), self._counted(below + 1, step)
        rises = count - below >= 0.5
        smooth = delta * ~discrete
        if isinstance(self.ball, LinfBall):
            down = down.where(down <= allowed, self._counted((below - 1).clamp(min=0), step))
            rises &= up <= allowed
        elif not isinstance(self.ball, L0Ball):
            p = self.ball.p
            order = (count - below).argsort(dim=1, descending=True, stable=True)
            bill = ((up**p - down**p) * rises).gather(1, order).cumsum(1)
            fits = bill + (down**p).sum(1, True) <= allowed**p
            rises &= torch.empty_like(fits).scatter_(1, order, fits)
            used = (up.where(rises, down) ** p).sum(1, True)
            spare = ((allowed / (1 + _NOISE)) ** p - used).clamp(min=0) ** (1 / p)
            stretch = (spare / self.ball.size(smooth)[:, None]).nan_to_num(0, 0)
            smooth = (smooth * stretch.clamp(max=_MOST_STRETCH)).clamp(low, high)
        return smooth + up.where(rises, down).copysign(delta)

    def _counted(self, count: Tensor, step: Tensor) -> Tensor:
        """The size of so many steps, to the bit as the judge measures it."""
        columns = len(self.scale)
        sizes = count * step
        sizes[:, :columns] = self._price(count[:, :columns]) * step[:, :columns].sign()
        return sizes

    def place(self, rows: Tensor, delta: Tensor) -> Tensor:
        inputs, low, high = self.inputs[rows], self.low[rows], self.high[rows]
        wanted = delta[:, : inputs.shape[1]]
        moved = inputs + wanted * self.scale / self.cost * (1 - 1e-15)
        moved = low.where(wanted <= self._price(low - inputs), moved)
        moved = high.where(wanted >= self._price(high - inputs), moved)
        whole = torch.from_numpy(self.table.whole)
        moved = moved.round().where(whole, moved)
        for kind, places in self._precisions.items():
            own, value = inputs[:, places].to(kind), moved[:, places].to(kind)
            exact = value.double()
            size = (exact - own).abs() * self.cost[places] / self.scale[places]
            beyond = (size > wanted[:, places].abs()) | (exact < low[:, places])
            beyond |= exact > high[:, places]
            # Where a dtype cannot hold some whole number, all that it can hold is whole.
            beyond &= (exact != moved[:, places]) | ~whole[places]
            moved[:, places] = value.nextafter(own).where(beyond, value).double()
        examples = moved.where(wanted != 0, inputs)
        for choice, group in zip(self.choices, self.lattice.groups, strict=True):
            size, option = delta[:, group].max(1)
            chosen = torch.from_numpy(choice.options)[option]
            examples[:, choice.columns] = chosen.where(size[:, None] > 0, inputs[:, choice.columns])
        return examples

    @cached_property
    def _precisions(self) -> dict[torch.dtype, list[int]]:
        """The columns that are held as floats, by their dtype."""
        places: dict[torch.dtype, list[int]] = {}
        for place, kind in enumerate(self.table.precision):
            if kind.kind == "f":
                places.setdefault(torch.from_numpy(np.empty(0, kind)).dtype, []).append(place)
        return places

    def _on_lattice(self, rows: Tensor, examples: Tensor) -> Tensor:
        """The perturbations that lead to examples, at their true costs."""
        parts = [self._price(examples - self.inputs[rows]).nan_to_num(0) * self._plain]
        for choice, group in zip(self.choices, self.lattice.groups, strict=True):
            costs = self.lattice.high[rows, group]
            option = torch.from_numpy(choice.which(examples.numpy()))[:, None]
            parts.append(costs * torch.zeros_like(costs).scatter_(1, option, 1.0))
        return torch.cat(parts, 1)

    def perturbations(self, rows: Tensor, examples: Tensor) -> Tensor:
        delta = self._on_lattice(rows, examples)
        size = delta.abs().amax(1, True).clamp(max=1)
        return (delta.sign() * size).where(self.lattice.step[rows] == FREE, delta)

    def _exact_size(self, rows: Tensor, values: Tensor) -> Tensor:
        return self.ball.size(self._on_lattice(rows, values))

    def admits(self, rows: Tensor, examples: Tensor) -> Tensor:
        inputs, whole = self.inputs[rows], torch.from_numpy(self.table.whole)
        inside = (examples >= self.low[rows]) & (examples <= self.high[rows])
        inside &= (examples == examples.round()) | ~whole
        for kind, places in self._precisions.items():
            inside[:, places] &= examples[:, places].to(kind) == examples[:, places]
        kept = (examples == inputs) | (examples.isnan() & inputs.isnan())
        valid = (inside | kept).all(1)
        for choice in self.table.choices:
            options = torch.from_numpy(choice.options[choice.offered])
            offered = (examples[:, None, choice.columns] == options).all(2).any(1)
            valid &= offered | kept[:, choice.columns].all(1)
        examples = examples.where(valid[:, None], inputs)
        return valid & (self._exact_size(rows, examples) <= self.budget)

    def mend(self, rows: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
        inputs, smooth = self.inputs[rows], torch.from_numpy(~self.table.whole) & self._plain
        move = given - inputs
        noise = (
            4 * torch.finfo(torch.float32).eps * (given.abs() + inputs.abs()) + 1e-4 * move.abs()
        )
        nearer = inputs + move.sign() * (move.abs() - noise).clamp(min=0)
        for kind, places in self._precisions.items():
            nearer[:, places] = nearer[:, places].to(kind).double()
        nearer = nearer.where(smooth & move.isfinite(), given)
        examples = given.where(self.admits(rows, given)[:, None], nearer)
        return examples, self.admits(rows, examples)

    def rates(self, rows: Tensor, slopes: Tensor) -> Tensor:
        """`slopes` are by column, and then by option if the model knows those."""
        columns, (low, high, step, groups, own) = len(self.scale), self.widest_lattice
        parts = [slopes[:, :columns] * self.scale / self.cost]
        for at, (choice, group) in enumerate(zip(self.choices, groups, strict=True)):
            assert own is not None
            by_option = slopes[:, group]
            if slopes.shape[1] == columns:
                by_option = slopes[:, choice.columns] @ torch.from_numpy(choice.options).T
            parts.append((by_option - by_option.gather(1, own[rows, at, None])) / step[rows, group])
        return torch.cat(parts, 1).where(high[rows] > low[rows], 0.0)

    def pull_back(self, rows: Tensor, slopes: Tensor) -> Tensor:
        step = self.lattice.step[rows.cpu()]
        rates = self.rates(rows.cpu(), slopes.cpu().double())
        for group in self.lattice.groups:
            # Only the best option is pushed up. The others are pushed down, out of its way.
            rise = rates[:, group] * step[:, group]
            least, best = rise.min(1, keepdim=True)
            rise = (rise - least).scatter_(1, best, least)
            rates[:, group] = (rise / step[:, group]).nan_to_num(0, 0, 0)
        return (rates * FREE).where(step == FREE, rates).to(slopes.device)
