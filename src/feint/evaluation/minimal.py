"""The default search for the smallest perturbation."""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from feint.attacks.coordinates import CoordinateSearch
from feint.attacks.descent import Descent, at_input
from feint.attacks.minimal_steps import least_so_far
from feint.evaluation import boundary, findings
from feint.evaluation.black_box import FULL_QUERIES, BlackBox, full_queries, is_rugged
from feint.evaluation.diagnosis import (
    Route,
    describe_outputs,
    find_routes,
    note_misleading,
    recalibrated,
)
from feint.evaluation.labels_only import search_labels
from feint.evaluation.pairs import Pairs, lowest, spread_over
from feint.evaluation.recipes import last_steps, minimal_recipes, recipes
from feint.search.search import Method, Search
from feint.search.state import Walk
from feint.threats.norms import NORMS

_OPENING_STEPS = 20
_RACE_STEPS = 24
_RIVAL_STEPS = 4
_COUNTDOWN_ROUNDS = 7

# (rivals per sample, steps per run, the recipe's place in the race)
_QUICK = ((1, 30, 0),)
_STANDARD = ((4, 25, 0), (2, 35, 1), (1, 70, 0))
_THOROUGH = ((9, 50, 0), (3, 100, 1), (3, 100, 2), (3, 100, 3), (1, 400, 0))


