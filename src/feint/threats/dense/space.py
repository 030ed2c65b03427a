"""A norm's threat applied to an array or a tensor."""

import copy
import math
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from feint.core.arrays import (
    Data,
    Precision,
    as_array,
    as_stored,
    as_tensor,
    exact_device,
    like,
    samples,
    tensor_dtype,
    whole_range,
)
from feint.core.images import ImageLayout
from feint.errors import InputError
from feint.threats.balls import Ball, L0Ball, LinfBall
from feint.threats.block import budget_in_levels
from feint.threats.dense.block import DenseBlock, exact_values
from feint.threats.dense.levels import hold_levels
from feint.threats.domains import LEVELS, Pixels, spread
from feint.threats.numeric import NumericSpace
from feint.threats.space import Threat, block_spans

# Faults of the inputs, each with its cure
_NOT_FINITE = (
    "x holds NaN or infinite values, first in row {row}.",
    "Fill them in, or leave those rows out. In a table, `domain=feint.Columns.of(x)` keeps missing "
    "values missing.",
)
_TOO_LARGE = (
    "x holds whole numbers too large for float64 to tell apart, first in row {row}.",
    "Pass them as floats, or in a larger unit.",
)
_OUTSIDE = (
    "x ranges from {least:.6g} to {most:.6g}, but the domain is {bounds} (first in row {row}).",
    "Divide 0-255 images by 255; move standardisation into the model with "
    "`feint.normalized(model, mean, std)`; or give the true range with `domain=(low, high)`, or "
    "`domain=None` for no bounds. For a table, use `domain=feint.Columns.of(x)`.",
)
_OFF_GRID = (
    "Under Pixels(), x must lie on the grid of 256 levels, and row {row} does not.",
    "Round it with (x * 255).round() / 255, or use `domain=(0, 1)`.",
)


