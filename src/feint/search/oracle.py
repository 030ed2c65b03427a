"""What a search may ask of a model: logits, and the gradient of an objective."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

from torch import Tensor

from feint.models.backward.bpda import BPDA
from feint.models.backward.smoothing import SmoothActivations
from feint.models.base import Loss, Model, Modes, differentiate
from feint.search.budget import Budget
from feint.search.goal import Goal
from feint.threats.block import Block

Objective = Callable[[Tensor, Goal], Tensor]


class Estimate(NamedTuple):
    logits: Tensor
    loss: Tensor
    gradient: Tensor


@dataclass(frozen=True)
class Backward:
    """How a backward pass departs from autograd's. The logits stay as they are.

    Attributes:
        widths: Over how much each activation's slope is smoothed.
        straight_through: Whether the gradient is carried over steps that cut it (BPDA).
        inner, outer: More function modes. The outer ones see each operation first.
        hooks: Each is shown the logits before the backward pass begins.
    """

    widths: Sequence[float] = ()
    straight_through: bool = False
    inner: Modes = ()
    outer: Modes = ()
    hooks: Sequence[Callable[[Tensor], None]] = ()

    @property
    def modes(self) -> Modes:
        modes = list(self.inner)
        if self.widths:
            modes.append(partial(SmoothActivations, self.widths))
        if self.straight_through:
            modes.append(BPDA)
        return [*modes, *self.outer]

    def loss(self, objective: Objective, goal: Goal) -> Loss:
        def of_batch(logits: Tensor, place: slice) -> Tensor:
            for hook in self.hooks:
                hook(logits)
            return objective(logits, goal if len(logits) == len(goal.label) else goal[place])

        return of_batch


@dataclass(frozen=True)
class Query:
    """Points to ask about, one to a row.

    Attributes:
        rows: The sample that each belongs to.
        half: Whether half precision will do.
    """

    rows: Tensor
    points: Tensor
    half: bool = False


class Oracle(Protocol):
    """A first-order oracle. It only guides a search, and decides nothing."""

    def logits(self, query: Query) -> Tensor: ...

    def gradient(
        self, query: Query, objective: Objective, goal: Goal, backward: Backward
    ) -> Estimate: ...


@dataclass(frozen=True)
class FunctionOracle:
    """A PyTorch function from samples of `shape` to logits, called just as it is."""

    function: Callable[[Tensor], Tensor]
    shape: Sequence[int]

    def logits(self, query: Query) -> Tensor:
        return self.function(query.points.reshape(-1, *self.shape)).detach()

    def gradient(
        self, query: Query, objective: Objective, goal: Goal, backward: Backward
    ) -> Estimate:
        def logits_of(points: Tensor) -> Tensor:
            with ExitStack() as stack:
                for mode in backward.modes:
                    stack.enter_context(mode())
                return self.function(points.reshape(-1, *self.shape).clone())

        loss = backward.loss(objective, goal)
        return Estimate(*differentiate(logits_of, query.points, loss, slice(None)))


@dataclass(frozen=True)
class ModelOracle:
    """A model over one block's samples. Every pass is charged to the budget."""

    model: Model
    block: Block
    budget: Budget

    def logits(self, query: Query) -> Tensor:
        self.budget.charge(query.rows)
        return self.model.logits(self.block.points(query.rows, query.points), half=query.half)

    def gradient(
        self, query: Query, objective: Objective, goal: Goal, backward: Backward
    ) -> Estimate:
        self.budget.charge(query.rows)
        points = self.block.points(query.rows, query.points)
        loss = backward.loss(objective, goal)
        logits, losses, gradient = self.model.gradient(
            points, loss, backward.modes, half=query.half
        )
        return Estimate(logits, losses, self.block.pull_back(query.rows, gradient))