@dataclass(frozen=True)
class MinimalEngine(Method):
    """Gets an example of every sample, then shrinks it by ever longer runs on fewer rivals."""

    effort: str = "standard"

    needs = "scores"
    norms = tuple(NORMS)
    minimal = True

    def run(self, search: Search) -> None:
        if not search.judge.open.any():
            return
        describe_outputs(search)
        with search.within(boundary.guess_distances(search)):
            routes = find_routes(search)
        blind = search.judge.open.clone()
        if routes:
            self._descend(search, routes)
            blind &= ~search.searched
            if blind.any():
                search.findings.append(findings.SOME_WITHOUT_GRADIENT)
            elif not _is_plain(search) and _scores_do_better(search):
                note_misleading(search)
                blind = search.judge.open.clone()
        if blind.any():
            _search_scores(search, blind, self.effort)
        elif routes and is_rugged(search):
            boundary.bisect(search, search.open_rows())
            CoordinateSearch(full_queries(search, self.effort) // 3).run(search)
            last = last_steps(routes[0], search.region.ball.p, minimal=True)
            last.descend(search, (search.judge.open & search.judge.clear).nonzero()[:, 0])
        boundary.bisect(search, search.open_rows())

    def _descend(self, search: Search, routes: list[Route]) -> None:
        p, pairs = search.region.ball.p, Pairs(search)
        search.progress.stage("Opening steps", 0.1)
        boundary.linearise(search, pairs, routes[0].gradient(None))
        opening = replace(minimal_recipes(routes, p)[0], steps=_OPENING_STEPS)
        opening.descend(search, search.open_rows(), None, pairs.observe)
        boundary.borrow_starts(search)

        # The first distances are a far better guide to the activations' shifts than the guess.
        with search.within(boundary.best_distances(search)):
            routes = recalibrated(search, routes)
        contenders = _race(search, minimal_recipes(routes, p))

        search.progress.stage("Steps towards each rival class", 0.15)
        with search.within(_just_below_best(search, 1)):
            near = Pairs(search)
            fixed = recipes(routes, p)
            scout = next(
                (recipe for recipe in fixed if recipe.label == contenders[0].label), fixed[0]
            )
            lanes = near.lanes(pairs.nearest_rivals())
            replace(scout, steps=_RIVAL_STEPS).descend(search, *lanes, near.observe)

        rank, last = near.left(), last_steps(routes[0], p, minimal=True)
        rungs = _QUICK if self.effort == "quick" else _STANDARD[: None if p else 1]
        rungs += _THOROUGH * (self.effort == "thorough")
        for done, (rivals, steps, place) in enumerate(rungs):
            search.progress.stage(f"Runs of {steps} steps", 1 / (len(rungs) - done + 1))
            recipe = replace(contenders[place % len(contenders)], steps=steps)
            rank = _run_rivals(search, near, recipe, rank, rivals, fresh=done > 0)
        if not p and self.effort != "quick":
            _count_down(search, near, contenders)
        search.progress.stage("Last steps", 0.8)
        last.descend(search, (search.judge.open & search.judge.clear).nonzero()[:, 0])


def _is_plain(search: Search) -> bool:
    """Whether this is Feint's own copy of an estimator, under a norm with few local optima."""
    return not search.model.may_be_random and search.region.ball.p >= 2


def _count_down(search: Search, pairs: Pairs, contenders: list[Descent]) -> None:
    """Under L0: short runs on the pairs, of any sample, that are nearest to doing with one less."""
    for turn in range(_COUNTDOWN_ROUNDS):
        search.progress.stage("Runs with one feature less", 0.7 / (_COUNTDOWN_ROUNDS - turn))
        before = search.closest.clone()
        left = pairs.left().where(before[:, None] > 1, torch.inf)
        lanes = pairs.lanes(lowest(left, len(search.open_rows())))
        recipe = contenders[turn % 3 % 2]
        replace(recipe, steps=20, start=partial(_at_random_within_best, search)).descend(
            search, *lanes, pairs.observe
        )
        pairs.loosen(search.closest < before)


def _sizes(
    search: Search, recipe: Descent, rows: Tensor, rivals: Tensor | None, pairs: Pairs | None = None
) -> Tensor:
    """Runs the lanes, and gives the size of each one's smallest success."""
    sizes = search.closest.new_full((len(rows),), torch.inf)

    def observe(walk: Walk, logits: Tensor) -> None:
        if pairs is not None:
            pairs.observe(walk, logits)
        if walk.index >= walk.steps - 1:
            sizes[walk.lanes] = least_so_far(walk)[:, 0]

    recipe.descend(search, rows, rivals, observe)
    return sizes


def _race(search: Search, contenders: list[Descent]) -> list[Descent]:
    """The recipes, ordered by the distances that they reach on the same samples."""
    count = min(12, max(3, len(search.open_rows()) // 8))
    rows = spread_over(search.closest.where(search.judge.open, torch.inf), count)
    if not len(rows) or search.budget.cap is not None:
        return contenders
    if _is_plain(
        search
    ):  # Nothing here needs smoothing, and a race would take a third of the time.
        return sorted(contenders, key=lambda recipe: "momentum" not in recipe.label)
    search.progress.stage("Racing the recipes", 0.02)
    known, scores = search.closest[rows], []
    for recipe in contenders:
        sizes = _sizes(search, replace(recipe, steps=_RACE_STEPS), rows, None)
        scores.append(float((sizes / known).clamp(max=1.5).mean()))
    return [contenders[place] for place in sorted(range(len(scores)), key=scores.__getitem__)]


def _run_rivals(
    search: Search, pairs: Pairs, recipe: Descent, rank: Tensor, count: int, fresh: bool
) -> Tensor:
    """Runs each sample's `count` best-ranked rivals, and ranks those that succeed by distance."""
    best = rank.topk(min(count, rank.shape[1]), largest=False)
    rows, places = best.values.isfinite().nonzero().T
    rivals = best.indices[rows, places]
    start = partial(_at_random_within_best, search) if fresh else at_input
    before = search.closest.clone()
    sizes = _sizes(
        search, replace(recipe, start=start), rows, None if pairs.targeted else rivals, pairs
    )
    pairs.loosen(search.closest < before)
    # Shares of a lead lie above -1e3, so any distance goes before them.
    by_size = (sizes / boundary.best_distances(search)[rows, 0]).clamp(max=10) - 1e3
    rank = rank.clone()
    rank[rows, rivals] = rank[rows, rivals].minimum(by_size.where(sizes.isfinite(), math.inf))
    return rank


def _at_random_within_best(search: Search, walk: Walk) -> Tensor:
    return walk.region.within(boundary.best_distances(search)[walk.rows]).sample(search.generator)


def _just_below_best(search: Search, share: float) -> Tensor:
    radius = share * boundary.best_distances(search)
    return radius if search.region.ball.p else radius.ceil() - 1


def _scores_do_better(search: Search) -> bool:
    """Whether a short search without gradients finds smaller examples than the descents did."""
    rows = spread_over(
        search.closest.where(search.judge.open, torch.inf), max(4, len(search.open_rows()) // 50)
    )
    before = search.judge.size[rows]
    search.progress.stage("Checking the gradients", 0.1)
    with search.within(_just_below_best(search, 0.9)):
        BlackBox(search, Pairs(search)).square(rows, 60)
    return bool((search.judge.size[rows] < before).sum() >= max(1, len(rows) / 2))


def _search_scores(search: Search, chosen: Tensor, effort: str) -> None:
    queries = FULL_QUERIES // (5 if effort == "quick" else 1)
    black_box = BlackBox(search, Pairs(search))
    rows = (chosen & search.judge.open).nonzero()[:, 0]
    boundary.borrow_starts(search)
    black_box.descend(chosen, queries, float(boundary.best_distances(search)[rows].median()))
    if len(search.shape) == 1:
        with search.without(~chosen):
            CoordinateSearch(full_queries(search, effort)).run(search)
    for share in (0.5, 0.7, 0.85, 0.93, 0.97) if search.region.step is None else ():
        search.progress.stage("Black-box search", 0.25)
        boundary.bisect(search, rows)
        with search.within(_just_below_best(search, share)):
            black_box.square(rows, black_box.square_length(queries) // 5)
    flat = chosen & search.judge.open & ~(black_box.moved & search.judge.clear)
    if flat.any():
        search.findings += [findings.FLAT] * (search.region.step is None)
        search_labels(search, flat, full_queries(search, effort))
