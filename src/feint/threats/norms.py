"""Threats that bound a norm of the perturbation."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from feint.core.arrays import samples
from feint.core.images import ImageLayout
from feint.errors import InputError
from feint.threats.balls import BALLS, Ball, L0Ball
from feint.threats.dense.space import DenseSpace
from feint.threats.numeric import NumericSpace
from feint.threats.space import Encoder, Threat
from feint.threats.tabular.columns import Columns
from feint.threats.tabular.frames import is_frame
from feint.threats.tabular.space import TableSpace


class Norm(Threat):
    """A ball about each sample, within the domain."""

    def space(self, x: Any, channel_axis: int | None, encoded: Encoder | None) -> NumericSpace:
        if is_frame(x) or isinstance(self.domain, Columns):
            return TableSpace(x, self, encoded)
        x = samples(x)
        layout = ImageLayout.of(x.shape[1:], channel_axis)
        return DenseSpace(x, self, layout, self.ball(layout))

    def ball(self, layout: ImageLayout) -> Ball:
        return BALLS[self.name]


class Linf(Norm):
    """Every feature may move by up to eps.

    >>> Linf(0.3, domain=(-1, 1))
    Linf(0.3, domain=(-1, 1))
    """

    name = "Linf"


class L2(Norm):
    """The perturbation's Euclidean length may be up to eps."""

    name = "L2"


class L1(Norm):
    """The moves of all features may add up to eps."""

    name = "L1"


@dataclass(frozen=True, eq=False, repr=False)
class L0(Norm):
    """Up to eps features may change, by any amount. `pixels=True` counts pixels instead."""

    _: KW_ONLY
    pixels: bool = False

    name = "L0"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.eps is not None and np.any(np.mod(self.eps, 1)):
            raise InputError(f"Under L0, eps counts features and must be whole, not {self.eps}.")

    def ball(self, layout: ImageLayout) -> Ball:
        shape, axis = layout.shape, layout.channel_axis
        if self.pixels and layout.basis == "ambiguous":
            raise InputError(
                f"Cannot tell which axis of samples shaped {shape} holds the channels. "
                "Pass channel_axis=1 or channel_axis=-1."
            )
        if self.pixels and axis is not None:
            return L0Ball(shape[axis], math.prod(shape[axis + 1 :]))
        return super().ball(layout)


NORMS: dict[str, type[Threat]] = {kind.name: kind for kind in (Linf, L2, L1, L0)}
