"""Keeps each finished block on disk, so that a run can go on after it was stopped."""

import hashlib
import re
import time
from collections.abc import Iterable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from feint import __version__
from feint.errors import InputError
from feint.evaluation.worker import Worker
from feint.progress import Progress
from feint.result import Result
from feint.store import archive, read_result, write_result
from feint.threats.arrays import as_array, like
from feint.threats.balls import noise
from feint.threats.frames import is_frame

_PROBES = 256
_PROBE_VALUES = 2**20
# These change where and how visibly a run goes, and not its result.
_FREE_OPTIONS = ("checkpoint", "ray", "progress", "trust")


class Checkpoints:
    """A folder with a file for each finished block, and one that says what run they belong to.

    Attributes:
        seconds: The time that earlier runs spent on the blocks read so far.
    """

    def __init__(self, worker: Worker) -> None:
        self._folder, self._space = Path(worker.options.checkpoint).expanduser(), worker.space
        self.seconds, mark = 0.0, self._folder / "run.feint-checkpoint"
        identity = _identity(worker)
        if mark.exists():
            with archive.reading(mark) as (_, stored, _):
                self._compare(stored, identity)
        elif self._folder.exists() and (self._folder.is_file() or any(self._folder.glob("[!.]*"))):
            raise InputError(f"{self._folder} is in use for something else. Name a new folder.")
        else:
            self._folder.mkdir(parents=True, exist_ok=True)
            archive.write(mark, "checkpoint", identity, [])

    def has(self, index: int) -> bool:
        return self._path(index).exists()

    def put(self, index: int, result: Result) -> None:
        write_result(self._path(index), "attack", result)

    def get(self, index: int) -> Result:
        result, x = read_result(self._path(index))[1], self._space.x
        self.seconds += result.cost.seconds
        if isinstance(x, Tensor):
            examples = {name: like(x, getattr(result, name)) for name in ("adversarial", "attempt")}
            return replace(result, **examples)
        return result

    def _path(self, index: int) -> Path:
        return self._folder / f"block-{index}.feint"

    def _compare(self, stored: dict[str, Any], identity: dict[str, Any]) -> None:
        before, now = stored["answers"], identity["answers"]
        same_answers = before.shape == now.shape and np.allclose(
            before,
            now,
            rtol=0,
            atol=1e-5 * np.nan_to_num(np.abs(now), posinf=0).max(),
            equal_nan=True,
        )
        changed = [
            name for name in identity if name != "answers" and stored[name] != identity[name]
        ]
        if changed or not same_answers:
            raise InputError(
                f"{self._folder} holds an unfinished run with another {(changed or ['model'])[0]}. "
                "Repeat that run to finish it, or delete the folder to start afresh."
            )


def _identity(worker: Worker) -> dict[str, Any]:
    space, options, model = worker.space, worker.options, worker.model
    data: Iterable[Any]
    if is_frame(space.x):
        import pandas as pd

        data = [list(space.x.dtypes.items()), pd.util.hash_pandas_object(space.x).to_numpy()]
    else:
        data = (space.rows(space.x, span) for span in space.spans)
    settings = [
        getattr(options, item.name) for item in fields(options) if item.name not in _FREE_OPTIONS
    ]
    threat = vars(space.threat) | {
        "domain": getattr(space.threat.domain, "columns", space.threat.domain)
    }
    return {
        "version of Feint": __version__,
        "data set": _digest([type(space.x).__name__, space.shape, _digest(data), worker.labels.y]),
        "threat": _digest([space.threat.name, *threat.values()]),
        "method or options": _digest([worker.job.name, worker.job.settings, *settings]),
        "model": _digest(model.state_dict().values() if isinstance(model, nn.Module) else []),
        "answers": _answers(worker),
    }


def _answers(worker: Worker) -> np.ndarray:
    """What the model says between samples, where even two accurate models differ."""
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
        return as_array(search.model.answer(search.judge.block.points(rows, points)).scores)


def _digest(parts: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, tuple | list):
            part = _digest(part)
        if isinstance(part, Tensor) and part.is_quantized:
            part = part.dequantize()
        if isinstance(part, Tensor) and part.layout != torch.strided:
            part = part.to_dense()
        if isinstance(part, Tensor) or hasattr(part, "__array__"):
            values = as_array(part)
            digest.update(f"{part.dtype if hasattr(part, 'dtype') else ''} {values.shape}".encode())
            part = (
                values.tolist()
                if values.dtype == object
                else np.ascontiguousarray(values).tobytes()
            )
        # An object's address differs from one process to the next.
        digest.update(
            part if isinstance(part, bytes) else re.sub(r" at 0x\w+", "", repr(part)).encode()
        )
    return digest.hexdigest()
