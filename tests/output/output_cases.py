"""A command, and a way to watch what it does to a folder."""

import os
import shutil
from pathlib import Path

import pytest

CALL = "attack models.py:linear data.npz --no-labels --eps 0.1 --method fgsm --out out"


def contents(folder):
    paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def moments(run, command):
    """The command's outcome, and a copy of `out` from before each rename or deletion in it.

    Each copy is what a kill at that moment would leave.
    """
    copies = []

    def watched(call):
        def watching(*arguments, **options):
            if Path("out").exists():
                copies.append(shutil.copytree("out", Path("moments", str(len(copies)))))
            return call(*arguments, **options)

        return watching

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "unlink", "rmdir"):
            patch.setattr(os, name, watched(getattr(os, name)))
        return run(command), copies
