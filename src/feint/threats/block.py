"""One block of samples: what a search sees of it, what the user gets back, and its true size."""

import math
from abc import abstractmethod
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from feint.threats.balls import Ball
from feint.threats.region import Region


class Block(Protocol):
    """Consecutive samples under one budget. It is a frozen dataclass.

    A search moves perturbations within the block's `region`, in its own precision. `realize` turns
    them into examples, and the judge asks `admits` and `distance` about those alone.

    `rows` says which sample each row of the other argument belongs to. Arguments may be on any
    device, and results are on that of `inputs`, except for those of `points` and `pull_back`.
    Those two run at each step of a descent, so they take and give tensors on the search's
    device, and never wait for it.

    Attributes:
        eps: `None` when the smallest perturbation is sought.
        inputs: The samples, each as a row, in the form of an example.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]

    eps: float | None
    inputs: Tensor

    def __len__(self) -> int:
        return len(self.inputs)

    def at(self, eps: float | None) -> Self:
        """The same samples under another budget."""
        return replace(self, eps=eps)

    @property
    def radius(self) -> float:
        """The largest `distance` that is admitted."""
        return math.inf if self.eps is None else self.eps

    @abstractmethod
    def region(self, device: torch.device, dtype: torch.dtype) -> Region:
        """The domain and the mask, for searches. It has no radius."""

    @abstractmethod
    def points(self, rows: Tensor, points: Tensor) -> Tensor:
        """What the model is given for points of the region."""

    @abstractmethod
    def pull_back(self, rows: Tensor, slopes: Tensor) -> Tensor:
        """The model's gradient as one over the region's features."""

    @abstractmethod
    def realize(self, rows: Tensor, delta: Tensor) -> Tensor:
        """The examples that perturbations become when they are rounded inwards."""

    @abstractmethod
    def perturbations(self, rows: Tensor, examples: Tensor) -> Tensor:
        """The perturbations that a search would make to get these examples."""

    @abstractmethod
    def mend(self, rows: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
        """Examples from elsewhere, rounded inwards, and whether that moved them by noise only."""

    @abstractmethod
    def admits(self, rows: Tensor, examples: Tensor) -> Tensor:
        """Whether each example is within the budget, the domain and the mask, with no slack."""

    @abstractmethod
    def distance(self, rows: Tensor, examples: Tensor) -> Tensor:
        """The size of each example's perturbation, in the units of eps."""

    @abstractmethod
    def for_model(self, data: Tensor) -> Tensor:
        """Inputs or examples in the units that the model takes."""


class Lattice(NamedTuple):
    """The perturbations that the domain allows, exactly, in float64 and in the units of eps.

    Attributes:
        step: Each feature moves in multiples of this, or freely where it is 0.
        groups: The runs of features of which only one can move: the options of a category.
        own: The place in each group of the option that the sample has.
    """

    low: Tensor
    high: Tensor
    step: Tensor
    groups: list[slice]
    own: Tensor | None

    def of(self, rows: Tensor) -> "Lattice":
        own = None if self.own is None else self.own[rows]
        return Lattice(self.low[rows], self.high[rows], self.step[rows], self.groups, own)


class LatticeBlock(Block):
    """A block whose examples are a lattice's points within a ball, so that a proof can cover them.

    Exact values are float64 in the domain's own measure: levels for 8-bit images, and the data's
    units otherwise.

    Attributes:
        low, high: The domain and the mask, as exact bounds that contain the inputs.
        levels: Exact values per unit of the model's inputs: 255 for 8-bit images, else 1.
        certifiable: Whether these limits hold all that the threat allows, so that a proof is
            about it.
    """

    ball: Ball
    low: Tensor
    high: Tensor
    levels: int
    certifiable: bool

    @property
    @abstractmethod
    def lattice(self) -> Lattice:
        """On the CPU. It is computed once for all budgets, and must not be written to."""

    @property
    def widest_lattice(self) -> Lattice:
        """The lattice without the bounds that a proof about weights must not rest on."""
        return self.lattice

    @abstractmethod
    def exact(self, data: Tensor) -> Tensor:
        """Inputs or examples as exact values."""

    @abstractmethod
    def place(self, rows: Tensor, delta: Tensor) -> Tensor:
        """The examples at points of the lattice."""

    @abstractmethod
    def rates(self, rows: Tensor, slopes: Tensor) -> Tensor:
        """A linear function's slopes, per unit of the lattice."""

    def _here(self, *tensors: Tensor) -> list[Tensor]:
        return [tensor.to(self.inputs.device) for tensor in tensors]


def budget_in_levels(eps: float, levels: int, per_feature: bool) -> float:
    """eps on a grid. 8 / 255 is 8 levels, whichever way its float was rounded."""
    budget = eps * levels
    if abs(budget - round(budget)) <= min(1e-6 * budget, 0.01):
        return float(round(budget))
    return float(math.floor(budget)) if per_feature else budget