class DenseSpace(NumericSpace):
    """Samples of one shape and dtype, between bounds or on the levels of 8-bit images.

    Attributes:
        whole: Whether exact values must be whole numbers.
    """

    def __init__(self, x: Data, threat: Threat, layout: ImageLayout, ball: Ball) -> None:
        self.x, self.layout, self.ball = x, layout, ball
        self.dtype = tensor_dtype(x)
        self.threat = replace(threat, domain=self._resolved(threat.domain))

        domain = self.threat.domain
        self.levels = LEVELS if isinstance(domain, Pixels) else 1
        if isinstance(domain, tuple) and self.dtype == torch.uint8 and np.max(domain[1]) <= 1:
            self.levels = LEVELS
        self.whole = self.levels > 1 or not self.dtype.is_floating_point
        self._low, self._high = self._bounds()
        self._mask = None if threat.mask is None else spread("mask", threat.mask, x.shape)

        self.spans = block_spans(x.shape)
        for span in self.spans:
            self._check_inputs(span)
        for eps in filter(None, threat.budgets):
            self._check_eps(eps)

    def without_later_blocks(self) -> Self:
        light = copy.copy(self)
        light.extent = self.extent
        light.x = like(self.x, as_tensor(self.x[self.spans[0]]))
        return light

    def block(
        self, span: slice, eps: float | None, device: torch.device | None = None
    ) -> DenseBlock:
        inputs = self.rows(self.x, span)
        if device is not None:
            inputs = inputs.to(exact_device(device))
        origin = exact_values(inputs, self.levels)
        # An input may lie a rounding error outside its bounds.
        low = origin.minimum(_part(self._low, span, inputs.device))
        high = origin.maximum(_part(self._high, span, inputs.device))
        if self._mask is not None:
            free = _part(self._mask, span, inputs.device)
            low, high = low.where(free, origin), high.where(free, origin)
        return DenseBlock(self.ball, eps, inputs, low, high, self.levels, self.whole)

    @property
    def precision(self) -> list[Precision]:
        kind = np.dtype(float) if self.whole else as_array(torch.empty(0, dtype=self.dtype)).dtype
        return [Precision(kind, self.whole)] * math.prod(self.shape)

    def others(self, data: Any, name: str) -> Data:
        data = samples(data, name)
        self._check_shape(data, name)
        if self.levels == 1 and tensor_dtype(data) == torch.uint8 and self.dtype.is_floating_point:
            raise InputError(
                f"{name} is uint8 and x is not.",
                cure="Divide by 255, or use `domain=feint.Pixels()`.",
            )
        return data

    def present(self, points: Tensor, *, wide: bool = False) -> Data:
        dtype = torch.float64 if wide else self.dtype
        if not dtype.is_floating_point and self.levels > 1:
            dtype = torch.float32
        elif not dtype.is_floating_point and points.is_floating_point():
            points = points.round()
        values = as_array(points.cpu().to(dtype, copy=True)).reshape(len(points), *self.shape)
        return as_stored(self.x, values)

    def restore(self, rows: Tensor, span: slice) -> Data:
        return like(self.x, rows.reshape(len(rows), *self.shape))

    def _resolved(self, domain: Any) -> Any:
        if self.dtype == torch.uint8 and (isinstance(domain, str) or domain is None):
            return Pixels()
        if isinstance(domain, str) and not self.dtype.is_floating_point:
            raise InputError(
                f"x holds {self.dtype}, which has no default domain.",
                cure="Pass floats in [0, 1] or uint8 images, or name the range of whole numbers "
                "with `domain=(low, high)`.",
            )
        if isinstance(domain, Pixels) and not (
            self.dtype.is_floating_point or self.dtype == torch.uint8
        ):
            raise InputError(f"Pixels() takes uint8 or floats in [0, 1], but x is {self.dtype}.")
        return (0.0, 1.0) if isinstance(domain, str) else domain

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
        shape = self.x.shape
        return spread("The low bound", low, shape), spread("The high bound", high, shape)

    def _check_inputs(self, span: slice) -> None:
        inputs = self.rows(self.x, span)
        low, high = (_part(bound, span, inputs.device) for bound in (self._low, self._high))
        values = inputs.double()
        faults = {_NOT_FINITE: ~values.isfinite()}
        if inputs.is_floating_point():
            values = values * self.levels
            # Data often passes through float32, whatever its dtype is now.
            slack = max(torch.finfo(self.dtype).eps / 2, 5e-7) * values.abs()
            faults[_OUTSIDE] = (values + slack < low) | (values - slack > high)
            if self.whole:
                faults[_OFF_GRID] = (values - values.round()).abs() > slack + 1e-3
        else:
            faults[_TOO_LARGE] = values.abs() >= 2**53
            faults[_OUTSIDE] = (values < low) | (values > high)
        # One copy to the host answers all of them.
        rows = as_array(torch.stack([flags.any(1) for flags in faults.values()]))
        for (cause, cure), faulty in zip(faults, rows, strict=True):
            if faulty.any():
                row = span.start + faulty.argmax()
                raise InputError(cause.format(row=row, **self._ranges()), cure=cure)

    def _ranges(self) -> dict[str, Any]:
        """What x spans and what it may, for an error's message."""
        domain = self.threat.domain
        low, high = domain if isinstance(domain, tuple) else (0, 1)
        bounds = "narrower" if np.ndim(low) or np.ndim(high) else f"[{low:g}, {high:g}]"
        return {"least": float(self.x.min()), "most": float(self.x.max()), "bounds": bounds}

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
                f"units: did you mean {eps * LEVELS:g}?",
                cure="For changes of less than a level, divide x and eps by 255, and use "
                "`feint.normalized(model, 0, 1 / 255)`.",
            )
        domain = self.threat.domain
        if isinstance(self.ball, LinfBall) and domain is not None:
            width = 1.0 if isinstance(domain, Pixels) else float(np.max(domain[1] - domain[0]))
            if eps > width > 0:
                raise InputError(
                    f"eps {eps:g} is more than the domain is wide ({width:g}). "
                    f"Did you mean {eps:g}/255?"
                )


def _part(values: Tensor, span: slice, device: torch.device) -> Tensor:
    """A span of a bound or mask as rows, or as one row if it is the same for all samples."""
    part = values[span] if values.stride(0) else values[:1]
    return part.reshape(len(part), -1).to(device)
