"""A smoothed backward pass. The forward pass, and so the logits, stay as they are."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from feint.models.watch import operation

_ACTIVATIONS = {
    *("relu", "relu6", "leaky_relu", "prelu", "elu", "celu", "selu", "threshold", "softplus"),
    *("gelu", "silu", "mish", "hardswish", "sigmoid", "hardsigmoid", "tanh", "hardtanh"),
    *("clamp", "clamp_min", "clamp_max", "clip"),
}


class WithSlope(torch.autograd.Function):
    """Runs an elementwise function forward, and multiplies by `slope` backward."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, function: Callable[[Tensor], Tensor], slope: Any) -> Tensor:
        ctx.slope = slope
        output = function(z)
        if output is z:
            ctx.mark_dirty(z)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * ctx.slope, None, None


class _OnActivations(TorchFunctionMode):
    """Hands each activation on the input's path to `activate`, however it is called."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = operation(func)
        if name not in _ACTIVATIONS or not args or not getattr(args[0], "requires_grad", False):
            return func(*args, **kwargs)
        return self.activate(name, args[0], lambda z: func(z, *args[1:], **kwargs))

    def activate(self, name: str, z: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        raise NotImplementedError


class RecordActivations(_OnActivations):
    """Keeps what goes into each activation, in order."""

    def __init__(self) -> None:
        super().__init__()
        self.inputs: list[Tensor] = []

    def activate(self, name: str, z: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        self.inputs.append(z.detach().clone())
        return function(z)


class SmoothActivations(_OnActivations):
    """Gives the k-th activation the slope that it has on average, `widths[k]` around its input.

    A unit that is off, but that the attack could turn on, then shows up in the gradient.
    """

    def __init__(self, widths: Sequence[float]) -> None:
        super().__init__()
        self._widths = iter(widths)

    def activate(self, name: str, z: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        width = next(self._widths, 0.0)
        if not width > 0:
            return function(z)
        with torch.no_grad():
            if name == "relu":
                # Softplus's slope. The floor keeps subnormal numbers, which are slow, away.
                slope = z.div(width).clamp_(min=-20).sigmoid_()
            else:
                slope = function(z + 2 * width).sub_(function(z - 2 * width)).div_(4 * width)
        return WithSlope.apply(z, function, slope)
