"""The inputs that can exist, and where an attacker may write, as users state them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from feint.core.arrays import as_array, as_tensor
from feint.errors import InputError
from feint.threats.tabular.columns import Columns

LEVELS = 255


@dataclass(frozen=True)
class Pixels:
    """The domain [0, 1] on 256 levels, so that examples survive a PNG file."""


class _Named(np.ndarray):
    """Values that remember which column of a frame each was given for."""

    names: list[Any]


def _named(values: Any, dtype: type) -> np.ndarray:
    copy: np.ndarray = as_array(values).astype(dtype)
    names = values.axes[-1].tolist() if hasattr(values, "axes") else getattr(values, "names", None)
    if names is None:
        return copy
    named = copy.view(_Named)
    named.names = names
    return named


def checked_domain(domain: Any) -> Any:
    if (
        domain is None
        or isinstance(domain, Pixels | Columns)
        or (isinstance(domain, str) and domain == "auto")
    ):
        return domain
    try:
        low, high = (_named(end, np.float64) for end in domain)
        ordered = bool(np.all(low <= high))
    except (TypeError, ValueError):
        raise InputError(
            "domain must be 'auto', None, (low, high), feint.Pixels() or feint.Columns.of(table), "
            f"not {domain!r}."
        ) from None
    if not ordered:
        raise InputError("The domain's low bound must not exceed its high bound, nor be NaN.")
    return tuple(end if end.ndim else float(end) for end in (low, high))


def checked_mask(mask: Any) -> np.ndarray | None:
    if mask is None:
        return None
    values = as_array(mask)
    if values.dtype.kind not in "biuf" or not np.isin(values, (0, 1)).all():
        raise InputError(
            "mask must hold only True and False (or 1 and 0); for a picture, pass `mask > 127`."
        )
    return _named(mask, bool)


def spread(name: str, values: np.ndarray, shape: tuple[int, ...]) -> Tensor:
    """A bound or a mask, as a view in the shape of x."""
    try:
        return as_tensor(values).expand(shape)
    except RuntimeError:
        raise InputError(
            f"{name} has shape {np.shape(values)}, which does not broadcast to x's "
            f"{tuple(shape)}. Per channel, with channels first, it is (channels, 1, 1)."
        ) from None
