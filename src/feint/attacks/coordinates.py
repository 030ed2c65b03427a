"""Random searches that change a few features at a time, for inputs that are not images."""

import math
from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from feint.attacks.boundary_points import BoundaryPoints
from feint.core import checks
from feint.search.search import Method, Search
from feint.threats.balls import L0Ball, noise
from feint.threats.norms import NORMS
from feint.threats.region import Region

# Calls of an estimator are slow to start, so each asks about at least this many points.
_POINTS_PER_CALL = 512
_MOST_TRIES = 12


@dataclass(frozen=True)
class CoordinateSearch(Method):
    """Redraws a few features of the perturbation, and keeps the change if the margin falls.

    A new value is an end of the feature's range, 0, or a point between on a logarithmic scale, so
    it gets over the plateaus of trees, integers and categories. Changes that each helped are also
    tried together. Without eps, the radius stays a little under the best distance so far, and a
    last quarter of the queries takes back what the example does not need.

    Args:
        queries: How many points are tried per sample. `result.queries` has the counts.
    """

    queries: int = 2000

    needs = "scores"
    norms = tuple(NORMS)
    needs_eps = False

    def __post_init__(self) -> None:
        checks.integer("queries", self.queries)

    def run(self, search: Search) -> Tensor:
        search.progress.stage(self.name, 0.9)
        if search.judge.block.eps is not None:
            rows, covered = search.open_rows(), torch.zeros_like(search.judge.open)
            covered[rows] = self.descend(search, rows).isfinite() | ~search.budget.starved[rows]
            return covered
        boundary = BoundaryPoints(search, self.name)
        with search.budget.at_most(self.queries):
            boundary.start(neighbours=2)
            prune(boundary, self.queries // 10)
        boundary.finish()
        CoordinateSearch(max(1, self.queries * 6 // 10)).descend(search, search.open_rows())
        prune(boundary := BoundaryPoints(search, self.name), self.queries // 4)
        return boundary.finish()

    def descend(self, search: Search, rows: Tensor) -> Tensor:
        """Gives each row's least margin. Without eps, only rows that have an example take part."""
        judge, minimal = search.judge, search.judge.block.eps is None
        least = torch.full_like(judge.size, torch.inf)
        best, jointly = search.attempts.delta.clone(), search.attempts.delta.clone()
        margin = least.clone()
        runs, spent = rows[judge.clear[rows]] if minimal else rows, 0
        while spent < self.queries:
            tries = min(_tries(len(runs)), self.queries - spent)
            runs = runs[judge.open[runs] & search.can_afford(runs, tries)]
            if not len(runs):
                break
            region = search.region[runs]
            if minimal:
                radius = judge.size[runs, None] * (1 - 0.5 * 0.04 ** (spent / self.queries))
                radius = radius.floor().clamp(min=1) if region.ball.counts else radius
                region = search.domain[runs].within(radius)
            each = torch.arange(len(runs), device=rows.device).repeat_interleave(tries)
            points = _redrawn(region[each], best[runs[each]], search.generator)
            points[::tries] = region.project(jointly[runs])
            margins = search.margins(runs[each], region.origin[each] + points)
            margins = margins.nan_to_num(torch.inf).view(-1, tries)
            points, spent = points.view(len(runs), tries, -1), spent + tries

            # The last of equals wins, and ties move, or a plateau could never be crossed.
            lowest, place = margins.flip(1).min(1)
            winner = points[torch.arange(len(runs), device=rows.device), tries - 1 - place]
            helped = (margins < margin[runs, None])[..., None] & (points != best[runs, None])
            together = (points * helped).sum(1) / helped.sum(1).clamp(min=1)
            better = lowest <= margin[runs]
            best[runs[better]], margin[runs[better]] = winner[better], lowest[better]
            redrawn = _redrawn(region, best[runs], search.generator)
            several = (helped.any(2).sum(1) > 1)[:, None]
            jointly[runs] = together.where(helped.any(1), best[runs]).where(several, redrawn)
            least[runs] = least[runs].minimum(lowest)
            if len(met := runs[lowest < 0]):
                clear = judge.submit(met, winner[lowest < 0], self.name)
                if minimal:
                    found = met[clear]
                    search.attempts.note_example(found, best[found], judge.size[found])
                    margin[met], jointly[met] = torch.inf, best[met]
            search.progress.advance(tries / self.queries)
        if not minimal:
            search.attempts.note(rows, search.region[rows].project(best[rows]), margin[rows])
        return least[rows]


def prune(boundary: BoundaryPoints, queries: int) -> None:
    """On labels alone: takes back part of each point, or trades it for a smaller change."""
    search, spent = boundary.search, 0
    while spent < queries and len(rows := boundary.rows()):
        tries = max(1, min(_tries(len(rows)), search.passes_left(rows)))
        each = rows.repeat_interleave(tries)
        points = _smaller(boundary.region[each], boundary.delta[each], search.generator)
        met = boundary.meets(each, points)
        boundary.keep(each[met], points[met])
        spent += tries


def _tries(samples: int) -> int:
    return max(3, min(_MOST_TRIES, _POINTS_PER_CALL // max(1, samples)))


def _between(low: float, high: float, like: Tensor, generator: Generator) -> Tensor:
    """Draws that are uniform on a logarithmic scale."""
    return low * (high / low) ** noise(like, generator)


def _some(weights: Tensor, generator: Generator) -> Tensor:
    """Flags at least one feature that has weight: most often a few, but now and then many."""
    column = weights[:, :1]
    total = weights.sum(1, keepdim=True).clamp(min=1)
    keys = noise(weights, generator) / weights
    share = (total / 2) ** noise(column, generator).square() / total / 2
    return (keys <= share.maximum(keys.amin(1, keepdim=True))) & (weights > 0)


def _fresh(region: Region, reach: Tensor, generator: Generator) -> tuple[Tensor, Tensor]:
    """New values of up to `reach` for some features, and the features that they displace."""
    low, high = region.low.maximum(-reach), region.high.minimum(reach)
    step = torch.zeros_like(low) if region.step is None else region.step
    weights = ((high > low) & (step <= reach)).to(low)
    for group in region.groups:
        weights[:, group] /= weights[:, group].sum(1, keepdim=True).clamp(min=1).sqrt()
    chosen, draws = _some(weights, generator), noise(low, generator)
    ends = high.where((low == 0) | ((high > 0) & (noise(low, generator) < 0.5)), low)
    values = (ends.abs() * 1e-3 ** (2.5 * draws - 1.5).clamp(min=0)).maximum(step).copysign(ends)
    values = values * chosen
    for group in region.groups:
        lots = draws[:, group] * chosen[:, group]
        values[:, group] = ends[:, group] * (
            chosen[:, group] & (lots == lots.amax(1, keepdim=True))
        )
        chosen[:, group] = chosen[:, group].any(1, keepdim=True)
    return values, chosen


def _redrawn(region: Region, delta: Tensor, generator: Generator) -> Tensor:
    """A neighbour of each perturbation, within the region."""
    ball, radius, column = region.ball, region.eps, delta[:, :1]
    far = region.width * _between(1, 1e3, column, generator)
    values, displaced = _fresh(region, far if ball.counts else radius, generator)
    dropped = _some((delta != 0).to(delta), generator) & (noise(column, generator) < 0.25)
    rest = delta * ~(displaced | dropped)
    if isinstance(ball, L0Ball):
        worth = noise(delta, generator) * (rest != 0) + 2 * (values != 0)
        return ball.keep(region.clip(rest + values), worth, radius)
    if ball.p < math.inf:  # What is new comes first, and the rest makes room or fills it.
        values = values * (radius / ball.size(values)[:, None]).clamp(max=1)
        spare = (radius**ball.p - ball.size(values)[:, None] ** ball.p).clamp(min=0) ** (1 / ball.p)
        most = 1 + (noise(column, generator) < 0.3)
        rest = rest * (spare / ball.size(rest)[:, None]).nan_to_num(0, 0).minimum(most)
    return region.clip(rest + values)


def _smaller(region: Region, delta: Tensor, generator: Generator) -> Tensor:
    """A neighbour of each perturbation that is smaller, or under L0 no larger."""
    ball, column = region.ball, delta[:, :1]
    size, luck = ball.size(delta)[:, None], noise(column, generator)
    cut = _between(0.003, 1, column, generator)
    if ball.p == math.inf:
        radius = size * (1 - 0.5 * cut)
        # Turning a run of features over is how a corner of the ball finds a better one.
        width = delta.shape[1]
        places = torch.arange(width, device=delta.device) - width * noise(column, generator)
        run = places % width < _between(1, width / 2 + 1, column, generator)
        corner = delta.where(luck < 0.25, delta.sign() * radius)
        turned = torch.where(delta > 0, -radius, radius).where(run & (luck < 0.45), corner)
        redrawn = _redrawn(region.within(radius), delta, generator)
        return region.within(radius).clip(turned.where(luck < 0.5, redrawn))
    lessened = _some((delta != 0).to(delta), generator)
    cut = cut.where((noise(column, generator) < 0.5) & (not ball.counts), 1.0)
    rest = delta * (1 - cut * lessened)
    if not ball.counts:
        saved = (size**ball.p - ball.size(rest)[:, None] ** ball.p).clamp(min=0) ** (1 / ball.p)
        reach = saved * noise(column, generator)
    else:  # A feature that counts already may go as far as it likes.
        reach = region.width * _between(1, 1e3, column, generator)
        rest = region.clip(rest * torch.where(luck > 0.75, 4, 1))
    values, displaced = _fresh(region, reach, generator)
    if not ball.counts:
        values = values * (reach / ball.size(values)[:, None]).nan_to_num(0, 0).clamp(max=1)
    # Under L1 and L2 a change adds to what is there, so that a feature can grow too.
    traded = region.clip(rest * ~(displaced & (values == 0)) + values)
    return traded.where((luck < 0.5) & (ball.size(traded)[:, None] <= size), rest)
