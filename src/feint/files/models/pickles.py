"""Saved Python objects: pickle, joblib, `torch.save` and skops."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from feint.errors import InputError
from feint.files.models.opened import Opened, described, need, reading, require_trust

BUILD = (
    "Write a function that builds the network, calls its load_state_dict(weights) and returns it, "
    "and pass file.py:function. In Python, pass the network itself."
)
RUNS_CODE = "which can run any code when it is loaded"


def weights_only(path: Path) -> InputError:
    return InputError(f"{path} holds weights only, not a model. {BUILD}")


def open_pickle(path: Path, trust: bool) -> Opened:
    require_trust(path, trust, f"is a pickle or joblib file, {RUNS_CODE}")
    import joblib

    with reading(path, "a pickle"):
        return _model_in(path, joblib.load, path)


def open_checkpoint(path: Path, trust: bool, *, is_early: bool) -> Opened:
    """`is_early` is for the format of PyTorch before 1.6, which is no zip archive."""
    if is_early and trust is not True:
        raise InputError(
            f"{path} is in a PyTorch format too old to load safely, and most such files hold "
            f"weights only. {BUILD} If it holds a whole model, and you trust where it came from, "
            "pass --trust, or trust=True in Python."
        )
    with reading(path, "a PyTorch checkpoint"):
        if trust is not True:
            # This reads the pickle's instructions, and runs none.
            if not torch.serialization.get_unsafe_globals_in_checkpoint(path):
                raise weights_only(path)
            require_trust(path, trust, f"is a pickle from torch.save, {RUNS_CODE}")
        with path.open("rb") as file:
            return _model_in(path, torch.load, file, map_location="cpu", weights_only=False)


def open_skops(path: Path, trust: bool) -> Opened:
    skops = need("skops.io", "skops")
    with reading(path, "a skops file"):
        types = skops.get_untrusted_types(file=path)
        if types:
            reason = "which could run code or crash the process"
            require_trust(
                path, trust, f"holds types that skops does not trust ({', '.join(types)}), {reason}"
            )
        return _model_in(path, skops.load, path, trusted=types)


def _model_in(path: Path, load: Any, *arguments: Any, **options: Any) -> Opened:
    try:
        content = load(*arguments, **options)
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"{path} refers to code that cannot be imported here ({error}). Install it, or write "
            "a function that imports it and loads the model, and pass file.py:function."
        ) from error
    if isinstance(content, Mapping):
        if any(callable(part) or hasattr(part, "predict") for part in content.values()):
            raise InputError(
                f"{path} holds a dictionary, with the keys {list(content)[:10]}. Write a function "
                "that returns the model in it, and pass file.py:function."
            )
        raise weights_only(path)
    if isinstance(content, torch.Tensor):
        raise weights_only(path)
    return described(content)
