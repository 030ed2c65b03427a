"""Ranks (sample, rival class) pairs by how near they have come to breaking."""

import copy

import torch
from torch import Tensor

from feint.search.goal import Goal
from feint.search.iterate import Iterate
from feint.search.search import Search

RIVALS = 9
LINEAR_RIVALS = 20
# Beyond this many classes, only each sample's likeliest are followed, which bounds the memory.
_MOST_FOLLOWED = 1000


class Pairs:
    """The least lead of each sample's label over each other class, at any point tried.

    There is a row for each sample, and a column for each rival. A targeted search has one column,
    and its lead is the margin.
    """

    def __init__(self, search: Search) -> None:
        self._judge, logits = search.judge, search.judge.clean_logits
        self._targeted = search.goal.target is not None
        self._followed = None
        if logits.shape[1] > _MOST_FOLLOWED and not self._targeted:
            self._followed = logits.topk(_MOST_FOLLOWED).indices
        self._least = self._leads(logits, search.goal, slice(None))
        self._clean = self._least.abs() + search.judge.tolerance[:, None]

    def _leads(self, logits: Tensor, goal: Goal, rows: Tensor | slice) -> Tensor:
        if self._targeted:
            return goal.margin(logits)[..., None]
        own, others = goal.split(logits)
        if self._followed is not None:
            others = others.gather(-1, self._followed[rows].expand(*logits.shape[:-1], -1))
        return own[..., None] - others

    def copy(self) -> "Pairs":
        pairs = copy.copy(self)
        pairs._least = self._least.clone()
        return pairs

    def observe(self, at: Iterate, logits: Tensor) -> None:
        leads = self._leads(logits, at.goal, at.rows).nan_to_num_(torch.inf, torch.inf).amin(0)
        self._least.scatter_reduce_(0, at.rows[:, None].expand_as(leads), leads, "amin")

    def loosen(self, flagged: Tensor) -> None:
        """Sets the flagged samples back a little, once their radius has shrunk."""
        self._least[flagged] = self._least[flagged].clamp(min=0) + 0.1 * self._clean[flagged]

    def least(self) -> Tensor:
        """Each sample's least margin."""
        return self._least.amin(1)

    def left(self) -> Tensor:
        """Per sample and rival, the share of the clean lead that is left; inf once it is moot."""
        left = (self._least / self._clean).nan_to_num(torch.inf, torch.inf)
        return left.where(self._judge.open[:, None], torch.inf)

    def nearest_samples(self, count: int, reach: float = torch.inf) -> Tensor:
        """The rows of the open samples that have least of a lead left, and no more than `reach`."""
        left = self.left().amin(1)
        return (lowest(left, count) & (left <= reach)).nonzero()[:, 0]

    def nearest_rivals(self, count: int = RIVALS, *, by_share: bool = False) -> Tensor:
        """A flag on each open sample's nearest rivals, however many classes there are."""
        leads = self.left() if by_share else self._least
        nearest = leads.topk(min(count, leads.shape[1]), largest=False).indices
        flags = torch.zeros_like(self._least, dtype=torch.bool).scatter_(1, nearest, True)
        return flags & self.left().isfinite()

    def runs(self, flags: Tensor) -> tuple[Tensor, Tensor | None]:
        """The flagged pairs as rows and rivals, nearest first."""
        rows, columns = flags.nonzero().T
        order = self.left()[rows, columns].argsort(stable=True)
        return rows[order], self.rivals(rows[order], columns[order])

    def rivals(self, rows: Tensor, columns: Tensor) -> Tensor | None:
        """The classes at these places."""
        if self._targeted:
            return None
        return columns if self._followed is None else self._followed[rows, columns]


def lowest(values: Tensor, count: int) -> Tensor:
    """Flags the least finite values."""
    order = values.flatten().argsort(stable=True)[:count]
    flags = torch.zeros(values.numel(), dtype=torch.bool, device=values.device)
    flags[order] = True
    return flags.view_as(values) & values.isfinite()


def spread_over(values: Tensor, count: int) -> Tensor:
    """The positions of up to `count` finite values, evenly spaced in rank."""
    order = values.argsort(stable=True)[: int(values.isfinite().sum())]
    places = torch.linspace(0, len(order) - 1, min(count, len(order)), device=values.device)
    return order[places.round().long()]
