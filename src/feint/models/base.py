"""What every kind of model offers to the judge and to searches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from feint.core.findings import Finding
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
        offers: Some of `"labels"`, `"scores"`, `"gradients"` and `"structure"`. A model that
            offers gradients may still mask them.
        dtype: The precision of searches.
        rounding: The relative rounding error of the model's own arithmetic.
        first_answer: Its answer about the samples that it was connected with.
        first_answer_seconds: How long that took, for a model that offers its structure.
        classes: The model's own labels, if it has any.
        notes: What users should know about how the model was read.
        libraries: The packages besides PyTorch whose versions a result depends on.
        calls: How many calls of the user's model one pass takes.
        steady: Whether a prediction is the same in any batch, however near the boundary.
        may_be_random: False only for a kind of model that is known not to be.
        may_be_cut: Whether gradients pass through the user's own code, which may cut them.
    """

    offers: frozenset[str]
    output_format: OutputFormat
    device: torch.device
    dtype: torch.dtype
    rounding: float
    first_answer: Answer
    _in_batches: Batches

    classes: np.ndarray | None = None
    notes: tuple[Finding, ...] = ()
    libraries: tuple[str, ...] = ()
    calls = 1
    first_answer_seconds = 0.0
    forwards = gradients = 0
    steady = may_be_cut = False
    may_be_random = True

    @property
    def batch_size(self) -> int:
        return self._in_batches.size

    @property
    def has_half_copy(self) -> bool:
        return False

    @property
    def settings(self) -> dict[str, Any]:
        """How the model was run and read, for an outcome to record."""
        outputs = "probabilities" if self.output_format.probabilities else "logits"
        threshold = self.output_format.threshold
        return {
            "device": str(self.device),
            "batch_size": int(self.batch_size),
            "precision": "fast" if self.has_half_copy else "full",
            "outputs": outputs if "scores" in self.offers else "labels",
            "threshold": threshold and float(threshold),
        }

    @abstractmethod
    def answer(self, points: Tensor) -> Answer: ...

    @abstractmethod
    def logits(self, points: Tensor, *, half: bool = False) -> Tensor: ...

    @abstractmethod
    def gradient(
        self, points: Tensor, loss: Loss, modes: Modes = (), *, half: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Logits, losses, and the losses' gradients: finite, and 0 where there is none."""

    def tune(self, points: Tensor, expected: Tensor, *, half: bool | None) -> None:  # noqa: B027
        """Makes the fastest copies that give the `expected` logits. It is fine if none does.

        Args:
            half: Whether to make one in half precision too. `None` does where that pays.
        """

    def begin_block(self) -> None:
        """Lets logits gain a column for each label that the model has shown since the last one."""
        self.output_format.begin_block()


def differentiate(
    logits_of: Callable[[Tensor], Tensor],
    batch: Tensor,
    loss: Loss,
    place: slice,
    backward: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """One batch's logits, losses and gradients. `backward` takes the total loss and the input."""
    leaf = batch.detach().requires_grad_()
    with torch.enable_grad():
        logits = logits_of(leaf)
        losses = loss(logits, place)
        total = losses.sum()
    if not total.requires_grad:
        return logits, losses, torch.zeros_like(batch)
    return logits.detach(), losses.detach(), (backward or input_gradient)(total, leaf)


def input_gradient(total: Tensor, leaf: Tensor) -> Tensor:
    return torch.autograd.grad(total, leaf, materialize_grads=True)[0].detach()
