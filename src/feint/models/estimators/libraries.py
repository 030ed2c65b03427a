"""Recognises the libraries' own classes by name, without importing any, and calls them."""

import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from feint.errors import InputError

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


def guarded(call: Callable[[Any], Any], data: Any) -> Any:
    """The call's value. If the model or a step refuses the data, the error names a cure."""
    with warnings.catch_warnings():
        # The user has seen these once, and a search makes thousands of calls.
        warnings.filterwarnings("ignore", ".*(feature names|unknown categories)")
        try:
            return call(data)
        except (ValueError, KeyError, TypeError) as error:
            cure = ""
            if "categor" in str(error) or "convert" in str(error):
                cure = (
                    " Leave such rows out of x, and say which categories can exist with "
                    "domain=feint.Columns.of(x, categorical=...)."
                )
            raise InputError(f"The model refused its input: {error}.{cure}") from error


def dense(features: Any) -> np.ndarray:
    if hasattr(features, "to_numpy"):
        return features.to_numpy(float, na_value=np.nan)
    return np.asarray(features.toarray() if sparse.issparse(features) else features, float)
