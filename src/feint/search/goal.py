"""What counts as a success for each sample, from the user's labels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.core.arrays import as_array
from feint.errors import InputError
from feint.models.outputs import PER_TAG

_MANY_CLASSES = 2000


@dataclass(frozen=True)
class Goal:
    """Per row, as class indices: leave `label`, or reach `target` if there is one.

    Logits may have further axes in front of the rows and the classes.

    Attributes:
        scale: The margin of the clean input, which makes margins comparable between rows.
        tolerance: How far below 0 a margin must be for an example to hold in any batch.
        rival: In an untargeted search, the class that this row is pushed towards. Any wrong
            class still counts as a success.
    """

    label: Tensor
    target: Tensor | None = None
    scale: Tensor | None = None
    tolerance: Tensor | float = 0.0
    rival: Tensor | None = None

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def __getitem__(self, rows: Tensor | slice) -> "Goal":
        return Goal(**vars(self) | {name: value[rows] for name, value in self.tensors.items()})

    @property
    def unit(self) -> Tensor:
        """`scale`, or 1 where the clean margins are not known."""
        return (
            torch.ones_like(self.label, dtype=torch.float32) if self.scale is None else self.scale
        )

    def met_by(self, prediction: Tensor) -> Tensor:
        return prediction != self.label if self.target is None else prediction == self.target

    def split(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The logit of the label (or target), and all logits with that one at -inf."""
        place = self._place(logits)
        return logits.gather(-1, place)[..., 0], logits.scatter(-1, place, -torch.inf)

    def margin(self, logits: Tensor) -> Tensor:
        """How far the goal is, in logits. It is negative once the goal is met."""
        if logits.shape[-1] > _MANY_CLASSES:  # `split` would copy them all.
            place, (best, places) = self._place(logits), logits.topk(2)
            other = best.gather(-1, (places[..., :1] == place).long())
            lead = (logits.gather(-1, place) - other)[..., 0]
        else:
            own, others = self.split(logits)
            # max, unlike amax, gives a tie's whole gradient to one class.
            lead = own - others.max(-1).values
        return lead if self.target is None else -lead

    def _place(self, logits: Tensor) -> Tensor:
        own = self.label if self.target is None else self.target
        return own.expand(logits.shape[:-1])[..., None]


