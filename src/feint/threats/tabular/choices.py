"""Categories and one-hot groups: columns that together hold one of a few options."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Choice:
    """Columns that together hold one of a few options: a category, or a one-hot group.

    Attributes:
        options: The columns' values under each option. Whatever the table holds is among them.
        offered: Whether an attacker may move to each option.
        cost: What any change counts for. With `None`, a change is measured as a number's is.
    """

    columns: list[int]
    options: np.ndarray
    offered: np.ndarray
    cost: float | None

    def which(self, values: np.ndarray) -> np.ndarray:
        """Each row's option."""
        weights = np.arange(1.0, len(self.columns) + 1)
        keys = self.options @ weights
        order = keys.argsort()
        return order[np.searchsorted(keys[order], values[:, self.columns] @ weights)]


class Choices:
    """Several choices as tensors on one device, so that no step loops over them.

    Their options lie side by side. Each gives a value to one column of its choice, and 0 to the
    others: a category has one column, and a one-hot group a single 1 at most.

    Attributes:
        groups: Each choice's run of options.
        choice, column, value, offered: For each option: its choice, the column that it sets, the
            value that it puts there, and whether an attacker may move to it.
        columns, owner: The columns of all the choices, and each one's choice.
    """

    def __init__(self, choices: list[Choice], device: torch.device) -> None:
        def joined(parts: list, dtype: type) -> Tensor:
            values: np.ndarray = np.concatenate([np.empty(0, dtype), *parts]).astype(dtype)
            return torch.from_numpy(values).to(device)

        counts = [len(one.options) for one in choices]
        widths = [len(one.columns) for one in choices]
        self.groups = [slice(*ends) for ends in pairwise(accumulate(counts, initial=0))]
        self.first = joined([[group.start] for group in self.groups], np.int64)
        self.choice = joined([np.repeat(range(len(choices)), counts)], np.int64)
        self.owner = joined([np.repeat(range(len(choices)), widths)], np.int64)
        self.columns = joined([one.columns for one in choices], np.int64)
        self.value = joined([one.options.sum(1) for one in choices], float)
        self.offered = joined([one.offered for one in choices], bool)
        set_columns = [np.take(one.columns, one.options.argmax(1)) for one in choices]
        self.column = joined(set_columns, np.int64)
        costs = [np.nan if one.cost is None else one.cost for one in choices]
        self._cost = joined([np.repeat(costs, counts)], float)

    def total(self, flags: Tensor) -> Tensor:
        """How many of each choice's `columns` have their flag set."""
        counts = flags.new_zeros((len(flags), len(self.groups)), dtype=torch.int64)
        return counts.index_add_(1, self.owner, flags.long())

    def best(self, worth: Tensor) -> Tensor:
        """Each choice's first option of the greatest worth. NaN is the greatest, as in `argmax`."""
        choice, shape = self.choice.expand_as(worth), (len(worth), len(self.groups))
        worth = worth.nan_to_num(torch.inf, torch.inf, -torch.inf)
        most = worth.new_full(shape, -torch.inf).scatter_reduce_(1, choice, worth, "amax")
        count = len(self.choice)
        place = torch.arange(count, device=worth.device).where(worth == most[:, self.choice], count)
        return place.new_full(shape, count).scatter_reduce_(1, choice, place, "amin")

    def marks(self, options: Tensor) -> Tensor:
        """For each option, whether it is the one that is given for its choice."""
        return options[:, self.choice] == torch.arange(len(self.choice), device=options.device)

    def values(self, options: Tensor) -> Tensor:
        """What `columns` hold, given an option for each choice."""
        options = options[:, self.owner]
        return self.value[options].where(self.column[options] == self.columns, 0.0)

    def which(self, rows: Tensor) -> Tensor:
        """The option that each row has of each choice. It is arbitrary if the row has none."""
        held = rows[:, self.column]
        matches = (held == self.value) | (held.isnan() & self.value.isnan())
        # An empty one-hot group has its 0 wherever another option has not got its 1.
        return self.best(matches.double() + (matches & (self.value != 0)))

    def costs(self, rows: Tensor, low: Tensor, high: Tensor, scale: Tensor, cost: Tensor) -> Tensor:
        """What each row pays for each option: 0 for its own, and inf if it is out of reach."""
        column = self.column
        needs_value = ~((low <= 0) & (high >= 0))
        others_need = self.total(needs_value[:, self.columns])[:, self.choice]
        allowed = self.offered & (others_need == needs_value[:, column])
        allowed &= (self.value >= low[:, column]) & (self.value <= high[:, column])
        as_number = (self.value - rows[:, column]).abs() * cost[column] / scale[column]
        costs = as_number.where(self._cost.isnan(), self._cost).where(allowed, torch.inf)
        return costs.scatter_(1, self.which(rows), 0.0)
