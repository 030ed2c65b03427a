"""The engine's searches on scores alone."""

from dataclasses import replace

import torch
from torch import Tensor

from feint.attacks.coordinates import CoordinateSearch
from feint.attacks.descent import Descent
from feint.attacks.gradients import Averaged, FiniteDifferences, Gradient, ScoresOnly
from feint.attacks.minimal_steps import Linearised
from feint.attacks.objectives import Margin
from feint.attacks.square import Redraw, at_pattern
from feint.evaluation.pairs import RIVALS, Pairs, spread_over
from feint.evaluation.recipes import default_step
from feint.search.search import Search
from feint.search.state import Walk

MINIMUM_QUERIES = 100
FULL_QUERIES = 5000
_DUEL_QUERIES = 60
_PROBES = 800
_FEW_FEATURES = 150


def full_queries(search: Search, effort: str = "standard") -> int:
    """The length of a full search: less for samples with few features, which are soon exhausted."""
    queries = FULL_QUERIES * {"quick": 0.2, "standard": 1, "thorough": 4}[effort]
    return int(min(queries, queries * search.attempt.shape[1] // 200 + queries // 10))


def is_rugged(search: Search) -> bool:
    """Whether gradients are likely to miss something that a few changed features would find.

    Whole numbers and categories jump. Kernels and neighbours make islands in few dimensions.
    """
    few = search.attempt.shape[1] <= _FEW_FEATURES
    return search.region.has_steps or (few and search.model.has_islands)


class BlackBox:
    """Spends forward passes on one block.

    Attributes:
        moved: Whether a sample's margin has ever changed. If not, no search had a lead to follow.
    """

    def __init__(self, search: Search, pairs: Pairs) -> None:
        self._search, self._pairs = search, pairs
        self.moved = torch.zeros_like(search.searched)

    def square(self, rows: Tensor, queries: int) -> Tensor:
        """Runs Square with its schedule fitted to `queries`. Returns each row's least margin."""
        search = self._search
        if search.region.step is not None:  # A table's columns have no neighbours.
            return self.coordinates(rows, queries)
        least = search.closest.new_full((len(rows),), torch.inf)
        clean = search.goal.margin(search.judge.clean_logits)

        def observe(walk: Walk, logits: Tensor) -> None:
            self._pairs.observe(walk, logits)
            margin = walk.goal.margin(logits)
            least[walk.lanes] = least[walk.lanes].fmin(margin)
            change = (margin - clean[walk.rows]).abs()
            self.moved[walk.rows] |= change > search.judge.tolerance[walk.rows]

        step, scores = Redraw(pace=max(1, 1000 / queries)), self._steadied(ScoresOnly())
        recipe = Descent(Margin(), scores, step, steps=queries, start=at_pattern, label="Square")
        recipe.descend(search, rows, None, observe)
        return least

    def coordinates(self, rows: Tensor, queries: int) -> Tensor:
        search = self._search
        least = CoordinateSearch(max(1, queries)).descend(search, rows)
        change = (least - search.goal.margin(search.judge.clean_logits)[rows]).abs()
        self.moved[rows] |= (change > search.judge.tolerance[rows]) & least.isfinite()
        return least

    def beats_gradients(self) -> bool:
        """Whether a short search without gradients gets further than all the descents did."""
        search = self._search
        # Masking shows at both ends: samples that stall just short, and those that never moved.
        rows = spread_over(self._pairs.left().amin(1), max(4, len(search.open_rows()) // 50))
        if not len(rows):
            return False
        reached = self._pairs.least()[rows]
        search.progress.stage("Checking the gradients", 0.1)
        gain = reached - self.square(rows, _DUEL_QUERIES)
        wins = gain > 0.02 * search.goal.unit[rows] + 3 * search.judge.tolerance[rows]
        if wins.float().mean() > 0.25:
            return True
        if search.judge.open[rows].all():
            return False
        # One win may be luck, and the full search is dear. A short one of every survivor decides.
        rows = search.open_rows()
        self.square(rows, MINIMUM_QUERIES)
        return len(search.open_rows()) < 0.99 * len(rows)

    def breaks_nearest(self, queries: int) -> bool:
        """Whether Square breaks any of the nearest tenth of the survivors."""
        search = self._search
        count = max(8, len(search.open_rows()) // 10)
        rows = self._pairs.nearest_samples(count)
        search.progress.stage("Square on the nearest survivors", 0.5)
        self.square(rows, self.square_length(queries))
        return not search.judge.open[rows].all()

    def minimum_search(self, chosen: Tensor) -> None:
        self._search.progress.stage("Black-box search", 0.02)
        self.square(self._open(chosen), MINIMUM_QUERIES)

    def full_search(self, chosen: Tensor, queries: int = FULL_QUERIES) -> None:
        """Descents on finite differences, then Square, each with about `queries` per sample."""
        self.descend(chosen, queries, float(self._search.region.eps[0]))
        self._search.progress.stage("Black-box search", 0.9)
        self.square(self._open(chosen), self.square_length(queries))
        if len(self._search.shape) == 1 and self._search.region.step is None:
            self.coordinates(self._open(chosen), self.square_length(queries) // 2)

    def square_length(self, queries: int) -> int:
        """Fewer for samples with few features, whose corners are soon exhausted."""
        return min(queries, queries * self._search.attempt.shape[1] // 200 + 200)

    def descend(self, chosen: Tensor, queries: int, radius: float) -> None:
        """Descents on finite differences: a free one, and a short one towards each near rival."""
        search, pairs, region = self._search, self._pairs, self._search.region
        probes = min(region.origin.shape[1], _PROBES)
        if search.budget.cap is not None:
            queries = min(queries, (search.budget.cap - MINIMUM_QUERIES) // 3)
        if (steps := min(30, queries // (probes + 1))) < 2:
            return
        reach = min(radius, region.width) if region.ball.p else region.width
        gradient = self._steadied(FiniteDifferences(probes, reach))
        step = default_step(region.ball.p, minimal=region.radius is None)
        descent = Descent(Margin(0.05), gradient, step, steps=steps, label="finite differences")
        search.progress.stage("Black-box search", 0.3)
        descent.descend(search, self._open(chosen), None, pairs.observe)
        rivals = pairs.nearest_rivals(min(RIVALS, max(1, queries // (3 * probes))))
        search.progress.stage("Black-box search", 0.4)
        jumps = replace(descent, objective=Margin(), step=Linearised(), steps=3)
        jumps.descend(search, *pairs.lanes(rivals & chosen[:, None]), pairs.observe)

    def _open(self, chosen: Tensor) -> Tensor:
        return (chosen & self._search.judge.open).nonzero()[:, 0]

    def _steadied(self, gradient: Gradient) -> Gradient:
        return Averaged(gradient, 4) if self._search.judge.draws > 1 else gradient
