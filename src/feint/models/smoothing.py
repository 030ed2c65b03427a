"""A smoothed backward pass. The forward pass, and so the logits, stay as they are."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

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

    def revisit_relu(self, z: Tensor, node: Node) -> None:
        """The same for a ReLU that has already run, given its input and its backward node."""
        raise NotImplementedError


class RecordActivations(_OnActivations):
    """Keeps what goes into each activation, in order."""

    def __init__(self) -> None:
        super().__init__()
        self.inputs: list[Tensor] = []

    def activate(self, name: str, z: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        self.inputs.append(z.detach().clone())
        return function(z)

    def revisit_relu(self, z: Tensor, node: Node) -> None:
        self.inputs.append(z)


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
                slope = _softplus_slope(z, width)
            else:
                slope = function(z + 2 * width).sub_(function(z - 2 * width)).div_(4 * width)
        return WithSlope.apply(z, function, slope)

    def revisit_relu(self, z: Tensor, node: Node) -> None:
        if (width := next(self._widths, 0.0)) > 0:
            slope = _softplus_slope(z, width)
            node.register_hook(lambda _, incoming: (incoming[0] * slope,))


def _softplus_slope(z: Tensor, width: float) -> Tensor:
    # The floor keeps subnormal numbers, which are slow, away.
    return z.div(width).clamp_(min=-20).sigmoid_()


class _Relus(TorchDispatchMode):
    """Collects each ReLU's input and output, from below autograd."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation(func) != "relu":
            return func(*args, **(kwargs or {}))
        self.calls.append((args[0].clone(), func(*args)))
        return self.calls[-1][1]


@contextmanager
def for_scripts(mode: TorchFunctionMode) -> Iterator[None]:
    """Enters a mode around TorchScript, whose operations function modes do not see."""
    if not isinstance(mode, _OnActivations):
        with mode:
            yield
        return
    # Optimised graphs fuse their backward nodes.
    with torch.jit.optimized_execution(False), _Relus() as relus:
        yield
    for z, output in relus.calls:
        if output.grad_fn is not None and output.grad_fn.name().startswith("Relu"):
            mode.revisit_relu(z, output.grad_fn)
