"""Runs a descent under the judge, and drops finished samples between stretches of steps.

Only this file waits for the device or changes a shape. On a CPU a stretch is one step.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from feint.search.goal import Goal
from feint.search.iterate import Best, Context, Iterate
from feint.search.search import Search
from feint.threats.region import Region

# Is shown the full-precision logits of a stretch of steps, shaped (steps, runs, classes).
Observer = Callable[[Iterate, Tensor], None]

# Runs go in groups of about this many values. It does not depend on the batch size, so neither
# do the random numbers that a run gets.
_CPU_GROUP_VALUES, _ACCELERATOR_GROUP_VALUES = 2**19, 2**25
_LEAST_GROUP = 8
_LONGEST_STRETCH = 16
_STRETCH_VALUES = 2**26


class Iterative(Protocol):
    """What the driver needs of `attacks.Descent`."""

    @property
    def name(self) -> str: ...
    @property
    def passes(self) -> int: ...
    @property
    def early_stop(self) -> bool: ...

    def begin(
        self, context: Context, region: Region, goal: Goal, rows: Tensor, known_size: Tensor
    ) -> Iterate: ...
    def advance(self, at: Iterate) -> Tensor: ...
    def notice_smallest(self, at: Iterate) -> None: ...


@dataclass(frozen=True)
class Runs:
    """What came of a descent.

    Attributes:
        informed: Per sample of the block, whether a run of it got a gradient that is not 0.
        size: Per run, the size of its smallest success, where that was sought.
    """

    informed: Tensor
    size: Tensor


def drive(
    method: Iterative,
    search: Search,
    rows: Tensor,
    rivals: Tensor | None = None,
    observe: Observer | None = None,
) -> Runs:
    """One run for each entry of `rows`, towards its entry of `rivals` if there are any."""
    judge, region = search.judge, search.region
    runs = Runs(torch.zeros_like(judge.open), region.origin.new_full((len(rows),), torch.inf))
    for group in groups(rows, max(search.features, judge.clean_logits.shape[1])):
        share = len(group) / max(1, len(rows))
        group = group[judge.open[rows[group]]]
        if not len(group):
            search.progress.advance(share)
            continue
        own = rows[group]
        goal = replace(search.goal[own], rival=None if rivals is None else rivals[group])
        at = method.begin(search.context, region[own], goal, own, search.attempts.size[own])
        at.runs = group
        if judge.block.eps is None:
            at.smallest = Best.none_yet(at.delta)
        _Group(method, search, runs, observe).run(at, share)
    return runs


def groups(rows: Tensor, width: int) -> tuple[Tensor, ...]:
    """The positions in `rows`, split up for runs that have `width` values each."""
    values = _CPU_GROUP_VALUES if rows.is_cpu else _ACCELERATOR_GROUP_VALUES
    count = math.ceil(len(rows) / max(_LEAST_GROUP, values // width))
    return torch.arange(len(rows), device=rows.device).tensor_split(count or 1)


class _Group:
    def __init__(
        self, method: Iterative, search: Search, runs: Runs, observe: Observer | None
    ) -> None:
        self._method, self._search, self._runs, self._observe = method, search, runs, observe
        self._all_informed = False

    def run(self, at: Iterate, share_of_progress: float) -> None:
        search = self._search
        while at.index < at.steps:
            if search.budget.limited:
                at = self._finish(at, ~search.can_afford(at.rows, self._method.passes + 1))
            if not len(at.rows):
                break
            began = at.index
            at = self._take_steps(at, self._stretch(at))
            if at.stopped is not None:
                at = self._finish(at, at.stopped)
            search.progress.advance(share_of_progress * (at.index - began) / at.steps)
        search.progress.advance(share_of_progress * (1 - at.progress))
        self._conclude(at)

    def _stretch(self, at: Iterate) -> int:
        """Most samples that break do so early, so stretches start short."""
        if at.delta.is_cpu or self._search.budget.limited:
            return 1
        end = at.half_steps if at.half else at.steps
        room = max(1, _STRETCH_VALUES // at.delta.numel())
        return min(max(4, at.index), _LONGEST_STRETCH, room, end - at.index)

    def _take_steps(self, at: Iterate, count: int) -> Iterate:
        half, deltas, logits = at.half, [], []
        informed = None
        for _ in range(count):
            deltas.append(at.delta)
            gradient = self._method.advance(at)
            logits.append(at.logits)
            if not self._all_informed:
                # A method on scores has a gradient without entries, and needs none.
                alive = gradient.any(1) | (gradient.shape[1] == 0)
                informed = alive if informed is None else informed | alive
        if informed is not None:
            self._all_informed = bool(informed.all())
            self._runs.informed[at.rows if self._all_informed else at.rows[informed]] = True

        margins = self._measure(at, torch.stack(logits), half)
        # One draw of a random model says little, so only the end of its run is judged.
        if at.smallest is not None or self._search.judge.is_random or margins is None:
            return at
        margin, when = margins.nan_to_num(torch.inf).min(0)
        every = torch.arange(len(when), device=when.device)
        delta = deltas[0] if count == 1 else torch.stack(deltas)[when, every]
        return self._take_successes(at, margin, delta)

    def _measure(self, at: Iterate, logits: Tensor, half: bool) -> Tensor | None:
        """The margins, unless none of them can meet the goal."""
        if self._observe is not None and not half:
            self._observe(at, logits)
        margins = at.goal.margin(logits)
        if (margins > 0).all():
            return None
        if not half:
            self._search.judge.note_nan(at.rows, margins.isnan().any(0))
        return margins

    def _take_successes(self, at: Iterate, margin: Tensor, delta: Tensor) -> Iterate:
        if not self._method.early_stop:
            at.deepest = at.deepest or Best.none_yet(delta)
            at.deepest.take(margin.where(margin <= 0, torch.inf), delta)
            return at
        self._submit(at.rows, margin <= 0, delta)
        wanted = self._search.judge.open[at.rows]
        done = (~wanted).nonzero()[:, 0]
        if not len(done):
            return at
        self._search.attempts.note(at.rows[done], delta[done], margin[done])
        return at[wanted.nonzero()[:, 0]]

    def _submit(self, rows: Tensor, flagged: Tensor, delta: Tensor) -> None:
        judge = self._search.judge
        chosen = (flagged & judge.open[rows]).nonzero()[:, 0]
        if len(chosen):
            judge.submit(rows[chosen], delta[chosen], self._method.name)

    def _finish(self, at: Iterate, ended: Tensor) -> Iterate:
        """Concludes the flagged runs, and gives the others."""
        if not ended.any():
            return at
        self._conclude(at[ended.nonzero()[:, 0]])
        return at[(~ended).nonzero()[:, 0]]

    def _conclude(self, at: Iterate) -> None:
        """Hands the runs' results to the judge."""
        search = self._search
        if not (at.index and len(at.rows)):
            return
        # Where nobody needs the last logits, the judge's own pass is the only one.
        needed = self._observe is not None or at.smallest is not None
        measured = needed and not search.judge.is_random
        if measured:
            at = replace(at, half_steps=0, logits=search.oracle.logits(at.query(at.delta)))
            self._measure(at, at.logits[None], half=False)
        if at.smallest is not None:
            if measured:
                self._method.notice_smallest(at)
            self._runs.size[at.runs] = at.smallest.key
            search.attempts.note(at.rows, at.delta)
            found = at.smallest.key.isfinite().nonzero()[:, 0]
            search.submit_if_smaller(at.rows[found], at.smallest.delta[found], self._method.name)
            return
        margin = at.margin if measured else None
        search.attempts.note(at.rows, at.delta, margin)
        hopeful = torch.ones_like(at.rows, dtype=torch.bool) if margin is None else ~(margin > 0)
        self._submit(at.rows, hopeful, at.delta)
        if at.deepest is not None:
            self._submit(at.rows, at.deepest.key.isfinite(), at.deepest.delta)
