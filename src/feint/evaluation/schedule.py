"""What the two schedules share: the stages that the plan calls, running a recipe, and the race."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from feint.attacks.descent import Descent
from feint.evaluation.diagnosis import GradientSource, find_sources
from feint.evaluation.effort import Effort
from feint.evaluation.pairs import Pairs
from feint.evaluation.recipes import Contender
from feint.search.driver import Observer, Runs, drive
from feint.search.search import Search


class Schedule(ABC):
    """Spends passes on one block.

    Attributes:
        sources: The ways to a gradient that work on this model, the most promising first.
        contenders: The recipes, best first once they have raced.
        informed: Whether a descent has had a gradient for the sample.
        covered: Whether the sample has had a competent search.
    """

    def __init__(self, search: Search, effort: Effort) -> None:
        self.search, self.effort, self.pairs = search, effort, Pairs(search)
        self.sources: list[GradientSource] = []
        self.contenders: list[Contender] = []
        self.informed = torch.zeros_like(search.judge.open)
        self.covered = torch.zeros_like(self.informed)

    @property
    def is_on_own_copy(self) -> bool:
        """Whether gradients come from Feint's own copy of an estimator."""
        return not self.search.model.may_be_cut

    def find_gradients(self) -> bool:
        self.sources = find_sources(self.search)
        return bool(self.sources)

    @abstractmethod
    def descend(self) -> None:
        """An opening, the race, steps towards each rival class, and the rungs."""

    @abstractmethod
    def scores_do_better(self) -> bool:
        """Whether a short search without gradients gets further than the descents did."""

    @abstractmethod
    def search_scores(self, chosen: Tensor) -> None: ...

    @abstractmethod
    def search_coordinates(self) -> None: ...

    @abstractmethod
    def finish(self) -> None: ...

    def run(
        self,
        recipe: Descent,
        rows: Tensor,
        rivals: Tensor | None = None,
        observe: Observer | None = None,
    ) -> Runs:
        runs = drive(recipe, self.search, rows, rivals, observe or self.pairs.observe)
        self.informed |= runs.informed
        return runs

    def placed(self, places: tuple[int, ...], turn: int) -> Contender:
        """The recipe whose turn it is, among those at these places in the race."""
        return self.contenders[places[turn % len(places)] % len(self.contenders)]

    def race(self, score: Callable[[Contender], Tensor], *, short: bool = False) -> None:
        """Orders the contenders by their mean score, the lowest first, on the same few runs.

        A `short` race leaves out those that go further in a direction that has not helped.
        """
        self.search.progress.stage("Racing the recipes", 0.005)
        scores: dict[Contender, Tensor] = {}
        for contender in self.contenders:
            if not (short and _is_hopeless(contender, _ranked(scores))):
                scores[contender] = score(contender)
        left_out = [contender for contender in self.contenders if contender not in scores]
        self.contenders = _ranked(scores) + left_out


def _ranked(scores: dict[Contender, Tensor]) -> list[Contender]:
    if len(scores) < 2:
        return list(scores)
    table = torch.stack(list(scores.values()))
    totals = table.where(table.isfinite().all(0), 0).sum(1).tolist()
    return sorted(scores, key=dict(zip(scores, totals, strict=True)).__getitem__)


def _is_hopeless(contender: Contender, ranked: list[Contender]) -> bool:
    """Whether the style that it takes further has run on the same gradient, and does not lead."""
    widths = [other.style.widths for other in ranked if other.source == contender.source]
    return contender.style.beyond is not None and contender.style.beyond in widths[1:]
