"""Points past the boundary, which searches on labels start from and then bring nearer."""

import math

import torch
from torch import Tensor

from feint.core.findings import Finding
from feint.search.judge import best_per_row
from feint.search.search import Search
from feint.threats.balls import Ball, noise

NO_START = Finding(
    "no_start",
    "For some samples no input was found that meets the goal, at any distance, so the search had "
    "nowhere to start. They are undecided, and do not count as robust.",
)
_DRAWS = 40
# Labels cannot show how near the boundary a point is, so examples stand off by this share.
_STANDOFF = 5e-4


class BoundaryPoints:
    """Each open sample's smallest known perturbation that meets its goal, within eps or not.

    Attributes:
        delta, size: By row of the block. The size is infinite until there is one.
    """

    def __init__(self, search: Search, method: str) -> None:
        self.search, self.method, self.region = search, method, search.domain
        self.delta = torch.zeros_like(self.region.origin)
        self.size = torch.full_like(self.delta[:, 0], torch.inf)
        known = (search.judge.open & search.judge.clear).nonzero()[:, 0]
        if len(known):
            self.delta[known] = search.examples(known)
            self.size[known] = self.region.ball.size(self.delta[known])

    def rows(self, passes: int = 1) -> Tensor:
        """The open samples that have a point to work on, and queries left."""
        rows = (self.search.judge.open & self.size.isfinite()).nonzero()[:, 0]
        return rows[self.search.can_afford(rows, passes)]

    def meets(self, rows: Tensor, delta: Tensor) -> Tensor:
        """Asks the model. It is a no for a sample that has no queries to spare."""
        search = self.search
        met = search.can_afford(rows, 1)
        if met.any():
            rows, delta = (rows, delta) if met.all() else (rows[met], delta[met])
            met = met.masked_scatter(
                met, search.margins(rows, self.region.origin[rows] + delta) < 0
            )
        return met

    def keep(self, rows: Tensor, delta: Tensor) -> None:
        """Takes in points that meet the goal. Those within eps go to the judge at once."""
        size = self.region.ball.size(delta)
        best = best_per_row(rows, size, size <= self.size[rows])
        rows = rows[best]
        self.delta[rows], self.size[rows] = delta[best], size[best]
        if (radius := self.search.region.radius) is not None:
            self._submit(rows[self.size[rows] <= radius[rows, 0]])

    def finish(self) -> Tensor:
        """Hands in the best points, and flags the samples that have one."""
        self._submit((self.search.judge.open & self.size.isfinite()).nonzero()[:, 0])
        lacking = self.search.judge.open & self.size.isinf() & ~self.search.budget.starved
        if self.search.judge.block.eps is not None and lacking.any():
            self.search.findings.append(NO_START)
        return self.size.isfinite()

    def _submit(self, rows: Tensor) -> None:
        search = self.search
        if len(rows):
            delta = search.region[rows].project(self.delta[rows] * (1 + _STANDOFF))
            clear = search.judge.submit(rows, delta, self.method)
            search.attempts.note(rows, delta)
            search.attempts.note_example(rows[clear], delta[clear], self.size[rows[clear]])
            again = rows[~clear & (self.size[rows] <= search.judge.block.radius)]
            search.submit_if_smaller(again, self.delta[again], self.method)

    def start(self, neighbours: int) -> None:
        """Bisects towards noise that meets the goal, and towards the nearest samples that do."""
        search, rows = self.search, self.search.open_rows()
        if not len(rows):
            return
        clean = search.judge.clean_prediction
        every = torch.arange(len(clean), device=rows.device)
        places = search.towards(rows[:1].expand(len(clean)), every).float()
        gaps = torch.cdist(places[rows], places)
        gaps = gaps.where(search.goal[rows[:, None]].met_by(clean), torch.inf)
        gaps, nearest = gaps.topk(min(neighbours, len(clean)), largest=False)
        for gap, other in zip(gaps.T, nearest.T, strict=True):
            some = gap.isfinite() & search.judge.open[rows]
            self._try(rows[some], search.towards(rows[some], other[some]))
        # The domain's corners meet the goal more often, which counts if there is only one try.
        first = int(search.passes_left(rows) < 1)
        for draw in range(first, _DRAWS):
            rows = rows[search.judge.open[rows] & (self.size[rows].isinf() | (draw == first))]
            if len(rows):
                self._try(rows, self._noise(rows, draw))

    def _noise(self, rows: Tensor, draw: int) -> Tensor:
        """Uniform in the domain at first. Later draws are sparser, and wider if there is room."""
        region, generator = self.region[rows], self.search.generator
        far = region.width * 2.0 ** (draw // 2)
        low, high = region.low.clamp(min=-far), region.high.clamp(max=far)
        share = noise(low, generator)
        delta = low.lerp(high, share.round() if draw % 2 else share)
        if draw % 4 > 1:
            delta *= noise(low, generator) < noise(low[:, :1], generator)
        return delta

    def _try(self, rows: Tensor, delta: Tensor) -> None:
        search, met = self.search, self.meets(rows, delta)
        if search.judge.block.eps is None and search.budget.limited:
            # With no query to spare, a point goes to the judge as it is: any example is a bound.
            untried = ~met & ~search.judge.clear[rows] & ~search.can_afford(rows, 1)
            clear = search.judge.submit(rows[untried], delta[untried], self.method)
            found = rows[untried][clear]
            search.attempts.note_example(found, delta[untried][clear], search.judge.size[found])
        if met.any():
            self.keep(rows[met], self.bisect(rows[met], delta[met], self.region.ball, 0.01))

    def bisect(self, rows: Tensor, delta: Tensor, ball: Ball, tolerance: float) -> Tensor:
        """Pulls points in to the boundary: by clipping under Linf, and otherwise by scaling."""
        size = delta.abs().amax(1, keepdim=True)
        low, high = torch.zeros_like(size), torch.ones_like(size)

        def at(share: Tensor) -> Tensor:
            return delta.clamp(-share * size, share * size) if ball.p == math.inf else share * delta

        for _ in range(math.ceil(-math.log2(tolerance))):
            middle = (low + high) / 2
            met = self.meets(rows, at(middle))[:, None]
            low, high = low.where(met, middle), middle.where(met, high)
        return at(high)
