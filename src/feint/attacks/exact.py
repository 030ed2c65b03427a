"""Attacks that read a model's structure, and prove what they do not find."""

import math
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from feint.core import checks
from feint.errors import InputError
from feint.models.estimators import Estimator
from feint.search.search import Method, Search
from feint.threats.balls import L0Ball
from feint.threats.norms import NORMS


@dataclass(frozen=True)
class Exact(Method):
    """The smallest perturbation, or a proof that there is none within eps.

    It serves linear classifiers, trees and tree ensembles in every norm, and 1-NN under L2. Proofs
    allow for the model's rounding and its tie rule, and are audited through its own `predict`. At
    the limit of work, a sample keeps the best example and the best `lower_bound` so far.

    Args:
        work: A factor on the limit of work for ensembles and for integer columns. Work is
            counted, not timed, so results repeat.

    >>> import feint
    >>> from sklearn.tree import DecisionTreeClassifier
    >>> tree = DecisionTreeClassifier().fit([[0.0], [1.0]], ["ham", "spam"])
    >>> feint.attack(tree, [[0.9], [0.6]], None, feint.Linf(0.25), Exact()).status.tolist()
    ['certified', 'broken']
    """

    work: float = 1.0

    needs = "structure"
    norms = tuple(NORMS)
    minimal = True

    def __post_init__(self) -> None:
        checks.positive("work", self.work)

    def run(self, search: Search) -> None:
        if not applies(search):
            raise InputError(
                "Exact serves fitted linear classifiers, trees and tree ensembles, and 1-NN under "
                f"L2. {' '.join(search.model.notes)} Leave the method out, and Feint picks one."
            )
        self.solve(search)

    def solve(self, search: Search) -> Tensor:
        """Flags the samples on which no other search could do better."""
        from feint.certify import linear, neighbours, trees
        from feint.certify.audit import audit

        judge, model = search.judge, cast("Estimator", search.model)
        kind = type(model.structure).__name__
        solver = {"Linear": linear, "Neighbours": neighbours, "Forest": trees}[kind]
        search.progress.stage("Exact search", 0.95)
        search.read_structure = True
        rows, settled = search.open_rows(), judge.open.clone()
        if len(rows):
            solved = solver.solve(search, self.work)
            settled &= solved.settled & ~search.budget.starved
            if isinstance(search.region.ball, L0Ball):
                judge.prove(rows, judge.lower_bound[rows].ceil().maximum(settled[rows].double()))
            if judge.lower_bound.any() or (settled.any() and not search.budget.timed_out):
                audit(search, model, rows, solved.worst, solved.refused)
        _prove_pinned(search)
        settled = (settled | judge.certified) & model.proves
        if model.proves and judge.block.certifiable:
            search.tried_proofs = True
        else:
            judge.withdraw_proofs()
        if search.budget.timed_out:
            search.budget.starved |= judge.open & ~settled
        search.searched |= settled
        return settled


def _prove_pinned(search: Search) -> None:
    """A sample that cannot move at all within eps has no example."""
    judge, radius = search.judge, search.region.radius
    if radius is None or not (pinned := search.region.pinned() & ~judge.misclassified).any():
        return
    own, widest = judge.block.lattice, judge.block.widest_lattice
    held_by_the_rows = ((widest.high > widest.low) & (own.high == own.low)).any(1)
    rows = (pinned & ~held_by_the_rows).nonzero()[:, 0]
    beyond = radius[rows, 0].nextafter(torch.tensor(math.inf))
    judge.prove(rows, beyond if search.region.ball.p else beyond.ceil())


def applies(search: Search) -> bool:
    ball, structure = search.region.ball, search.model.structure
    if structure is None or (isinstance(ball, L0Ball) and ball.channels > 1):
        return False
    return ball.p == 2 or type(structure).__name__ != "Neighbours"
