"""Faster copies of a network, to search on. The judge never sees them."""

import copy
from collections import Counter
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights, fuse_linear_bn_weights

from feint.models.external import ExternalModule
from feint.models.kernels import faster_layer, has_hooks

_FOLDABLE = {
    nn.Linear: nn.BatchNorm1d,
    nn.Conv1d: nn.BatchNorm1d,
    nn.Conv2d: nn.BatchNorm2d,
    nn.Conv3d: nn.BatchNorm3d,
}
_KEEP_CHANNELS = (
    *(nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh, nn.Identity, nn.BatchNorm2d),
    *(nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d, nn.Dropout, nn.Dropout2d),
)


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


def flatten_channels_last(model: nn.Module) -> None:
    """Lets a linear layer read a convolution's output in the order in which it lies in memory."""
    for chain in model.modules():
        if type(chain) is not nn.Sequential:
            continue
        channels = 0
        for place, (layer, after) in enumerate(pairwise(chain)):
            if isinstance(layer, nn.Conv2d):
                channels = layer.out_channels
            elif channels and _flattens_into(layer, after):
                weight: Any = after.weight
                columns = weight.unflatten(1, (channels, -1)).transpose(1, 2).flatten(1)
                chain[place] = _FlattenChannelsLast()
                after.weight = nn.Parameter(columns, requires_grad=False)
            elif not isinstance(layer, _KEEP_CHANNELS):
                channels = 0


def _flattens_into(layer: nn.Module, after: nn.Module) -> bool:
    whole = type(layer) is nn.Flatten and (layer.start_dim, layer.end_dim) == (1, -1)
    return whole and type(after) is nn.Linear and not (has_hooks(layer) or has_hooks(after))


class _FlattenChannelsLast(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images.permute(0, 2, 3, 1).flatten(1)


def use_faster_kernels(model: nn.Module) -> None:
    """Comes last among the changes, since the new layers derive state from their weights."""
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if (faster := faster_layer(layer)) is not layer:
                setattr(parent, name, faster)
