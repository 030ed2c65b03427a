"""Reads an object's whole state, in a form that is the same in every process.

A pickle is not: it holds addresses, the padding in arrays of records, and the order of sets.
"""

import hashlib
import random
import re
from collections.abc import Iterable, Mapping
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

Place = tuple[str, ...]  # the attributes and keys that lead to a part
State = dict[Place, str]  # what each part is, apart from the parts inside it
Parts = Iterable[tuple[Any, Any]]

_PLAIN = (type(None), bool, int, float, complex, str)
# Where a generator stands is chance, and says nothing about the model that draws from it.
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
# A search over parameters notes how long its fits took.
_TIMINGS = ("cv_results_", "refit_time_")
_METHODS = ("forward", "predict", "transform")


def digest(value: Any) -> str:
    return _hash(repr(sorted(state_of(value).items())).encode())


def state_of(root: Any) -> State:
    """Every part of an object. One that cannot be read is known by its type alone."""
    state: State = {}
    # The objects are held here, so that no address is used twice.
    seen: dict[int, tuple[Place, Any]] = {}
    waiting: list[tuple[Place, Any]] = [((), root)]
    while waiting:
        place, value = waiting.pop()
        if id(value) in seen:
            state[place] = f"the same as {seen[id(value)][0]}"
            continue
        if isinstance(value, dict | list) or hasattr(value, "__dict__"):
            seen[id(value)] = place, value
        try:
            own, parts = _taken_apart(value)
            named = sorted(((_text(name), part) for name, part in parts), key=lambda pair: pair[0])
        except Exception:  # Objects refuse to be pickled with errors of any kind.
            own, named = "unreadable", []
        state[place] = f"{type(value).__qualname__} of {len(named)}: {own}"
        waiting += [((*place, name), part) for name, part in named]
    return state


def lasting(before: State, after: State) -> State:
    """The state without what a call changed, such as a count of calls or a list of inputs."""
    changed = {place for place in after if before.get(place) != after[place]}
    return {
        place: own
        for place, own in after.items()
        if not any(place[:depth] in changed for depth in range(len(place) + 1))
    }


def _taken_apart(value: Any) -> tuple[str, Parts]:
    """What a value holds itself, and its parts by name."""
    if isinstance(value, _PLAIN):
        return _hash(repr(value).encode()), ()
    if isinstance(value, bytes | bytearray):
        return _hash(value), ()
    if isinstance(value, Tensor):
        return str(value.dtype), [("values", _as_bytes(value)), ("shape", tuple(value.shape))]
    if isinstance(value, np.ndarray | np.generic):
        return _array(np.asarray(value))
    if isinstance(value, set | frozenset):
        return "", enumerate(sorted(value, key=_text))
    if type(value) in (list, tuple):
        return "", enumerate(value)
    if type(value) is dict:
        return "", ((name, part) for name, part in value.items() if name not in _TIMINGS)
    if isinstance(value, _GENERATORS):
        return "", ()
    if isinstance(value, type):
        return value.__qualname__, ()
    if isinstance(value, MethodType):
        return "", enumerate([value.__func__, value.__self__])
    if isinstance(value, FunctionType):
        return "", enumerate([value.__code__, value.__defaults__, value.__kwdefaults__])
    if isinstance(value, CodeType):
        return "", enumerate([value.co_code, value.co_consts, value.co_names])
    if isinstance(value, nn.Module):
        return _module(value)
    return _reduced(value)


def _as_bytes(tensor: Tensor) -> np.ndarray:
    values = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    return values.cpu().contiguous().view(-1).view(torch.uint8).numpy()


def _array(values: np.ndarray) -> tuple[str, Parts]:
    if values.dtype.names:
        return "", [(name, values[name]) for name in values.dtype.names]
    if values.dtype.hasobject:
        return str(values.shape), enumerate(values.flat)
    content = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    return f"{values.dtype} {values.shape} {_hash(content.data)}", ()


def _module(module: nn.Module) -> tuple[str, Parts]:
    if (uncompiled := getattr(module, "_orig_mod", None)) is not None:  # from torch.compile
        return "", [("uncompiled", uncompiled)]
    # A Sequential runs its layers in this order.
    order = str(list(module._modules.keys()))
    if not isinstance(module, torch.jit.ScriptModule | fx.GraphModule):
        parts = {name: _without_ids(name, part) for name, part in vars(module).items()}
        parts.pop("training", None)
        return order, (parts | _code_of(module)).items()
    # A compiled graph is known by its code, and by the attributes that the code reads.
    code, constants = "", {}
    if isinstance(module, fx.GraphModule):
        code = module.code
    elif hasattr(module, "forward") and hasattr(module.forward, "code_with_constants"):
        code, listed = module.forward.code_with_constants
        constants = {"constants": dict(listed)}
    read = {name: getattr(module, name) for name in re.findall(r"self\.(\w+)", code)}
    held = [*module.named_parameters(), *module.named_buffers(), *module.named_children()]
    # TorchScript numbers its classes in the order in which a process meets them.
    code = re.sub(r"___torch_mangle_\d+\.", "", code)
    return order, (read | dict(held) | constants | {"the code": code}).items()


def _without_ids(name: str, part: Any) -> Any:
    """Hooks are listed under numbers that count all the hooks of a process."""
    return list(part.values()) if "_hooks" in name and isinstance(part, Mapping) else part


def _code_of(value: Any) -> dict[str, Any]:
    methods = {f"{name}()": getattr(type(value), name, None) for name in _METHODS}
    return {name: method for name, method in methods.items() if isinstance(method, FunctionType)}


def _reduced(value: Any) -> tuple[str, Parts]:
    """The parts that a pickle would hold."""
    reduced = value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return reduced, ()
    _, arguments, *rest = reduced
    state, iterators = rest[:1], rest[1:3]
    items = [list(iterator or ()) for iterator in iterators]
    parts = {"arguments": arguments, "state": state, "items": items}
    return "", (parts | _code_of(value)).items()


def _text(value: Any) -> str:
    return re.sub(r" at 0x\w+", "", repr(value))


def _hash(content: Any) -> str:
    return hashlib.sha256(content).hexdigest()
