"""What a command prints, and what it leaves in `--out`."""

import json
import shlex
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from feint.cli.folder import EXAMPLES, PAGE, RUN, UNFINISHED, Folder
from feint.cli.options import OutputOptions
from feint.cli.replies import Reply, tell
from feint.core.terminal import printable
from feint.errors import InputError
from feint.evaluation import checkpoints
from feint.files.data import Data, write_examples
from feint.files.locks import locked
from feint.files.models import Opened
from feint.report.html import save_page
from feint.report.report import Report
from feint.report.saving import save
from feint.search.privacy import without_examples

Writer = Callable[[Path], Any]


class Output:
    """Made before the work starts, so that a folder in use is refused at once.

    Args:
        resumes: Whether the command can go on from an unfinished run.
    """

    def __init__(self, options: OutputOptions, resumes: bool = False) -> None:
        self._options, self._command = options, options.context.obj
        self._folder: Folder | None = None
        self._unfinished: Path | None = None
        if options.out is None:
            return
        path = options.out.expanduser()
        options.context.with_resource(locked(path))
        self._folder = Folder(path, self._command, options.overwrite)
        if (path / UNFINISHED / checkpoints.MARK).exists():
            if not (resumes or options.overwrite):
                raise InputError(
                    f"{path} holds an unfinished run. Name another folder, or pass --overwrite."
                )
            self._unfinished = path / UNFINISHED

    def checkpoint(self, blocks: int) -> Path | None:
        """Where finished blocks wait. A run of one block has nothing to resume."""
        if self._folder is not None and blocks > 1:
            self._unfinished = self._folder.path / UNFINISHED
        return self._unfinished

    def finish(
        self,
        run: Any,
        findings: Iterable[str],
        write_examples: Writer | None = None,
        **settings: Any,
    ) -> Reply:
        """The text to print and the folder to write. `findings` are about the files."""
        inner = run.result if isinstance(run, Report) else run
        settings = inner.settings | settings | {"command": shlex.join(self._command)}
        inner = replace(
            inner, findings=list(dict.fromkeys([*findings, *inner.findings])), settings=settings
        )
        run = Report(inner) if isinstance(run, Report) else inner
        if self._options.no_examples:
            run, write_examples = without_examples(run), None
        text = printed(run, self._options.json)
        if self._folder is None:
            return Reply(text)
        return Reply(
            text, self._folder.path, partial(self._write, self._folder, run, write_examples)
        )

    def _write(self, folder: Folder, run: Any, write_examples: Writer | None) -> None:
        def draw_up(draft: Path) -> None:
            save(run, draft / RUN)
            save_page(run, draft / PAGE)
            if write_examples is not None:
                (draft / EXAMPLES).mkdir()
                write_examples(draft / EXAMPLES)

        def tidy() -> None:
            if self._unfinished is not None:
                checkpoints.discard(self._unfinished)

        folder.write(draw_up, tidy)
        tell(printable(f"Wrote {folder.path / PAGE}."))


def printed(run: Any, as_object: bool) -> str:
    return json.dumps(run.to_json(), allow_nan=False) if as_object else repr(run)


def finish_attack(output: Output, run: Any, models: Iterable[Opened], data: Data) -> Reply:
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
