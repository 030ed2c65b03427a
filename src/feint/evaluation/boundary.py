"""Direct ways to the decision boundary: a linear model of it, other samples, and bisection."""

import torch
from torch import Tensor

from feint.attacks.descent import Descent
from feint.attacks.gradients import Gradient
from feint.attacks.minimal_steps import Linearised
from feint.attacks.objectives import Margin
from feint.evaluation.pairs import Pairs
from feint.search.search import Search
from feint.threats.balls import noise
from feint.threats.tabular.columns import FREE

_LINEAR_RIVALS = 20
_BISECTIONS = 11
_BORROWING_TRIES = 8


def guess_distances(search: Search) -> Tensor:
    """A radius for each sample while nothing is known: a few percent of each feature's range."""
    region = search.domain
    move = torch.full_like(region.origin[:1], region.width / 20)
    return region.ball.size(move).expand(len(region.origin))[:, None]


def best_distances(search: Search) -> Tensor:
    """Each sample's best distance so far, as a column; a typical one where it has none."""
    known = search.closest.isfinite()
    if not known.any():
        return guess_distances(search)
    return search.closest.where(known, search.closest[known].median())[:, None]


def linearise(search: Search, pairs: Pairs, gradient: Gradient) -> None:
    """One step to each near rival's boundary, taken as flat. On a linear model this is exact."""
    recipe = Descent(Margin(), gradient, Linearised(), steps=1, label="linear step", fp32_share=1)
    recipe.descend(search, *pairs.lanes(pairs.nearest_rivals(_LINEAR_RIVALS)), pairs.observe)


def borrow_starts(search: Search) -> None:
    """Moves each sample that has no example towards another that meets its goal, or to noise."""
    judge, region = search.judge, search.domain
    for attempt in range(_BORROWING_TRIES):
        rows = (judge.open & ~judge.clear).nonzero()[:, 0]
        if not len(rows) or (attempt and search.budget.late):
            return
        fitting = search.goal[rows[:, None]].met_by(judge.clean_prediction)
        lottery = noise(fitting.to(region.origin), search.generator)
        fits, donors = (fitting + lottery).max(1)
        own = region[rows]
        corner = noise(own.origin, search.generator, normal=True) * region.width * 2.0**attempt
        delta = torch.where(fits[:, None] >= 1, search.towards(rows, donors), corner)
        delta = own.clip(delta if attempt < _BORROWING_TRIES // 2 else corner)
        clear = judge.submit(rows, delta, "bisection")
        search.record(rows[clear], delta[clear], region.ball.size(delta[clear]))
        bisect(search, rows[clear])


def try_free_moves(search: Search) -> None:
    """In a table under Linf, the changes that cost nothing may be all that an example needs."""
    rows = (search.judge.open & search.judge.clear).nonzero()[:, 0]
    if search.region.step is not None and len(rows):
        free = search.judge.block.lattice.step[rows.cpu()] == FREE
        delta = search.judge.perturbations(rows) * free
        some = delta.any(1)
        search.judge.submit(rows[some.to(rows.device)], delta[some], None)


def bisect(search: Search, rows: Tensor) -> None:
    """Pulls examples in, as far as the judge still accepts them."""
    judge = search.judge
    rows = rows[judge.clear[rows]]
    if not len(rows) or search.budget.late:
        return
    region, example = search.domain[rows], judge.perturbations(rows).to(search.attempt)
    high = region.ball.size(example)
    low = torch.zeros_like(high)
    # Most examples are at the boundary already, so the first try is just inside it.
    radius = high * (1 - 2.0**-7)
    for _ in range(_BISECTIONS + 1):
        radius = radius if region.ball.p else radius.floor()
        wide = (radius > low) & (high - low > high * 2.0**-_BISECTIONS)
        lanes = (
            wide & search.budget.allows(rows, judge.draws, verdict=judge.draws == 1)
        ).nonzero()[:, 0]
        if not len(lanes) or search.budget.late:
            return
        delta = region[lanes].within(radius[lanes, None]).project(example[lanes])
        # The example keeps the name of the method that found it.
        clear = judge.submit(rows[lanes], delta, None)
        search.record(rows[lanes][clear], delta[clear], radius[lanes][clear])
        high[lanes[clear]], low[lanes[~clear]] = radius[lanes[clear]], radius[lanes[~clear]]
        radius = (low + high) / 2
