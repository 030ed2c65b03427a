"""The default search's method on labels alone."""

import math

import torch
from torch import Tensor

from feint.attacks.boundary_points import BoundaryPoints
from feint.attacks.coordinates import prune
from feint.attacks.hop_skip_jump import HopSkipJump
from feint.evaluation.effort import MINIMUM_QUERIES
from feint.search.search import Search
from feint.threats.balls import L2Ball


def search_labels(search: Search, queries: int) -> Tensor:
    """Pruning, HopSkipJump and pruning again. Flags the samples that got the minimum search."""
    budget, ball, chosen = search.budget, search.region.ball, search.judge.open
    if not chosen.any():
        return chosen
    before = budget.spent.clone()
    wanted, queries = queries, min(queries, budget.left(search.open_rows()))
    # The tenths of the queries for each of the three. Among an image's many features, changing
    # a few at a time gets nowhere under L2.
    if len(search.shape) > 1 and ball.p == 2:
        first, walk, last = 0, 9, 1
    else:
        first, walk, last = (2, 1, 7) if ball.is_sparse else (2, 4, 4)
    boundary = BoundaryPoints(search, "search on labels")
    search.progress.stage("Black-box search", 0.05)
    boundary.start(neighbours=3)
    prune(boundary, queries * first // 10)
    with budget.at_most(queries * walk // 10):
        method = HopSkipJump(1000, probes=min(40, 4 + search.features))
        method.walk(boundary, ball if ball.p == math.inf else L2Ball())
    search.progress.stage("Black-box search", 0.5)
    if ball.p == math.inf:
        _turn_over(boundary, min(search.features, queries // 8))
    prune(boundary, queries * last // 10)
    started = boundary.finish()
    if queries < wanted:
        budget.cut_short(chosen)
    return started & (~budget.starved | (budget.spent - before >= MINIMUM_QUERIES))


def _turn_over(boundary: BoundaryPoints, runs: int) -> None:
    """Under Linf: from the ball's corner, tries each run of features at its other end (RayS)."""
    region = boundary.region
    places = torch.arange(region.origin.shape[1], device=region.origin.device)
    run = places * max(1, runs) // len(places)
    for turn in range(-1, runs):
        if not len(rows := boundary.rows()):
            return
        radius = boundary.size[rows, None] * (1 - 1e-3)
        corner = torch.where((boundary.delta[rows] > 0) != (run == turn), radius, -radius)
        corner = region[rows].clip(corner)
        if (met := boundary.meets(rows, corner)).any():
            boundary.keep(rows[met], boundary.bisect(rows[met], corner[met], region.ball, 2**-7))
