"""Attacks blocks. A block's result is the same whichever process gets it, and whenever."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from feint.core.arrays import as_array
from feint.core.eval_mode import EvalMode, seeded
from feint.core.options import Options
from feint.core.progress import Progress
from feint.evaluation import findings, outcome
from feint.models import misreads
from feint.models.base import Answer
from feint.models.connect import adapt
from feint.models.labels import LabelFormat
from feint.search.budget import Budget
from feint.search.goal import Goal, Labels
from feint.search.judge import make_judge
from feint.search.result import Cost, Result
from feint.search.search import Search
from feint.threats.block import Block
from feint.threats.space import Space


@dataclass(frozen=True)
class Job:
    """What to do with each block.

    Attributes:
        name: The named method, or `None` for the default search.
        search: Does the work, given the block's search and its samples' place in the data.
        passes: Roughly how many model passes a sample takes, which says whether tuning pays.
        finish: Has the last word on a block, after the search at every eps.
        settings: Whatever else decides the results, for a checkpoint to compare.
        on_victim: Whether the model is a transfer attack's victim.
    """

    name: str | None
    search: Callable[[Search, slice], None]
    passes: float
    finish: Callable[[Search], None] = lambda _: None
    settings: Any = None
    on_victim: bool = False


class Worker:
    """Whatever it learns about the model, it learns from the first block."""

    def __init__(
        self, model: Any, space: Space, labels: Labels, options: Options, job: Job
    ) -> None:
        self.model, self.space, self.labels, self.options, self.job = (
            model,
            space,
            labels,
            options,
            job,
        )
        self._expected = labels.expected

    def block(self, index: int) -> Block:
        return self.space.block(self.space.spans[index], self.space.threat.budgets[0])

    @contextmanager
    def at_work(self, began: float) -> Iterator[None]:
        """Borrows the model. A time limit counts from `began`."""
        with torch.inference_mode(False), torch.no_grad(), EvalMode() as loan:
            self._adapter = adapt(self.model, self.space, loan, self.options)
            self._began, self._done, self._introduced = began, 0, False
            try:
                yield
            finally:
                del self._adapter

    def attack(self, index: int, block: Block, progress: Progress) -> Result:
        if index and not self._introduced:
            with self.begin(0, self.block(0), progress):
                pass
        adapter, span, budgets = self._adapter, self.space.spans[index], self.space.threat.budgets
        before, robust = Cost(-adapter.forwards, -adapter.gradients, -time.monotonic()), []
        self._done += len(block)
        with self.begin(index, block, progress) as search:
            judge = search.judge
            for done, eps in enumerate(budgets):
                progress.block(span, done, len(budgets))
                search.set_eps(eps)
                self.job.search(search, span)
                judge.give_verdicts()
                decided = judge.status(search.searched) != "undecided"
                robust.append(as_array(judge.correct) * decided)
            self.job.finish(search)
        if isinstance(self.space.threat.eps, tuple):
            search.details["correct_at_eps"] = np.minimum.accumulate(np.stack(robust, 1), 1)
        cost = before + Cost(adapter.forwards, adapter.gradients, time.monotonic())
        settings = {"method": self.job.name, "labelled": self.labels.given}
        settings |= outcome.settings_of(search, self.space, self.options)
        return outcome.block_result(search, self.space, span, cost, settings)

    @contextmanager
    def begin(self, index: int, block: Block, progress: Progress) -> Iterator[Search]:
        """A block's search, with its clean samples judged and the model's draws seeded."""
        adapter, options, space = self._adapter, self.options, self.space
        search_seed, model_seed = np.random.SeedSequence([options.seed, index]).generate_state(2)
        deadline = options.time_limit and self._began + options.time_limit * self._done / len(space)
        limits = (options.queries, deadline, len(space.threat.budgets), adapter.calls)
        budget = Budget(len(block), adapter.device, *limits)
        adapter.expect(*self._expected)

        def goal_for(prediction: torch.Tensor) -> Goal:
            if not self._introduced:
                self.labels.bind(adapter.output_format.class_count, adapter.classes)
            return self.labels.goal(space.spans[index], prediction)

        def new_search() -> Search:
            judge = make_judge(adapter, block, budget, goal_for, probes=1 if self.job.name else 4)
            layout = (space.shape, space.channel_axis)
            return Search(judge, *layout, int(search_seed), progress, self._classes)

        with seeded(int(model_seed)):
            search = new_search()
            if not self._introduced:
                self._check_model(search)
                if adapter.answers_alone:  # The clean samples were judged in batches.
                    search = new_search()
            if search.judge.draws > 1:
                search.findings.append(findings.RANDOM)
            if not self._introduced:
                self._tune(search)
            self._introduced = True
            yield search

    def _check_model(self, search: Search) -> None:
        judge = search.judge
        clean = Answer(judge.clean_scores, judge.clean_logits, judge.clean_prediction)
        flags = {"is_random": judge.draws > 1, "is_victim": self.job.on_victim}
        probe = misreads.Probe.in_block(
            judge.model, judge.block, search.domain, clean, judge.budget, **flags
        )
        labels = judge.goal.label if self.labels.given else None
        misreads.check(probe, labels, eight_bit=self.space.dtype == torch.uint8)

    def _classes(self) -> np.ndarray:
        reading = self._adapter.output_format
        return reading.labels if isinstance(reading, LabelFormat) else self.labels.classes

    def _tune(self, search: Search) -> None:
        adapter, job, precision = search.model, self.job, self.options.precision
        later = len(self.space) - len(search.attempt)
        work = (len(search.open_rows()) + later) * job.passes
        # Checking a copy takes queries, and a random model gives nothing to check it against.
        unchecked = self.options.queries is not None or search.judge.draws > 1
        rows = (~search.judge.gave_nan).nonzero()[:2, 0]
        if not unchecked and len(rows) and work and (work >= 32 or adapter.is_locked):
            half = precision == "fast" or (precision == "auto" and not job.name and adapter.is_wide)
            points = search.judge.block.points(rows, search.region.origin[rows])
            adapter.tune(points, search.judge.clean_logits[rows], half=half)
