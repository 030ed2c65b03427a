"""Reads the sets of samples and labels that poisoning takes."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from feint.core.arrays import Data, as_array, is_sparse, samples
from feint.errors import InputError
from feint.search.goal import Labels
from feint.threats.tabular.encoding import Encoding
from feint.threats.tabular.frames import is_frame, listing


def pair(name: str, data: Any) -> tuple[Any, Any]:
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise InputError(f"{name} must be a pair (x, y) of samples and their labels.")
    return data[0], data[1]


def flat_labels(name: str, y: Any, count: int) -> np.ndarray:
    labels = as_array(y)
    if labels.shape not in ((count,), (count, 1)):
        raise InputError(
            f"{name} has {count} samples, but its labels have shape {labels.shape}. Give one label "
            "per sample; for one-hot labels, that is y.argmax(1)."
        )
    labels = labels.reshape(count)
    if (missing := pd.isna(labels)).any():
        raise InputError(f"{name} lacks a label, first in row {missing.argmax()}. Leave it out.")
    return labels


def labels_like(template: Any, labels: np.ndarray) -> Any:
    """Flat labels in the type that the user's came in."""
    if isinstance(template, pd.DataFrame):
        template = template.iloc[:, 0]
    if isinstance(template, pd.Series):
        return pd.Series(labels, name=template.name, dtype=template.dtype)
    if isinstance(template, Tensor):
        return torch.tensor(labels).to(template)
    return labels


def class_indices(name: str, y: Any, count: int, classes: Any, outputs: int) -> tuple[Tensor, Any]:
    """Each label's place among the model's outputs, and the label of each place."""
    try:
        labels = Labels(count, y, None, classes)
        labels.bind(max(outputs, 2))
    except InputError as error:
        raise InputError(f"In {name}: {error.cause}", cure=error.cure) from None
    return labels.goal(slice(None), torch.empty(0)).label, labels.classes


def dense_samples(x: Any, name: str) -> Data:
    if is_sparse(x):
        raise InputError(f"{name} is sparse, and poison is dense. Pass x.toarray().")
    return samples(x, name)


def shaped_like(name: str, x: Any, shape: tuple[int, ...]) -> Data:
    """A tensor or array of finite samples in the bases' shape."""
    x = dense_samples(x, name)
    if tuple(x.shape[1:]) != shape:
        raise InputError(
            f"{name} holds samples shaped {tuple(x.shape[1:])}, but the bases are shaped {shape}. "
            "Resize and lay out all images in the same way."
        )
    _check_finite(x, name)
    return x


class Rows(Encoding):
    """A training set of dense, finite numbers, which an estimator is fed with changes.

    Args:
        fractional: Whether whole numbers are to come back as floats.

    Attributes:
        columns: A frame's names, which may repeat. The encoding goes by their places.
    """

    def __init__(self, x: Any, name: str, *, fractional: bool = False) -> None:
        self.columns = x.columns if is_frame(x) else None
        x = _numbers(x, name)
        super().__init__(_as_floats(x) if fractional else x, name)
        _check_finite(self.values, name)
        unnamed = (f"feature {index}" for index in range(self.values.shape[1]))
        self.names = list(map(str, unnamed if self.columns is None else self.columns))

    def encode(self, other: Any, name: str) -> np.ndarray:
        ours = self.columns
        if is_frame(other) and ours is not None and not other.columns.equals(ours):
            if missing := [column for column in ours if column not in other]:
                raise InputError(f"{name} lacks the columns {listing(missing)}.")
            other = other[ours]  # Further columns may hold anything.
            if other.shape[1] != len(ours) or not ours.is_unique:
                raise InputError(f"{name} needs the training set's order, since a name repeats.")
        values = super().encode(_numbers(other, name), name)
        _check_finite(values, name)
        return values

    def like_x(self, values: np.ndarray) -> Data:
        rows = super().like_x(values)
        return rows if self.columns is None else rows.set_axis(self.columns, axis=1)

    def rounded(self, values: np.ndarray) -> np.ndarray:
        """The rows as the user will get them."""
        return self.encode(self.like_x(values), "The poisoned data")

    def feed(self, values: np.ndarray) -> Any:
        """Rows as an estimator takes them: with the user's column names, and float32 if it was."""
        single = list(self.by_precision) == [np.float32]
        return self.named(values.astype(np.float32) if single else values)

    def named(self, values: np.ndarray) -> Any:
        """A copy, since an estimator may write to its input, with the user's column names."""
        if self.columns is None or not self.columns.is_unique:  # scikit-learn refuses repeats.
            return values.copy()
        return pd.DataFrame(values.copy(), columns=self.columns)


def _numbers(x: Any, name: str) -> Any:
    if not isinstance(x, pd.DataFrame | pd.Series):
        return dense_samples(x, name)
    for column, dtype in pd.DataFrame(x).dtypes.items():
        if dtype.kind not in "fiub":
            raise InputError(
                f"Column {column!r} of {name} holds {dtype}, and poisoning moves numbers. "
                "Encode it first, with pandas.get_dummies for example."
            )
    return x.set_axis(range(x.shape[1]), axis=1) if is_frame(x) else x


def _as_floats(x: Any) -> Any:
    if isinstance(x, Tensor):
        return x if x.is_floating_point() else x.to(torch.float32 if x.is_mps else torch.float64)
    if is_frame(x):
        return x.astype({name: float for name, dtype in x.dtypes.items() if dtype.kind != "f"})
    return x if x.dtype.kind == "f" else x.astype(float)


def _check_finite(x: Data, name: str) -> None:
    finite = as_array(x.isfinite()) if isinstance(x, Tensor) else np.isfinite(x)
    if (bad := ~finite.reshape(len(x), -1).all(1)).any():
        raise InputError(
            f"{name} holds NaN or infinite values, first in row {bad.argmax()}. "
            "Fill them in, or leave those rows out."
        )
