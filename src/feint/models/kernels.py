"""Frozen layers that compute the same as PyTorch's own, by a faster route on a CPU."""

import math
from collections.abc import Callable
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_FULL_VECTOR = 12  # With fewer output channels, much of a convolution's vectors stays empty.
# Below these, the call from Python costs more than a better kernel saves.
_FEW_WEIGHTS, _FEW_PRODUCTS = 2**15, 2**22
_FEW_OUTPUTS = 2**14  # oneDNN takes longer to start than a plain matrix product needs for these.


def faster_layer(layer: nn.Module) -> nn.Module:
    """A faster equivalent of a frozen layer, or the layer itself if there is none."""
    if type(layer) not in (nn.Conv2d, nn.Linear) or has_hooks(layer):
        return layer
    weight: Any = layer.weight
    if not (weight.is_cpu and weight.dtype in (torch.float32, torch.bfloat16)):
        return layer
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return layer
    if isinstance(layer, nn.Conv2d) and _is_thin(layer):
        return ThinConv2d(layer)
    if isinstance(layer, nn.Linear) and _vector_width() == 16 and weight.numel() >= _FEW_WEIGHTS:
        return WideLinear(layer)
    return layer


def has_hooks(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks)


def _is_thin(layer: nn.Conv2d) -> bool:
    plain = (layer.groups, layer.padding_mode, layer.dilation) == (1, "zeros", (1, 1))
    if not plain or isinstance(layer.padding, str):
        return False
    strided = 1 < min(layer.stride) <= min(layer.kernel_size)
    return layer.in_channels <= (_vector_width() if strided else 4)


def _vector_width() -> int:
    return 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8


class ThinConv2d(nn.Conv2d):
    """A convolution over few channels, such as an image's.

    The CPU's backward kernel runs its vectors along the input channels, so most of each stays
    empty. Here the gradient is a forward convolution instead, whose output channels are all the
    values of one tile of the input (sub-pixel convolution; Shi and others, 2016).
    """

    tile_weight: Tensor

    def __init__(self, layer: nn.Conv2d) -> None:
        geometry: Any = {key: getattr(layer, key) for key in ("kernel_size", "stride", "padding")}
        super().__init__(layer.in_channels, layer.out_channels, **geometry, device="meta")
        self.weight, self.bias = layer.weight, layer.bias
        per_output = self.in_channels * math.prod(self.stride)
        self._hop = math.ceil(math.sqrt(_FULL_VECTOR / per_output))  # outputs from tile to tile
        rows, columns = map(self._taps, self.kernel_size, self.stride)
        # Shaped (outputs, channels, tile row, kernel row, tile column, kernel column).
        taps = functional.pad(layer.weight, (0, 1, 0, 1))[:, :, rows][..., columns]
        weight = taps.permute(2, 4, 1, 0, 3, 5).flatten(0, 2)
        self.register_buffer("tile_weight", weight.contiguous(memory_format=torch.channels_last))
        self._plans: dict[tuple[int, int], tuple[list[int], Tensor]] = {}

    def _taps(self, size: int, stride: int) -> Tensor:
        """Along one axis, the tap that joins each place in a tile to each output that sees it.

        Where none does, it is `size`.
        """
        outputs = torch.arange(-((size - 1) // stride), self._hop, device=self.weight.device)
        taps = torch.arange(self._hop * stride, device=outputs.device)[:, None] - stride * outputs
        return taps.where((taps >= 0) & (taps < size), size)

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim != 4 or torch.is_autocast_enabled("cpu"):
            return super().forward(input)
        outputs = input.numel() * self.out_channels // (self.in_channels * math.prod(self.stride))
        if outputs <= _FEW_OUTPUTS and input.dtype == torch.float32:
            geometry = (self.kernel_size, self.bias, self.stride, self.padding)
            return torch.ops.aten.thnn_conv2d.default(input, self.weight, *geometry)
        return _with_transpose(input, super().forward, self._transpose)

    def _transpose(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        samples, channels, height, width = shape
        if (height, width) not in self._plans:
            self._plans[height, width] = self._plan(shape[2:], gradient.shape[2:])
        padding, places = self._plans[height, width]
        tiles = functional.conv2d(gradient, self.tile_weight, None, self._hop, padding)
        pixels = tiles.permute(0, 2, 3, 1).reshape(samples, -1, channels)
        if channels == 1:  # `index_select` is slow on single values in half precision.
            return pixels.squeeze(2).gather(1, places.expand(samples, -1)).view(shape)
        return pixels.index_select(1, places).unflatten(1, (height, width)).permute(0, 3, 1, 2)

    def _plan(self, inputs: torch.Size, outputs: torch.Size) -> tuple[list[int], Tensor]:
        """The gradient's padding, and where each pixel of the input lies among the tiles."""
        (pad_rows, _, rows), (pad_columns, across, columns) = (
            self._cover(axis, inputs[axis], outputs[axis]) for axis in (0, 1)
        )
        height, width = (self._hop * stride for stride in self.stride)
        tile = (rows // height)[:, None] * across + columns // width
        within = (rows % height)[:, None] * width + columns % width
        return [pad_rows, pad_columns], (tile * height * width + within).flatten()

    def _cover(self, axis: int, inputs: int, outputs: int) -> tuple[int, int, Tensor]:
        """The least padding whose tiles cover an axis, their number, and its places in them."""
        stride, reach = self.stride[axis], self.tile_weight.shape[2 + axis]
        for padding in count():
            start = int(self.padding[axis]) + stride * (padding + self._hop - reach)
            tiles = (outputs + 2 * padding - reach) // self._hop + 1
            if start >= 0 and start + inputs <= tiles * self._hop * stride:
                break
        return padding, tiles, torch.arange(start, start + inputs, device=self.weight.device)


class WideLinear(nn.Linear):
    """A linear layer through oneDNN. MKL, which PyTorch calls, leaves AVX-512 unused on AMD."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight, self.bias = layer.weight, layer.bias

    def forward(self, input: Tensor) -> Tensor:
        # In half precision PyTorch calls oneDNN itself.
        half = input.dtype != torch.float32 or torch.is_autocast_enabled("cpu")
        if half or input.numel() * self.out_features < _FEW_PRODUCTS:
            return super().forward(input)
        return _with_transpose(
            input,
            lambda rows: _linear(rows, self.weight, self.bias),
            lambda gradient, _: _linear(gradient, self.weight.t(), None),
        )


def _linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")


Transpose = Callable[[Tensor, torch.Size], Tensor]  # from a gradient and the input's shape


def _with_transpose(input: Tensor, affine: Callable[[Tensor], Tensor], back: Transpose) -> Tensor:
    # Function modes do not see `apply`, so an ordinary operation has to come first.
    input = input.positive()
    with torch._C.DisableTorchFunction():
        return _Affine.apply(input, affine, back)


class _Affine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, affine: Callable[[Tensor], Tensor], back: Transpose
    ) -> Tensor:
        ctx.back, ctx.shape = back, input.shape
        return affine(input).detach()  # A view made here could not be overwritten later.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(gradient, ctx.shape), None, None
