"""Reading a model that gives only labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.core.arrays import as_array
from feint.errors import InputError
from feint.models.outputs import OutputFormat

# The labels that the user has mentioned, and whether those are all the classes, in order
Expected = tuple[Sequence[Any], bool]


def are_labels(output: Any, count: int, expected: Sequence[Any]) -> bool:
    """Whether a model's output is one label per sample, and no score."""
    values = as_array(output)
    if values.size != count or values.size == 0:
        return False
    if values.dtype.kind == "O":
        return all(isinstance(value, str | int) for value in values.reshape(-1).tolist())
    if values.dtype.kind == "f":
        # With two classes, a whole score and a label read alike.
        return len(expected) > 2 and set(values.reshape(-1).tolist()) <= set(expected)
    return values.dtype.kind in "iubUS"


def read_labels(output: Any, count: int) -> list[Any]:
    """One label per sample. Of a row of scores, only the place of the highest counts, or NaN."""
    values = as_array(output)
    if count != 1 and values.size != count and values.shape[:1] != (count,):
        raise InputError(
            f"For {count} samples the model returned shape {values.shape}; it must return one "
            "label per sample."
        )
    values = values.reshape(count, -1)
    if values.shape[1] == 1:
        return values[:, 0].tolist()
    return np.where((values != values).any(1), np.nan, values.argmax(1).astype(object)).tolist()


class LabelFormat(OutputFormat):
    """Its one score is the label's place in `labels`, which grows as the model gives new ones.

    Logits have a column for each label known when a block begins, and one for any other.
    """

    def __init__(self, expected: Sequence[Any], listed: bool) -> None:
        super().__init__(probabilities=False, columns=1)
        self._places = {label: place for place, label in enumerate(expected)}
        self._listed, self._by_position = listed, False
        self._width = 0

    @property
    def labels(self) -> np.ndarray:
        return np.array(list(self._places))

    @property
    def class_count(self) -> int:
        return self._width

    def begin_block(self) -> None:
        self._width = 0

    def scores(self, output: Any, count: int) -> Tensor:
        given = read_labels(output, count)
        for label in sorted(set(given) - self._places.keys(), key=str):
            if label == label:  # NaN is no label.
                self._meet(label)
        places = given if self._by_position else [self._places.get(key, np.nan) for key in given]
        return torch.tensor(places, dtype=torch.float32)[:, None]

    def _meet(self, label: Any) -> None:
        known = next(iter(self._places), label)
        if isinstance(label, str) == isinstance(known, str):
            self._places[label] = len(self._places)
        elif self._listed and label in range(len(self._places)):
            self._by_position = True
        else:
            raise InputError(
                f"The model gives labels such as {label!r}, but y holds ones such as {known!r}.",
                cure="Use the model's own labels, or name its classes in order with "
                "`classes=[...]`.",
            )

    def predict(self, scores: Tensor) -> Tensor:
        return scores[:, 0].nan_to_num(0).long()

    def logits(self, scores: Tensor, before_squashing: Tensor | None = None) -> Tensor:
        self._width = self._width or len(self._places) + 1
        places = self.predict(scores).clamp(max=self._width - 1)
        return torch.nn.functional.one_hot(places, self._width) + 0 * scores
