"""Where a descent stands, and what its parts carry from step to step."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Generator, Tensor

from feint.core.findings import Finding
from feint.core.images import ImageLayout
from feint.search.goal import Goal
from feint.search.oracle import Backward, Estimate, Objective, Oracle, Query
from feint.threats.region import Region

State = TypeVar("State")


@dataclass(frozen=True)
class Context:
    """What all the runs of a descent share.

    Attributes:
        generator: Draws on the model's device.
        host_generator: Draws on the CPU, for choices that Python must make without waiting for
            that device.
        has_half: Whether the oracle is faster in half precision.
        findings: What parts have noticed.
    """

    oracle: Oracle
    layout: ImageLayout
    generator: Generator
    host_generator: Generator
    has_half: bool = False
    findings: list[Finding] = field(default_factory=list)


@dataclass
class Best:
    """Each run's perturbation with the least key so far. A key is infinite until there is one."""

    key: Tensor
    delta: Tensor

    @classmethod
    def none_yet(cls, delta: Tensor) -> "Best":
        return cls(torch.full_like(delta[:, 0], torch.inf), delta)

    def take(self, key: Tensor, delta: Tensor, better: Tensor | None = None) -> None:
        better = key < self.key if better is None else better
        self.key = key.where(better, self.key)
        if may_have_any(better):
            self.delta = delta.where(better[:, None], self.delta)


@dataclass
class Iterate:
    """Runs that descend side by side. Every tensor has a row per run, and a sample may have many.

    Attributes:
        rows: Each run's sample.
        runs: Each run's position among those that the descent began with.
        delta: The current perturbations.
        index: How many of the `steps` have been taken.
        half_steps: How many of them, from the first on, are taken in half precision.
        logits, loss: At the perturbations that the present step starts from.
        backward: What the parts around a gradient part want of its backward pass.
        known_size: The size of the smallest example that the sample had before this run.
        smallest: The smallest success, with its size as the key, if the descent seeks that.
        deepest: The success with the least margin, if the judge is to see that at the end.
        stopped: The runs that a step rule has ended, if it has ended any.
        memory: The state of users' own parts. It shrinks with the runs.
    """

    context: Context
    region: Region
    goal: Goal
    rows: Tensor
    runs: Tensor
    delta: Tensor
    known_size: Tensor
    steps: int
    index: int = 0
    half_steps: int = 0
    logits: Tensor = field(default_factory=lambda: torch.empty(0))
    loss: Tensor = field(default_factory=lambda: torch.empty(0))
    backward: Backward = Backward()
    smallest: Best | None = None
    deepest: Best | None = None
    stopped: Tensor | None = None
    memory: dict[str, Tensor] = field(default_factory=dict)
    _states: dict[tuple[type, int], Any] = field(default_factory=dict)
    _calls: Counter[type] = field(default_factory=Counter)

    @property
    def progress(self) -> float:
        """The share of the steps taken, from 0 up to but not including 1."""
        return self.index / self.steps

    @property
    def half(self) -> bool:
        return self.index < self.half_steps

    @property
    def margin(self) -> Tensor:
        return self.goal.margin(self.logits)

    @property
    def least_size(self) -> Tensor:
        """The size of each run's smallest success, as a column."""
        if self.smallest is None:
            return torch.full_like(self.delta[:, :1], torch.inf)
        return self.smallest.key[:, None]

    def is_adversarial(self, confidence: float = 0.0) -> Tensor:
        """Whether each run is clearly past the boundary, and by `confidence` more, as a column."""
        return (self.margin < -confidence - self.goal.tolerance)[:, None]

    def query(self, delta: Tensor, *, half: bool = False) -> Query:
        return Query(self.rows, self.region.origin + delta, half)

    def state_of(self, kind: type, initial: Callable[[], State]) -> State:
        """A part's own state: a dataclass of tensors with a row per run.

        Parts of one kind, such as two nested `Momentum`s, are told apart by their order in a step.
        """
        self._calls[kind] += 1
        key = (kind, self._calls[kind])
        if key not in self._states:
            self._states[key] = initial()
        return self._states[key]

    def stop(self, flagged: Tensor) -> None:
        """Ends the flagged runs after this step."""
        self.stopped = flagged if self.stopped is None else self.stopped | flagged

    def move(self, delta: Tensor) -> None:
        """Ends a step."""
        self.delta = delta
        self.index += 1
        self._calls.clear()

    def __getitem__(self, kept: Tensor) -> "Iterate":
        """The runs at these positions, between two steps."""
        names = ("rows", "runs", "delta", "known_size", "smallest", "deepest", "stopped")
        return replace(
            self,
            region=self.region[kept],
            goal=self.goal[kept],
            memory={name: _rows_of(value, kept) for name, value in self.memory.items()},
            _states={key: _rows_of(state, kept) for key, state in self._states.items()},
            **{name: _rows_of(getattr(self, name), kept) for name in names},
        )


def _rows_of(state: Any, kept: Tensor) -> Any:
    if state is None:
        return None
    if isinstance(state, Tensor):
        return state.index_select(0, kept)
    return replace(state, **{name: _rows_of(part, kept) for name, part in vars(state).items()})


Start = Callable[[Iterate], Tensor]
Step = Callable[[Iterate, Tensor], Tensor]


class Gradient(Protocol):
    """Measures the objective at `delta`, in `passes` model passes per run."""

    @property
    def passes(self) -> int: ...

    def __call__(self, at: Iterate, objective: Objective, delta: Tensor) -> Estimate: ...


class StatefulStep(Generic[State]):
    """A step rule that keeps a state. Neither method may wait for the device."""

    def init(self, at: Iterate, gradient: Tensor) -> State:
        raise NotImplementedError

    def update(self, state: State, at: Iterate, gradient: Tensor) -> Tensor:
        """Brings `state` up to date, and gives the next perturbations."""
        raise NotImplementedError

    def __call__(self, at: Iterate, gradient: Tensor) -> Tensor:
        state = at.state_of(type(self), lambda: self.init(at, gradient))
        return self.update(state, at, gradient)


def may_have_any(flags: Tensor) -> bool:
    """Lets a CPU skip work that no row needs. On an accelerator, asking costs more than working."""
    return not flags.is_cpu or bool(flags.any())


def host_generator_for(generator: Generator, device: torch.device) -> Generator:
    if device.type == "cpu":
        return generator
    seed = torch.randint(2**31, (), generator=generator, device=device)
    return torch.Generator().manual_seed(int(seed))
