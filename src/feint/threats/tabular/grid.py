"""The rows that some rows of a table can become, and how any perturbation snaps to one of them.

A search sees one feature for each column, in units of eps, and then one for each option that a
choice can move to, which runs from 0 to that move's cost. Its perturbations are free to be
fractional, but the model only ever sees the row that they snap to.
"""

import math

import numpy as np
import torch
from torch import Tensor

from feint.threats.balls import Ball, L0Ball, LinfBall
from feint.threats.block import Lattice
from feint.threats.tabular.choices import Choices
from feint.threats.tabular.columns import FREE
from feint.threats.tabular.table import Table

_NOISE = 1e-9
# Whatever rounding leaves of a perturbation's size goes to its continuous part, up to this factor.
_MOST_STRETCH = 4


class Grid:
    """Rows of exact values with their bounds, on one device. No method waits for that device.

    Attributes:
        scale, cost: A column's move counts for move * cost / scale.
        plain: Whether each column moves by itself, and not as part of a choice.
        choices: Those that can change.
        floats: For each float dtype, whether each column is held in it.
    """

    def __init__(self, table: Table, inputs: Tensor, low: Tensor, high: Tensor) -> None:
        def here(values: np.ndarray) -> Tensor:
            return torch.tensor(values, device=inputs.device)

        self.table, self.inputs, self.low, self.high = table, inputs, low, high
        self.scale, self.cost = here(table.scale), here(table.cost)
        self.whole, self.plain = here(table.whole), here(table.plain)
        self.choices = Choices(table.open_choices, inputs.device)
        self.floats = {
            torch.from_numpy(np.empty(0, kind)).dtype: here(held)
            for kind, held in table.by_precision.items()
            if kind.kind == "f"
        }
        self.lattice = self._lattice()
        self._has_free = bool((self.lattice.step == FREE).any())
        self._has_steps = bool(self.lattice.step.any())
        self._copies: dict[torch.device, Grid] = {}

    def on(self, device: torch.device) -> "Grid":
        """This grid on a device, to which it is copied once."""
        if device == self.inputs.device:
            return self
        if device not in self._copies:
            tensors = (tensor.to(device) for tensor in (self.inputs, self.low, self.high))
            self._copies[device] = Grid(self.table, *tensors)
        return self._copies[device]

    def _lattice(self) -> Lattice:
        inputs, choices, width = self.inputs, self.choices, len(self.scale)
        low, high = (self._price(end - inputs) * self.plain for end in (self.low, self.high))
        low, high = low.nan_to_num(0, 0, -math.inf), high.nan_to_num(0, math.inf)
        step = self._price(self.whole.double()).expand_as(low)
        costs = choices.costs(inputs, self.low, self.high, self.scale, self.cost).nan_to_num(0, 0)
        return Lattice(
            torch.cat([low, torch.zeros_like(costs)], 1),
            torch.cat([high, costs], 1),
            torch.cat([step, costs], 1),
            [slice(width + group.start, width + group.stop) for group in choices.groups],
            choices.which(inputs) - choices.first if choices.groups else None,
        )

    def _price(self, move: Tensor) -> Tensor:
        return move * self.cost / self.scale

    def snap(self, rows: Tensor, delta: Tensor, ball: Ball, eps: float | None) -> Tensor:
        """The nearest point of the lattice that is no larger."""
        low, high = self.lattice.low[rows], self.lattice.high[rows]
        if not self._has_steps and isinstance(ball, LinfBall | L0Ball):
            return delta.clamp(low, high)
        step = self.lattice.step[rows]
        allowed = ball.size(delta)[:, None] * (1 + _NOISE)
        if eps is not None:
            allowed = allowed.where(allowed > eps * (1 + 2 * _NOISE), allowed.clamp(max=eps))
        if self._has_free:
            size = delta.abs().amax(1, keepdim=True).clamp(1e-300, 1)
            delta = delta.where(step != FREE, delta / size * FREE)
        delta = delta.clamp(low, high)
        if self.choices.groups:
            options = slice(len(self.scale), None)
            share = (delta[:, options] / step[:, options]).nan_to_num(0)
            delta[:, options] *= self.choices.marks(self.choices.best(share))

        discrete = step > 0
        count = (delta.abs() / step).where(discrete, 0)
        below = (count + _NOISE).floor()
        down, up = self._counted(below, step), self._counted(below + 1, step)
        rises = count - below >= 0.5
        smooth = delta * ~discrete
        if isinstance(ball, LinfBall):
            down = down.where(down <= allowed, self._counted((below - 1).clamp(min=0), step))
            rises &= up <= allowed
        elif not isinstance(ball, L0Ball):
            p = ball.p
            order = (count - below).argsort(dim=1, descending=True, stable=True)
            bill = ((up**p - down**p) * rises).gather(1, order).cumsum(1)
            fits = bill + (down**p).sum(1, True) <= allowed**p
            rises &= torch.empty_like(fits).scatter_(1, order, fits)
            used = (up.where(rises, down) ** p).sum(1, True)
            spare = ((allowed / (1 + _NOISE)) ** p - used).clamp(min=0) ** (1 / p)
            stretch = (spare / ball.size(smooth)[:, None]).nan_to_num(0, 0)
            smooth = (smooth * stretch.clamp(max=_MOST_STRETCH)).clamp(low, high)
        return smooth + up.where(rises, down).copysign(delta)

    def _counted(self, count: Tensor, step: Tensor) -> Tensor:
        """The size of so many steps, to the bit as the judge measures it."""
        columns = len(self.scale)
        sizes = count * step
        sizes[:, :columns] = self._price(count[:, :columns]) * step[:, :columns].sign()
        return sizes

    def place(self, rows: Tensor, delta: Tensor) -> Tensor:
        """The rows at points of the lattice, rounded inwards in each column's dtype."""
        inputs, low, high = self.inputs[rows], self.low[rows], self.high[rows]
        wanted, options = delta[:, : len(self.scale)], delta[:, len(self.scale) :]
        moved = inputs + wanted * self.scale / self.cost * (1 - 1e-15)
        moved = low.where(wanted <= self._price(low - inputs), moved)
        moved = high.where(wanted >= self._price(high - inputs), moved)
        moved = moved.round().where(self.whole, moved)
        for kind, held in self.floats.items():
            own, value = inputs.to(kind), moved.to(kind)
            exact = value.double()
            beyond = (self._price((exact - own).abs()) > wanted.abs()) | (exact < low)
            beyond |= exact > high
            # Where a dtype cannot hold some whole number, all that it can hold is whole.
            beyond &= (exact != moved) | ~self.whole
            moved = value.nextafter(own).where(beyond, value).double().where(held, moved)
        examples = moved.where(wanted != 0, inputs)
        if (choices := self.choices).groups:
            chosen = choices.best(options)
            changes = (options.gather(1, chosen) > 0)[:, choices.owner]
            values = choices.values(chosen).where(changes, inputs[:, choices.columns])
            examples.index_copy_(1, choices.columns, values)
        return examples

    def moves(self, rows: Tensor, examples: Tensor) -> Tensor:
        """The perturbations that lead to examples, at their true costs."""
        plain = self._price(examples - self.inputs[rows]).nan_to_num(0) * self.plain
        if not self.choices.groups:
            return plain
        costs = self.lattice.high[rows, len(self.scale) :]
        return torch.cat([plain, costs * self.choices.marks(self.choices.which(examples))], 1)

    def holds(self, rows: Tensor, examples: Tensor) -> Tensor:
        """Whether each example is a row that its sample can become, at whatever cost."""
        inputs, choices = self.inputs[rows], self.choices
        inside = (examples >= self.low[rows]) & (examples <= self.high[rows])
        inside &= (examples == examples.round()) | ~self.whole
        inside &= self.stored(examples) == examples
        kept = (examples == inputs) | (examples.isnan() & inputs.isnan())
        can_move = self.plain.index_fill(0, choices.columns, True)
        valid = ((inside & can_move) | kept).all(1)
        if choices.groups:
            options = choices.which(examples)
            misfits = choices.total(choices.values(options) != examples[:, choices.columns])
            is_offered = choices.offered[options] & (misfits == 0)
            valid &= (is_offered | (choices.total(~kept[:, choices.columns]) == 0)).all(1)
        return valid

    def stored(self, values: Tensor) -> Tensor:
        """The nearest values that the columns of floats can hold."""
        for kind, held in self.floats.items():
            values = values.to(kind).double().where(held, values)
        return values

    def rates(self, rows: Tensor, slopes: Tensor) -> Tensor:
        """`slopes` are by column, and then by option if the model knows those."""
        width, choices, lattice = len(self.scale), self.choices, self.lattice
        rates = slopes[:, :width] * self.scale / self.cost
        if lattice.own is not None:
            by_option = slopes[:, width : width + len(choices.value)]
            if slopes.shape[1] == width:
                by_option = slopes[:, choices.column] * choices.value
            own = by_option.gather(1, lattice.own[rows] + choices.first)[:, choices.choice]
            rates = torch.cat([rates, (by_option - own) / lattice.step[rows, width:]], 1)
        return rates.where(lattice.high[rows] > lattice.low[rows], 0.0)

    def directions(self, rows: Tensor, rates: Tensor) -> Tensor:
        """Rates as a gradient that a search can follow."""
        step, choices = self.lattice.step[rows], self.choices
        if choices.groups:
            # Only the best option is pushed up. The others are pushed down, out of its way.
            options = slice(len(self.scale), None)
            rise = rates[:, options] * step[:, options]
            best = choices.best(-rise)
            least = rise.gather(1, best)
            rise = (rise - least[:, choices.choice]).scatter_(1, best, least)
            rates[:, options] = (rise / step[:, options]).nan_to_num(0, 0, 0)
        return (rates * FREE).where(step == FREE, rates) if self._has_free else rates
