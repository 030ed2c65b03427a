"""The default search's methods on scores alone."""

from dataclasses import replace

import torch
from torch import Tensor

from feint.attacks.coordinates import CoordinateSearch
from feint.attacks.descent import Descent
from feint.attacks.gradients import Averaged, FiniteDifferences, ScoresOnly
from feint.attacks.minimal_steps import Linearised
from feint.attacks.objectives import Margin
from feint.attacks.square import Redraw, at_pattern
from feint.evaluation.effort import MINIMUM_QUERIES
from feint.evaluation.pairs import RIVALS, Pairs
from feint.evaluation.recipes import styles
from feint.search.driver import drive
from feint.search.iterate import Gradient, Iterate
from feint.search.search import Search

_PROBES = 800


class BlackBox:
    """Spends forward passes on one block.

    Attributes:
        moved: Whether a sample's margin has ever changed. If not, no search had a lead to follow.
    """

    def __init__(self, search: Search, pairs: Pairs) -> None:
        self._search, self._pairs = search, pairs
        self._clean = search.goal.margin(search.judge.clean_logits)
        self.moved = torch.zeros_like(search.judge.open)

    def square(self, rows: Tensor, queries: int) -> Tensor:
        """Runs Square with its schedule fitted to `queries`. Returns each row's least margin."""
        if self._search.region.is_table:
            return self.coordinates(rows, queries)
        least = torch.full_like(self._clean[rows], torch.inf)

        def observe(at: Iterate, logits: Tensor) -> None:
            self._pairs.observe(at, logits)
            margins = at.goal.margin(logits)
            least[at.runs] = least[at.runs].fmin(margins.nan_to_num(torch.inf).amin(0))
            self.moved[at.rows] |= ((margins - self._clean[at.rows]).abs() > at.goal.tolerance).any(
                0
            )

        recipe = Descent(
            Margin(),
            self._steadied(ScoresOnly()),
            Redraw(pace=max(1, 1000 / queries)),
            steps=queries,
            start=at_pattern,
            label="Square",
            fp32_share=1,
        )
        drive(recipe, self._search, rows, None, observe)
        return least

    def coordinates(self, rows: Tensor, queries: int) -> Tensor:
        least = CoordinateSearch(max(1, queries)).descend(self._search, rows)
        change = (least - self._clean[rows]).abs()
        self.moved[rows] |= (change > self._search.judge.tolerance[rows]) & least.isfinite()
        return least

    def descend(self, queries: int, radius: float) -> None:
        """Descents on finite differences: a free one, and a short one towards each near rival."""
        search, pairs, region = self._search, self._pairs, self._search.region
        probes = min(search.features, _PROBES)
        if search.budget.cap is not None:
            queries = min(queries, (search.budget.cap - MINIMUM_QUERIES) // 3)
        if (steps := min(30, queries // (probes + 1))) < 2:
            return
        reach = region.width if region.ball.counts else min(radius, region.width)
        gradient, style = self._steadied(FiniteDifferences(probes, reach)), styles(region.ball)[0]
        step = style.step if region.radius is not None and style.step else style.minimal_step
        descent = Descent(
            Margin(0.05), gradient, step, steps=steps, label="finite differences", fp32_share=1
        )
        search.progress.stage("Black-box search", 0.3)
        drive(descent, search, search.open_rows(), None, pairs.observe)
        rivals = pairs.nearest_rivals(min(RIVALS, max(1, queries // (3 * probes))))
        search.progress.stage("Black-box search", 0.4)
        jumps = replace(descent, objective=Margin(), step=Linearised(), steps=3)
        drive(jumps, search, *pairs.runs(rivals), pairs.observe)

    def _steadied(self, gradient: Gradient) -> Gradient:
        return Averaged(gradient, 4) if self._search.judge.is_random else gradient
