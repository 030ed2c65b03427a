"""A threat applied to a data set: checked once, then served block by block."""

import copy
import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.core.arrays import (
    Data,
    Precision,
    as_array,
    as_stored,
    as_tensor,
    first_row,
    like,
    samples,
    whole_range,
)
from feint.core.images import ImageLayout
from feint.core.memmaps import release
from feint.errors import InputError
from feint.threats.balls import BALLS, Ball, L0Ball, LinfBall
from feint.threats.block import Block, budget_in_levels
from feint.threats.levels import hold_levels
from feint.threats.norms import L0, LEVELS, Pixels, Threat
from feint.threats.tabular.encoding import Table
from feint.threats.tabular.origin import Origin

_BLOCK_SAMPLES = 1000
_BLOCK_VALUES = 2**22


class Space:
    """The user's samples under a threat.

    Attributes:
        threat: The threat, with `"auto"` replaced by the domain that it stands for.
        shape: The shape of one sample.
        channel_axis: Which axis of a sample holds an image's channels, if any does.
        origin: What a table's rules were inferred from, if they were.
        spans: The samples of each block.
    """

    table: Table | None = None
    origin: Origin | None = None

    def __init__(self, x: Any, threat: Threat, channel_axis: int | None = None) -> None:
        if not isinstance(threat, Threat):
            raise InputError(f"threat must be such as feint.Linf(8 / 255), not {threat!r}.")
        self.x: Data = samples(x)
        self.shape = tuple(self.x.shape[1:])
        self.dtype = as_tensor(self.x[:1]).dtype
        self.threat = replace(threat, domain=self._resolved(threat.domain))
        self.layout = ImageLayout.of(self.shape, channel_axis)
        self.channel_axis = self.layout.channel_axis
        self.ball = self._ball()

        domain = self.threat.domain
        self.levels = LEVELS if isinstance(domain, Pixels) else 1
        if isinstance(domain, tuple) and self.dtype == torch.uint8 and np.max(domain[1]) <= 1:
            self.levels = LEVELS
        self.whole = self.levels > 1 or not self.dtype.is_floating_point
        self._low, self._high = self._bounds()
        self._mask = None if threat.mask is None else self._spread("mask", threat.mask)

        self.spans = block_spans(self.x.shape)
        for span in self.spans:
            self._check_inputs(span)
        for eps in filter(None, threat.budgets):
            self._check_eps(eps)

    def __len__(self) -> int:
        return self.spans[-1].stop

    def without_later_blocks(self) -> "Space":
        """A copy that is light to send. It holds the first block, and knows of the others."""
        light = copy.copy(self)
        if self.table is None:
            light.extent = self.extent
            light.x = like(self.x, as_tensor(self.x[self.spans[0]]))
        return light

    def block(self, span: slice, eps: float | None) -> Block:
        inputs = self.rows(self.x, span)
        low, high = (self._part(bound, span, inputs) for bound in (self._low, self._high))
        block = Block(self.ball, eps, inputs, low, high, self.levels, self.whole)
        origin = block.exact(inputs)
        # An input may lie a rounding error outside its bounds.
        low, high = torch.minimum(low, origin), torch.maximum(high, origin)
        if self._mask is not None:
            free = self._part(self._mask, span, inputs)
            low, high = torch.where(free, low, origin), torch.where(free, high, origin)
        return replace(block, low=low, high=high)

    def rows(self, data: Data, span: slice) -> Tensor:
        rows = as_tensor(data[span]).reshape(span.stop - span.start, -1)
        release(data)
        # Apple's GPUs have no float64, which exact arithmetic needs.
        return rows.cpu() if rows.is_mps else rows

    def first_rows(self) -> Tensor:
        """A few samples, as the model takes them."""
        block = self.block(slice(0, min(2, len(self))), None)
        return block.for_model(block.inputs)

    @property
    def precision(self) -> list[Precision]:
        """The exact values that each feature can take."""
        kind = np.dtype(float) if self.whole else as_array(torch.empty(0, dtype=self.dtype)).dtype
        return [Precision(kind, self.whole)] * math.prod(self.shape)

    @cached_property
    def float_types(self) -> set[np.dtype]:
        """The precisions in which a model outside PyTorch may work on the samples."""
        data = self.present(self.first_rows())
        kinds = [getattr(kind, "numpy_dtype", kind) for kind in getattr(data, "dtypes", [])] or [
            data.dtype
        ]
        return {np.dtype(float), *(kind for kind in kinds if kind.kind == "f")}

    @cached_property
    def extent(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each feature's least and greatest exact value, and whether it is ever missing."""
        parts = []
        for span in self.spans:
            block = self.block(span, None)
            low, high = np.fmin.reduce(as_array(block.low)), np.fmax.reduce(as_array(block.high))
            parts.append((low, high, as_array(block.inputs.isnan().any(0))))
        low, high, gaps = map(np.stack, zip(*parts, strict=True))
        low, high, gaps = np.fmin.reduce(low), np.fmax.reduce(high), np.logical_or.reduce(gaps)
        return np.where(np.isnan(low), 0, low), np.where(np.isnan(high), 0, high), gaps

    def others(self, data: Any, name: str) -> Data:
        """Data from elsewhere with one row for each sample, in the form that `rows` takes."""
        data = samples(data, name)
        self._check_shape(data, name)
        bytes_given = as_tensor(data[:1]).dtype == torch.uint8
        if self.levels == 1 and bytes_given and self.dtype.is_floating_point:
            raise InputError(
                f"{name} is uint8 and x is not. Divide by 255, or use domain=feint.Pixels()."
            )
        return data

    def _check_shape(self, data: Data, name: str) -> None:
        if tuple(data.shape) != tuple(self.x.shape):
            raise InputError(
                f"{name} has shape {tuple(data.shape)}, but x has {tuple(self.x.shape)}."
            )

    def present(self, points: Tensor, *, wide: bool = False) -> Data:
        """Points as a model outside PyTorch takes them: like x, or with `wide` in float64."""
        dtype = torch.float64 if wide else self.dtype
        if not dtype.is_floating_point and self.levels > 1:
            dtype = torch.float32
        elif not dtype.is_floating_point and points.is_floating_point():
            points = points.round()
        values = as_array(points.to(dtype, copy=True)).reshape(len(points), *self.shape)
        return as_stored(self.x, values)

    def restore(self, rows: Tensor, span: slice) -> Data:
        """A block's flattened rows in the shape and type of the user's, and on their device."""
        return like(self.x, rows.reshape(len(rows), *self.shape))

    def _resolved(self, domain: Any) -> Any:
        if self.dtype == torch.uint8 and (isinstance(domain, str) or domain is None):
            return Pixels()
        if isinstance(domain, str) and not self.dtype.is_floating_point:
            raise InputError(
                f"x holds {self.dtype}, which has no default domain. Pass floats in [0, 1] or "
                "uint8 images, or name the range of whole numbers with domain=(low, high)."
            )
        if isinstance(domain, Pixels) and not (
            self.dtype.is_floating_point or self.dtype == torch.uint8
        ):
            raise InputError(f"Pixels() takes uint8 or floats in [0, 1], but x is {self.dtype}.")
        return (0.0, 1.0) if isinstance(domain, str) else domain

    def _ball(self) -> Ball:
        if not (isinstance(self.threat, L0) and self.threat.pixels):
            return BALLS[self.threat.name]
        if self.channel_axis is not None:
            axis = self.channel_axis
            return L0Ball(self.shape[axis], math.prod(self.shape[axis + 1 :]))
        if len(self.shape) > 2:
            raise InputError(
                f"Cannot tell which axis of samples shaped {self.shape} holds the channels. "
                "Pass channel_axis=1 or channel_axis=-1."
            )
        return L0Ball()

    def _bounds(self) -> tuple[Tensor, Tensor]:
        """The domain in exact values, within what the dtype can hold."""
        domain = self.threat.domain
        ends = (0.0, 1.0) if isinstance(domain, Pixels) else domain or (-math.inf, math.inf)
        low, high = (np.asarray(end) * self.levels for end in ends)
        if self.whole:
            low, high = np.ceil(low - 1e-4), np.floor(high + 1e-4)
        if self.dtype == torch.bool:
            low, high = low.clip(0, 1), high.clip(0, 1)
        elif not self.dtype.is_floating_point:
            info = torch.iinfo(self.dtype)
            low, high = (end.clip(*whole_range(info.min, info.max)) for end in (low, high))
        return self._spread("The low bound", low), self._spread("The high bound", high)

    def _spread(self, name: str, values: np.ndarray) -> Tensor:
        """A view of the values in the shape of x."""
        try:
            return as_tensor(values).expand(self.x.shape)
        except RuntimeError:
            raise InputError(
                f"{name} has shape {np.shape(values)}, which does not broadcast to x's "
                f"{tuple(self.x.shape)}. Per channel, with channels first, it is (channels, 1, 1)."
            ) from None

    @staticmethod
    def _part(values: Tensor, span: slice, inputs: Tensor) -> Tensor:
        return values[span].reshape(inputs.shape).to(inputs.device)

    def _check_inputs(self, span: slice) -> None:
        inputs = self.rows(self.x, span)
        if (row := first_row(~inputs.isfinite())) is not None:
            raise InputError(
                f"x holds NaN or infinite values, first in row {span.start + row}. "
                "Fill them in, or leave those rows out. In a table, domain=feint.Columns.of(x) "
                "keeps missing values missing."
            )
        floating = inputs.is_floating_point()
        if not floating and (row := first_row(inputs.double().abs() >= 2**53)) is not None:
            raise InputError(
                f"x holds whole numbers too large for float64 to tell apart, first in row "
                f"{span.start + row}. Pass them as floats, or in a larger unit."
            )
        values = inputs.double() * (self.levels if floating else 1)
        # Data often passes through float32, whatever its dtype is now.
        rounding = max(torch.finfo(self.dtype).eps / 2, 5e-7) if floating else 0
        slack = rounding * values.abs()
        low, high = (self._part(bound, span, inputs) for bound in (self._low, self._high))
        if (row := first_row((values + slack < low) | (values - slack > high))) is not None:
            domain = self.threat.domain
            if not isinstance(domain, tuple) or np.ndim(domain[0]) + np.ndim(domain[1]) == 0:
                domain = "[{:g}, {:g}]".format(*(domain if isinstance(domain, tuple) else (0, 1)))
            raise InputError(
                f"x ranges from {float(self.x.min()):.6g} to {float(self.x.max()):.6g}, but the "
                f"domain is {domain if isinstance(domain, str) else 'narrower'} (first in row "
                f"{span.start + row}). Divide 0-255 images by 255; move standardisation into the "
                "model with feint.normalized(model, mean, std); or give the threat the true "
                "range with domain=(low, high), or domain=None for no bounds. For a table, use "
                "domain=feint.Columns.of(x)."
            )
        if (
            self.whole
            and (row := first_row((values - values.round()).abs() > slack + 1e-3)) is not None
        ):
            raise InputError(
                f"Under Pixels(), x must lie on the grid of 256 levels, and row {span.start + row} "
                "does not. Round it with (x * 255).round() / 255, or use domain=(0, 1)."
            )

    @cached_property
    def _holds_levels(self) -> bool:
        blocks = (self.rows(self.x, span) for span in self.spans)
        low, high = (bound[0].reshape(-1) for bound in (self._low, self._high))
        return hold_levels(blocks, low, high, is_flat=len(self.shape) < 2)

    def _check_eps(self, eps: float) -> None:
        if isinstance(self.ball, L0Ball):
            return
        if self.whole and budget_in_levels(eps, self.levels, per_feature=True) < 1:
            raise InputError(
                f"eps {eps:g} is under one level ({1 / self.levels:.4g}), so no input can change. "
                "Raise eps, or pass floats with a continuous domain such as (0, 1)."
            )
        if not self.whole and budget_in_levels(eps, 1, per_feature=True) < 1 and self._holds_levels:
            raise InputError(
                f"x holds whole levels, and eps {eps:g} is under one level. eps is in the data's "
                f"units: did you mean {eps * LEVELS:g}? For changes of less than a level, divide x "
                "and eps by 255, and wrap the model in feint.normalized(model, 0, 1 / 255)."
            )
        domain = self.threat.domain
        if isinstance(self.ball, LinfBall) and domain is not None:
            width = 1.0 if isinstance(domain, Pixels) else float(np.max(domain[1] - domain[0]))
            if eps > width > 0:
                raise InputError(
                    f"eps {eps:g} is more than the domain is wide ({width:g}). "
                    f"Did you mean {eps:g}/255?"
                )


def block_spans(shape: tuple[int, ...]) -> list[slice]:
    """Consecutive blocks of data in this shape. Their size depends only on a sample's."""
    size = min(_BLOCK_SAMPLES, max(1, _BLOCK_VALUES // math.prod(shape[1:])))
    return [slice(start, min(start + size, shape[0])) for start in range(0, shape[0], size)]
