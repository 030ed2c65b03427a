"""Which objects are models."""

import os
from collections.abc import Mapping
from typing import Any

from feint.errors import InputError


def check_kind(model: Any) -> None:
    build = "Build the network, call its load_state_dict(weights), and pass the network."
    if isinstance(model, Mapping):
        raise InputError(f"model is a checkpoint that holds weights only, not a model. {build}")
    if isinstance(model, str | os.PathLike):
        raise InputError(
            f"model is a path, {os.fspath(model)!r}. Feint does not open checkpoints, since "
            f"loading one can run code, and most hold weights only. {build}"
        )
    if isinstance(model, type):
        raise InputError(f"model is the class {model.__name__}; pass a trained instance of it.")
    if not callable(model):
        raise InputError(
            "model must be a torch.nn.Module or a function from a batch to scores, such as an "
            f"estimator's predict_proba, not a {type(model).__name__}."
        )
