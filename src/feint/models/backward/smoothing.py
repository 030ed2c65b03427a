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
# A ReLU's smoothed slope stops falling this many widths from 0, since subnormal numbers are slow.
_REACH = 20

Width = Tensor | float
Elementwise = Callable[[Tensor], Tensor]


def saves_through_hooks() -> bool:
    """Whether hooks take what autograd saves, as they do inside a non-reentrant checkpoint.

    A checkpoint runs its block again during the backward pass, outside any mode, and insists
    that both runs save the same tensors.
    """
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


class WithSlope(torch.autograd.Function):
    """Runs an elementwise function forward, and `backward` on the gradient."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, function: Elementwise, backward: Elementwise) -> Tensor:
        ctx.sloped = backward
        output = function(z)
        if output is z:
            ctx.mark_dirty(z)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.sloped(gradient), None, None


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
        if name not in _ACTIVATIONS or not args or not _is_tracked(args[0]):
            return func(*args, **kwargs)
        return self.activate(name, args[0], lambda z: func(z, *args[1:], **kwargs))

    def activate(self, name: str, z: Tensor, function: Elementwise) -> Tensor:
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

    def activate(self, name: str, z: Tensor, function: Elementwise) -> Tensor:
        self.inputs.append(z.detach().clone())
        return function(z)

    def revisit_relu(self, z: Tensor, node: Node) -> None:
        self.inputs.append(z)


class SmoothActivations(OnActivations):
    """Gives the k-th activation the slope that it has on average, `widths[k]` around its input.

    A unit that is off, but that the attack could turn on, then shows up in the gradient.

    A width of 0.0 leaves its activation alone. A width that is a tensor must be positive: its
    value is never read, since that would wait for the device.
    """

    def __init__(self, widths: Iterable[Width]) -> None:
        super().__init__()
        self._widths = iter(widths)

    def width(self, z: Tensor) -> Width | None:
        """The next activation's width, or `None` to leave it as it is."""
        width = next(self._widths, 0.0)
        return width if isinstance(width, Tensor) or width > 0 else None

    def activate(self, name: str, z: Tensor, function: Elementwise) -> Tensor:
        values = z.detach()
        if (width := self.width(values)) is None:
            return function(z)
        if name == "relu":
            backward = _softplus_backward(values, width)
        else:
            backward = _secant_backward(values, width, function)
        if saves_through_hooks():
            function(z.clone())  # Only to save what the activation ordinarily does.
        return WithSlope.apply(z, function, backward)

    def revisit_relu(self, z: Tensor, node: Node) -> None:
        if (width := self.width(z)) is not None:
            backward = _softplus_backward(z, width)
            node.register_hook(lambda _, incoming: (backward(incoming[0]),))


class SmoothEverywhere(SmoothActivations):
    """One width for all activations. It notes whether the gradient came through any."""

    def __init__(self, width: Width) -> None:
        super().__init__(repeat(width))

    def activate(self, name: str, z: Tensor, function: Elementwise) -> Tensor:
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


def _is_tracked(value: Any) -> bool:
    # A reentrant checkpoint first runs its block under `no_grad`.
    return getattr(value, "requires_grad", False) and torch.is_grad_enabled()


def _softplus_backward(z: Tensor, width: Width) -> Elementwise:
    """Multiplies by sigmoid(z / width), in one kernel. `z` may be overwritten in the meantime."""
    if isinstance(width, Tensor) or not 1e-30 < width < 1e3:  # Its multiples must fit z's type.
        kept, beta = z.div(width).clamp_(min=-_REACH), 1.0
    else:
        kept, beta = z.clamp(min=-_REACH * width), 1 / width

    def backward(gradient: Tensor) -> Tensor:
        # The kernel is vectorised only if both are laid out alike, which a flattening undoes.
        if gradient.is_cpu and gradient.stride() != kept.stride():
            gradient = torch.empty_like(kept).copy_(gradient)
        return torch.ops.aten.softplus_backward.default(gradient, kept, beta, _REACH)

    return backward


@torch.no_grad()
def _secant_backward(z: Tensor, width: Width, function: Elementwise) -> Elementwise:
    """Multiplies by the slope of the line through `function` at two widths on either side."""
    step = 2 * width
    return function(z + step).sub_(function(z - step)).div_(2 * step).mul


class _Relus(TorchDispatchMode):
    """Collects each ReLU's input and output, from below autograd."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():  # BPDA would turn autograd back on down here.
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
