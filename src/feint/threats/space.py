"""What every threat is, and what it makes of a data set.

A `Threat` is what the user states. It makes a `Space`, which checks the samples once and serves
them in `Block`s. A new kind of threat is a subpackage with these three, as `dense` and `tabular`
are for norms.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, ClassVar, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from feint.core import checks
from feint.core.arrays import Data, as_array
from feint.core.findings import Finding
from feint.core.images import ImageLayout
from feint.errors import InputError
from feint.threats.block import Block
from feint.threats.domains import checked_domain, checked_mask

_BLOCK_SAMPLES = 1000
_BLOCK_VALUES = 2**22

# Given the columns' names: those that a model treats as categories, by place, each with the values
# that it accepts, if not all.
Encoder = Callable[[list[Any]], Mapping[int, Any]]


@dataclass(frozen=True, eq=False, repr=False)
class Threat(ABC):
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
        object.__setattr__(self, "domain", checked_domain(self.domain))
        object.__setattr__(self, "mask", checked_mask(self.mask))

    @abstractmethod
    def space(self, x: Any, channel_axis: int | None, encoded: Encoder | None) -> "Space":
        """The samples under this threat. The arguments are those of `space_for`."""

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
        own = (field for field in fields(self) if field.name not in ("eps", "domain", "mask"))
        for field in own:
            if (value := getattr(self, field.name)) != field.default:
                parts.append(f"{field.name}={value!r}")
        return f"{self.name}({', '.join(parts)})"


class Space(Protocol):
    """The user's samples under a threat.

    Attributes:
        threat: The threat, with `"auto"` replaced by the domain that it stands for.
        x: The samples as the user gave them, which are never written to.
        layout: A sample's shape, and where it keeps any channels.
        dtype: What a block holds its inputs in, or would if it did not need more digits.
        levels: What the model's inputs are multiplied by to give exact values: 255 for 8-bit
            images, else 1.
        spans: The samples of each block.
    """

    threat: Threat
    x: Data
    layout: ImageLayout
    dtype: torch.dtype
    levels: int
    spans: list[slice]

    def __len__(self) -> int:
        return self.spans[-1].stop

    @property
    def shape(self) -> tuple[int, ...]:
        """That of one sample."""
        return self.layout.shape

    @property
    def channel_axis(self) -> int | None:
        return self.layout.channel_axis

    @property
    def findings(self) -> list[Finding]:
        """How the samples limit what a result says."""
        return []

    @abstractmethod
    def block(self, span: slice, eps: float | None, device: torch.device | None = None) -> Block:
        """Some samples with their limits, on `device` if they can be, and by default on x's."""

    @abstractmethod
    def others(self, data: Any, name: str) -> Data:
        """Data from elsewhere with one row for each sample, in the form that `rows` takes."""

    @abstractmethod
    def rows(self, data: Data, span: slice) -> Tensor:
        """A span of what `others` gave, in the form of a block's inputs."""

    @abstractmethod
    def present(self, points: Tensor, *, wide: bool = False) -> Data:
        """Points as a model outside PyTorch takes them: like x, or with `wide` in float64."""

    @abstractmethod
    def restore(self, rows: Tensor, span: slice) -> Data:
        """A block's examples in the shape and type of the user's, and on their device."""

    def without_later_blocks(self) -> Self:
        """A space that is light to send to a worker. It need hold only the first block."""
        return self


def space_for(
    x: Any, threat: Threat, channel_axis: int | None = None, encoded: Encoder | None = None
) -> Space:
    """The samples under the threat, once both are checked.

    Args:
        channel_axis: As the user stated it.
        encoded: Finds the columns of a table that the model takes for categories.
    """
    if not isinstance(threat, Threat):
        raise InputError(f"threat must be such as feint.Linf(8 / 255), not {threat!r}.")
    return threat.space(x, channel_axis, encoded)


def block_spans(shape: tuple[int, ...]) -> list[slice]:
    """Consecutive blocks of data in this shape. Their size depends only on a sample's."""
    size = min(_BLOCK_SAMPLES, max(1, _BLOCK_VALUES // math.prod(shape[1:])))
    return [slice(start, min(start + size, shape[0])) for start in range(0, shape[0], size)]


def _checked_eps(eps: Any) -> float | tuple[float, ...] | None:
    if eps is None:
        return None
    values = as_array(eps)
    if values.ndim > 1 or values.size == 0:
        raise InputError(f"eps must be a number or a flat list of numbers, not {eps!r}.")
    for value in values.reshape(-1).tolist():
        checks.positive("eps", value, or_zero=True)
    return tuple(sorted(set(map(float, values)))) if values.ndim else float(values)


def _numbers(eps: float | tuple[float, ...]) -> str:
    return f"[{', '.join(map(_numbers, eps))}]" if isinstance(eps, tuple) else f"{eps:g}"


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return not isinstance(a, tuple) and not isinstance(b, tuple) and np.array_equal(a, b)
