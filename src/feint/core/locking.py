"""Lets calls from several threads take turns.

A call changes what all threads share: the modes of modules, the global generators and cuDNN's
flags. Two that overlapped would undo each other's changes.
"""

import os
import threading
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_lock = threading.RLock()


def synchronized(call: Callable[P, T]) -> Callable[P, T]:
    """The call, run under a process-wide lock. Its clock starts once it has the lock."""

    @wraps(call)
    def locked(*args: P.args, **kwargs: P.kwargs) -> T:
        with _lock:
            return call(*args, **kwargs)

    return locked


def _renew() -> None:
    """A forked child lacks the thread that would release its parent's lock."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew)
