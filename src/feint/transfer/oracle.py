"""Asks a model for labels: in batches, within a budget, and never twice about one input."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from hashlib import blake2b
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from feint.core.arrays import Data, as_array, like
from feint.core.call import Call
from feint.errors import InputError
from feint.models.caller import Caller, InputFormat, modules_in
from feint.models.connect import recognise
from feint.models.estimators import UnpackedPipeline, is_estimator
from feint.models.exported import fixed_batch, within_limits
from feint.models.labels import read_labels
from feint.threats.block import Block
from feint.threats.space import Space
from feint.threats.tabular.frames import is_frame


class Oracle:
    """Keeps every answer.

    Args:
        grain: Per feature, how near two values must be to count as the same. A step that undoes
            an earlier one comes back only to within rounding.

    Attributes:
        inputs, labels: All that is known, in order: batches of examples, and one label for each.
        queries: How many of those the model was asked about.
        failure: The error that ended the asking, if any did.
    """

    def __init__(
        self, model: Any, space: Space, block: Block, call: Call, budget: int, grain: Tensor
    ) -> None:
        self._space, self._block, self._call = space, block, call
        self._budget, self._grain = budget, grain
        self._caller, size = _caller(model, space, call), call.options.batch_size or 256
        modules = modules_in(self._caller.model)
        self._batch_size = within_limits(modules, min(size, self._caller.batch or size))
        self._seen: set[bytes] = set()
        self.inputs: list[Tensor] = []
        self.labels: list[Hashable] = []
        self.queries = 0
        self.failure: Exception | None = None

    @property
    def left(self) -> int:
        return 0 if self.failure else self._budget - self.queries

    def answers(self) -> tuple[Data, np.ndarray]:
        """All that is known, with the inputs in the type, dtype and shape of the seeds."""
        space, examples, labels = self._space, torch.cat(self.inputs), np.array(self.labels)
        if is_frame(space.x):
            return space.present(examples), labels
        return like(space.x, examples.to(space.dtype).reshape(-1, *space.shape)), labels

    def unseen(self, examples: Tensor) -> Tensor:
        """The places of the examples that are new, and the first of their kind."""
        first: dict[bytes, int] = {}
        for place, key in enumerate(self._keys(examples)):
            if key not in self._seen:
                first.setdefault(key, place)
        return torch.tensor(list(first.values()), dtype=torch.long)

    def remember(self, examples: Tensor, labels: Sequence[Hashable]) -> None:
        self._seen.update(self._keys(examples))
        self.inputs.append(examples)
        self.labels += labels

    def ask(self, examples: Tensor) -> int:
        """Has unseen examples labelled, and says how many were before any failure."""
        before = self.queries
        for batch in examples[: self.left].split(self._batch_size):
            try:
                labels = self._labels_of(batch) if len(batch) else []
            except Exception as error:
                if not self.labels:
                    raise
                self.failure = error
                break
            self.remember(batch, labels)
            self.queries += len(batch)
        return self.queries - before

    def _keys(self, examples: Tensor) -> list[bytes]:
        # Adding 0 turns -0 into 0.
        cells = (examples.double() / self._grain).round_().add_(0.0).nan_to_num_(torch.inf)
        return [blake2b(row.tobytes(), digest_size=16).digest() for row in as_array(cells)]

    def _labels_of(self, examples: Tensor) -> list[Hashable]:
        if isinstance(self._caller.model, nn.Module):
            examples = self._block.for_model(examples)
        with self._call.eval_mode.borrowing_whatever_runs():
            labels = read_labels(self._caller(examples), len(examples))
        return list(map(_checked, labels))


def _caller(oracle: Any, space: Space, call: Call) -> Caller:
    """`connect` would spend queries to get to know the model, so this is the likeliest way."""
    model, inputs = recognise(oracle), InputFormat.of_space(space)
    if not isinstance(model, nn.Module):  # It gets the seeds' own type, so uint8 stays uint8.
        inputs = replace(inputs, dtype=space.dtype)
    if is_estimator(oracle):  # It gets arrays, and no tensors.
        inputs = replace(inputs, device=None)
    if isinstance(model, UnpackedPipeline):
        model = model.whole.predict
    return replace(Caller.of(model, inputs, call), batch=fixed_batch(modules_in(model)))


def _checked(label: Any) -> Hashable:
    if label is None or label != label:
        raise InputError(f"The oracle returned {label}; it must return one label per sample.")
    if isinstance(label, float) and not label.is_integer():
        raise InputError(
            "The oracle returned one score per sample. Turn it into a label, as in "
            "lambda x: model(x) > 0."
        )
    return int(label) if isinstance(label, float) else label
