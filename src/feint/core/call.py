"""The context that every public call runs in."""

import os
import platform
import sys
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import wraps
from importlib import import_module
from typing import ParamSpec, Self, TypeVar

import torch

from feint import __version__
from feint.core.eval_mode import EvalMode, seeded
from feint.core.findings import Finding
from feint.core.options import Options
from feint.core.progress import Progress
from feint.core.tf32 import ExactFloat32

P = ParamSpec("P")
T = TypeVar("T")

# A call changes what all threads share: the modes of modules, the global generators and PyTorch's
# flags. Two that overlapped would undo each other's changes.
_lock = threading.RLock()


class Call(ExitStack):
    """Sets the process up for one call, and leaves it as found, also after an exception.

    Inside, other threads' calls wait, gradients are off whatever the caller's grad mode, the global
    generators are seeded, float32 is exact, and compiled models run as written. Calls may nest.

    Args:
        seed: For the global generators, in place of the options' own.

    Attributes:
        eval_mode: Holds the user's modules in eval mode until the call ends.
        began: When the call got its turn, by `time.monotonic`.

    >>> with Call(Options(seed=3)) as call:
    ...     call.note(Finding("few_rows", "Only 2 rows."), Finding("few_rows", "Only 2 rows."))
    >>> call.findings
    ['Only 2 rows.']
    """

    def __init__(self, options: Options | None = None, *, seed: int | None = None) -> None:
        super().__init__()
        self.options = options or Options()
        self.eval_mode = EvalMode()
        self.findings: list[Finding] = []
        self._seed = self.options.seed if seed is None else seed
        self._float32 = ExactFloat32()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(_lock)
            self.began = time.monotonic()
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
            stack.enter_context(seeded(self._seed))
            stack.callback(self._float32.restore)
            self._float32.in_products()
            if "torch._dynamo" in sys.modules:  # Otherwise nothing is compiled.
                # Each batch size and function mode would be compiled anew, up to a hard limit.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(self.eval_mode)
            self.push(stack.pop_all())
        return self

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began

    def use(self, device: torch.device) -> None:
        """Makes a device's results exact and repeatable."""
        if device.type == "cuda":
            self._float32.in_cudnn()
            self.eval_mode.set(torch.backends.cudnn, "deterministic", True)

    def searching(self) -> AbstractContextManager[None]:
        """Allows TF32 where the caller's settings do, for passes that decide no verdict."""
        return nullcontext() if self.options.precision == "full" else self._float32.lifted()

    def progress(self, total: int) -> Progress:
        """A bar that ends with the call."""
        return self.enter_context(Progress(total, self.options.progress))

    def note(self, *findings: Finding) -> None:
        self.findings[:] = dict.fromkeys([*self.findings, *findings])


def versions(*libraries: str) -> dict[str, str]:
    """The versions that a result depends on, with those of more libraries by their import names."""
    found = {name: str(import_module(name).__version__) for name in ("torch", "numpy", *libraries)}
    return {"feint": __version__, "python": platform.python_version(), **found}


def synchronized(function: Callable[P, T]) -> Callable[P, T]:
    """Makes one turn of a function that runs several `Call`s, or prepares one."""

    @wraps(function)
    def locked(*args: P.args, **kwargs: P.kwargs) -> T:
        with _lock:
            return function(*args, **kwargs)

    return locked


def _renew_lock() -> None:
    """A forked child lacks the thread that would release its parent's lock."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
