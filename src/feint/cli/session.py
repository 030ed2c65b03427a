"""One run of a command: what it reads, what it prints, and what it leaves in `--out`."""

import json
import shlex
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import typer

from feint.cli import inputs
from feint.cli.folder import EXAMPLES, PAGE, RUN, UNFINISHED, OutputFolder
from feint.cli.options import SharedOptions
from feint.cli.replies import Reply, tell
from feint.core.arrays import rows_of
from feint.core.findings import Finding
from feint.core.outcome import Outcome
from feint.core.terminal import printable
from feint.errors import InputError
from feint.evaluation import checkpoints
from feint.files.data import Data, write_examples
from feint.files.drafts import locked
from feint.files.models import open_model
from feint.files.spec import ModelSpec
from feint.report.html import save_page
from feint.report.report import result_of
from feint.report.saving import save

Writer = Callable[[Path], Any]

_SCALED = Finding(
    "pixels_scaled",
    "The model got the 8-bit values divided by 255. If it takes them raw, pass --domain 0,255.",
)


class Session:
    """Opens a command's files, and adds the findings on them to its outcome.

    It takes `--out` just before the first file. So a folder in use is refused before any work,
    and a command that checks its options first writes nothing if one is bad.

    Args:
        context: Typer's, whose `obj` is the command's words.
        resumes: Whether the command can go on from an unfinished run.
    """

    def __init__(self, options: SharedOptions, context: typer.Context, resumes: bool) -> None:
        inputs.check(options)
        self.options, self.method = options, inputs.method_from(options)
        self._context, self._resumes = context, resumes
        self._findings: list[Finding] = []
        self._folder: OutputFolder | None = None
        self._unfinished: Path | None = None

    def _take_folder(self) -> None:
        if self.options.out is None or self._folder is not None:
            return
        path = self.options.out.expanduser()
        self._context.with_resource(locked(path))
        self._folder = OutputFolder(path, self._context.obj, self.options.overwrite)
        if (path / UNFINISHED / checkpoints.MARK).exists():
            if not (self._resumes or self.options.overwrite):
                raise InputError(
                    f"{path} holds an unfinished run. Name another folder, or pass --overwrite."
                )
            self._unfinished = path / UNFINISHED

    def model(self, source: str) -> ModelSpec:
        self._take_folder()
        options = self.options
        spec = open_model(source, trust=options.trust, mean=options.mean, std=options.std)
        self._findings += spec.findings
        return spec

    def data(self, path: Path, spec: ModelSpec, **changes: Any) -> Data:
        """`changes` replace the command's options for this file."""
        self._take_folder()
        data = inputs.data_from(path, spec, replace(self.options, **changes))
        self._findings += data.findings
        return data

    def task(self, path: Path, spec: ModelSpec) -> tuple[Data, dict[str, Any]]:
        """A file's samples, and the arguments that every call under a threat takes."""
        data, options = self.data(path, spec), self.options
        threat, x = inputs.threat_from(options, data)
        is_scaled = options.domain == "auto" and options.reference is None
        if is_scaled and spec.flat and getattr(data.x, "dtype", None) == np.uint8:
            self._findings.append(_SCALED)
        arguments = {"x": x, "y": data.y, "threat": threat, "classes": self.classes(spec, data)}
        if options.target == "file" and data.targets is not None:
            arguments["target"] = data.targets
        elif options.target is not None:
            arguments["target"] = inputs.label_from("--target", options.target, spec, data)
        return data, arguments | options.keywords()

    def labelled(self, path: Path, spec: ModelSpec, only: str | None) -> tuple[Any, Any]:
        """Samples and their labels. With `only`, --limit counts those that are kept."""
        data = self.data(path, spec, limit=None)
        if data.y is None:
            raise InputError(f"Poisoning needs labels, and {path} gives none.")
        texts = only.split(",") if only else []
        wanted = [inputs.label_from("--only", text, spec, data) for text in texts]
        rows = np.flatnonzero(np.isin(data.y, wanted)) if wanted else np.arange(len(data))
        shuffled = np.random.default_rng(self.options.seed).permutation(rows)
        rows = np.sort(shuffled[: self.options.limit])
        return inputs.as_floats(rows_of(data.x, rows)), data.y[rows]

    def classes(self, spec: ModelSpec, data: Data) -> list[Any] | None:
        """What the model's outputs must be. Names taken in sorted order must cover them all."""
        if self.options.classes is not None:
            return self.options.classes
        if data.class_names and data.class_names != spec.class_names and not spec.flat:
            return list(range(len(data.class_names)))
        return None

    def checkpoint(self, blocks: int) -> Path | None:
        """Where finished blocks wait. A run of one block has nothing to resume."""
        if self._folder is not None and blocks > 1:
            self._unfinished = self._folder.path / UNFINISHED
        return self._unfinished

    def finish(self, run: Outcome, write_examples: Writer | None = None, **settings: Any) -> Reply:
        """The text to print and the folder to write."""
        run = run.annotated(self._findings, **settings, command=shlex.join(self._context.obj))
        if self.options.no_examples:
            run, write_examples = run.without_examples(), None
        text = printed(run, self.options.json)
        if self._folder is None:
            return Reply(text)
        write = partial(self._write, self._folder, run, write_examples)
        return Reply(text, self._folder.path, write)

    def finish_attack(self, run: Outcome, spec: ModelSpec, data: Data) -> Reply:
        """The same for a report or a result, with the file's own names for classes and samples."""
        result = result_of(run)
        assert result is not None
        shown = [] if result.originals is None else result.originals["rows"].tolist()
        names = {str(at): data.names[at] if data.names else f"row {data.rows[at]}" for at in shown}
        flat = data.layout if data.x.ndim == 2 else None
        return self.finish(
            run,
            lambda folder: write_examples(folder, data, result),
            class_names=data.class_names or spec.class_names,
            sample_names=names,
            image_shape=flat and list(flat.shape),
        )

    def _write(self, folder: OutputFolder, run: Outcome, write_examples: Writer | None) -> None:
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


def printed(run: Outcome, as_object: bool) -> str:
    return json.dumps(run.to_json(), allow_nan=False) if as_object else repr(run)
