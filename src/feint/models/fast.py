"""Faster copies of a network, to search on. The judge never sees them."""

import copy
from collections import Counter
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_weights, fuse_linear_bn_weights

from feint.models.external import ExternalModule

_FOLDABLE = {
    nn.Linear: nn.BatchNorm1d,
    nn.Conv1d: nn.BatchNorm1d,
    nn.Conv2d: nn.BatchNorm2d,
    nn.Conv3d: nn.BatchNorm3d,
}


def half_dtype(device: torch.device) -> torch.dtype | None:
    """The 16-bit type that the hardware computes in natively. Emulated, it would be slower."""
    if device.type == "cuda":
        major = torch.cuda.get_device_capability(device)[0]
        return torch.bfloat16 if major >= 8 else torch.float16 if major == 7 else None
    if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported():
        return torch.bfloat16
    return None


def fastest_batch(device: torch.device, widest: int, weights: int) -> int:
    """The batch size for a model with that many values in its widest activation and its weights."""
    if device.type != "cpu":
        return min(max(2**27 // widest, 4), 16384)
    # Activations should stay in the cache, unless streaming the weights through costs more.
    values = min(max(1_600_000, weights // 2), 6_500_000)
    return min(max(values // widest, 4), 512)


def keep_freed_memory(device: torch.device) -> None:
    """Stops glibc from handing activations back after every pass, only to fault them in again.

    It does so for the rest of the process, once it has seen a block this large freed. Untouched,
    the block costs nothing.
    """
    if device.type == "cpu":
        torch.empty(31 * 2**20, dtype=torch.uint8, device=device)


def worth_copying(model: nn.Module) -> bool:
    return any(
        isinstance(layer, (nn.Conv2d, *_FOLDABLE.values()))
        or (isinstance(layer, ExternalModule) and layer.has_stand_in)
        for layer in model.modules()
    )


def frozen_copy(model: nn.Module) -> nn.Module:
    clone = copy.deepcopy(model)
    for parameter in clone.parameters():
        parameter.requires_grad_(False).grad = None
    for layer in clone.modules():
        if isinstance(layer, ExternalModule):
            layer.use_stand_in()
    return clone


def fold_batch_norms(model: nn.Module, batch: Tensor) -> None:
    """Merges each batch norm into the layer that feeds it.

    The pairs are found by watching one call, so the model need not be traceable. That
    cannot see whether a layer's output is used elsewhere too: check the result.
    """
    calls: Counter[nn.Module] = Counter()
    latest: list[tuple[nn.Module, Tensor]] = []
    feeder: dict[nn.Module, Any] = {}

    def note(layer: nn.Module, inputs: Any, output: Tensor) -> None:
        calls[layer] += 1
        if type(layer) in _FOLDABLE:
            # Batch norm acts on axis 1, and a linear layer on the last.
            latest[:] = (
                [(layer, output)] if type(layer) is not nn.Linear or output.ndim == 2 else []
            )
            return
        for source, made in latest:
            if inputs and made is inputs[0] and _FOLDABLE[type(source)] is type(layer):
                feeder[layer] = source

    kinds = {*_FOLDABLE, *_FOLDABLE.values()}
    hooks = [layer.register_forward_hook(note) for layer in model.modules() if type(layer) in kinds]
    model(batch)
    for hook in hooks:
        hook.remove()
    for parent in list(model.modules()):
        for name, norm in parent.named_children():
            source = feeder.get(norm)
            if source is not None and calls[norm] == calls[source] == 1 and _fold(source, norm):
                setattr(parent, name, nn.Identity())


def _fold(layer: Any, norm: Any) -> bool:
    if norm.running_mean is None or norm.weight is None:
        return False
    fuse = fuse_linear_bn_weights if isinstance(layer, nn.Linear) else fuse_conv_bn_weights
    statistics = (norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias)
    layer.weight, layer.bias = fuse(layer.weight, layer.bias, *statistics)
    layer.requires_grad_(False)
    return True


def use_channels_last(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            layer.weight.data = layer.weight.data.to(memory_format=torch.channels_last)


def activate_in_place(model: nn.Module) -> None:
    """Lets a ReLU overwrite the output of the layer before it, which nothing else needs."""
    for chain in model.modules():
        if type(chain) is nn.Sequential:
            steps = [(i, step) for i, step in enumerate(chain) if type(step) is not nn.Identity]
            for (_, before), (place, layer) in pairwise(steps):
                if type(before) in _FOLDABLE and type(layer) is nn.ReLU:
                    chain[place] = nn.ReLU(inplace=True)  # The old one may serve elsewhere too.


def speed_up_first_layers(model: nn.Module) -> None:
    for layer in model.modules():
        if (
            type(layer) is nn.Conv2d
            and layer.weight.is_cpu
            and layer.in_channels <= 4
            and (layer.groups, layer.padding_mode) == (1, "zeros")
            and not isinstance(layer.padding, str)
        ):
            layer.__class__ = _ThinConv2d


class _ThinConv2d(nn.Conv2d):
    """A convolution over few channels, such as an image's.

    The CPU's backward kernel runs its vectors along the input channels, so most of each stays
    empty. A matrix product and a fold give the same gradient up to five times faster.
    """

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim != 4:
            return super().forward(input)
        # Function modes do not see `apply`, so an ordinary operation has to come first.
        return _ThinConvolution.apply(input.contiguous(), self)


class _ThinConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, layer: nn.Conv2d) -> Tensor:
        ctx.layer, ctx.size = layer, images.shape[2:]
        return nn.Conv2d.forward(layer, images)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        layer = ctx.layer
        weights = layer.weight.flatten(1).t().contiguous().expand(len(gradient), -1, -1)
        patches = torch.bmm(weights, gradient.flatten(2))
        geometry = (layer.kernel_size, layer.dilation, layer.padding, layer.stride)
        return functional.fold(patches, ctx.size, *geometry), None
