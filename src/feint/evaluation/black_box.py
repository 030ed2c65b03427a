"""The engine's searches on scores alone."""

from dataclasses import replace

import torch
from torch import Tensor

from feint.attacks.descent import Descent
from feint.attacks.gradients import Averaged, FiniteDifferences, Gradient, ScoresOnly
from feint.attacks.objectives import Margin
from feint.attacks.search import Search
from feint.attacks.square import Redraw, at_pattern
from feint.attacks.steps import Annealed
from feint.attacks.walk import Walk
from feint.evaluation.pairs import RIVALS, Pairs, spread_over

MINIMUM_QUERIES = 100
FULL_QUERIES = 5000
_DUEL_QUERIES = 60
_PROBES = 800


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
        least = search.closest.new_full((len(rows),), torch.inf)
        clean = search.goal.margin(search.judge.clean_logits)

        def observe(walk: Walk, logits: Tensor) -> None:
            self._pairs.observe(walk, logits)
            margin = walk.goal.margin(logits)
            least[walk.lanes] = least[walk.lanes].fmin(margin)
            self.moved[walk.rows] |= (margin - clean[walk.rows]).abs() > search.judge.clearance[
                walk.rows
            ]

        step, scores = Redraw(pace=max(1, 1000 / queries)), self._steadied(ScoresOnly())
        recipe = Descent(Margin(), scores, step, steps=queries, start=at_pattern, label="Square")
        recipe.descend(search, rows, None, observe)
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
        wins = gain > 0.02 * search.goal.scale[rows] + search.judge.clearance[rows]
        if search.judge.draws > 1:  # Chance alone would decide a close duel.
            wins &= gain > 0.5 * reached.abs()
        return bool((~search.judge.open[rows]).any() or wins.float().mean() >= 0.25)

    def minimum_search(self, chosen: Tensor) -> None:
        self._search.progress.stage("Black-box search", 0.02)
        self.square(self._open(chosen), MINIMUM_QUERIES)

    def full_search(self, chosen: Tensor, queries: int = FULL_QUERIES) -> None:
        """Descents on finite differences, then Square, each with about `queries` per sample."""
        search, pairs = self._search, self._pairs
        features = search.attempt.shape[1]
        probes = min(features, _PROBES)
        cap = search.budget.cap
        share = queries if cap is None else min(queries, (cap - MINIMUM_QUERIES) // 3)
        if (steps := min(20, share // (probes + 1))) >= 2:
            gradient = self._steadied(FiniteDifferences(probes, float(search.region.eps[0])))
            descent = Descent(
                Margin(0.05), gradient, Annealed(), steps=steps, label="finite differences"
            )
            search.progress.stage("Black-box search", 0.3)
            descent.descend(search, self._open(chosen), None, pairs.observe)
            if search.goal.target is None and search.model.reading.class_count > 2:
                rivals = min(RIVALS, share // (3 * probes))
                lanes = pairs.lanes(pairs.nearest_rivals(rivals) & chosen[:, None])
                search.progress.stage("Black-box search", 0.4)
                replace(descent, steps=3).descend(search, *lanes, pairs.observe)
        search.progress.stage("Black-box search", 0.9)
        self.square(self._open(chosen), min(queries, queries * features // 200 + 200))

    def _open(self, chosen: Tensor) -> Tensor:
        return (chosen & self._search.judge.open).nonzero()[:, 0]

    def _steadied(self, gradient: Gradient) -> Gradient:
        return Averaged(gradient, 4) if self._search.judge.draws > 1 else gradient
