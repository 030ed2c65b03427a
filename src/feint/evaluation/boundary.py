"""Direct ways to the decision boundary: a linear model of it, other samples, and bisection."""

import torch
from torch import Tensor

from feint.attacks.boundary_points import BoundaryPoints
from feint.attacks.descent import Descent
from feint.attacks.minimal_steps import Linearised
from feint.attacks.objectives import Margin
from feint.evaluation.diagnosis import GradientSource
from feint.search.search import Search
from feint.threats.tabular.block import TableBlock
from feint.threats.tabular.columns import FREE

_BISECTIONS = 11


def guess_distances(search: Search) -> Tensor:
    """A radius for each sample while nothing is known: a few percent of each feature's range."""
    region = search.domain
    move = torch.full_like(region.origin[:1], region.width / 20)
    return region.ball.size(move).expand(len(region.origin))[:, None]


def best_distances(search: Search) -> Tensor:
    """Each sample's best distance so far, as a column; a typical one where it has none."""
    size = search.attempts.size
    if not (known := size.isfinite()).any():
        return guess_distances(search)
    return size.where(known, size[known].median())[:, None]


def linear_step(source: GradientSource) -> Descent:
    """One step to a rival's boundary, taken as flat. On a linear model this is exact."""
    gradient = source.gradient(None)
    return Descent(Margin(), gradient, Linearised(), steps=1, label="linear step", fp32_share=1)


def find_starts(search: Search) -> None:
    """Moves each sample that has no example towards another that meets its goal, or to noise."""
    with search.judge.only(~search.judge.clear):
        boundary = BoundaryPoints(search, "bisection")
        boundary.start(neighbours=1)
        boundary.finish()
        bisect(search, search.open_rows())


def try_free_moves(search: Search) -> None:
    """In a table under Linf, the changes that cost nothing may be all that an example needs."""
    rows = (search.judge.open & search.judge.clear).nonzero()[:, 0]
    if isinstance(block := search.judge.block, TableBlock) and len(rows):
        free = block.lattice.step[rows.cpu()] == FREE
        delta = search.judge.perturbations(rows) * free
        some = delta.any(1)
        search.judge.submit(rows[some.to(rows.device)], delta[some], None)


def bisect(search: Search, rows: Tensor) -> None:
    """Pulls examples in, as far as the judge still accepts them."""
    judge = search.judge
    rows = rows[judge.clear[rows]]
    if not len(rows) or search.budget.late:
        return
    region, example = search.domain[rows], search.examples(rows)
    high = region.ball.size(example)
    low = torch.zeros_like(high)
    # Most examples are at the boundary already, so the first try is just inside it.
    radius = high * (1 - 2.0**-7)
    for _ in range(_BISECTIONS + 1):
        radius = radius.floor() if region.ball.counts else radius
        wide = (radius > low) & (high - low > high * 2.0**-_BISECTIONS)
        runs = (wide & judge.can_judge(rows)).nonzero()[:, 0]
        if not len(runs) or search.budget.late:
            return
        delta = region[runs].within(radius[runs, None]).project(example[runs])
        # The example keeps the name of the method that found it.
        clear = judge.submit(rows[runs], delta, None)
        search.attempts.note_example(rows[runs][clear], delta[clear], radius[runs][clear])
        high[runs[clear]], low[runs[~clear]] = radius[runs[clear]], radius[runs[~clear]]
        radius = (low + high) / 2
