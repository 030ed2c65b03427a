"""Which of a descent's iterates go to the judge."""

from dataclasses import dataclass

import torch
from torch import Tensor

from feint.search.state import Walk


@dataclass(frozen=True)
class AnySuccess:
    """For a given eps: an iterate that meets the goal, and the last one.

    Args:
        at_once: Judge a success when it appears, and not only if the last iterate fails.
    """

    method: str
    at_once: bool

    def notice(self, walk: Walk) -> None:
        # One draw of a random model says little, so only the end of its run is judged.
        if walk.search.judge.draws > 1:
            return
        if self.at_once:
            self._submit(walk, walk.margin <= 0, walk.delta)
        else:
            _keep_least(walk, walk.margin.where(walk.margin <= 0, torch.inf))

    def finish(self, walk: Walk, measured: bool) -> None:
        """`measured` says whether `walk.margin` belongs to the last iterate."""
        search = walk.search
        search.record(walk.rows, walk.delta, walk.margin if measured else search.closest[walk.rows])
        hopeless = (walk.margin > 0) if measured else torch.zeros_like(walk.rows, dtype=torch.bool)
        self._submit(walk, ~hopeless, walk.delta)
        if "kept" in walk.memory:
            self._submit(walk, walk.memory["kept_key"].isfinite(), walk.memory["kept"])

    def _submit(self, walk: Walk, flagged: Tensor, delta: Tensor) -> None:
        flagged = flagged & walk.search.judge.open[walk.rows]
        if flagged.any():
            walk.search.judge.submit(walk.rows[flagged], delta[flagged], self.method)


@dataclass(frozen=True)
class Smallest:
    """The smallest iterate that meets the goal with `confidence` to spare."""

    method: str
    confidence: float

    def notice(self, walk: Walk) -> None:
        size = walk.region.ball.size(walk.delta)
        # Half precision misplaces the boundary, so what it finds yields to anything near its size.
        key = 1.1 * size if walk.half else size
        _keep_least(walk, key.where(walk.beyond(self.confidence), torch.inf))

    def finish(self, walk: Walk, measured: bool) -> None:
        if measured:
            self.notice(walk)
        search = walk.search
        search.record(walk.rows, walk.delta, torch.full_like(search.closest[walk.rows], torch.inf))
        if "kept" in walk.memory:
            found = walk.memory["kept_key"].isfinite()
            search.offer(walk.rows[found], walk.memory["kept"][found], self.method)


def _keep_least(walk: Walk, key: Tensor) -> None:
    """Remembers, per lane, the perturbation with the least key so far."""
    memory = walk.memory
    if "kept" not in memory:
        memory.update(kept=torch.zeros_like(walk.delta), kept_key=torch.full_like(key, torch.inf))
    better = (key < memory["kept_key"]).nonzero()[:, 0]
    memory["kept"][better], memory["kept_key"][better] = walk.delta[better], key[better]
