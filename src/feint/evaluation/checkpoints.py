"""Keeps each finished block on disk, so that a run can go on after it was stopped."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from feint.core.arrays import like
from feint.core.findings import Finding
from feint.errors import InputError
from feint.evaluation.identity import Identity, checksum, digest
from feint.evaluation.worker import Worker
from feint.files.drafts import LOCK, locked, remove_all_drafts
from feint.files.store import archive, read_outcome, write_outcome
from feint.models.estimators import UnpackedPipeline
from feint.search.judge import Disagreement
from feint.search.result import Result

MARK = "run.feint-checkpoint"
_MARK_KIND, _BLOCK_KIND = "checkpoint", "checkpoint block"
_PRIVATE = 0o700  # Blocks hold input data.
_UNKEPT = Finding(
    "checkpoint_incomplete",
    "Not every finished block could be kept in the checkpoint ({cause}). No figure suffered.",
)


@contextmanager
def checkpoints(worker: Worker) -> Iterator["Checkpoints"]:
    """The run's checkpoint, which no other run can use meanwhile."""
    folder = Path(worker.options.checkpoint).expanduser()
    if folder.is_file() or (any(folder.glob("[!.]*")) and not (folder / MARK).exists()):
        raise InputError(f"{folder} is in use for something else. Move that, or name a new folder.")
    with locked(folder, _PRIVATE):
        remove_all_drafts(folder)
        yield Checkpoints(folder, worker)


def discard(folder: Path) -> None:
    """Deletes what a checkpoint wrote, and then the folder if that leaves it empty."""
    with locked(folder, _PRIVATE):
        remove_all_drafts(folder)
        # The mark goes last, so that a run that is killed here still knows the folder.
        blocks = [(path, _BLOCK_KIND) for path in folder.glob("block-*.feint")]
        for path, kind in [*blocks, (folder / MARK, _MARK_KIND)]:
            if not path.is_symlink() and archive.is_archive(path, kind):
                path.unlink()
    (folder / LOCK).unlink()
    with suppress(OSError):
        folder.rmdir()


class Checkpoints:
    """A folder with a file for each finished block, and one that says what run they belong to.

    Attributes:
        seconds: The time that earlier runs spent on the blocks read so far.
        findings: Why blocks could not be kept, if some could not.
    """

    def __init__(self, folder: Path, worker: Worker) -> None:
        self._folder, self._worker, self._identity = folder, worker, Identity(worker)
        self._run = digest(self._identity.facts)
        self._refuted = isinstance(worker.model, UnpackedPipeline) and worker.model.refuted
        self.seconds, self.findings = 0.0, list[Finding]()
        self._finished: set[int] = set()
        if (folder / MARK).exists():
            with archive.reading(folder / MARK) as (_, mark, _):
                changed = self._identity.difference(mark, mark.get("probe", 0))
            if changed:
                raise self._refusal(changed)
            self._take_up_blocks()

    def has(self, index: int) -> bool:
        return index in self._finished

    def put(self, index: int, result: Result) -> None:
        """Keeps a block if the disk allows. The run's figures do not depend on that."""
        try:
            if not (self._folder / MARK).exists():
                mark = self._identity.facts | {"probe": self._identity.probe}
                archive.write(self._folder / MARK, _MARK_KIND, mark, [])
            self._write(index, result, checksum(result.clean_scores), self._refuted)
        except OSError as error:
            self.findings = [_UNKEPT.format(cause=error.strerror or error)]

    def get(self, index: int) -> Result:
        result, x = self._read(index)[0], self._worker.space.x
        self.seconds += result.cost.seconds
        if isinstance(x, Tensor) and result.has_examples:
            examples = {name: like(x, getattr(result, name)) for name in ("adversarial", "attempt")}
            return replace(result, **examples)
        return result

    def _take_up_blocks(self) -> None:
        """Checks each stored block against the model. A block may be the only one that differs."""
        worker, wanted = self._worker, self._worker.options.examples
        with worker.at_work(time.monotonic()):
            for index in range(len(worker.space.spans)):
                if not self._path(index).exists():
                    continue
                stored, note = self._read(index)
                clean_checksum = note["checksum"]
                if not self._identity.answers_as_before(index, stored, clean_checksum):
                    raise self._refusal("model")
                if note["refuted"] and not self._refuted:
                    raise Disagreement("An earlier block failed its audit.")
                if stored.has_examples and not wanted:
                    self._write(index, stored, clean_checksum, note["refuted"])
                if (stored.has_examples or not wanted) and note["refuted"] == self._refuted:
                    self._finished.add(index)

    def _write(self, index: int, result: Result, clean_checksum: float, refuted: bool) -> None:
        if not self._worker.options.examples:
            result = result.without_examples()
        note = {"run": self._run, "index": index, "checksum": clean_checksum, "refuted": refuted}
        write_outcome(self._path(index), _BLOCK_KIND, result.annotated(checkpoint=note))

    def _read(self, index: int) -> tuple[Result, dict[str, Any]]:
        """A block, and what `_write` noted about it."""
        result = read_outcome(self._path(index), Result)
        note: dict[str, Any] = result.settings.pop("checkpoint", {})
        if (note.get("run"), note.get("index")) != (self._run, index):
            raise InputError(f"{self._path(index)} is no block of this run. Move it away.")
        return result, note

    def _path(self, index: int) -> Path:
        return self._folder / f"block-{index}.feint"

    def _refusal(self, changed: str) -> InputError:
        return InputError(
            f"{self._folder} holds an unfinished run with another {changed}. "
            "Repeat that run to finish it, or delete the folder to start afresh."
        )
