"""What a search may ask of a model: logits, and the gradient of an objective."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Protocol

from torch import Tensor

from feint.models.backward.bpda import BPDA
from feint.models.backward.smoothing import SmoothActivations
from feint.models.base import Loss, Model, Modes, differentiate
from feint.models.cuda_graphs import Graphs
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

    widths: Sequence[float | Tensor] = ()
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
        return self._logits(self.block.points(query.rows, query.points), query.half)

    def gradient(
        self, query: Query, objective: Objective, goal: Goal, backward: Backward
    ) -> Estimate:
        self.budget.charge(query.rows)
        points = self.block.points(query.rows, query.points)
        logits, loss, gradient = self._gradient(points, objective, goal, backward, query.half)
        return Estimate(logits, loss, self.block.pull_back(query.rows, gradient))

    def _logits(self, points: Tensor, half: bool) -> Tensor:
        return self.model.logits(points, half=half)

    def _gradient(
        self, points: Tensor, objective: Objective, goal: Goal, backward: Backward, half: bool
    ) -> Sequence[Tensor]:
        loss = backward.loss(objective, goal)
        return self.model.gradient(points, loss, backward.modes, half=half)


@dataclass(frozen=True)
class GraphedOracle(ModelOracle):
    """The same on a GPU, where it replays the passes that are made of Feint's own parts."""

    graphs: Graphs

    def _logits(self, points: Tensor, half: bool) -> Tensor:
        def work(rows: Sequence[Tensor], _: Tensor) -> list[Tensor]:
            return [self.model.logits(rows[0], half=half)]

        before = self.model.forwards
        replayed = self.graphs.run(("logits", half), work, [points])
        self.model.forwards = before + (len(points) if replayed else 0)
        return replayed[0] if replayed else super()._logits(points, half)

    def _gradient(
        self, points: Tensor, objective: Objective, goal: Goal, backward: Backward, half: bool
    ) -> Sequence[Tensor]:
        # Half precision saves nothing on so few, and would need graphs of its own.
        half = half and len(points) > self.graphs.least
        ordinary, tensors = super()._gradient, goal.tensors
        smoothed = tuple(width > 0 for width in backward.widths)

        def work(rows: Sequence[Tensor], widths: Tensor) -> Sequence[Tensor]:
            fixed = [width if used else 0.0 for width, used in zip(widths, smoothed, strict=True)]
            own_goal = replace(goal, **dict(zip(tensors, rows[1:], strict=True)))
            return ordinary(rows[0], objective, own_goal, replace(backward, widths=fixed), half)

        before, replayed = self.model.gradients, None
        if getattr(objective, "is_pure", False) and backward == Backward(backward.widths):
            kind = (objective, tuple(tensors), smoothed, half)
            widths = [float(width) for width in backward.widths]
            replayed = self.graphs.run(kind, work, [points, *tensors.values()], widths)
        # Neither padding nor a capture is a pass over a sample.
        self.model.gradients = before + (len(points) if replayed else 0)
        return replayed or ordinary(points, objective, goal, backward, half)
