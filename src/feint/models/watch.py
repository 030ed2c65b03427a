"""Watches one call of a model, without changing it."""

from collections.abc import Callable
from functools import cache
from types import EllipsisType
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

_SQUASHING = {"softmax", "log_softmax", "sigmoid", "tanh"}
_LINEAR = {"linear", "matmul", "addmm", "mm", "mv", "conv1d", "conv2d"}
_ORDER_KEEPING = {
    *("log", "exp", "to", "float", "double", "cpu", "detach", "numpy", "clone", "contiguous"),
    *("view", "reshape", "flatten", "squeeze", "unsqueeze"),
}


def operation(func: Callable[..., Any]) -> str:
    """One name for an operation, whether called as a function, a method or in place."""
    return _plain_name(getattr(func, "__name__", ""))


@cache
def _plain_name(name: str) -> str:
    name = name.partition(".")[0]
    return name.strip("_").removeprefix("special_").replace("expit", "sigmoid")


class Watch(TorchFunctionMode):
    """Notes the model's widest activation and its last step.

    A final softmax or sigmoid rounds to exactly 0 and 1, and no logarithm brings the logits
    back. So they are picked up on their way in.
    """

    def __init__(self) -> None:
        super().__init__()
        self.widest = 0
        self._last_output: Any = None
        self._last_step: tuple[str | None, Tensor | None] = (None, None)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = operation(func)
        first: Any = args[0] if args else None
        squashes = name in _SQUASHING and _is_flat(first) and not _over_batch(args, kwargs or {})
        # The copy guards against a squashing step that works in place.
        source = first.clone() if squashes else None
        output = func(*args, **(kwargs or {}))
        if source is not None or name in _LINEAR:
            self._last_output = output
            self._last_step = ("linear" if source is None else name, source)
        elif first is self._last_output and name in _ORDER_KEEPING:
            self._last_output = output
        elif first is self._last_output and name == "getitem" and self._keeps_meaning(args, output):
            step, source = self._last_step
            self._last_output = output
            self._last_step = (
                step,
                None if source is None else source.reshape(first.shape)[args[1]],
            )
        elif output is self._last_output:
            self._last_output = None
        if name in _LINEAR and isinstance(output, Tensor):
            self.widest = max(self.widest, output.numel())
        return output

    def _keeps_meaning(self, args: Any, output: Tensor) -> bool:
        """Whether indexing keeps the classes in order, and drops none that share a softmax."""
        index = args[1] if isinstance(args[1], tuple) else (args[1],)
        if not all(isinstance(part, int | slice | EllipsisType | None) for part in index):
            return False
        by_row = self._last_step[0] in ("softmax", "log_softmax")
        return not by_row or output.shape[1:] == args[0].shape[1:] or _same_size(output, args[0])

    @property
    def last_layer(self) -> str | None:
        """The last linear or squashing step, whatever came after it."""
        return self._last_step[0]

    def ending(self, output: Any) -> tuple[str | None, Tensor | None]:
        """The step that made `output`, and what went into it if it squashes."""
        return self._last_step if output is self._last_output else (None, None)


class ScriptWatch(TorchDispatchMode):
    """Notes the last linear or squashing step inside TorchScript, where `Watch` sees nothing."""

    last_layer: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation(func) in _SQUASHING | _LINEAR | {"convolution"}:
            self.last_layer = operation(func)
        return func(*args, **(kwargs or {}))


def _over_batch(args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a softmax with these arguments runs over the samples."""
    axis = args[1] if len(args) > 1 else kwargs.get("dim")
    return args[0].ndim > 1 and axis in (0, -args[0].ndim)


def _same_size(a: Tensor, b: Tensor) -> bool:
    return a.numel() == b.numel()


def _is_flat(value: Any) -> bool:
    return isinstance(value, Tensor) and sum(size > 1 for size in value.shape[1:]) <= 1
