"""The state of one descent."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from feint.search.goal import Goal
from feint.search.search import Search
from feint.threats.region import Region


@dataclass
class Walk:
    """Lanes that descend side by side. Every tensor has a row per lane, and a sample may have many.

    Attributes:
        lanes: Each lane's position among those that the descent was given.
        rows: Each lane's sample.
        delta: The current perturbations.
        loss, margin: The objective and the goal's margin at `delta`.
        index: How many of the `steps` have been taken.
        rough: Whether this step runs in half precision.
        memory: What parts carry from step to step. It shrinks with the lanes.
    """

    search: Search
    lanes: Tensor
    rows: Tensor
    goal: Goal
    region: Region
    delta: Tensor
    steps: int
    index: int = 0
    half: bool = False
    loss: Tensor = field(default_factory=lambda: torch.empty(0))
    margin: Tensor = field(default_factory=lambda: torch.empty(0))
    memory: dict[str, Tensor] = field(default_factory=dict)

    @property
    def progress(self) -> float:
        """The share of the steps taken, from 0 up to but not including 1."""
        return self.index / self.steps

    def beyond(self, confidence: float = 0.0) -> Tensor:
        """Whether each lane is clearly past the boundary, and by `confidence` more."""
        return self.margin < -confidence - self.search.judge.tolerance[self.rows]

    def stop(self, flagged: Tensor) -> None:
        """Ends the flagged lanes' runs after this step."""
        self.memory["stopped"] = flagged

    def keep(self, kept: Tensor) -> None:
        """Drops the lanes that are not flagged."""
        lanes = kept.nonzero()[:, 0]
        self.lanes, self.rows = self.lanes[lanes], self.rows[lanes]
        self.goal, self.region = self.goal[lanes], self.region[lanes]
        self.delta = self.delta.index_select(0, lanes)
        self.memory = {name: value.index_select(0, lanes) for name, value in self.memory.items()}
