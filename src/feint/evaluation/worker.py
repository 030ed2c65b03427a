"""Attacks blocks. A block's result is the same whichever process gets it, and whenever."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.core.arrays import as_array
from feint.core.call import Call
from feint.core.eval_mode import seeded
from feint.core.options import Options
from feint.core.outcome import Cost
from feint.core.progress import Progress
from feint.evaluation import findings, outcome
from feint.models import misreads
from feint.models.base import Answer, Model
from feint.models.connect import connect_in
from feint.models.labels import LabelFormat
from feint.search.budget import Budget
from feint.search.goal import Labels
from feint.search.judge import make_judge
from feint.search.oracle import ModelOracle
from feint.search.result import Result
from feint.search.search import Search
from feint.threats.block import Block
from feint.threats.space import Space

# An exact search's last verdicts and audit take about as long as this many passes over a block.
_CLOSING_PASSES = 5


@dataclass(frozen=True)
class Job:
    """What to do with each block.

    Attributes:
        name: The named method, or `None` for the default search.
        search: Does the work, given the block's search and its samples' place in the data.
            It returns its coverage: the samples that it searched competently.
        passes: Roughly how many model passes a sample takes, which says whether tuning pays.
        finish: Has the last word on a block, after the search at every eps.
        settings: Whatever else decides the results, for a checkpoint to compare.
        is_default: Whether Feint chose the method, and so may choose half precision too.
        on_victim: Whether the model is a transfer attack's victim.
    """

    name: str | None
    search: Callable[[Search, slice], Tensor]
    passes: float
    finish: Callable[[Search, Tensor], None] = lambda search, covered: None
    settings: Any = None
    is_default: bool = False
    on_victim: bool = False


class Worker:
    """Whatever it learns about the model, it learns from the first block."""

    def __init__(
        self, model: Any, space: Space, labels: Labels, options: Options, job: Job
    ) -> None:
        self.model, self.space, self.labels = model, space, labels
        self.options, self.job = options, job

    def block(self, index: int, device: torch.device | None = None) -> Block:
        return self.space.block(self.space.spans[index], self.space.threat.budgets[0], device)

    @contextmanager
    def at_work(self, began: float) -> Iterator[None]:
        """Borrows the model. A time limit counts from `began`."""
        with Call(self.options) as self._call:
            self._began, self._done = began, 0
            self._adapter: Model | None = None
            try:
                yield
            finally:
                del self._adapter, self._call

    def attack(self, index: int, progress: Progress, block: Block | None = None) -> Result:
        """`block` is for a worker that does not hold its samples."""
        if index and self._adapter is None:
            with self.begin(0, progress):
                pass
        span, budgets = self.space.spans[index], self.space.threat.budgets
        before, robust = self.cost(), []
        self._done += span.stop - span.start
        with self.begin(index, progress, block) as search:
            judge = search.judge
            for done, eps in enumerate(budgets):
                progress.block(span, done, len(budgets))
                search.set_eps(eps)
                covered = self.job.search(search, span)
                judge.give_verdicts()
                if isinstance(self.space.threat.eps, tuple):
                    robust.append(as_array(judge.correct) * (judge.status(covered) != "undecided"))
            self.job.finish(search, covered)
        if robust:
            search.details["correct_at_eps"] = np.minimum.accumulate(np.stack(robust, 1), 1)
        settings: dict[str, Any] = {"method": self.job.name, "labelled": self.labels.given}
        settings |= outcome.settings_of(search, self.space, self.options)
        return outcome.block_result(search, covered, self.space, span, self.cost(before), settings)

    def cost(self, since: Cost | None = None) -> Cost:
        model, since = self._adapter, since or Cost()
        forwards, gradients = (model.forwards, model.gradients) if model else (0, 0)
        seconds = time.monotonic() - self._began - since.seconds
        return Cost(forwards - since.forwards, gradients - since.gradients, seconds)

    @contextmanager
    def begin(self, index: int, progress: Progress, block: Block | None = None) -> Iterator[Search]:
        """A block's search, with its clean samples judged and the model's draws seeded."""
        seeds = np.random.SeedSequence([self.options.seed, index]).generate_state(2).tolist()
        with seeded(seeds[1]):
            if self._adapter is None:
                search = self._first_search(index, seeds[0], progress, block)
            else:
                block = block or self.block(index, self._adapter.device)
                self._adapter.begin_block()
                budget = self._budget(self._adapter, block)
                search = self._search(self._adapter, block, budget, index, seeds[0], progress)
            if search.judge.is_random:
                search.findings.append(findings.RANDOM)
            yield search

    def _first_search(
        self, index: int, seed: int, progress: Progress, given: Block | None
    ) -> Search:
        block, expected = given or self.block(index), self.labels.expected
        points = block.for_model(block.inputs)
        self._adapter = model = connect_in(
            self.model, self.space, points, self._call, labels=expected
        )
        if given is None and block.inputs.device != model.device:
            block = self.block(index, model.device)
        self.labels.bind(model.output_format.class_count, model.classes)
        budget = self._budget(model, block)
        budget.set_aside(_CLOSING_PASSES * model.first_answer_seconds)
        search = self._search(model, block, budget, index, seed, progress, model.first_answer)
        if self._must_answer_alone(search):  # The clean samples were judged in batches.
            search = self._search(model, block, budget, index, seed, progress)
        self._tune(search)
        return search

    def _budget(self, model: Model, block: Block) -> Budget:
        limit, space = self.options.time_limit, self.space
        deadline = limit and self._began + limit * self._done / len(space)
        limits = (self.options.queries, deadline, len(space.threat.budgets))
        return Budget(len(block), model.device, *limits, model.calls)

    def _search(
        self,
        model: Model,
        block: Block,
        budget: Budget,
        index: int,
        seed: int,
        progress: Progress,
        clean: Answer | None = None,
    ) -> Search:
        budget.charge(torch.arange(len(block), device=model.device))
        if clean is None:
            began = time.monotonic()
            clean = model.answer(block.for_model(block.inputs))
            if "structure" in model.offers:
                budget.set_aside(_CLOSING_PASSES * (time.monotonic() - began))

        def classes() -> np.ndarray:
            shown = model.output_format
            return shown.labels if isinstance(shown, LabelFormat) else self.labels.classes

        goal_for = partial(self.labels.goal, self.space.spans[index])
        judge = make_judge(model, block, budget, goal_for, clean, 4 if self.job.is_default else 1)
        oracle = ModelOracle(model, block, budget)
        return Search(judge, oracle, self.space.layout, seed, progress, classes)

    def _must_answer_alone(self, search: Search) -> bool:
        """Refuses a model that would be misread. One whose samples mix is asked one at a time."""
        judge = search.judge
        clean = Answer(judge.clean_scores, judge.clean_logits, judge.clean_prediction)
        flags = {"is_random": judge.is_random, "is_victim": self.job.on_victim}
        probe = misreads.Probe.in_block(
            judge.model, judge.block, search.domain, clean, judge.budget, **flags
        )
        labels = judge.goal.label if self.labels.given else None
        return misreads.check(probe, labels, eight_bit=self.space.dtype == torch.uint8)

    def _tune(self, search: Search) -> None:
        judge, precision = search.judge, self.options.precision
        later = len(self.space) - len(judge.open)
        work = (len(search.open_rows()) + later) * self.job.passes
        # Checking a copy takes queries, and a random model gives nothing to check it against.
        if self.options.queries is not None or judge.is_random or work < 32:
            return
        if len(rows := (~judge.gave_nan).nonzero()[:2, 0]):
            half = None if precision == "auto" and self.job.is_default else precision == "fast"
            points = judge.block.points(rows, search.region.origin[rows])
            search.model.tune(points, judge.clean_logits[rows], half=half)
