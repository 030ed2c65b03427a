"""Finds out how a module or function wants to be called, by calling it.

The likeliest way is tried first, so an ordinary model is called once.
"""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from feint.errors import InputError
from feint.models.batching import is_out_of_memory
from feint.models.caller import Caller, first_weight
from feint.models.exported import fixed_batch
from feint.models.outputs import path_to_scores
from feint.models.watch import Watch

Modules = Iterable[nn.Module]

ONE_INPUT = (
    "The model takes several inputs, and Feint attacks models with one input. Pass a function of "
    "one batch that fixes the others, or that splits one tensor into them."
)

# PyTorch and NumPy tell these faults apart only in words.
_WRONG_TYPE = re.compile("dtype|scalar.?type|input type|same type", re.IGNORECASE)
_WRONG_SHAPE = re.compile("shape|size|dimension|channels|element|0-dim|1-?D", re.IGNORECASE)
_LACKS_INPUTS = re.compile(r"missing (\d+ required|value for argument)")


@dataclass(frozen=True)
class FirstCall:
    """A call that worked.

    Attributes:
        count: How many samples it was about. Fewer than were offered, if no more fit.
        output: Its scores or labels.
        watch: What was seen of it.
    """

    caller: Caller
    count: int
    output: Any
    watch: Watch


class _OneRow(Exception):
    """The model has answered a batch as if it were one sample."""


def first_call(likeliest: Caller, points: Tensor, modules: Modules, may_repeat: bool) -> FirstCall:
    """Tries other types, then other batches, for as long as the errors point to those.

    Args:
        modules: Those that the model holds or has called. It grows with each call.
        may_repeat: Whether a sample may be asked about again after an answer that was of no use.
    """
    errors: list[Exception] = []
    for batched in _batchings(likeliest, modules, errors):
        for caller in _typings(batched, modules, errors):
            try:
                first = _watched(caller, points[: caller.batch])
            except _OneRow as error:
                errors.append(error)
                if not may_repeat:
                    raise InputError(
                        "The model answers a batch as one sample.", cure="Pass `batch_size=1`."
                    ) from None
            except InputError:
                raise
            except Exception as error:  # A model may refuse its input in any way.
                if is_out_of_memory(error):
                    raise
                errors.append(error)
            else:
                if first.count == fixed_batch(modules):  # It may have fitted by luck.
                    return replace(first, caller=replace(first.caller, batch=first.count))
                return first
    raise _explained(errors, likeliest)


def _watched(caller: Caller, points: Tensor) -> FirstCall:
    count = len(points)
    try:
        batch = caller.feed(points)
        with Watch() as watch:
            output = caller.run(batch, count)
            caller = replace(caller, path=path_to_scores(output, caller.batch or count))
            output = caller.scores_in(output, count)
    except (RuntimeError, MemoryError) as error:
        if count == 1 or not is_out_of_memory(error):
            raise
        return _watched(caller, points[: count // 2])
    if count > 1 and _is_one_row(output, count):
        raise _OneRow
    return FirstCall(caller, count, output, watch)


def _is_one_row(output: Any, count: int) -> bool:
    """One number is no such row: it may as well be the batch's loss."""
    if not isinstance(output, Tensor | np.ndarray) or not output.ndim:
        return False
    may_be_a_column = output.ndim == 1 and len(output) == count
    return math.prod(output.shape[:-1]) == 1 and output.shape[-1] > 1 and not may_be_a_column


def _batchings(caller: Caller, modules: Modules, errors: list[Exception]) -> Iterator[Caller]:
    """The batch that it was exported with; any batch; a batch of one; a bare sample."""
    if known := fixed_batch(modules):
        yield replace(caller, batch=known)
    yield caller
    # A function shows its modules only by running them.
    if not known and (known := fixed_batch(modules)):
        yield replace(caller, batch=known)
    if any(map(_may_be_the_batch, errors)):
        yield replace(caller, batch=1)
        if not (caller.as_data and caller.inputs.present):
            yield replace(caller, batch=1, batch_axis=False)


def _may_be_the_batch(error: Exception) -> bool:
    return isinstance(error, _OneRow | AssertionError) or bool(_WRONG_SHAPE.search(str(error)))


def _typings(caller: Caller, modules: Modules, errors: list[Exception]) -> Iterator[Caller]:
    """The user's data; tensors; tensors like the weights that have run; integers; other floats."""
    yield caller
    if caller.as_data and not isinstance(errors[-1], _OneRow):
        yield (caller := replace(caller, dtype=caller.floats, as_data=False))
    weight = first_weight(modules)
    if weight is not None and (weight.device, weight.dtype) != (caller.device, caller.dtype):
        yield replace(caller, device=weight.device, dtype=weight.dtype)
        caller = replace(caller, device=weight.device)
    whole = [] if caller.inputs.dtype.is_floating_point else [caller.inputs.dtype, torch.int64]
    tried = (caller.dtype, None if weight is None else weight.dtype)
    for dtype in dict.fromkeys([*whole, torch.float32, torch.float64]):
        if dtype not in tried and _WRONG_TYPE.search(str(errors[-1])):
            yield replace(caller, dtype=dtype)


def _explained(errors: list[Exception], caller: Caller) -> Exception:
    """The first error, with its cure if the data is at fault."""
    error = errors[0]
    if _LACKS_INPUTS.search(str(error)):
        explained = InputError(f"{ONE_INPUT} It said: {error}")
    elif "'indices'" in str(error) and caller.inputs.dtype.is_floating_point:
        explained = InputError(
            f"The model looks its inputs up, and x holds floats: {error}.",
            cure="Give x as integers, and name their range with `domain=(low, high)`.",
        )
    elif _WRONG_SHAPE.search(str(error)) or _WRONG_TYPE.search(str(error)):
        explained = InputError(
            f"The model failed on samples shaped {caller.inputs.shape}: {error} Give x the shape "
            "that the model takes. For images that is often (samples, channels, height, width)."
        )
    elif isinstance(error, _OneRow):
        explained = InputError(
            f"The model answers a batch as one sample, and fails on one alone: {errors[-1]}"
        )
    else:
        return error
    explained.__cause__ = error
    return explained
