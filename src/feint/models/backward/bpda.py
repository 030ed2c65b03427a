"""Straight-through gradients (BPDA; Athalye, Carlini and Wagner, 2018), placed automatically."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from feint.models.backward.smoothing import WithSlope, saves_through_hooks
from feint.models.watch import operation

_STAIRS = {"round", "floor", "ceil", "trunc", "fix", "sign", "sgn", "floordiv", "floor_divide"}
_EXPORTS = {"numpy", "array", "tolist"}
_SINGULAR = {"sqrt", "rsqrt", "pow", "log", "norm", "linalg_norm", "linalg_vector_norm", "std"}


class BPDA(TorchFunctionMode):
    """Carries the gradient across whatever cuts it, as if that step were the identity.

    A cut is any step whose input has a gradient and whose output has none: `detach`, a cast
    to integers, a comparison, a trip through NumPy. The next tensor of the same size that
    turns up without a gradient is taken to be its result. Rounding is passed straight
    through, `no_grad` is overruled, and NaN from a root at 0 is kept from spreading.
    """

    def __init__(self) -> None:
        super().__init__()
        self._input: Tensor | None = None
        self._cuts: dict[int, Tensor] = {}
        # Keyed by id. Each entry holds its tensor too, so that the id stays unique.
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not torch.is_grad_enabled() and torch._C._current_graph_task_id() >= 0:
            # The backward pass. A reentrant checkpoint may now run its block, as a new graph.
            self._input, self._cuts, self._stand_ins = None, {}, {}
            return func(*args, **kwargs)
        name = operation(func)
        with torch.inference_mode(False), torch.enable_grad(), _outside_checkpoints():
            # What is written in place must stay the tensor that its owner holds.
            owned = bool(args) and _in_place(func) and id(args[0]) not in self._stand_ins
            args = [*args[:owned], *map(self.rejoin, args[owned:])]
            live = next((argument for argument in args if _is_live(argument)), None)
            if live is None:
                output = func(*args, **kwargs)
            else:
                self._input = live if self._input is None else self._input
                output = self._cross(name, func, live, args, kwargs)
        if _is_fresh(name) and isinstance(output, Tensor):
            self._stand_ins[id(output)] = (output, output)
        return output

    def _cross(
        self, name: str, func: Callable[..., Any], live: Tensor, args: Any, kwargs: Any
    ) -> Any:
        if name in _EXPORTS:
            self._cut(live)
            return func(live.detach().clone(), *args[1:], **kwargs)
        if live is args[0] and (name in _STAIRS or kwargs.get("rounding_mode")):
            return WithSlope.apply(live, lambda z: func(z, *args[1:], **kwargs), _identity)
        if name in _SINGULAR and live is args[0] and not _in_place(func):
            args[0] = live.view_as(live)
            args[0].register_hook(lambda gradient: gradient.nan_to_num(0, 0, 0))
        output = func(*args, **kwargs)
        if isinstance(output, Tensor) and not output.requires_grad and not _is_fresh(name):
            self._cut(live)
        return output

    def _cut(self, live: Tensor) -> None:
        assert self._input is not None
        # A step that works sample by sample is bridged from the input, once it is stacked again.
        self._cuts.setdefault(self._input.numel(), self._input)
        if live.shape[:1] == self._input.shape[:1] or live.numel() == self._input.numel():
            self._cuts[live.numel()] = live

    def rejoin(self, value: Any) -> Any:
        """The value, with a gradient again if it came out of a cut."""
        if type(value) in (list, tuple):
            return type(value)(map(self.rejoin, value))
        if id(value) in self._stand_ins:
            return self._stand_ins[id(value)][1]
        if type(value) is not Tensor or value.requires_grad or not value.is_floating_point():
            return value
        cut = self._cuts.pop(value.numel(), None)
        if cut is None:
            return value
        cut = cut.reshape(value.shape).to(value)
        falls = ((cut - cut.mean()) * (value - value.mean())).sum() < 0
        stand_in = value + (cut - cut.detach()) * torch.where(falls, -1, 1)
        self._stand_ins[id(value)] = (value, stand_in)
        return stand_in


def _identity(tensor: Tensor) -> Tensor:
    return tensor


def _outside_checkpoints() -> AbstractContextManager[Any]:
    """Keeps what autograd saves, since a checkpoint's second run would bridge nothing."""
    if not saves_through_hooks():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, _identity)


def _is_live(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and not isinstance(value, nn.Parameter)


def _in_place(func: Callable[..., Any]) -> bool:
    name = getattr(func, "__name__", "")
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def _is_fresh(name: str) -> bool:
    """Whether an operation makes values that do not depend on the input."""
    return name.endswith("_like") or name.startswith(("new_", "rand", "normal", "zeros", "ones"))
