"""Hands a solver's answers to the judge."""

from collections.abc import Callable

import torch
from torch import Tensor

from feint.attacks.exact.polytope import Box, Move
from feint.attacks.search import Search

METHOD = "Exact"
# How far past the boundary each try aims, in multiples of the judge's clearance. The last is
# for a sample whose boundary is at eps exactly.
OVERSHOOTS = (2.0, 30.0, 1000.0, 30_000.0, 0.0)


def submit(search: Search, rows: Tensor, examples: Tensor) -> Tensor:
    """Says for each example whether the judge found it a clear success."""
    judge = search.judge
    if not len(rows):
        return torch.zeros(0, dtype=torch.bool)
    clear = judge.submit_examples(rows, examples, METHOD)
    delta = judge.block.perturbations(rows[clear], examples[clear]).to(search.attempt)
    search.record(rows[clear], delta, judge.size[rows[clear]].double())
    return clear


def submit_moves(search: Search, rows: Tensor, delta: Tensor) -> None:
    """The same for points of the lattice. A row of zeros stands for no example."""
    usable = delta.any(1) & (delta.abs() < 1e30).all(1)
    submit(search, rows[usable], search.judge.block.place(rows[usable], delta[usable]))


def submit_nearest(search: Search, row: Tensor, solve: Callable[[float], Move], box: Box) -> None:
    """Submits what a solver finds at each overshoot, until the judge has a better clear example.

    On whole numbers the boundary itself is often hit, and the model's tie rule decides.
    """
    judge, before = search.judge, float(search.judge.size[row])
    for overshoot in (0.0,) * bool(box.step.any()) + OVERSHOOTS[:-1]:
        if (delta := solve(overshoot)[0]) is None:
            return
        submit_moves(search, row, torch.from_numpy(delta)[None])
        if judge.clear[row] and judge.size[row] < before:
            return


def has_answer(search: Search, row: Tensor) -> bool:
    """Whether a sample is certified, or broken by an example that is about the least."""
    judge = search.judge
    near = judge.block.eps is not None or judge.lower_bound[row] >= 0.99 * judge.size[row]
    return bool(judge.certified[row] or (judge.found[row] and near))


def unanswered(search: Search, rows: Tensor) -> Tensor:
    """The samples that have neither a clear example nor a certificate."""
    return rows[~(search.judge.clear | search.judge.certified)[rows]]
