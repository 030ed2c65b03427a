"""The schedule for the smallest perturbation: an example of every sample, then smaller ones."""

import math

import torch
from torch import Tensor

from feint.attacks.coordinates import CoordinateSearch
from feint.attacks.descent import Descent, at_input
from feint.evaluation import boundary, findings
from feint.evaluation.black_box import BlackBox
from feint.evaluation.diagnosis import recalibrated
from feint.evaluation.effort import fitted
from feint.evaluation.labels_only import search_labels
from feint.evaluation.pairs import LINEAR_RIVALS, Pairs, lowest, spread_over
from feint.evaluation.recipes import Contender, contenders, last_steps
from feint.evaluation.schedule import Schedule
from feint.search.iterate import Iterate

_OPENING_STEPS = 20
_RACE_STEPS = 24
_RIVAL_STEPS = 4
_COUNTDOWN_STEPS = 20
_DUEL_QUERIES = 60


class MinimalSchedule(Schedule):
    """Each sample's rivals are ranked by the distance at which they succeed."""

    @property
    def _is_plain(self) -> bool:
        """Whether nothing can mask the gradients, and the norm has few local optima."""
        return self.is_on_own_copy and not self.search.region.ball.is_sparse

    def find_gradients(self) -> bool:
        with self.search.within(boundary.guess_distances(self.search)):
            return super().find_gradients()

    def descend(self) -> None:
        search, ball = self.search, self.search.region.ball
        search.progress.stage("Opening steps", 0.1)
        rivals = self.pairs.nearest_rivals(LINEAR_RIVALS)
        self.run(boundary.linear_step(self.sources[0]), *self.pairs.runs(rivals))
        opening = contenders(self.sources, ball, minimal=True)[0]
        self.run(opening.minimal(_OPENING_STEPS), search.open_rows())
        boundary.find_starts(search)

        # The first distances are a far better guide to the activations' shifts than the guess.
        with search.within(boundary.best_distances(search)):
            self.sources = recalibrated(search, self.sources)
        self.contenders = contenders(self.sources, ball, minimal=True)
        self._race()
        self._try_rivals()
        self._climb()
        for turn in range(self.effort.countdowns if ball.counts else 0):
            self._count_down(turn)
        search.progress.stage("Last steps", 0.8)
        self._refine()

    def _race(self) -> None:
        """The score is the distance reached, as a share of the best so far."""
        search = self.search
        rows = self._spread_by_distance(min(12, max(3, len(search.open_rows()) // 8)))
        if not len(rows) or search.budget.cap is not None:
            return
        if self._is_plain:  # Nothing needs smoothing, and a race would take a third of the time.
            self.contenders.sort(key=lambda contender: not contender.style.has_momentum)
            return
        known = search.attempts.size[rows]

        def score(contender: Contender) -> Tensor:
            return (self.run(contender.minimal(_RACE_STEPS), rows).size / known).clamp(max=1.5)

        nearest = self.pairs.copy()  # Runs at other distances would upset the order of the rivals.
        self.race(score)
        self.pairs = nearest

    def _try_rivals(self) -> None:
        """Ranks the pairs anew, by a few steps within each sample's best distance."""
        search = self.search
        search.progress.stage("Steps towards each rival class", 0.15)
        scout = next(contender for contender in self.contenders if contender.style.step)
        with search.within(self._just_below_best(1)):
            flags, self.pairs = self.pairs.nearest_rivals(), Pairs(search)
            self.run(scout.within_eps(_RIVAL_STEPS), *self.pairs.runs(flags))

    def _climb(self) -> None:
        rungs = self.effort.minimal_rungs
        if self.search.region.ball.counts:  # The countdown takes the place of the later ones.
            rungs = rungs[:1]
        rungs += self.effort.further_minimal_rungs
        rounds = [(rung, turn) for rung in rungs for turn in range(rung.rounds)]
        rank = self.pairs.left()
        for done, (rung, turn) in enumerate(rounds):
            self.search.progress.stage(f"Runs of {rung.steps} steps", 1 / (len(rounds) - done + 1))
            start = self._at_random_within_best if done else at_input
            recipe = self.placed(rung.places, turn).minimal(rung.steps, start)
            self._run_rivals(recipe, rank, int(rung.pairs))

    def _run_rivals(self, recipe: Descent, rank: Tensor, count: int) -> None:
        """Runs each sample's `count` best-ranked rivals, and ranks successes by their distance."""
        best = rank.topk(min(count, rank.shape[1]), largest=False)
        rows, places = best.values.isfinite().nonzero().T
        columns = best.indices[rows, places]
        sizes = self._run_and_loosen(recipe, rows, self.pairs.rivals(rows, columns))
        # Shares of a lead lie above -1e3, so any distance goes before them.
        by_size = (sizes / boundary.best_distances(self.search)[rows, 0]).clamp(max=10) - 1e3
        rank[rows, columns] = rank[rows, columns].minimum(by_size.where(sizes.isfinite(), math.inf))

    def _count_down(self, turn: int) -> None:
        """Short runs on the pairs, of any sample, that are nearest to doing with a feature less."""
        search = self.search
        search.progress.stage("Runs with one feature less", 0.7 / (self.effort.countdowns - turn))
        left = self.pairs.left().where(search.attempts.size[:, None] > 1, torch.inf)
        recipe = self.placed((0, 1, 0), turn).minimal(_COUNTDOWN_STEPS, self._at_random_within_best)
        self._run_and_loosen(recipe, *self.pairs.runs(lowest(left, len(search.open_rows()))))

    def _run_and_loosen(self, recipe: Descent, rows: Tensor, rivals: Tensor | None) -> Tensor:
        before = self.search.attempts.size.clone()
        sizes = self.run(recipe, rows, rivals).size
        self.pairs.loosen(self.search.attempts.size < before)
        return sizes

    def _refine(self) -> None:
        judge = self.search.judge
        self.run(
            last_steps(self.search, self.sources[0]), (judge.open & judge.clear).nonzero()[:, 0]
        )

    def _at_random_within_best(self, at: Iterate) -> Tensor:
        radius = boundary.best_distances(self.search)[at.rows]
        return at.region.within(radius).sample(at.context.generator)

    def _just_below_best(self, share: float) -> Tensor:
        radius = share * boundary.best_distances(self.search)
        return radius.ceil() - 1 if self.search.region.ball.counts else radius

    def _spread_by_distance(self, count: int) -> Tensor:
        return spread_over(
            self.search.attempts.size.where(self.search.judge.open, torch.inf), count
        )

    def scores_do_better(self) -> bool:
        if self._is_plain:
            return False
        search = self.search
        rows = self._spread_by_distance(max(4, len(search.open_rows()) // 50))
        before = search.judge.size[rows]
        search.progress.stage("Checking the gradients", 0.1)
        with search.within(self._just_below_best(0.9)):
            BlackBox(search, self.pairs).square(rows, _DUEL_QUERIES)
        return bool((search.judge.size[rows] < before).sum() >= max(1, len(rows) / 2))

    def search_scores(self, chosen: Tensor) -> None:
        search, judge = self.search, self.search.judge
        black_box, queries = BlackBox(search, Pairs(search)), self.effort.score_queries
        on_labels = fitted(self.effort.label_queries, search.features)
        boundary.find_starts(search)
        with judge.only(chosen):
            rows = search.open_rows()
            black_box.descend(queries, float(boundary.best_distances(search)[rows].median()))
            if len(search.shape) == 1:
                CoordinateSearch(on_labels).run(search)
            for share in () if search.region.is_table else (0.5, 0.7, 0.85, 0.93, 0.97):
                search.progress.stage("Black-box search", 0.25)
                boundary.bisect(search, rows)
                with search.within(self._just_below_best(share)):
                    black_box.square(rows, fitted(queries, search.features) // 5)
            with judge.only(~(black_box.moved & judge.clear)):
                if judge.open.any() and not search.region.is_table:
                    search.findings.append(findings.FLAT)
                search_labels(search, on_labels)

    def search_coordinates(self) -> None:
        search = self.search
        boundary.bisect(search, search.open_rows())
        CoordinateSearch(fitted(self.effort.label_queries, search.features) // 3).run(search)
        self._refine()

    def finish(self) -> None:
        boundary.bisect(self.search, self.search.open_rows())
