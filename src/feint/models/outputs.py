"""How to read what a model returns."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.core.arrays import as_tensor
from feint.errors import InputError

PER_TAG = (
    "Judge each tag as a binary model of its own: lambda x: model(x)[:, tag], with y[:, tag] as "
    "its labels."
)


def unwrap(output: Any) -> Any:
    """The scores in a model's output: `.logits`, `["logits"]`, or a tuple's first entry."""
    if isinstance(output, Mapping) and "logits" in output:
        return output["logits"]
    if isinstance(output, tuple) and output:
        return getattr(output, "logits", output[0])
    return getattr(output, "logits", output)


def as_scores(output: Any, count: int) -> Tensor:
    """The output as one row of at least float32 per sample."""
    if not isinstance(output, Tensor):
        array = np.asarray(output)
        if array.dtype.kind not in "fiub":
            raise InputError(
                f"The model returned a {type(output).__name__}; it must return a tensor or "
                "array of scores or labels with one row per sample."
            )
        output = as_tensor(array)
    # A model that squeezes its output drops the batch axis of a single sample.
    if count == 1 and output.squeeze().ndim <= 1:
        output = output.reshape(1, -1)
    if output.shape[:1] != (count,) or sum(size > 1 for size in output.shape[1:]) > 1:
        raise InputError(
            f"For {count} samples the model returned shape {tuple(output.shape)}; a classifier "
            f"returns ({count}, classes), ({count}, 1) or ({count},)."
        )
    scores = output.reshape(count, -1)
    return scores.to(torch.promote_types(scores.dtype, torch.float32))


@dataclass
class OutputFormat:
    """Turns a model's scores into predictions, and into logits with a column per class."""

    probabilities: bool
    columns: int
    threshold: float | None = None

    @property
    def class_count(self) -> int:
        return max(2, self.columns)

    def predict(self, scores: Tensor) -> Tensor:
        if self.columns > 1 and self.threshold is None:
            return scores.argmax(1)
        if self.probabilities:
            return (scores[:, -1] > (self.threshold or 0.5)).long()
        return self.logits(scores).argmax(1)

    def logits(self, scores: Tensor, before_squashing: Tensor | None = None) -> Tensor:
        if before_squashing is not None:
            scores = before_squashing
        elif self.probabilities:
            scores = self._logarithm(scores)
        if self.columns == 1:
            scores = torch.cat([torch.zeros_like(scores), scores], 1)
        if self.threshold is not None:
            scores = scores - scores.new_tensor(
                [0, math.log(self.threshold / (1 - self.threshold))]
            )
        # A class that a model rules out with -inf must not turn margins into NaN.
        return scores.clamp(-1e30, 1e30)

    def _logarithm(self, scores: Tensor) -> Tensor:
        tiny = torch.finfo(scores.dtype).tiny
        logarithm = scores.clamp(min=tiny).log()
        if self.columns > 1:
            return logarithm
        if outside_unit(scores):
            raise InputError(
                "The model's one output was read as a probability, but has left [0, 1]. "
                'Pass outputs="logits".'
            )
        return logarithm - (1 - scores).clamp(min=tiny).log()


def infer_format(
    scores: Tensor, ending: str | None, outputs: str | None, threshold: float | None
) -> OutputFormat:
    """Decides between logits and probabilities, from the values and the model's last step."""
    columns = scores.shape[1]
    if threshold is not None and columns > 2:
        raise InputError(f"threshold is for binary models, and this one has {columns} classes.")
    scores = scores[~scores.isnan().any(1)]
    if outputs == "probabilities" and outside_unit(scores):
        raise InputError(
            f'outputs="probabilities", but the scores range from {scores.min():.4g} to '
            f"{scores.max():.4g}. Leave the option out."
        )
    as_logits, as_probabilities = (OutputFormat(flag, columns, threshold) for flag in (False, True))
    if outputs is not None:
        return as_probabilities if outputs == "probabilities" else as_logits
    if outside_unit(scores) or not len(scores):
        return as_logits
    if columns > 1:
        return as_probabilities if ((scores.sum(1) - 1).abs() < 0.02).all() else as_logits
    if ending in ("sigmoid", "tanh"):
        return as_probabilities if ending == "sigmoid" else as_logits
    if torch.equal(as_logits.predict(scores), as_probabilities.predict(scores)):
        return as_logits if ending == "linear" else as_probabilities
    # A logit that fills [0, 1] and never leaves it would belong to a constant classifier.
    if ending != "linear" and len(scores) >= 10 and scores.min() < 0.2 and scores.max() > 0.8:
        return as_probabilities
    raise InputError(
        "The model's one output stays within [0, 1], so it could be a logit or a probability, and "
        'the two give different predictions. Pass outputs="logits" or outputs="probabilities".'
    )


def outside_unit(scores: Tensor) -> bool:
    return bool(((scores < -1e-6) | (scores > 1 + 1e-6)).any())
