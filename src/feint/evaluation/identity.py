"""Tells whether stored blocks are of this run: by its model's state, and by its answers."""

import math
import time
from dataclasses import fields
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint import __version__
from feint.core.arrays import as_array
from feint.core.progress import Progress
from feint.evaluation.state import State, digest, lasting, state_of
from feint.evaluation.worker import Worker
from feint.files.store import archive
from feint.models.estimators import UnpackedPipeline
from feint.search.judge import VERDICT_DRAWS
from feint.search.result import Result
from feint.search.search import Search
from feint.threats.balls import noise
from feint.threats.tabular.frames import is_frame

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
        self.facts = _facts(worker) | {"model": digest(sorted(lasting(before, after).items()))}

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
        with worker.begin(index, worker.block(index), Progress(1, False)) as search:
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
            worker.begin(0, worker.block(0), Progress(1, False)) as search,
        ):
            count = min(_PROBES, max(2, _PROBE_VALUES // search.attempt.shape[1]))
            generator, device = search.generator, search.attempt.device
            rows, others = torch.randint(
                len(search.attempt), (2, count), generator=generator, device=device
            )
            delta = search.towards(rows, others)
            points = search.domain.origin[rows] + delta * noise(delta, generator)
            scores = search.model.answer(search.judge.block.points(rows, points)).scores
            self._tolerance = 4 * max(1e-5, search.model.rounding)
            return as_array(scores), _state(worker.model)

    def _agrees(self, stored: float, scores: Any) -> bool:
        allowed = self._tolerance * math.hypot(*_finite(scores))
        return abs(checksum(scores) - stored) <= allowed

    def _rows(self, examples: Any) -> Tensor:
        space = self._worker.space
        if space.table is not None and is_frame(examples):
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
        "version of Feint": f"{__version__}, format {archive.VERSION}",
        "data set": digest([type(space.x).__name__, space.shape, data, worker.labels.y]),
        "threat": digest(space.threat),
        "method or options": digest([worker.job.name, worker.job.settings, *settings]),
    }


def _state(model: Any) -> State:
    if isinstance(model, FunctionType):  # Its state may lie anywhere, so its answers must tell.
        return {}
    return state_of(model.whole if isinstance(model, UnpackedPipeline) else model)


def _finite(scores: Any) -> np.ndarray:
    """Flat scores, without those that stand for a class that is ruled out."""
    values = as_array(scores).astype(float).reshape(-1)
    return np.where(np.abs(values) < 1e29, values, 0)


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
