"""Successive halving: ever longer descents on ever fewer (sample, rival) pairs."""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from feint.attacks.descent import Descent, at_random
from feint.evaluation.diagnosis import Route
from feint.evaluation.pairs import Pairs, lowest, spread_over
from feint.evaluation.recipes import last_steps, recipes
from feint.search.search import Search
from feint.search.state import Walk

OPENING_STEPS = 6
RIVAL_STEPS = 3
_RACE_STEPS = 12
_RACE_PAIRS = 12
# A rung reaches this much further down the ranking than its furthest success.
_REACH = 1.5


@dataclass(frozen=True)
class Rung:
    """Runs of `steps` steps on `share` pairs per survivor, and on at least `least` pairs.

    The best `recipes` take turns, from new starts. A rung ends when `patience` rounds in a
    row break nothing, or after `rounds` rounds. Then the nearest `refined` share of the
    survivors go on from their best points.
    """

    steps: int
    share: float
    least: int
    rounds: int = 1
    patience: int = 1
    refined: float = 0.0
    recipes: int = 2


class Halving:
    """Spends gradient passes on one block.

    Attributes:
        recipes: Best first, once they have raced.
    """

    def __init__(self, search: Search, pairs: Pairs, routes: list[Route]) -> None:
        self._search, self._pairs, p = search, pairs, search.region.ball.p
        self.recipes, self._last_steps = recipes(routes, p), last_steps(routes[0], p, minimal=False)
        self._after_opening = 0

    def open(self) -> None:
        """A short descent on the margin of every sample, free to pick its own rival."""
        self._search.progress.stage("Opening steps", 0.08)
        opening = replace(self.recipes[0], steps=OPENING_STEPS)
        opening.descend(self._search, self._search.open_rows(), None, self._pairs.observe)
        self._after_opening = len(self._search.open_rows())

    def try_rivals(self) -> None:
        """A few steps towards each of every survivor's nearest rival classes."""
        self._search.progress.stage("Steps towards each rival class", 0.4)
        flags = self._pairs.nearest_rivals()
        # A sample that has few rivals gets longer runs, so that none gets less in all.
        steps = max(RIVAL_STEPS, 2 * OPENING_STEPS // max(1, int(flags.sum(1).max())))
        self._run(replace(self.recipes[0], steps=steps), flags)

    def race(self) -> None:
        """Orders the recipes by how much of the margin each closes on the same pairs."""
        search = self._search
        left, rival = self._pairs.left().min(1)
        nearer_half = lowest(left, max(_RACE_PAIRS, len(search.open_rows()) // 2))
        flags = torch.zeros_like(self._pairs.left(), dtype=torch.bool)
        rows = spread_over(left.where(nearer_half, torch.inf), _RACE_PAIRS)
        flags[rows, rival[rows]] = True
        rows, rivals = self._pairs.lanes(flags)
        ends = search.closest.new_full((len(self.recipes), len(rows)), torch.inf)

        def observe(end: Tensor, walk: Walk, logits: Tensor) -> None:
            self._pairs.observe(walk, logits)
            if walk.index >= walk.steps - 1:
                end[walk.lanes] = walk.goal.margin(logits) / walk.goal.unit

        # Every recipe gets every pair, also one that an earlier recipe has broken.
        with search.judge.keeping_open():
            for recipe, end in zip(self.recipes, ends, strict=True):
                search.progress.stage("Racing the recipes", 0.005)
                entry = replace(recipe, steps=_RACE_STEPS, start=at_random, early_stop=False)
                entry.descend(search, rows, rivals, partial(observe, end))
        finished = ends.isfinite().all(0)
        if finished.any():
            order = ends[:, finished].clamp(-1, 1).mean(1).argsort(stable=True)
            self.recipes = [self.recipes[place] for place in order.tolist()]

    def climb(self, rung: Rung, share_of_progress: float) -> None:
        search, idle = self._search, 0
        for turn in range(rung.rounds):
            survivors = len(search.open_rows())
            search.progress.stage(f"Runs of {rung.steps} steps", share_of_progress / rung.patience)
            recipe = replace(
                self.recipes[turn % min(rung.recipes, len(self.recipes))],
                steps=rung.steps,
                start=at_random,
            )
            # Each sample that broke late is a sign of more like it.
            population = survivors + 3 * (self._after_opening - survivors)
            self._extend(recipe, max(rung.least, math.ceil(rung.share * population)))
            idle = idle + 1 if len(search.open_rows()) == survivors else 0
            if idle == rung.patience:
                break
        nearest = self._pairs.nearest_samples(math.ceil(rung.refined * len(search.open_rows())))
        search.progress.stage("Last steps", 0.1 * share_of_progress)
        self._last_steps.descend(search, nearest, None, self._pairs.observe)

    def _extend(self, recipe: Descent, count: int) -> None:
        """Runs the nearest pairs, then any more that are about as near as one that broke."""
        left, judge = self._pairs.left(), self._search.judge
        flags, done = lowest(left, count), torch.zeros_like(left, dtype=torch.bool)
        while flags.any():
            self._run(recipe, flags)
            done |= flags
            broken = flags.any(1) & ~judge.open
            if not broken.any():
                return
            reach = _REACH * left[broken].amin(1).max()
            waiting = (left <= reach) & ~done & judge.open[:, None]
            flags = lowest(left.where(waiting, torch.inf), int(done.sum()))

    def _run(self, recipe: Descent, flags: Tensor) -> None:
        recipe.descend(self._search, *self._pairs.lanes(flags), self._pairs.observe)
