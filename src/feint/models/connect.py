"""Which objects are models, and the adapter for each."""

import os
from collections.abc import Mapping
from typing import Any

from torch import nn

from feint.core.eval_mode import EvalMode
from feint.core.options import Options
from feint.errors import InputError
from feint.models.base import Model
from feint.models.estimators import Estimator, UnpackedPipeline, is_estimator
from feint.models.network import Network
from feint.threats.space import Space


def recognise(model: Any) -> Any:
    """A module or function as it is, or an estimator taken apart."""
    if isinstance(model, Mapping):
        raise InputError(
            "model is a checkpoint that holds weights only, not a model. Build the network, call "
            "its load_state_dict(weights), and pass the network."
        )
    if isinstance(model, str | os.PathLike):
        raise InputError(f"model is a path. Pass feint.load_model({os.fspath(model)!r}) here.")
    if isinstance(model, type):
        raise InputError(f"model is the class {model.__name__}; pass a trained instance of it.")
    if not isinstance(model, nn.Module) and is_estimator(model):
        parts = UnpackedPipeline(model)
        # An object that does not list its classes is a function that gives labels.
        return model.predict if parts.classes is None else parts
    if not (callable(model) or isinstance(model, UnpackedPipeline)):
        raise InputError(
            "model must be a torch.nn.Module, a fitted classifier with a predict method, or a "
            f"function from a batch to scores or labels, not a {type(model).__name__}."
        )
    return model


def adapt(model: Any, space: Space, loan: EvalMode, options: Options) -> Model:
    model = recognise(model)
    if isinstance(model, UnpackedPipeline):
        estimator = Estimator(model, space, options)
        estimator.notes += getattr(model.whole, "feint_notes", ())
        return estimator
    return Network(model, space, loan, options)
