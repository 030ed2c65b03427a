"""Moves between the user's arrays or tensors and Feint's own."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.errors import InputError

Data = Any  # a tensor, a NumPy array or a data frame; results come back as whichever went in


def as_array(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    return np.asarray(values)


def as_tensor(values: Any) -> Tensor:
    """A contiguous copy, so that nothing done to it reaches the user's data."""
    if isinstance(values, Tensor):
        return values.detach().clone(memory_format=torch.contiguous_format)
    array = np.asarray(values)
    return torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("="), order="C"))


def like(template: Data, values: Tensor) -> Data:
    """The values in the template's type and on its device."""
    if isinstance(template, Tensor):
        return values.to(template.device)
    return values.cpu().numpy()


def samples(x: Any, name: str = "x") -> Data:
    """A tensor or array of real numbers with one sample per row."""
    if hasattr(x, "columns"):
        kind = f"{type(x).__module__.partition('.')[0]} table"
        raise InputError(f"{name} is a {kind}; pass an array, or with x a pandas data frame.")
    if hasattr(x, "toarray"):
        raise InputError(f"{name} is sparse, and examples are not. Pass {name}.toarray().")
    if not isinstance(x, Tensor | np.ndarray):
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
    return data.iloc[rows] if hasattr(data, "iloc") else data[rows]


def first_row(flags: Tensor) -> int | None:
    """The first row with a flag set anywhere."""
    rows = flags.reshape(len(flags), -1).any(1).nonzero()
    return int(rows[0]) if len(rows) else None
