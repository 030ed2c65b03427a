"""Asks a model for labels: in batches, within a budget, and never twice about one input."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from hashlib import blake2b
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from feint.core.arrays import Data, as_array, like
from feint.core.call import Call
from feint.errors import InputError
from feint.models.caller import Caller, InputFormat
from feint.models.connect import recognise
from feint.models.estimators import UnpackedPipeline
from feint.models.exported import fixed_batch
from feint.models.outputs import unwrap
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
        self._space, self._call, self._budget, self._grain = space, call, budget, grain
        self._batch_size = call.options.batch_size or 256
        self._output = self._feeding(recognise(model), block)
        self._seen: set[bytes] = set()
        self.inputs: list[Tensor] = []
        self.labels: list[Hashable] = []
        self.queries = 0
        self.failure: Exception | None = None

    @property
    def left(self) -> int:
        return 0 if self.failure else self._budget - self.queries

    def answers(self) -> tuple[Data, np.ndarray]:
        return self._shown(torch.cat(self.inputs)), np.array(self.labels)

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
                labels = _labels(self._output(batch), len(batch)) if len(batch) else []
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

    def _feeding(self, model: Any, block: Block) -> Callable[[Tensor], Any]:
        """From examples to the model's output. `connect` would spend queries to get to know it."""
        if isinstance(model, nn.Module):
            caller = Caller.of(model, InputFormat.of_space(self._space), self._call)
            caller = replace(caller, batch=fixed_batch(list(model.modules())))
            self._batch_size = min(self._batch_size, caller.batch or self._batch_size)
            return lambda batch: caller(block.for_model(batch))

        def output(batch: Tensor) -> Any:
            data = self._shown(batch)
            if isinstance(model, UnpackedPipeline):
                return model.whole.predict(as_array(data) if isinstance(data, Tensor) else data)
            with self._call.eval_mode.borrowing_whatever_runs():
                return unwrap(model(data))

        return output

    def _shown(self, examples: Tensor) -> Data:
        """A copy of examples in the type, dtype and shape of the seeds."""
        space = self._space
        if is_frame(space.x):
            return space.present(examples)
        return like(space.x, examples.to(space.dtype, copy=True).reshape(-1, *space.shape))


def _labels(output: Any, count: int) -> list[Hashable]:
    """One label per sample. Of a row of scores, only the place of the highest is used."""
    values = as_array(output)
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
