"""The engine's search on labels alone."""

import math

import torch
from torch import Tensor

from feint.attacks.coordinates import prune
from feint.attacks.crossings import Crossings
from feint.attacks.hop_skip_jump import HopSkipJump
from feint.evaluation.black_box import MINIMUM_QUERIES
from feint.search.search import Search
from feint.threats.balls import L2Ball


def search_labels(search: Search, chosen: Tensor, queries: int) -> Tensor:
    """Pruning, HopSkipJump and pruning again. Flags the samples that got the minimum search."""
    budget, ball = search.budget, search.region.ball
    before, searched = budget.spent.clone(), search.searched.clone()
    with search.without(~chosen):
        wanted, queries = queries, min(queries, budget.left(search.open_rows()))
        crossings = Crossings(search, "search on labels")
        search.progress.stage("Black-box search", 0.05)
        crossings.start(donors=3)
        # Among an image's many features, changing a few at a time gets nowhere under L2.
        is_image = len(search.shape) > 1 and ball.p == 2
        prune(crossings, 0 if is_image else queries // 5)
        with budget.at_most(queries * (9 if is_image else 4 if ball.p >= 2 else 1) // 10):
            method = HopSkipJump(1000, probes=min(40, 4 + search.attempt.shape[1]))
            method.walk(crossings, ball if ball.p == math.inf else L2Ball())
        search.progress.stage("Black-box search", 0.5)
        if ball.p == math.inf:
            _turn_over(crossings, min(search.attempt.shape[1], queries // 8))
        prune(crossings, queries * (1 if is_image else 4 if ball.p >= 2 else 7) // 10)
        crossings.finish()
    search.searched.copy_(searched)
    budget.starved |= chosen & (queries < wanted)
    enough = ~budget.starved | (budget.spent - before >= MINIMUM_QUERIES)
    return chosen & crossings.size.isfinite() & enough


def _turn_over(crossings: Crossings, runs: int) -> None:
    """Under Linf: from the ball's corner, tries each run of features at its other end (RayS)."""
    region = crossings.region
    places = torch.arange(region.origin.shape[1], device=region.origin.device)
    run = places * max(1, runs) // len(places)
    for turn in range(-1, runs):
        if not len(rows := crossings.rows()):
            return
        radius = crossings.size[rows, None] * (1 - 1e-3)
        corner = torch.where((crossings.delta[rows] > 0) != (run == turn), radius, -radius)
        corner = region[rows].clip(corner)
        if (met := crossings.meets(rows, corner)).any():
            crossings.keep(rows[met], crossings.bisect(rows[met], corner[met], region.ball, 2**-7))