class Labels:
    """The user's labels and targets, and their places among the model's outputs."""

    classes: np.ndarray

    def __init__(self, count: int, y: Any, target: Any, classes: Any) -> None:
        self._y = None if y is None else _per_sample("y", y, count)
        self.given = y is not None
        self.one_target = target is not None and as_array(target).ndim == 0
        if self.one_target:
            target = np.full(count, as_array(target))
        self._target = None if target is None else _per_sample("target", target, count)
        self._named = None if classes is None else _plain(as_array(classes))
        self._listed = self._named
        if self._named is not None and (
            self._named.ndim != 1 or len(set(self._named.tolist())) != len(self._named)
        ):
            raise InputError(
                "classes must list each class's label once, in the order of the model's outputs."
            )

    @property
    def y(self) -> np.ndarray | None:
        return self._y

    @property
    def expected(self) -> tuple[list[Any], bool]:
        """The labels that the user has mentioned, and whether those are all the classes."""
        if self._listed is not None:
            return self._listed.tolist(), True
        given = [values for values in (self._y, self._target) if values is not None]
        parts = (
            values.tolist() if values.ndim == 1 else range(values.shape[1]) for values in given
        )
        labels = {label for part in parts for label in part if label == label}
        return sorted(labels, key=lambda label: (isinstance(label, str), label)), False

    def bind(self, class_count: int, own: np.ndarray | None = None) -> None:
        """Checks every label, once the model's classes are known. It may have its `own` labels."""
        if own is not None:
            class_count, named = len(own), self._listed
            if named is not None and set(named.tolist()) == set(own.tolist()):
                if named.tolist() != own.tolist():
                    raise InputError(
                        f"The model orders its classes as {own.tolist()}. Leave classes out."
                    )
                named = None
            self._named = own if named is None else named
        if self._named is not None and len(self._named) != class_count:
            raise InputError(
                f"classes names {len(self._named)}, but the model has {class_count}.",
                cure="Give `classes=[...]` one label for each output, or name folders by "
                "class number.",
            )
        self.classes = np.arange(class_count) if self._named is None else self._named
        signed = self._y is not None and self._y.ndim == 1 and set(self._y.tolist()) == {-1, 1}
        if self._named is None and class_count == 2 and signed:
            self.classes = np.array([-1, 1])
        self._y_index, self._target_index = (
            None if values is None else self._indices(name, values)
            for name, values in (("y", self._y), ("target", self._target))
        )
        if self._y_index is not None and self._target_index is not None:
            self._check_targets(self._y_index == self._target_index, 0)

    def goal(self, span: slice, prediction: Tensor) -> Goal:
        """The goal of a block. Without labels, the model's predictions stand in."""
        label, target = (
            None if index is None else torch.from_numpy(index[span]).to(prediction.device)
            for index in (self._y_index, self._target_index)
        )
        if label is None and target is not None and not self.one_target:
            self._check_targets(as_array(prediction == target), span.start)
        return Goal(prediction if label is None else label, target)

    def _check_targets(self, same: np.ndarray, start: int) -> None:
        if self.one_target and same.all():
            raise InputError(
                "Every sample already has the target as its label; none can be attacked."
            )
        if not self.one_target and same.any():
            raise InputError(
                f"A sample's target equals its label, first in row {start + same.argmax()}. "
                "Give it another target, or leave it out."
            )

    def _indices(self, name: str, values: np.ndarray) -> np.ndarray:
        if values.ndim == 2:
            if values.shape[1] != len(self.classes):
                raise InputError(
                    f"{name} is one-hot over {values.shape[1]} classes, but the model has "
                    f"{len(self.classes)}."
                )
            return values.argmax(1)
        places = {label: place for place, label in enumerate(self.classes.tolist())}
        labels = values.tolist()
        indices = np.array([places.get(label, -1) for label in labels], dtype=np.int64)
        if (indices < 0).any():
            row = int(indices.argmin())
            known = f"0 to {len(places) - 1}" if self._named is None else str(list(places))[:200]
            raise InputError(
                f"{name} holds the label {labels[row]!r}, first in row {row}, which the model "
                f"cannot give: its classes are {known}.",
                cure="To name the model's outputs, pass `classes=[...]`.",
            )
        return indices


def _plain(values: np.ndarray) -> np.ndarray:
    """Object arrays, as pandas makes them, in the type that their entries share."""
    return np.array(values.tolist()) if values.dtype == object else values


def _per_sample(name: str, labels: Any, count: int) -> np.ndarray:
    values = np.atleast_1d(_plain(as_array(labels)))
    if len(values) != count:
        raise InputError(
            f"x has {count} samples, but {name} has {len(values)} labels; row "
            f"{min(count, len(values))} is the first without a partner. Give one label per sample."
        )
    if values.size == count:
        return values.reshape(count)
    if values.ndim != 2 or values.dtype.kind not in "biuf":
        raise InputError(f"{name} has shape {values.shape}; it must be flat, a column or one-hot.")
    one_hot = ((values == 1).sum(1) == 1) & ((values == 0).sum(1) == values.shape[1] - 1)
    if one_hot.all():
        return values
    cause = f"{name} has {values.shape[1]} columns but is not one-hot, first in row "
    cause += f"{one_hot.argmin()}."
    if np.allclose(values.sum(1), 1, atol=0.02) and (values >= 0).all():
        raise InputError(f"{cause} Pass one label per sample, such as {name}.argmax(1).")
    raise InputError(
        f"{cause} It looks multi-label, and Feint judges one class per sample. {PER_TAG}"
    )
