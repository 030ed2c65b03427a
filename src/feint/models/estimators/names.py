"""Recognises the libraries' own classes by name, so that none has to be imported."""

import inspect
import sys
from typing import Any

_LIBRARIES = ("sklearn", "xgboost", "lightgbm", "feint")


class Unsupported(Exception):
    """Names the part of a model that Feint's own copy would not reproduce."""


def library_of(part: Any) -> str:
    return type(part).__module__.partition(".")[0]


def known_as(part: Any) -> str:
    """The class's name if it is a library's own. A subclass or a patch could do anything."""
    kind = type(part)
    if library_of(part) not in _LIBRARIES:
        return ""
    if getattr(sys.modules.get(kind.__module__), kind.__name__, None) is not kind:
        return ""
    for name, value in getattr(part, "__dict__", {}).items():
        if callable(value) and inspect.getattr_static(kind, name, None) is not None:
            return ""
    return kind.__name__
