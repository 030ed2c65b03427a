"""Which objects are models, and the adapter for each."""

import inspect
import os
import time
from collections.abc import Mapping
from typing import Any

from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from feint.core.arrays import Data, is_sparse, samples
from feint.core.call import Call
from feint.core.options import Options
from feint.errors import InputError
from feint.models.base import Model
from feint.models.caller import InputFormat, as_points
from feint.models.estimators import Estimator, UnpackedPipeline, is_estimator
from feint.models.external import External
from feint.models.first_call import ONE_INPUT
from feint.models.labels import Expected
from feint.models.network import Network
from feint.threats.norms import Linf
from feint.threats.space import Space, space_for
from feint.threats.tabular.space import TableSpace


def connect(
    model: Any,
    sample: Data,
    call: Call,
    *,
    labels: Expected = ((), False),
    options: Options | None = None,
) -> Model:
    """Asks a model of any kind about a batch, once, and gives its finished adapter.

    The adapter takes flattened points, as from `as_points`, and serves until the call ends.

    Args:
        sample: A tensor or array in the shape that the model takes. uint8 is divided by 255.
        labels: What a model that gives only labels is expected to give.
        options: This model's options, if they are not the call's.

    >>> import torch
    >>> with Call() as call:
    ...     model = connect(nn.Softmax(1), torch.tensor([[0.0, 2.0]]), call)
    >>> model.first_answer.logits, model.output_format.probabilities
    (tensor([[0., 2.]]), True)
    """
    model, sample = recognise(model), samples(sample)
    if isinstance(model, UnpackedPipeline) or is_sparse(sample):
        space = space_for(sample, Linf(domain=None), None)
        points = as_points(space.rows(space.x, slice(0, len(space))))
        return connect_in(model, space, points, call, labels=labels, options=options)
    inputs = InputFormat.of(sample)
    return Network(model, inputs, as_points(sample), call, options or call.options, labels)


def connect_in(
    model: Any,
    space: Space,
    points: Tensor,
    call: Call,
    *,
    labels: Expected = ((), False),
    options: Options | None = None,
) -> Model:
    """As `connect`, with some points of a space, which may be a table's."""
    model, options = recognise(model), options or call.options
    if isinstance(model, UnpackedPipeline):
        estimator = Estimator(model, space, options)
        if isinstance(model.whole, External):
            estimator.notes += model.whole.notes
        began = time.monotonic()
        estimator.first_answer = estimator.answer(points)
        estimator.first_answer_seconds = time.monotonic() - began
        return estimator
    if isinstance(model, nn.Module):
        _check_numbers(space)
    return Network(model, InputFormat.of_space(space), points, call, options, labels)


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
    if isinstance(model, ExportedProgram):
        model = model.module()
    if not isinstance(model, nn.Module) and is_estimator(model):
        parts = UnpackedPipeline(model)
        # An object that does not list its classes is a function that gives labels.
        return model.predict if parts.classes is None else parts
    if not (callable(model) or isinstance(model, UnpackedPipeline)):
        raise InputError(
            "model must be a torch.nn.Module, a fitted classifier with a predict method, or a "
            f"function from a batch to scores or labels, not a {type(model).__name__}."
        )
    if _needs_several_inputs(model):
        raise InputError(ONE_INPUT)
    return model


def _needs_several_inputs(model: Any) -> bool:
    if isinstance(model, nn.Module):
        # A hook or a module's own `__call__` may supply the others. Those of a graph only check.
        supplied = model._forward_pre_hooks or type(model).__call__ is not nn.Module.__call__
        if supplied and not isinstance(model, fx.GraphModule):
            return False
        model = getattr(model, "forward", None)
    try:
        parameters = inspect.signature(model, follow_wrapped=False).parameters.values()
    except (TypeError, ValueError):  # Built-in functions and TorchScript have no signature.
        return False
    named = [one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    return sum(one.default is one.empty for one in named) > 1


def _check_numbers(space: Space) -> None:
    if isinstance(space, TableSpace) and space.table.codes:
        name = space.table.columns[next(iter(space.table.codes))].name
        raise InputError(
            f"A PyTorch module takes numbers, and column {name!r} holds none.",
            cure="Encode it, with `feint.Columns.of(x, one_hot=...)` as the domain, or pass a "
            "function of the frame.",
        )
