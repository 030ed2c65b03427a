"""A smoothed backward pass. The forward pass, and so the logits, stay as they are."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import repeat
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


class OnActivations(TorchFunctionMode):
    """Hands each activation on the input's path to `activate`, however it is called.

    Attributes:
        acted: Whether a gradient has come back through an activation that this mode changed.
    """

    acted = False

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

    def conclude(self, logits: Tensor) -> None:
        """Sees the finished forward pass, before the backward pass begins."""


class RecordActivations(OnActivations):
    """Keeps what goes into each activation, in order."""

    def __init__(self) -> None:
        super().__init__()
        self.inputs: list[Tensor] = []

    def activate(self, name: str, z: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        self.inputs.append(z.detach().clone())
        return function(z)

    def revisit_relu(self, z: Tensor, node: Node) -> None:
        self.inputs.append(z)


class SmoothActivations(OnActivations):
    """Gives the k-th activation the slope that it has on average, `widths[k]` around its input.

    A unit that is off, but that the attack could turn on, then shows up in the gradient.
    """

    def __init__(self, widths: Iterable[float]) -> None:
        super().__init__()
        self._widths = iter(widths)

    def width(self, z: Tensor) -> Tensor | float | None:
        """The next activation's width, or `None` to leave it as it is."""
        return width if (width := next(self._widths, 0.0)) > 0 else None

    def activate(self, name: str, z: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        if (width := self.width(z.detach())) is None:
            return function(z)
        with torch.no_grad():
            if name == "relu":
                slope = _softplus_slope(z, width)
            else:
                slope = function(z + 2 * width).sub_(function(z - 2 * width)).div_(4 * width)
        return WithSlope.apply(z, function, slope)

    def revisit_relu(self, z: Tensor, node: Node) -> None:
        if (width := self.width(z)) is not None:
            slope = _softplus_slope(z, width)
            node.register_hook(lambda _, incoming: (incoming[0] * slope,))


class SmoothEverywhere(SmoothActivations):
    """One width for all activations. It notes whether the gradient came through any."""

    def __init__(self, width: float) -> None:
        super().__init__(repeat(width))

    def activate(self, name: str, z: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        output = super().activate(name, z, function)
        if output.requires_grad:
            # Once a view is overwritten, the model may go on with its base instead.
            (output if output._base is None else output._base).register_hook(self._note)
        return output

    def revisit_relu(self, z: Tensor, node: Node) -> None:
        super().revisit_relu(z, node)
        node.register_prehook(self._note)

    def _note(self, _: Any) -> None:
        self.acted = True


class SmoothInProportion(SmoothActivations):
    """Takes each width as a share of the spread of the sample's values in that layer."""

    def width(self, z: Tensor) -> Tensor | None:
        share, axes = super().width(z), tuple(range(1, z.ndim))
        if share is None or (count := math.prod(z.shape[1:])) < 2:
            return None
        # Two plain sums take a fraction of the time of `std`.
        wide = torch.promote_types(z.dtype, torch.float32)
        square = torch.linalg.vector_norm(z, 2, axes, keepdim=True, dtype=wide).square_() / count
        variance = (square - z.mean(axes, True, dtype=wide).square_()).maximum(square / 100)
        return (share * variance.sqrt_()).to(z.dtype).clamp_(min=torch.finfo(z.dtype).tiny)


def _softplus_slope(z: Tensor, width: Tensor | float) -> Tensor:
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
    if not isinstance(mode, OnActivations):
        with mode:
            yield
        return
    # Optimised graphs fuse their backward nodes.
    with torch.jit.optimized_execution(False), _Relus() as relus:
        yield
    for z, output in relus.calls:
        if output.grad_fn is not None and output.grad_fn.name().startswith("Relu"):
            mode.revisit_relu(z, output.grad_fn)
