"""Recognises the libraries' own classes by name, so that none has to be imported."""

from typing import Any


class Unmodelled(Exception):
    """Names the part of a model that Feint's own copy would not reproduce."""


def known_as(part: Any) -> str:
    """The class's name if it is a library's own. A subclass or a patch could do anything."""
    library = type(part).__module__.partition(".")[0]
    patched = {"predict", "predict_proba", "decision_function", "transform"} & set(
        getattr(part, "__dict__", ())
    )
    if library not in ("sklearn", "xgboost", "lightgbm", "feint") or patched:
        return ""
    return type(part).__name__
