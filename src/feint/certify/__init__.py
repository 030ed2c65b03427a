"""Solvers that prove what they do not find, and the audit of their proofs.

A new kind of proof is a `Certifier`, added to `CERTIFIERS`.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from feint.certify.base import Certifier, block_of
from feint.certify.linear import LinearCertifier
from feint.certify.neighbours import NeighboursCertifier
from feint.certify.trees import TreeCertifier
from feint.search.search import Search
from feint.threats.balls import L0Ball
from feint.threats.block import LatticeBlock

CERTIFIERS: tuple[type[Certifier], ...] = (LinearCertifier, NeighboursCertifier, TreeCertifier)


class Coverage(NamedTuple):
    """What a certifier has done for a block.

    Attributes:
        settled: Whether no other search could do better on each sample.
        has_proofs: Whether the bounds stand. If not, the certifier has only proposed examples.
    """

    settled: Tensor
    has_proofs: bool


def certifier_for(search: Search) -> Certifier | None:
    """The first certifier that applies to the search's model and threat."""
    if not isinstance(search.judge.block, LatticeBlock):
        return None
    for kind in CERTIFIERS:
        if (certifier := kind.of(search.model, search.region.ball)) is not None:
            return certifier
    return None


def certify(certifier: Certifier, search: Search, work: float) -> Coverage:
    """Has the open samples solved and audited, and withdraws the bounds that may be untrue."""
    judge, budget = search.judge, search.budget
    rows, settled = search.open_rows(), judge.open.clone()
    if len(rows):
        solved = certifier.solve(search, work)
        settled &= solved.settled & ~budget.starved
        if isinstance(search.region.ball, L0Ball):
            judge.prove(rows, judge.lower_bound[rows].ceil().maximum(settled[rows].double()))
        if judge.lower_bound.any() or (settled.any() and not budget.timed_out):
            certifier.audit(search, rows, solved)
    _prove_pinned(search)
    settled = (settled | judge.certified) & certifier.is_faithful
    has_proofs = certifier.is_faithful and block_of(search).certifiable
    if not has_proofs:
        judge.withdraw_proofs()
    return Coverage(settled, has_proofs)


def _prove_pinned(search: Search) -> None:
    """A sample that cannot move at all within eps has no example."""
    judge, radius = search.judge, search.region.radius
    if radius is None or not (pinned := search.region.pinned() & ~judge.misclassified).any():
        return
    block = block_of(search)
    own, widest = block.lattice, block.widest_lattice
    held_by_the_rows = ((widest.high > widest.low) & (own.high == own.low)).any(1)
    rows = (pinned & ~held_by_the_rows).nonzero()[:, 0]
    beyond = radius[rows, 0].nextafter(torch.tensor(math.inf))
    judge.prove(rows, beyond if search.region.ball.p else beyond.ceil())
