"""Hands the judge the moves that solvers find on a lattice."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from feint.certify.base import block_of, submit
from feint.certify.linear.polytope import LatticeRow, Move
from feint.search.search import Search

# A model may turn its input into float32, and refuses what overflows that.
_LARGEST_MOVE = 1e37
# How far past the boundary each try aims, in multiples of the judge's tolerance.
OVERSHOOTS = (2.0, 30.0, 1000.0, 30_000.0)


def farthest_along(search: Search, gradients: Tensor) -> Tensor:
    """For each certified sample, the input that raises a linear function of it most."""
    block, rows = search.judge.block, search.judge.certified.nonzero()[:, 0]
    worst, region = block.inputs.clone(), search.region[rows]
    if len(rows):
        direction = block.pull_back(rows, gradients[rows])
        direction = direction.sign() if region.ball.p == math.inf else direction
        direction = (direction / direction.abs().amax(1, keepdim=True)).nan_to_num(0)
        reach = max(region.width, block.eps or 0)
        worst[rows] = block.realize(rows, region.project(1e6 * reach * direction))
    return worst


def submit_moves(search: Search, rows: Tensor, delta: Tensor) -> None:
    """The same for points of the lattice. A row of zeros stands for no example."""
    usable = delta.any(1) & (delta.abs() < _LARGEST_MOVE).all(1)
    submit(search, rows[usable], block_of(search).place(rows[usable], delta[usable]))


def submit_nearest(
    search: Search, row: Tensor, solve: Callable[[float], Move], box: LatticeRow
) -> None:
    """Submits what a solver finds at each overshoot, until the judge has a better clear example.

    On whole numbers the boundary itself is often hit, and the model's tie rule decides.
    """
    judge, before = search.judge, float(search.judge.size[row])
    overshoots = (0.0, *OVERSHOOTS) if box.step.any() else OVERSHOOTS
    for overshoot in overshoots:
        if (delta := solve(overshoot)[0]) is None:
            return
        submit_moves(search, row, torch.from_numpy(delta)[None])
        if judge.clear[row] and judge.size[row] < before:
            return


def has_answer(search: Search) -> Tensor:
    """Whether each sample is certified, or broken by an example that is about the least."""
    judge = search.judge
    near = (judge.lower_bound >= 0.99 * judge.size) | (judge.block.eps is not None)
    return judge.certified | (judge.found & near)


def unanswered(search: Search, rows: Tensor) -> Tensor:
    """The samples that have neither a clear example nor a certificate."""
    return rows[~(search.judge.clear | search.judge.certified)[rows]]
