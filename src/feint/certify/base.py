"""What a certifier is, and what those of estimators share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from feint.certify.audit import audit
from feint.models.base import Model
from feint.models.estimators import Estimator
from feint.models.estimators.copies import Copy, Kind
from feint.search.search import Search
from feint.threats.balls import Ball, L0Ball
from feint.threats.block import LatticeBlock

METHOD = "Exact"
# No move is tried beyond this, so that its square is finite.
FARTHEST = 1e150


class Solved(NamedTuple):
    """What a solver has to say about a block, beside the bounds and examples that the judge has.

    Attributes:
        settled: Whether no other search could do better on each sample.
        worst: For each certified sample, the input within its threat that comes nearest to
            an example, as far as the solver knows. Elsewhere the sample itself.
        refused: Rows and inputs that a proof has ruled out because the judge refused them.
    """

    settled: Tensor
    worst: Tensor
    refused: Sequence[tuple[Tensor, Tensor]] = ()


class Certifier(Protocol):
    """Proves lower bounds for one model."""

    @classmethod
    def of(cls, model: Model, ball: Ball) -> Self | None:
        """A certifier of the model in this norm, if it positively recognises both."""

    @property
    def is_faithful(self) -> bool:
        """Whether what it proves is true of the user's model. If not, only its examples count."""

    def solve(self, search: Search, work: float) -> Solved:
        """Hands the judge bounds and examples for the open samples. `work` scales its limits."""

    def audit(self, search: Search, rows: Tensor, solved: Solved) -> None:
        """Challenges the proofs by code that shares nothing with `solve`. Raises `Disagreement`."""


@dataclass(frozen=True)
class EstimatorCertifier(Generic[Kind]):
    """Reads Feint's copy of an estimator, if that ends in a classifier of one `kind`."""

    kind: ClassVar[type]
    model: Estimator
    copy: Copy[Kind]

    @classmethod
    def of(cls, model: Model, ball: Ball) -> Self | None:
        counts_pixels = isinstance(ball, L0Ball) and ball.channels > 1
        if counts_pixels or not isinstance(model, Estimator) or (copy := model.structure) is None:
            return None
        return cls(model, copy) if isinstance(copy.classifier, cls.kind) else None

    @property
    def is_faithful(self) -> bool:
        return self.model.proves

    def audit(self, search: Search, rows: Tensor, solved: Solved) -> None:
        audit(search, block_of(search), self.model, self.copy, rows, solved.worst, solved.refused)


def block_of(search: Search) -> LatticeBlock:
    """The search's block. No certifier is asked about any other kind."""
    block = search.judge.block
    assert isinstance(block, LatticeBlock)
    return block


def submit(search: Search, rows: Tensor, examples: Tensor) -> Tensor:
    """Says for each example whether the judge found it a clear success."""
    judge = search.judge
    if not len(rows):
        return torch.zeros(0, dtype=torch.bool)
    clear = judge.submit_examples(rows, examples, METHOD)
    rows = rows[clear]
    search.attempts.note_example(rows, search.examples(rows), judge.size[rows])
    return clear
