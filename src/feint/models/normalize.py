"""Normalisation inside the model, so that eps stays in the data's units."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from feint.core.arrays import as_tensor
from feint.core.images import channel_ends
from feint.errors import InputError


def normalized(model: Callable[[Tensor], Any], mean: Any, std: Any) -> nn.Module:
    """A model that computes `model((x - mean) / std)`.

    `mean` and `std` are numbers, one value per channel (first or last) or per feature, or
    arrays that broadcast against a sample.

    >>> normalized(nn.Identity(), mean=[1, 2], std=2)(torch.tensor([[3.0, 3.0]]))
    tensor([[1.0000, 0.5000]])
    """
    if not callable(model):
        raise InputError(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
    mean, std = (as_tensor(values).cpu().double() for values in (mean, std))
    if not (mean.isfinite().all() and std.isfinite().all() and (std > 0).all()):
        raise InputError("mean must be finite, and std finite and above 0.")
    return Normalized(model, mean, std)


class Normalized(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, model: Callable[[Tensor], Any], mean: Tensor, std: Tensor) -> None:
        super().__init__()
        self.model = model
        self.training = getattr(model, "training", False)
        like = next((p for p in self.parameters() if p.is_floating_point()), torch.empty(0))
        self.register_buffer("mean", mean.to(like))
        self.register_buffer("std", std.to(like))

    def forward(self, x: Tensor) -> Any:
        return self.model((x - _along_channels(self.mean, x)) / _along_channels(self.std, x))


def _along_channels(values: Tensor, x: Tensor) -> Tensor:
    values = values.to(x)
    if values.ndim != 1 or len(values) == 1:
        return values
    if ends := channel_ends(x.shape[1:], [len(values)]):
        return values.reshape(-1, *[1] * (x.ndim - 2)) if ends[0] == 1 else values
    raise InputError(
        f"{len(values)} means or deviations fit neither end of samples shaped {tuple(x.shape[1:])}."
    )
