"""The user's rows as one float64 matrix, and back."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse

from feint.core.arrays import Data, as_array, like, samples
from feint.errors import InputError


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
    if isinstance(template, torch.Tensor):
        return torch.tensor(labels).to(template)
    return labels


@dataclass(frozen=True)
class Table:
    """Samples, each flattened to a row.

    Attributes:
        template: The user's array, tensor, series or data frame, which is never written to.
        values: A float64 copy, shaped (samples, features).
        dtypes: What each feature is held in.
    """

    template: Data
    values: np.ndarray
    dtypes: np.ndarray

    @classmethod
    def of(cls, x: Any, name: str) -> "Table":
        if sparse.issparse(x):
            raise InputError(f"{name} is sparse, and poison is dense. Pass x.toarray().")
        if isinstance(x, pd.DataFrame | pd.Series):
            kinds = pd.DataFrame(x).dtypes
            for column, dtype in kinds.items():
                if dtype.kind not in "fiub":
                    raise InputError(
                        f"Column {column!r} of {name} holds {dtype}, and poisoning moves numbers. "
                        "Encode it first, with pandas.get_dummies for example."
                    )
            array = samples(x.to_numpy(np.float64, na_value=np.nan), name)
            dtypes = [np.dtype(getattr(dtype, "numpy_dtype", dtype)) for dtype in kinds]
        else:
            x = samples(x, name)
            array = as_array(x)
            dtypes = [array.dtype] * array[0].size
        values = np.array(array, np.float64, order="C").reshape(len(array), -1)
        if (bad := ~np.isfinite(values).all(1)).any():
            raise InputError(
                f"{name} holds NaN or infinite values, first in row {bad.argmax()}. "
                "Fill them in, or leave those rows out."
            )
        return cls(x, values, np.array(dtypes, dtype=object))

    @property
    def columns(self) -> pd.Index | None:
        return self.template.columns if isinstance(self.template, pd.DataFrame) else None

    @property
    def names(self) -> list[str]:
        unnamed = (f"feature {index}" for index in range(len(self.dtypes)))
        return list(map(str, unnamed if self.columns is None else self.columns))

    @property
    def whole(self) -> np.ndarray:
        """Whether each feature can hold whole numbers only."""
        return np.array([dtype.kind != "f" for dtype in self.dtypes])

    def alike(self, x: Any, name: str) -> np.ndarray:
        """The values of other samples with the same features."""
        ours = self.columns
        if ours is not None and isinstance(x, pd.DataFrame) and not x.columns.equals(ours):
            if missing := [column for column in ours if column not in x.columns]:
                raise InputError(f"{name} lacks the training set's column {missing[0]!r}.")
            x = x[ours]
        values = Table.of(x, name).values
        if values.shape[1] != len(self.dtypes):
            raise InputError(
                f"{name} has {values.shape[1]} features, but the training set has "
                f"{len(self.dtypes)}. Prepare both in the same way."
            )
        return values

    def fractional(self) -> "Table":
        """The same table, with float64 in place of each type of whole numbers."""
        if not self.whole.any():
            return self
        x = self.template
        if isinstance(x, pd.DataFrame):
            x = x.astype(dict.fromkeys(x.columns[self.whole], np.float64))
        else:
            x = x.double() if isinstance(x, torch.Tensor) else x.astype(np.float64)
        dtypes = self.dtypes.copy()
        dtypes[self.whole] = np.dtype(float)
        return replace(self, template=x, dtypes=dtypes)

    def inwards(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The widest bounds within these that each feature's dtype can hold."""
        low, high = low.copy(), high.copy()
        for dtype in set(self.dtypes):
            part = self.dtypes == dtype
            if dtype.kind == "f":
                for bound, inward in ((low, np.inf), (high, -np.inf)):
                    held = bound[part].astype(dtype)
                    outside = held < bound[part] if inward > 0 else held > bound[part]
                    bound[part] = np.where(outside, np.nextafter(held, dtype.type(inward)), held)
            else:
                ends = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
                low[part] = np.ceil(low[part]).clip(min=ends[0])
                high[part] = np.floor(high[part]).clip(max=ends[1])
        return low, high

    def restore(self, values: np.ndarray) -> Data:
        """Rows in the user's type, dtype and shape. A full set keeps the user's index."""
        x, values = self.template, np.where(self.whole, values.round(), values)
        if isinstance(x, pd.Series):
            return pd.Series(values[:, 0], x.index, name=x.name).astype(x.dtype)
        if isinstance(x, pd.DataFrame):
            index = x.index if len(values) == len(x) else None
            return pd.DataFrame(values, index, x.columns).astype(x.dtypes.to_dict())
        values = values.reshape(len(values), *x.shape[1:])
        if isinstance(x, torch.Tensor):
            return like(x, torch.from_numpy(values).to(x.dtype))
        return values.astype(x.dtype)

    def rounded(self, values: np.ndarray) -> np.ndarray:
        """The rows as the user will get them."""
        return Table.of(self.restore(values), "The poisoned data").values

    def feed(self, values: np.ndarray) -> Any:
        """Rows as an estimator takes them: with the user's column names, and float32 if it was."""
        if self.dtypes[0] == np.float32 and (self.dtypes == self.dtypes[0]).all():
            values = values.astype(np.float32)
        return self.named(values)

    def named(self, values: np.ndarray) -> Any:
        """A copy, since an estimator may write to its input, with the user's column names."""
        values = values.copy()
        return values if self.columns is None else pd.DataFrame(values, columns=self.columns)
