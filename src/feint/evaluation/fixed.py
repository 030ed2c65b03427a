"""The schedule for a given eps: ever longer descents on ever fewer (sample, rival) pairs."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from feint.attacks.apgd import APGD
from feint.attacks.descent import Descent, at_random
from feint.evaluation import findings
from feint.evaluation.black_box import BlackBox
from feint.evaluation.boundary import linear_step
from feint.evaluation.effort import MINIMUM_QUERIES, Effort, Rung, fitted
from feint.evaluation.labels_only import search_labels
from feint.evaluation.pairs import LINEAR_RIVALS, lowest, spread_over
from feint.evaluation.recipes import Contender, contenders, last_steps
from feint.evaluation.schedule import Schedule
from feint.search.iterate import Iterate
from feint.search.search import Search

_OPENING_STEPS = 6
_RIVAL_STEPS = 3
_SCREENED_RIVALS = 2
_RACE_STEPS = 10
_LEAST_RACE_PAIRS, _MOST_RACE_PAIRS = 4, 12
_DUEL_QUERIES = 60
_STAND_IN_QUERIES = 1000
# A rung reaches this much further down the ranking than its furthest success.
_REACH = 1.5


class FixedSchedule(Schedule):
    """Pairs are ranked by the share of the label's lead that is left."""

    def __init__(self, search: Search, effort: Effort) -> None:
        super().__init__(search, effort)
        self._black_box = BlackBox(search, self.pairs)
        self._after_opening, self._last_gain = 0, math.inf
        # Elsewhere a short run says too little about where a longer one would end.
        self._is_predictable = search.region.ball.p == math.inf and not search.judge.is_random

    def descend(self) -> None:
        search, ball = self.search, self.search.region.ball
        self.contenders = contenders(self.sources, ball)
        search.progress.stage("Opening steps", 0.08)
        self.run(self.contenders[0].within_eps(_OPENING_STEPS), search.open_rows())
        self._after_opening = len(search.open_rows())
        if ball.is_sparse:  # Only here can a few steps miss a linear model's optimum.
            self._run_pairs(linear_step(self.sources[0]), self.pairs.nearest_rivals(LINEAR_RIVALS))
        # Under a limit, the race would take from some samples what their minimum search needs.
        if not search.budget.limited:
            self._race()
        self._try_rivals()
        had_minimum = ~search.budget.starved
        if search.budget.limited:
            self._race()
        rungs = self.effort.sparse_rungs if ball.is_sparse else self.effort.rungs
        self._climb(rungs, 0.1 if self.effort.further_rungs else 0.9)
        self.covered = had_minimum & self.informed

    def _run_pairs(self, recipe: Descent, flags: Tensor) -> None:
        self.run(recipe, *self.pairs.runs(flags))

    def _try_rivals(self) -> None:
        """A few steps towards each of every survivor's nearest rival classes."""
        self.search.progress.stage("Steps towards each rival class", 0.4)
        flags = self.pairs.nearest_rivals()
        rivals = max(1, int(flags.sum(1).max()))
        if self._is_predictable and rivals > 2 * _SCREENED_RIVALS:
            self._run_pairs(self.contenders[0].within_eps(1), flags)
            flags = self.pairs.nearest_rivals(_SCREENED_RIVALS, by_share=True)
        # A sample that has few rivals gets longer runs, so that none gets less in all.
        steps = max(_RIVAL_STEPS, 2 * _OPENING_STEPS // rivals)
        self._run_pairs(self.contenders[0].within_eps(steps), flags)

    def _race(self) -> None:
        """The score is the share of the margin that is left, on pairs from the nearer half."""
        search = self.search
        left, nearest = self.pairs.left().min(1)
        survivors, count = len(search.open_rows()), _MOST_RACE_PAIRS
        if self._is_predictable:  # The race should cost less than the runs that it chooses for.
            count = min(count, max(_LEAST_RACE_PAIRS, survivors // 5))
        nearer_half = lowest(left, max(count, survivors // 2))
        flags = torch.zeros_like(self.pairs.left(), dtype=torch.bool)
        chosen = spread_over(left.where(nearer_half, torch.inf), count)
        flags[chosen, nearest[chosen]] = True
        rows, rivals = self.pairs.runs(flags)

        def score(contender: Contender) -> Tensor:
            end = torch.full_like(left[rows], torch.inf)

            def observe(at: Iterate, logits: Tensor) -> None:
                self.pairs.observe(at, logits)
                if at.index == at.steps:
                    end[at.runs] = (at.goal.margin(logits[-1]) / at.goal.unit).clamp(-1, 1)

            recipe = replace(contender.within_eps(_RACE_STEPS, at_random), early_stop=False)
            self.run(recipe, rows, rivals, observe)
            return end

        # Every recipe gets every pair, also one that an earlier recipe has broken.
        with search.judge.keeping_open():
            self.race(score, short=self._is_predictable)

    def _climb(self, rungs: tuple[Rung, ...], share_of_progress: float) -> None:
        search = self.search
        for done, rung in enumerate(rungs):
            share, idle = share_of_progress / (len(rungs) - done), 0
            for turn in range(rung.rounds):
                survivors = len(search.open_rows())
                search.progress.stage(f"Runs of {rung.steps} steps", share / rung.patience)
                # Each sample that broke late is a sign of more like it.
                population = survivors + 3 * (self._after_opening - survivors)
                recipe = self.placed(rung.places, turn).within_eps(rung.steps, at_random)
                count = max(rung.least, math.ceil(rung.pairs * population))
                self._extend(recipe, count, self._reach(rung, idle))
                idle = idle + 1 if len(search.open_rows()) == survivors else 0
                if idle == rung.patience:
                    break
            search.progress.stage("Last steps", 0.1 * share)
            for turn in range(rung.refinements):
                count = math.ceil(rung.refined * len(search.open_rows()))
                nearest = self.pairs.nearest_samples(count, self._reach(rung, turn))
                self.run(last_steps(search, self.sources[0], turn), nearest)

    def _reach(self, rung: Rung, idle: int) -> float:
        return max(rung.reach / 2**idle, self._last_gain) if self._is_predictable else math.inf

    def _extend(self, recipe: Descent, count: int, reach: float) -> None:
        """Runs the nearest pairs, then any more that are about as near as one that broke."""
        left, judge = self.pairs.left(), self.search.judge
        flags, done = (
            lowest(left, count) & (left <= reach),
            torch.zeros_like(left, dtype=torch.bool),
        )
        self._last_gain = 0.0
        while flags.any():
            self._run_pairs(recipe, flags)
            done |= flags
            # A sample that broke has gained all that was left of its nearest pair.
            gains = (left - self.pairs.left()).where(judge.open[:, None], left.amin(1, True))
            self._last_gain = float(gains.where(done, 0).max())
            broken = flags.any(1) & ~judge.open
            if not broken.any():
                return
            waiting = (left <= _REACH * left[broken].amin(1).max()) & ~done & judge.open[:, None]
            flags = lowest(left.where(waiting, torch.inf), int(done.sum()))

    def scores_do_better(self) -> bool:
        # A gradient that was passed straight through is only a stand-in, so it gets a harder test.
        is_stand_in = self.sources[0].straight_through
        return self._wins_duel() or (is_stand_in and self._breaks_nearest(_STAND_IN_QUERIES))

    def _wins_duel(self) -> bool:
        search, judge = self.search, self.search.judge
        # Masking shows at both ends: samples that stall just short, and those that never moved.
        rows = spread_over(self.pairs.left().amin(1), max(4, len(search.open_rows()) // 50))
        if not len(rows):
            return False
        reached = self.pairs.least()[rows]
        search.progress.stage("Checking the gradients", 0.1)
        gain = reached - self._black_box.square(rows, _DUEL_QUERIES)
        wins = gain > 0.02 * search.goal.unit[rows] + 3 * judge.tolerance[rows]
        if wins.float().mean() > 0.25:
            return True
        if judge.open[rows].all():
            return False
        # One win may be luck, and the full search is dear. A short one of every survivor decides.
        rows = search.open_rows()
        self._black_box.square(rows, MINIMUM_QUERIES)
        return len(search.open_rows()) < 0.99 * len(rows)

    def _breaks_nearest(self, queries: int) -> bool:
        """Whether Square breaks any of the nearest tenth of the survivors."""
        search = self.search
        rows = self.pairs.nearest_samples(max(8, len(search.open_rows()) // 10))
        search.progress.stage("Square on the nearest survivors", 0.5)
        self._black_box.square(rows, fitted(queries, search.features))
        return not search.judge.open[rows].all()

    def search_scores(self, chosen: Tensor) -> None:
        search, judge = self.search, self.search.judge
        with judge.only(chosen):
            search.progress.stage("Black-box search", 0.02)
            self._black_box.square(search.open_rows(), MINIMUM_QUERIES)
            had_minimum = chosen & ~search.budget.starved
            self._search_fully(self.effort.score_queries)
            self.covered |= had_minimum & self._black_box.moved
            flat = had_minimum & judge.open & ~self.covered
            queries = fitted(self.effort.label_queries, search.features)
            if flat.any():
                search.findings.append(findings.FLAT)
            else:
                queries //= 3
            # The scores of trees and rules say little about a boundary that is some way off.
            is_stepwise = len(search.shape) == 1 and not self.sources
            with judge.only(chosen if is_stepwise else flat):
                self.covered |= search_labels(search, queries)

    def _search_fully(self, queries: int) -> None:
        """Descents on finite differences, then Square, each with about `queries` per sample."""
        search, length = self.search, fitted(queries, self.search.features)
        self._black_box.descend(queries, float(search.region.eps[0]))
        search.progress.stage("Black-box search", 0.9)
        self._black_box.square(search.open_rows(), length)
        if len(search.shape) == 1 and not search.region.is_table:
            self._black_box.coordinates(search.open_rows(), length // 2)

    def search_coordinates(self) -> None:
        self.search.progress.stage("Steps without gradients", 0.5)
        queries = fitted(self.effort.label_queries, self.search.features) // 4
        self._black_box.coordinates(self.search.open_rows(), queries)

    def finish(self) -> None:
        """Longer rungs, and AutoAttack's own methods as a second opinion, if effort allows."""
        search = self.search
        if not self.effort.further_rungs:
            return
        if not self.sources:
            self._search_fully(self.effort.label_queries)
            return
        self._climb(self.effort.further_rungs, 0.4)
        if not (search.judge.is_random or search.region.ball.is_sparse):
            for method in (APGD(), APGD(rivals=2)):
                method.run(search)
        self._breaks_nearest(self.effort.score_queries)
