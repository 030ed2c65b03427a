"""Moves between the user's arrays or tensors and Feint's own."""

import math
import sys
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from feint.errors import InputError

Data = Any  # a tensor, an array, a sparse matrix or a frame; results come back as whichever went in


class Precision(NamedTuple):
    """The values that a feature can take: those of a float type, and maybe only the whole ones."""

    floats: np.dtype
    whole: bool

    @classmethod
    def of(cls, dtype: np.dtype, whole: bool) -> "Precision":
        """Integers pass through float64 in Feint."""
        return cls(dtype if dtype.kind == "f" else np.dtype(float), whole)


def is_sparse(values: Any) -> bool:
    # Without SciPy's module, which is slow to import, there is no such matrix.
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(values)


def as_array(values: Any) -> np.ndarray:
    if is_sparse(values):
        return values.toarray()
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    return np.asarray(values)


def as_tensor(values: Any) -> Tensor:
    """A contiguous copy, so that nothing done to it reaches the user's data."""
    if isinstance(values, Tensor):
        return values.detach().clone(memory_format=torch.contiguous_format)
    array = as_array(values)
    return torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("="), order="C"))


def tensor_dtype(data: Data) -> torch.dtype:
    """The dtype that `as_tensor` would give."""
    return data.dtype if isinstance(data, Tensor) else as_tensor(data[:1]).dtype


def exact_device(device: torch.device) -> torch.device:
    """Where to work in float64 on this device's data. Apple's GPUs have none."""
    return torch.device("cpu") if device.type == "mps" else device


def like(template: Data, values: Tensor) -> Data:
    """The values in the template's type and on its device."""
    if isinstance(template, Tensor):
        return values.to(template.device)
    return as_stored(template, values.cpu().numpy())


def as_stored(template: Data, values: np.ndarray) -> Data:
    """The array, made sparse if the template is."""
    return type(template)(values) if is_sparse(template) else values


def samples(x: Any, name: str = "x") -> Data:
    """A tensor, an array or a CSR matrix of real numbers, with one sample per row."""
    if hasattr(x, "columns"):
        kind = f"{type(x).__module__.partition('.')[0]} table"
        raise InputError(f"{name} is a {kind}; pass an array, or with x a pandas data frame.")
    if isinstance(x, Tensor) and x.layout != torch.strided:
        raise InputError(f"{name} is a sparse tensor. Pass a SciPy matrix, or {name}.to_dense().")
    if is_sparse(x):
        if x.ndim != 2:
            raise InputError(f"{name} is sparse and shaped {x.shape}, not (samples, features).")
        x = x.tocsr()
    elif not isinstance(x, Tensor | np.ndarray):
        try:
            x = np.asarray(x)
        except ValueError as error:
            raise InputError(f"The samples in {name} must all have one shape: {error}") from None
    real = not x.is_complex() if isinstance(x, Tensor) else x.dtype.kind in "fiub"
    if not real:
        raise InputError(
            f"{name} must be a data frame, or a tensor or array of real numbers, but holds "
            f"{x.dtype}."
        )
    if x.ndim == 0 or 0 in x.shape:
        raise InputError(f"{name} is empty: it has no samples to attack (shape {tuple(x.shape)}).")
    return x


def whole_range(least: int, most: int) -> tuple[float, float]:
    """An integer dtype's ends, as the farthest float64s that it holds."""
    return float(least), float(most) if float(most) <= most else math.nextafter(most, 0)


def rows_of(data: Data, rows: Any) -> Data:
    """Rows by position, also of a frame or series."""
    if is_sparse(data):
        return data.tocsr()[rows]
    return data.iloc[rows] if hasattr(data, "iloc") else data[rows]


def first_row(flags: Tensor) -> int | None:
    """The first row with a flag set anywhere."""
    rows = flags.reshape(len(flags), -1).any(1).nonzero()
    return int(rows[0]) if len(rows) else None
