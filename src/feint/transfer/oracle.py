"""Asks a model for labels: in batches, within a budget, and never twice about one input."""

from collections.abc import Hashable, Sequence
from hashlib import blake2b
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from feint.core.arrays import as_array, like
from feint.core.eval_mode import EvalMode
from feint.errors import InputError
from feint.models.connect import recognise
from feint.models.outputs import unwrap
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
        self, model: Any, space: Space, loan: EvalMode, budget: int, batch_size: int, grain: Tensor
    ) -> None:
        model = getattr(recognise(model), "whole", model)
        self._model, self._space, self._loan = model, space, loan
        self._budget, self._batch_size, self._grain = budget, batch_size, grain
        self._seen: set[bytes] = set()
        self.inputs: list[Tensor] = []
        self.labels: list[Hashable] = []
        self.queries = 0
        self.failure: Exception | None = None

    @property
    def left(self) -> int:
        return 0 if self.failure else self._budget - self.queries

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
                labels = _labels(self._call(batch), len(batch)) if len(batch) else []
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

    def _call(self, batch: Tensor) -> Any:
        model, space = self._model, self._space
        if isinstance(model, nn.Module):
            self._loan.borrow(model)
            state = chain(model.parameters(), model.buffers())
            weights = next((tensor for tensor in state if tensor.is_floating_point()), None)
            points = batch if batch.is_floating_point() else batch.float() / space.levels
            return model(
                (points if weights is None else points.to(weights))
                .reshape(-1, *space.shape)
                .clone()
            )
        if hasattr(model, "predict"):
            data = shown(space, batch)
            return model.predict(as_array(data) if isinstance(data, Tensor) else data)
        with self._loan.borrowing_whatever_runs():
            return model(shown(space, batch))


def shown(space: Space, examples: Tensor) -> Any:
    """A copy of examples in the type, dtype and shape of the seeds."""
    if is_frame(space.x):
        return space.present(examples)
    return like(space.x, examples.to(space.dtype, copy=True).reshape(-1, *space.shape))


def _labels(output: Any, count: int) -> list[Hashable]:
    """One label per sample. Of a row of scores, only the place of the highest is used."""
    values = as_array(unwrap(output))
    if count == 1 and values.shape[:1] != (1,):
        values = values[None]
    if values.shape[:1] != (count,):
        raise InputError(
            f"For {count} samples the oracle returned shape {values.shape}; it must return one "
            "label per sample."
        )
    values = values.reshape(count, -1)
    if values.dtype.kind == "f" and np.isnan(values).any():
        raise InputError("The oracle returned NaN; it must return one label per sample.")
    if values.shape[1] > 1:
        return values.argmax(1).tolist()
    if values.dtype.kind == "f":
        if (values != values.round()).any():
            raise InputError(
                "The oracle returned one score per sample. Turn it into a label, as in "
                "lambda x: model(x) > 0."
            )
        values = values.astype(np.int64)
    if None in (labels := values[:, 0].tolist()):
        raise InputError("The oracle returned None; it must return one label per sample.")
    return labels
