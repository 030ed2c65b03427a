"""The container: a zip file of JSON and safetensors members. Nothing in it is ever run."""

import json
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from feint.core.memmaps import release
from feint.errors import InputError
from feint.files.drafts import replacing
from feint.files.store import values

VERSION = 4
_MEMBER = re.compile(r"format\.json|(run|blocks/\d+)\.(json|safetensors)")

Part = dict[str, Any]  # JSON values, with tensors, arrays and frames at any depth


def write(path: Path, kind: str, run: Part, blocks: Iterable[Part]) -> None:
    """Writes atomically: a reader sees the old file or the new one, whatever happens."""
    with replacing(path, is_archive) as file, zipfile.ZipFile(file, "w") as archive:
        header = {"format": "feint", "version": VERSION, "kind": kind}
        archive.writestr("format.json", json.dumps(header))
        _write_part(archive, "run", run)
        for index, block in enumerate(blocks):
            _write_part(archive, f"blocks/{index}", block)
            release()


def is_archive(path: Path, kind: str | None = None) -> bool:
    """Whether the file says that Feint wrote it, as that kind if one is given, and has no more."""
    try:
        with zipfile.ZipFile(path) as archive:
            header = json.loads(archive.read("format.json"))
            untouched = all(map(_MEMBER.fullmatch, archive.namelist()))
            return untouched and header["format"] == "feint" and kind in (None, header["kind"])
    except _DAMAGE:
        return False


@contextmanager
def reading(path: Path) -> Iterator[tuple[str, Part, Iterator[Part]]]:
    """The kind, the run and its blocks. A fault in what they hold becomes an `InputError`."""
    if not path.is_file():
        raise InputError(f"There is no file at {path}.")
    try:
        with zipfile.ZipFile(path) as archive:
            if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
                # Without compression, a file cannot take much more memory than disk.
                raise ValueError("its members are compressed")
            header = json.loads(archive.read("format.json"))
            if header["version"] > VERSION:
                raise InputError(
                    f"{path} is in format version {header['version']}, and this Feint reads up "
                    f"to version {VERSION}. Upgrade Feint."
                )
            count = sum(n.startswith("blocks/") and n.endswith(".json") for n in archive.namelist())
            blocks = (_read_part(archive, f"blocks/{index}") for index in range(count))
            run = _migrated(_read_part(archive, "run"), header["kind"], header["version"])
            yield header["kind"], run, blocks
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(
            f"{path} is not a run that Feint saved, or it is damaged ({error})."
        ) from error


_DAMAGE = (
    *(zipfile.BadZipFile, safetensors.SafetensorError, EOFError, OSError, RuntimeError),
    *(LookupError, ValueError, TypeError, UnboundLocalError),
)


def _migrated(run: Part, kind: str, version: int) -> Part:
    """The run as today's version has it."""
    if version < 4 and "findings" in run:
        run["finding_codes"] = ["uncoded"] * len(run["findings"])
    if version < 4 and kind in ("poisoned SVM", "teaching"):
        run["cost"] |= {"retrainings": run["cost"]["forwards"], "forwards": 0}
    return run


def _write_part(archive: zipfile.ZipFile, name: str, part: Part) -> None:
    tensors: dict[str, Tensor] = {}
    text = json.dumps(part, default=partial(values.encode, tensors=tensors))
    archive.writestr(f"{name}.json", text)
    archive.writestr(f"{name}.safetensors", safetensors.torch.save(tensors))


def _read_part(archive: zipfile.ZipFile, name: str) -> Part:
    tensors = safetensors.torch.load(archive.read(f"{name}.safetensors"))
    decode = partial(values.decode, tensors=tensors)
    return json.loads(archive.read(f"{name}.json"), object_hook=decode)
