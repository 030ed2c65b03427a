"""Threats as users state them."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np

from feint.core import checks
from feint.core.arrays import as_array
from feint.errors import InputError
from feint.threats.tabular.columns import Columns

LEVELS = 255


@dataclass(frozen=True)
class Pixels:
    """The domain [0, 1] on 256 levels, so that examples survive a PNG file."""


@dataclass(frozen=True, eq=False, repr=False)
class Threat:
    """What the attacker may do to each sample.

    Args:
        eps: The largest size of a perturbation, in the data's units. `None` asks for the
            smallest perturbation that works. A list asks for the accuracy at each value.
        domain: The inputs that can exist: `(low, high)` as numbers or arrays, `None` for no
            bounds, `Pixels()` or `Columns`. `"auto"` is `(0, 1)` for floats, `Pixels()` for uint8
            and `Columns.of(x)` for a data frame.
        mask: True where the attacker may write. It broadcasts against the inputs.
    """

    eps: Any = None
    _: KW_ONLY
    domain: Any = "auto"
    mask: Any = None

    name: ClassVar[str]

    def __post_init__(self) -> None:
        # Copies, so that a later change to the user's arrays cannot alter a stored threat.
        object.__setattr__(self, "eps", _checked_eps(self.eps))
        object.__setattr__(self, "domain", _checked_domain(self.domain))
        object.__setattr__(self, "mask", _checked_mask(self.mask))

    @property
    def budgets(self) -> tuple[float | None, ...]:
        """Each eps to search at, rising."""
        return self.eps if isinstance(self.eps, tuple) else (self.eps,)

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and _same(
            tuple(vars(self).values()), tuple(vars(other).values())
        )

    def __hash__(self) -> int:
        return hash((self.name, self.eps))

    def __repr__(self) -> str:
        parts = [] if self.eps is None else [_numbers(self.eps)]
        if isinstance(self.domain, tuple):
            ends = ("array" if np.ndim(end) else f"{end:g}" for end in self.domain)
            parts.append(f"domain=({', '.join(ends)})")
        elif self.domain != "auto":
            parts.append(f"domain={self.domain}")
        if self.mask is not None:
            parts.append("mask=array")
        if getattr(self, "pixels", False):
            parts.append("pixels=True")
        return f"{self.name}({', '.join(parts)})"


class Linf(Threat):
    """Every feature may move by up to eps.

    >>> Linf(0.3, domain=(-1, 1))
    Linf(0.3, domain=(-1, 1))
    """

    name = "Linf"


class L2(Threat):
    """The perturbation's Euclidean length may be up to eps."""

    name = "L2"


class L1(Threat):
    """The moves of all features may add up to eps."""

    name = "L1"


@dataclass(frozen=True, eq=False, repr=False)
class L0(Threat):
    """Up to eps features may change, by any amount. `pixels=True` counts pixels instead."""

    _: KW_ONLY
    pixels: bool = False

    name = "L0"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.eps is not None and np.any(np.mod(self.eps, 1)):
            raise InputError(f"Under L0, eps counts features and must be whole, not {self.eps}.")


NORMS: dict[str, type[Threat]] = {kind.name: kind for kind in (Linf, L2, L1, L0)}


def _numbers(eps: float | tuple[float, ...]) -> str:
    return f"[{', '.join(map(_numbers, eps))}]" if isinstance(eps, tuple) else f"{eps:g}"


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return not isinstance(a, tuple) and not isinstance(b, tuple) and np.array_equal(a, b)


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


def _checked_eps(eps: Any) -> float | tuple[float, ...] | None:
    if eps is None:
        return None
    values = as_array(eps)
    if values.ndim > 1 or values.size == 0:
        raise InputError(f"eps must be a number or a flat list of numbers, not {eps!r}.")
    for value in values.reshape(-1).tolist():
        checks.positive("eps", value, or_zero=True)
    return tuple(sorted(set(map(float, values)))) if values.ndim else float(values)


def _checked_domain(domain: Any) -> Any:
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


def _checked_mask(mask: Any) -> np.ndarray | None:
    if mask is None:
        return None
    values = as_array(mask)
    if values.dtype.kind not in "biuf" or not np.isin(values, (0, 1)).all():
        raise InputError(
            "mask must hold only True and False (or 1 and 0); for a picture, pass `mask > 127`."
        )
    return _named(mask, bool)
