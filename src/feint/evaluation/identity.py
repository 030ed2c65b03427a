"""Tells whether stored blocks are of this run: by its model's state, and by its answers."""

import hashlib
import math
import random
import re
import time
from collections.abc import Iterable, Mapping
from dataclasses import fields
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from feint import __version__
from feint.core.arrays import as_array
from feint.core.progress import Progress
from feint.evaluation.worker import Worker
from feint.models.estimators import UnpackedPipeline
from feint.models.outputs import RULED_OUT
from feint.search.judge import VERDICT_DRAWS
from feint.search.result import Result
from feint.search.search import Search
from feint.threats.balls import noise
from feint.threats.tabular.frames import is_frame
from feint.threats.tabular.space import TableSpace

Place = tuple[str, ...]  # the attributes and keys that lead to a part
State = dict[Place, str]  # what each part is, apart from the parts inside it
Parts = Iterable[tuple[Any, Any]]

_PLAIN = (type(None), bool, int, float, complex, str)
# Where a generator stands is chance, and says nothing about the model that draws from it.
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
# A search over parameters notes how long its fits took.
_TIMINGS = ("cv_results_", "refit_time_")
_METHODS = ("forward", "predict", "transform")
_PROBES = 256
_PROBE_VALUES = 2**20
# These change where and how visibly a run goes and what it keeps, and not its figures.
_FREE_OPTIONS = ("checkpoint", "ray", "progress", "trust", "examples")


def checksum(scores: Any) -> float:
    """A sum of scores under fixed random weights. Unlike a hash, it survives rounding."""
    values = _finite(scores)
    return float(values @ np.random.default_rng(0).standard_normal(len(values)))


class Identity:
    """What decides a run's results.

    Attributes:
        facts: A digest of each thing, under the name that a refusal gives it.
        probe: The checksum of what the model says between samples, where even two accurate models
            differ.
    """

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        # Asking twice shows what a call changes in the model, and whether its answers repeat.
        first, before = self._ask_between_samples()
        self._between, after = self._ask_between_samples()
        self.probe = checksum(self._between)
        self._repeats = self._agrees(checksum(first), self._between)
        self.facts = _facts(worker) | {"model": digest(sorted(_lasting(before, after).items()))}

    def difference(self, facts: dict[str, str], probe: float) -> str | None:
        """The first thing in which another run differs."""
        for name, own in self.facts.items():
            if facts.get(name) != own:
                return name
        if self._repeats and not self._agrees(probe, self._between):
            return "model"
        return None

    def answers_as_before(self, index: int, stored: Result, clean_checksum: float) -> bool:
        """Whether the model still says what a block holds. The worker must be at work."""
        worker = self._worker
        with worker.begin(index, Progress(1, False)) as search:
            judge, decided = search.judge, stored.status != "undecided"
            if self._repeats:
                width = None if "scores" in search.model.offers else 0
                same = self._agrees(clean_checksum, judge.clean_scores[:, :width])
                same &= all(_are(search, judge.clean_prediction, stored.clean_prediction))
            else:
                same = _as_often_right(search, judge.block.inputs, stored, stored.clean_correct)
            if not same or stored.adversarial is None:
                return same
            examples = self._rows(stored.adversarial).to(judge.block.inputs)
            if stored.settings["random_model"] or not self._repeats:
                return _as_often_right(search, examples, stored, stored.correct)
            scores, _, prediction = search.model.answer(judge.block.for_model(examples))
            # An example on the very boundary may fall either way in another batch.
            if stored.scores.size:
                return self._agrees(checksum(stored.scores), scores)
            return bool(_are(search, prediction, stored.prediction)[decided].all())

    def _ask_between_samples(self) -> tuple[np.ndarray, State]:
        worker = self._worker
        with (
            worker.at_work(time.monotonic()),
            worker.begin(0, Progress(1, False)) as search,
        ):
            count = min(_PROBES, max(2, _PROBE_VALUES // search.features))
            generator, device = search.generator, search.model.device
            rows, others = torch.randint(
                len(search.judge.open), (2, count), generator=generator, device=device
            )
            delta = search.towards(rows, others)
            points = search.domain.origin[rows] + delta * noise(delta, generator)
            scores = search.model.answer(search.judge.block.points(rows, points)).scores
            self._tolerance = 4 * max(1e-5, search.model.rounding)
            return as_array(scores), _model_state(worker.model)

    def _agrees(self, stored: float, scores: Any) -> bool:
        allowed = self._tolerance * math.hypot(*_finite(scores))
        return abs(checksum(scores) - stored) <= allowed

    def _rows(self, examples: Any) -> Tensor:
        space = self._worker.space
        if isinstance(space, TableSpace) and is_frame(examples):
            examples = space.table.encode(examples, "The checkpoint")
        return space.rows(examples, slice(0, examples.shape[0]))


def _facts(worker: Worker) -> dict[str, str]:
    space, options = worker.space, worker.options
    if is_frame(space.x):
        import pandas as pd

        kinds = [(name, repr(kind)) for name, kind in space.x.dtypes.items()]
        data = [kinds, pd.util.hash_pandas_object(space.x).to_numpy()]
    else:
        data = [digest(space.rows(space.x, span)) for span in space.spans]
    settings = [
        getattr(options, item.name) for item in fields(options) if item.name not in _FREE_OPTIONS
    ]
    return {
        "version of Feint": __version__,
        "data set": digest([type(space.x).__name__, space.shape, data, worker.labels.y]),
        "threat": digest(space.threat),
        "method or options": digest([worker.job.name, worker.job.settings, *settings]),
    }


def _model_state(model: Any) -> State:
    if isinstance(model, FunctionType):  # Its state may lie anywhere, so its answers must tell.
        return {}
    return _state_of(model.whole if isinstance(model, UnpackedPipeline) else model)


def _finite(scores: Any) -> np.ndarray:
    """Flat scores, without those that stand for a class that is ruled out."""
    values = as_array(scores).astype(float).reshape(-1)
    return np.where(np.abs(values) < RULED_OUT, values, 0)


def _are(search: Search, prediction: Tensor, labels: np.ndarray) -> np.ndarray:
    return search.classes()[as_array(prediction)] == labels


def _as_often_right(search: Search, rows: Tensor, stored: Result, before: np.ndarray) -> bool:
    """Whether a random model is right on each row as often as it was, within 6 standard errors."""
    inputs = search.judge.block.for_model(rows)
    draws = (search.model.answer(inputs).prediction for _ in range(VERDICT_DRAWS))
    now = np.mean([_are(search, prediction, stored.label) for prediction in draws], axis=0)
    pooled = (before + now) / 2
    allowed = 6 * np.sqrt(2 * pooled * (1 - pooled) / VERDICT_DRAWS)
    return bool((np.abs(now - before) <= allowed)[stored.status != "undecided"].all())


def digest(value: Any) -> str:
    """A hash of an object's whole state, which is the same in every process.

    A pickle is not: it holds addresses, the padding in arrays of records, and the order of sets.
    """
    return _hash(repr(sorted(_state_of(value).items())).encode())


def _state_of(root: Any) -> State:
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


def _lasting(before: State, after: State) -> State:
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
