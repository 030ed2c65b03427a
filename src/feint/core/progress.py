"""A progress bar on standard error, which appears only once work has gone on for a while."""

import time
from typing import Any

from feint.core.terminal import printable

_DELAY = 1.5


class Progress:
    """Blocks are divided into stages, and a stage takes a share of what its block has left.

    Until `block` is called, all the work is one block.

    Args:
        wanted: `None` shows the bar in terminals and notebooks only; `True` shows it anywhere.
    """

    def __init__(self, total: int, wanted: bool | None) -> None:
        self._total, self._wanted = total, wanted
        self._due = time.monotonic() + (0 if wanted else _DELAY)
        self._bar: Any = None
        self._name = ""
        self._done, self._stage_size, self._block_end = 0.0, 0.0, float(total)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, error: type | None, *_: object) -> None:
        if self._bar is not None:
            if error is None:
                self._bar.update(self._bar.task_ids[0], completed=self._total, description="Done")
            self._bar.stop()

    def block(self, span: slice, part: int, parts: int) -> None:
        """Begins one of the passes over a block."""
        size = (span.stop - span.start) / parts
        self._done = span.start + part * size
        self._block_end = self._done + size

    def stage(self, name: str, share: float) -> None:
        self._name, self._stage_size = printable(name), share * (self._block_end - self._done)

    def advance(self, share: float) -> None:
        """Moves on by a share of the stage."""
        self._done = min(self._done + share * self._stage_size, self._block_end)
        if self._wanted is False or time.monotonic() < self._due:
            return
        self._due = time.monotonic() + 0.1
        self._bar = self._bar or self._start()
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=self._done, description=self._name)

    def _start(self) -> Any:
        from rich import progress
        from rich.console import Console

        console = Console(stderr=True)
        if not (self._wanted or console.is_terminal or console.is_jupyter):
            self._wanted = False
            return None
        bar = progress.Progress(
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=console,
            transient=not self._wanted,
            redirect_stdout=False,
            refresh_per_second=4,
        )
        bar.add_task(self._name, total=self._total)
        bar.start()
        return bar
