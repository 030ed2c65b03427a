"""What a command prints, and what it leaves in `--out`."""

import json
import os
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from feint.cli.options import OutputOptions
from feint.errors import InputError
from feint.files.data import Data, write_examples
from feint.files.models import Opened
from feint.report.as_json import as_json, summarised
from feint.report.report import Report
from feint.report.saving import save

RUN, PAGE, EXAMPLES, UNFINISHED = "run.feint", "report.html", "examples", "unfinished"
_WRITTEN = re.compile(
    r"\d+[-\w]*\.png|(examples|labels|poison|stickers|substitute)\.\w+|\.DS_Store"
)


class Output:
    """Made before the work starts, so that a folder in use is refused at once."""

    def __init__(self, options: OutputOptions) -> None:
        self._options = options
        self.folder = folder = options.out and options.out.expanduser()
        if folder is None:
            return
        taken = [name for name in (RUN, PAGE, EXAMPLES) if os.path.lexists(folder / name)]
        if taken and not options.overwrite:
            raise InputError(
                f"{folder / taken[0]} already exists. Name another folder, or pass --overwrite."
            )
        if EXAMPLES in taken and not (RUN in taken and _only_examples(folder / EXAMPLES)):
            raise InputError(
                f"{folder / EXAMPLES} holds files that Feint did not write. Move them, or name "
                "another folder."
            )
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise InputError(f"Cannot write to {folder}: {error.strerror}.") from error

    def checkpoint(self, blocks: int) -> Path | None:
        """Where finished blocks wait. A run of one block has nothing to resume."""
        if self.folder is None or not (blocks > 1 or (self.folder / UNFINISHED).exists()):
            return None
        return self.folder / UNFINISHED

    def finish(
        self,
        run: Any,
        findings: Iterable[str],
        write_examples: Callable[[Path], Any] | None = None,
        **settings: Any,
    ) -> str:
        """Writes the folder, and gives the text to print. `findings` are about the files."""
        inner = run.result if isinstance(run, Report) else run
        settings = inner.settings | settings | {"command": shlex.join(self._options.command)}
        inner = replace(
            inner, findings=list(dict.fromkeys([*findings, *inner.findings])), settings=settings
        )
        run = Report(inner) if isinstance(run, Report) else inner
        if self.folder is not None:
            self._write(self.folder, run, write_examples)
        return printed(run, self._options.json)

    def _write(self, folder: Path, run: Any, write_examples: Callable[[Path], Any] | None) -> None:
        from feint.report.page import save_page

        wanted = not self._options.no_examples
        # The run goes first, since all else can be made from it.
        save(run, folder / RUN)
        with tempfile.TemporaryDirectory(prefix=".feint-", dir=folder) as name:
            draft = Path(name)
            save_page(run, draft / PAGE, examples=wanted)
            (draft / PAGE).replace(folder / PAGE)
            if write_examples is not None and wanted:
                (draft / EXAMPLES).mkdir()
                write_examples(draft / EXAMPLES)
            if self._options.overwrite and (folder / EXAMPLES).exists():
                (folder / EXAMPLES).rename(draft / "replaced")
            if (draft / EXAMPLES).exists():
                (draft / EXAMPLES).rename(folder / EXAMPLES)
        if (folder / UNFINISHED / "run.feint-checkpoint").exists():
            shutil.rmtree(folder / UNFINISHED)
        note = "" if wanted else f" {RUN} still holds input data."
        print(f"Wrote {folder / PAGE}.{note}", file=sys.stderr)


def _only_examples(folder: Path) -> bool:
    return folder.is_dir() and all(_WRITTEN.fullmatch(path.name) for path in folder.iterdir())


def printed(run: Any, as_object: bool) -> str:
    return json.dumps(as_json(run), allow_nan=False) if as_object else repr(summarised(run))


def finish_attack(output: Output, run: Any, models: Iterable[Opened], data: Data) -> str:
    """The same for a report or a result, with the file's own names for classes and samples."""
    result, models = run.result if isinstance(run, Report) else run, list(models)
    shown = [] if result.originals is None else result.originals["rows"].tolist()
    names = {str(row): data.names[row] if data.names else f"row {data.rows[row]}" for row in shown}
    return output.finish(
        run,
        [*(finding for model in models for finding in model.findings), *data.findings],
        lambda folder: write_examples(folder, data, result),
        class_names=data.class_names or models[0].class_names,
        sample_names=names,
        image_shape=list(data.layout.pictures(data.x[:1]).shape[1:])
        if data.layout and data.x.ndim == 2
        else None,
    )
