"""What every kind of model offers to the judge and to searches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from feint.models.batching import Batches
from feint.models.outputs import OutputFormat

Loss = Callable[[Tensor, slice], Tensor]  # (a batch's logits, its place in the call) -> losses
Modes = Sequence[Callable[[], TorchFunctionMode]]


class Answer(NamedTuple):
    """What the user's own model says: its scores, the same as logits, and its class's index."""

    scores: Tensor
    logits: Tensor
    prediction: Tensor


class Model(ABC):
    """Runs a model in batches, on flattened samples, and counts the passes.

    `answer` always calls the user's own model. `logits` and `gradient` serve searches, and
    may use a faster copy.

    Attributes:
        offers: Some of `"labels"`, `"scores"`, `"gradients"` and `"structure"`. It is final
            once the model has answered. A model that offers gradients may still mask them.
        dtype: The precision of searches.
        rounding: The relative rounding error of the model's own arithmetic.
        classes: The model's own labels, if it has any.
        proves: Whether what is proven of its `structure` is true of the model.
        steady: Whether a prediction is the same in any batch, however near the boundary.
        has_islands: Whether its kind of model gives a class many small, separate regions.
        answers_alone: Whether it was found to need one call for each sample.
        calls: How many calls of the user's model one pass takes.
        may_be_random: False only for a kind of model that is known not to be.
        notes: What users should know about how the model was read, in sentences.
        libraries: The packages besides PyTorch whose versions a result depends on.
    """

    offers: frozenset[str]
    output_format: OutputFormat
    device: torch.device
    dtype: torch.dtype
    rounding: float
    _in_batches: Batches

    classes: np.ndarray | None = None
    structure: Any = None
    notes: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()
    calls = 1
    forwards = gradients = 0
    may_be_random = True
    proves = steady = unsquashed = has_islands = answers_alone = False

    @property
    def batch_size(self) -> int:
        return self._in_batches.size

    @property
    def is_locked(self) -> bool:
        """Whether weights were made under inference_mode, so that only a copy has gradients."""
        return False

    @property
    def has_half_copy(self) -> bool:
        return False

    @property
    def is_wide(self) -> bool:
        """Whether a pass costs enough arithmetic for half precision to pay."""
        return False

    @abstractmethod
    def answer(self, points: Tensor) -> Answer: ...

    def scores(self, points: Tensor) -> tuple[Tensor, Tensor]:
        return self.answer(points)[:2]

    @abstractmethod
    def logits(self, points: Tensor, *, half: bool = False) -> Tensor: ...

    @abstractmethod
    def gradient(
        self, points: Tensor, loss: Loss, modes: Modes = (), *, half: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Logits, losses, and the losses' gradients: finite, and 0 where there is none."""

    def tune(self, points: Tensor, expected: Tensor, *, half: bool) -> None:  # noqa: B027
        """Makes the fastest copies that give the `expected` logits. It is fine if none does."""

    def expect(self, labels: Sequence[Any], listed: bool) -> None:  # noqa: B027
        """Begins a block. A model that gives only labels learns here which ones to expect."""


def differentiate(
    logits_of: Callable[[Tensor], Tensor], batch: Tensor, loss: Loss, place: slice
) -> tuple[Tensor, Tensor, Tensor]:
    leaf = batch.detach().requires_grad_()
    with torch.enable_grad():
        logits = logits_of(leaf)
        losses = loss(logits, place)
        total = losses.sum()
    if not total.requires_grad:
        return logits, losses, torch.zeros_like(batch)
    (slope,) = torch.autograd.grad(total, leaf, materialize_grads=True)
    return logits.detach(), losses.detach(), slope.detach()
