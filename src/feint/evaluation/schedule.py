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

    def race(self, score: Callable[[Contender], Tensor]) -> None:
        """Orders the contenders by their mean score, the lowest first, on the same few runs."""
        self.search.progress.stage("Racing the recipes", 0.005)
        scores = torch.stack([score(contender) for contender in self.contenders])
        finished = scores.isfinite().all(0)
        if finished.any():
            order = scores[:, finished].mean(1).argsort(stable=True)
            self.contenders = [self.contenders[place] for place in order.tolist()]
