"""How to read what a model returns."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.core.arrays import as_tensor
from feint.errors import InputError

# Logits beyond this stand for infinities, as of a class that a model rules out.
RULED_OUT = 1e29
PER_TAG = (
    "Judge each tag as a binary model of its own: lambda x: model(x)[:, tag], with y[:, tag] as "
    "its labels."
)

Path = tuple[Any, ...]  # the keys, places and attributes' names that lead into a container

# In order of preference
_NAMES = ("logits", "logit", "scores", "probabilities", "probs")


def unwrap(output: Any) -> Any:
    """The scores in a model's output."""
    return follow(output, path_to_scores(output))


def follow(output: Any, path: Path) -> Any:
    for step in path:
        by_name = isinstance(step, str) and not isinstance(output, Mapping)
        output = getattr(output, step) if by_name else output[step]
    return output


def path_to_scores(output: Any, count: int | None = None) -> Path:
    """Leads to the entry that is named as scores, a sequence's first, or the only one that fits.

    A list with an entry for each of `count` samples holds their rows, and is the scores itself.

    >>> scores, features = torch.zeros(4, 10), torch.zeros(4, 8, 5, 5)
    >>> path_to_scores((None, {"head": [scores, scores], "map": features}), 4)
    (1, 'head', 0)
    """
    if isinstance(output, Tensor | np.ndarray):
        return ()
    entries = {key: value for key, value in _entries(output, count).items() if value is not None}
    steps = [name for name in _NAMES if name in entries][:1]
    if not steps and isinstance(output, tuple | list):
        steps = list(entries)[:1]
    elif not steps:
        steps = [key for key, value in entries.items() if _may_be_scores(value, count)]
        steps = steps or list(entries)[:1]
    if len(steps) > 1:
        raise InputError(
            f"The model returned a {type(output).__name__} with {', '.join(map(repr, steps))}, any "
            "of which could be its scores. Pass a function that picks them out."
        )
    return (steps[0], *path_to_scores(entries[steps[0]], count)) if steps else ()


def _entries(output: Any, count: int | None) -> dict[Any, Any]:
    if isinstance(output, Mapping):
        return dict(output)
    if isinstance(output, tuple) and hasattr(output, "_fields"):
        return dict(zip(output._fields, output, strict=True))
    if isinstance(output, tuple) or (isinstance(output, list) and _holds_batches(output, count)):
        return dict(enumerate(output))
    if is_dataclass(output):
        return {field.name: getattr(output, field.name) for field in fields(output)}
    if isinstance(output, SimpleNamespace):
        return vars(output)
    return {"logits": output.logits} if hasattr(output, "logits") else {}


def _holds_batches(entries: list[Any], count: int | None) -> bool:
    """Whether a list's entries are whole outputs, and not the samples' rows or labels."""
    first = entries[0] if entries else None
    if not isinstance(first, Tensor | np.ndarray):
        return isinstance(first, Mapping)
    if count is None:
        return first.ndim > 1 and len(first) > 1
    return first.shape[:1] == (count,) and (len(entries) != count or first.ndim > 1)


def _may_be_scores(value: Any, count: int | None) -> bool:
    if not isinstance(value, Tensor | np.ndarray):
        return bool(_entries(value, count))
    has_rows = value.ndim > 0 and count in (None, 1, len(value))
    return has_rows and sum(size > 1 for size in value.shape[1:]) <= 1


def as_scores(output: Any, count: int) -> Tensor:
    """The output as one row of at least float32 per sample."""
    if isinstance(output, list) and output and isinstance(output[0], Tensor):
        output = torch.stack(output)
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
            f"returns ({count}, classes), ({count}, 1) or ({count},).",
            cure="If it is written for one sample, pass `batch_size=1`." if count > 1 else "",
        )
    scores = output.reshape(count, -1)
    return scores.to(torch.promote_types(scores.dtype, torch.float32))


@dataclass
class OutputFormat:
    """Turns a model's scores into predictions, and into logits with a column per class.

    Attributes:
        unsquashed: Whether logits are picked up on their way into a final softmax or sigmoid.
    """

    probabilities: bool
    columns: int
    threshold: float | None = None
    unsquashed: bool = False

    @property
    def class_count(self) -> int:
        return max(2, self.columns)

    def begin_block(self) -> None:
        """The classes of a model that gives scores are fixed."""

    def scores(self, output: Any, count: int) -> Tensor:
        return as_scores(output, count)

    def predict(self, scores: Tensor) -> Tensor:
        if self.columns > 1 and self.threshold is None:
            return scores.argmax(1)
        if not self.probabilities:
            return self.logits(scores).argmax(1)
        if self.columns == 1 and outside_unit(scores):
            raise InputError(
                "The model's one output was read as a probability, but has left [0, 1].",
                cure='Pass `outputs="logits"`.',
            )
        return (scores[:, -1] > (self.threshold or 0.5)).long()

    def logits(self, scores: Tensor, before_squashing: Tensor | None = None) -> Tensor:
        """It never waits for the device."""
        logits = self.behind(scores) if before_squashing is None else before_squashing
        if self.columns == 1:
            logits = torch.cat([torch.zeros_like(logits), logits], 1)
        if self.threshold is not None:
            log_odds = math.log(self.threshold / (1 - self.threshold))
            logits = torch.cat([logits[:, :1], logits[:, 1:] - log_odds], 1)
        # A class that a model rules out with -inf must not turn margins into NaN.
        return logits.clamp(-10 * RULED_OUT, 10 * RULED_OUT)

    def behind(self, scores: Tensor) -> Tensor:
        """The scores with any softmax or sigmoid undone, as far as rounding allows."""
        if not self.probabilities:
            return scores
        tiny = torch.finfo(scores.dtype).tiny
        logarithm = scores.clamp(min=tiny).log()
        return logarithm if self.columns > 1 else logarithm - (1 - scores).clamp(min=tiny).log()

    def looking_behind(self, scores: Tensor, before_squashing: Tensor) -> "OutputFormat":
        """The format that reads what went into the last step, if that picks the same classes."""
        if self.threshold and not self.probabilities:
            return self
        plain = self.logits(scores)
        chosen = plain.gather(1, self.logits(scores, before_squashing).argmax(1, keepdim=True))
        return replace(self, unsquashed=not (chosen[:, 0] < plain.amax(1)).any())


def infer_format(
    scores: Tensor, ending: str | None, outputs: str | None, threshold: float | None
) -> OutputFormat:
    """Decides between logits and probabilities, from the values and the model's last step."""
    columns = scores.shape[1]
    if threshold is not None and columns > 2:
        raise InputError(f"threshold is for binary models, and this one has {columns} classes.")
    as_logits, as_probabilities = (OutputFormat(flag, columns, threshold) for flag in (False, True))
    are_outside = outside_unit(scores)
    if outputs == "logits" or (are_outside and outputs is None):
        return as_logits
    scores = scores[~scores.isnan().any(1)]
    if are_outside:
        raise InputError(
            f'outputs="probabilities", but the scores range from {scores.min():.4g} to '
            f"{scores.max():.4g}. Leave the option out."
        )
    if outputs is not None:
        return as_probabilities
    if not len(scores):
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
        "the two give different predictions.",
        cure='Pass `outputs="logits"` or `outputs="probabilities"`.',
    )


def outside_unit(scores: Tensor) -> bool:
    return bool(((scores < -1e-6) | (scores > 1 + 1e-6)).any())
