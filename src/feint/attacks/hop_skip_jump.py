"""HopSkipJump (Chen, Jordan and Wainwright, 2020): an attack on labels alone."""

import math
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from feint.attacks.boundary_points import BoundaryPoints
from feint.core import checks
from feint.search.search import Method, Search
from feint.threats.balls import Ball, L2Ball, noise

_PROBE_VALUES = 2**20
_MEMORY = 0.5
_HALVINGS = 12
_LEAST_PROBES = 8


@dataclass(frozen=True)
class HopSkipJump(Method):
    """Walks along the boundary, in the direction that random probes show to be its normal.

    Round k probes `probes` sqrt(k) directions u, at a distance of |d| / n for n features. With
    s = 1 where a probe meets the goal and -1 elsewhere, it steps |d| / sqrt(k) along
    mean((s - mean s) u), halving that until the goal is met, and bisects back to the boundary.

    Unlike the paper's, it also starts from the nearest sample that meets the goal, adds half of the
    last round's normal, leaves out of its step what the domain would clip away, and probes no
    closer than floats can resolve.
    Given an eps, a sample stops once it is within it.

    Args:
        steps: How many rounds there are.
        queries: About how many queries a sample gets, if the rounds should end sooner. For a
            hard cap, pass `queries` to `feint.attack`. `result.queries` has the counts.
    """

    steps: int = 40
    _: KW_ONLY
    probes: int = 100
    queries: int | None = None

    needs = "labels"
    needs_eps = False

    def __post_init__(self) -> None:
        checks.integer("steps", self.steps)
        checks.integer("probes", self.probes)
        checks.integer("queries", 1 if self.queries is None else self.queries)

    def run(self, search: Search) -> Tensor:
        boundary = BoundaryPoints(search, self.name)
        with search.budget.at_most(self.queries):
            boundary.start(neighbours=1)
            self.walk(boundary, search.region.ball)
        return boundary.finish()

    def walk(self, boundary: BoundaryPoints, ball: Ball) -> None:
        """Improves the boundary that there are, in the geometry of L2 or Linf."""
        search, region = boundary.search, boundary.region
        features = max(10, int((region.high > region.low).any(0).sum()))
        finest = 16 * max(search.model.rounding, torch.finfo(region.origin.dtype).eps)
        tolerance = max(finest, min(1e-3, features ** (-2 if ball.p == math.inf else -1.5)))
        overhead = _HALVINGS // 2 + math.ceil(-math.log2(tolerance))
        current, spread = boundary.delta.clone(), torch.ones_like(boundary.size)
        normals = torch.zeros_like(current)
        search.progress.stage(self.name, 0.9)
        if len(rows := boundary.rows(overhead)):
            current[rows] = boundary.bisect(rows, current[rows], ball, tolerance)
        for k in range(1, self.steps + 1):
            if not len(rows := boundary.rows(overhead + _LEAST_PROBES)):
                return
            spare = search.passes_left(rows) - overhead
            probes = min(int(self.probes * math.sqrt(k)), spare)
            delta, size = current[rows], ball.size(current[rows])
            radius = (size / features).clamp(min=finest * region.width * math.sqrt(features))
            normal, agreed = _normal(boundary, rows, delta, radius * spread[rows], probes)
            # Probes that all agree were too near to see a step in the boundary.
            spread[rows] = (spread[rows] * torch.where(agreed, 4, 1)).clamp(max=features)
            normals[rows] = normal = L2Ball().unit(normal) + _MEMORY * normals[rows]

            own = region[rows]
            blocked = ((delta >= own.high) & (normal > 0)) | ((delta <= own.low) & (normal < 0))
            step = ball.unit(normal * ~blocked) * (size / math.sqrt(k))[:, None]
            runs, beyond = torch.arange(len(rows), device=rows.device), delta.clone()
            for _ in range(_HALVINGS):
                moved = (delta[runs] + step[runs]).clamp(own.low[runs], own.high[runs])
                met = boundary.meets(rows[runs], moved)
                beyond[runs[met]], runs, step = moved[met], runs[~met], step / 2
                if not len(runs):
                    break
            current[rows] = boundary.bisect(rows, beyond, ball, tolerance)
            boundary.keep(rows, current[rows])
            search.progress.advance(1.5 * math.sqrt(k) / self.steps**1.5)


def _normal(
    boundary: BoundaryPoints, rows: Tensor, delta: Tensor, radius: Tensor, probes: int
) -> tuple[Tensor, Tensor]:
    """The boundary's normal at each point, and whether all its probes agreed.

    All samples share the directions, so drawing them costs next to nothing.
    """
    search, region = boundary.search, boundary.region[rows]
    movable = (region.high > region.low).any(0)
    centre = (region.origin + delta)[:, None]
    low, high = ((region.origin + end)[:, None] for end in (region.low, region.high))
    width, count = delta.shape[1], delta.new_zeros(len(rows), 1)
    sums = delta.new_zeros(len(rows), 2, width)
    for some in torch.arange(probes).split(max(1, min(probes, _PROBE_VALUES // width))):
        directions = noise(delta[:1].expand(len(some), -1), search.generator, normal=True)
        directions = L2Ball().unit(directions * movable)
        size = max(1, _PROBE_VALUES // directions.numel())
        for start in range(0, len(rows), size):
            runs = slice(start, start + size)
            points = torch.addcmul(centre[runs], radius[runs, None, None], directions)
            points.clamp_(low[runs], high[runs])
            each = rows[runs].repeat_interleave(len(some))
            met = search.margins(each, points.flatten(0, 1)) < 0
            signs = met.view(-1, 1, len(some)).to(delta).mul_(2).sub_(1)
            # The directions that count are those that clipping has left.
            moves = points.sub_(centre[runs])
            sums[runs] += torch.cat([signs, torch.ones_like(signs)], 1) @ moves
            count[runs] += signs.sum(2)
    agreed = count.abs() == probes
    return sums[:, 0] - sums[:, 1] * (count / probes * ~agreed), agreed[:, 0]
