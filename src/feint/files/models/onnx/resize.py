"""Resize and Upsample. Each axis is resampled by itself, with weights that are worked out once."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from feint.files.models.onnx.nodes import Node

_GRIDS = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric")
_TIE = 1e-6  # ONNX Runtime takes a place this near to halfway as a tie.
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5 - _TIE),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}
_MOST_WEIGHTS = 2**24


class _Resample(nn.Module):
    """Takes the values at some indices of an axis, or multiplies the axis by a matrix."""

    table: Tensor

    def __init__(self, axis: int, table: Tensor) -> None:
        super().__init__()
        self.axis = axis
        self.register_buffer("table", table)

    def forward(self, x: Tensor) -> Tensor:
        if self.table.ndim == 1:
            return x.index_select(self.axis, self.table)
        return (x.movedim(self.axis, -1) @ self.table).movedim(-1, self.axis)


def resize(node: Node) -> nn.Module:
    mode = node.choice("mode", "nearest", "linear", "cubic")
    node.require(mode == "nearest" or node.x.is_floating_point(), "whole numbers to interpolate")
    grid = "asymmetric"
    if node.opset >= 11:
        grid = node.choice("coordinate_transformation_mode", *_GRIDS)
        node.take(1)  # Only tf_crop_and_resize reads the region, or extrapolates.
        node.ignore("extrapolation_value")
    if mode == "nearest":
        node.ignore("cubic_coeff_a", "exclude_outside")
        node.choice("antialias", 0)
        # Its ties fall otherwise in ONNX Runtime than in the standard's own code.
        node.require(grid != "half_pixel_symmetric", f"mode='nearest' on the grid {grid!r}")
        table = _nearest
    else:
        node.ignore("nearest_mode")
        table = _weights

    layers = []
    for axis, (size, scale) in _changes(node).items():
        length = node.x.shape[axis]
        node.require(size != length, "a scale that leaves a size as it is")
        # The standard divides by the fractional size here, and ONNX Runtime by the whole one.
        is_whole = math.isclose(scale * length, size, abs_tol=1e-3)
        node.require(grid != "align_corners" or is_whole, "aligned corners at a fractional size")
        places = _places(grid, length, size, scale)
        layers.append(_Resample(axis, table(node, places, length, scale)))
    if not layers:
        node.ignore(*node.settings)
    return nn.Sequential(*layers) if layers else nn.Identity()


def _changes(node: Node) -> dict[int, tuple[int, np.float32]]:
    """The new size and the scale of each axis that is resampled."""
    axes = [axis % node.x.ndim for axis in node.get("axes", range(node.x.ndim))]
    lengths = np.array([node.x.shape[axis] for axis in axes], np.float32)
    policy = node.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    scales = np.array(node.numbers("scales", 1 if node.opset < 11 else 2, []), np.float32)
    sizes = np.array(node.numbers("sizes", 3, []), np.float32)
    if not len(sizes):
        sizes = np.floor(lengths * scales)
    elif policy == "stretch":
        scales = sizes / lengths
    else:
        pick = np.min if policy == "not_larger" else np.max
        scales = np.full_like(sizes, pick(sizes / lengths))
        sizes = np.floor(lengths * scales + 0.5)
    return {
        axis: (int(size), scale)
        for axis, size, scale in zip(axes, sizes, scales, strict=True)
        if scale != 1
    }


def _places(grid: str, length: int, size: int, scale: np.float32) -> np.ndarray:
    """Where each new value lies on the old axis. In float32, so that ties fall as in the graph."""
    steps = np.arange(size, dtype=np.float32)
    if size == 1 and grid in ("align_corners", "pytorch_half_pixel"):
        return steps
    if grid == "align_corners":
        return steps * (length - 1) / (size - 1)
    if grid == "asymmetric":
        return steps / scale
    offset = np.float32(0)
    if grid == "half_pixel_symmetric":
        offset = np.float32(length / 2 * (1 - size / (scale * length)))
    return offset + (steps + 0.5) / scale - 0.5


def _nearest(node: Node, places: np.ndarray, length: int, scale: np.float32) -> Tensor:
    if node.opset >= 11:
        rounding = node.choice("nearest_mode", *_ROUNDINGS)
    else:
        rounding = "ceil" if scale < 1 else "floor"
    return torch.tensor(_ROUNDINGS[rounding](places.astype(float))).long().clamp(0, length - 1)


def _weights(node: Node, places: np.ndarray, length: int, scale: np.float32) -> Tensor:
    """The share of each old value (rows) in each new one (columns)."""
    node.require(length * len(places) <= _MOST_WEIGHTS, "an axis that is too long")
    kernel: Callable[[Tensor], Tensor] = partial(_cubic, a=node.get("cubic_coeff_a", -0.75))
    if node.get("mode") == "linear":
        kernel = _triangle
    width = max(1, 1 / float(scale)) if node.get("antialias") else 1
    reach = math.ceil(2 * width) + 1
    taps = torch.arange(-reach, length + reach)
    weights = kernel((taps[:, None] - torch.tensor(places).double()).abs() / width)
    inside = taps.clamp(0, length - 1)
    if node.get("exclude_outside"):
        weights[taps != inside] = 0
    weights = weights.new_zeros(length, len(places)).index_add(0, inside, weights)
    return (weights / weights.sum(0)).to(node.x.dtype)


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance).clamp(min=0)


def _cubic(distance: Tensor, a: float) -> Tensor:
    """Keys' cubic convolution kernel."""
    near = (a + 2) * distance**3 - (a + 3) * distance**2 + 1
    far = a * (distance**3 - 5 * distance**2 + 8 * distance - 4)
    return torch.where(distance < 1, near, far.where(distance < 2, 0))
