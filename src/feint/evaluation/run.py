"""Runs a search over a data set, block by block, and gathers the judge's results."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import nn

from feint.core.arrays import is_sparse
from feint.core.findings import Finding
from feint.core.options import Options
from feint.core.outcome import Cost
from feint.core.progress import Progress
from feint.errors import InputError
from feint.evaluation import outcome
from feint.evaluation.checkpoints import Checkpoints, checkpoints
from feint.evaluation.ray import on_ray
from feint.evaluation.worker import Job, Worker
from feint.models.connect import recognise
from feint.models.estimators import UnpackedPipeline
from feint.search.concatenation import concatenate
from feint.search.goal import Labels
from feint.search.judge import Disagreement
from feint.search.result import Result
from feint.search.search import Search
from feint.threats.space import Threat, space_for
from feint.threats.tabular.origin import check_several_classes
from feint.threats.tabular.space import TableSpace

Value = TypeVar("Value")


class Run:
    """One call's model, samples and options."""

    def __init__(
        self,
        model: Any,
        x: Any,
        y: Any,
        threat: Threat,
        options: Options,
        findings: Sequence[Finding] = (),
    ) -> None:
        self._began, self.options, self._findings = time.monotonic(), options, findings
        self._model = model = recognise(model)
        self._format = x.format if is_sparse(x) else None
        encoded = model.encoded if isinstance(model, UnpackedPipeline) else None
        self.space = space_for(x, threat, options.channel_axis, encoded)
        self._labels = Labels(len(self.space), y, options.target, options.classes)
        if isinstance(self.space, TableSpace):
            origin = self.space.origin
            if origin is not None and origin.under_test and not origin.labels_checked:
                check_several_classes(self._labels.y)
            if isinstance(model, UnpackedPipeline):
                model.check_text(self.space.table, origin)
        if self._format is not None:
            _check_stored_zeros(model, self.space.x)
        eight_bit = self.space.dtype == torch.uint8 and isinstance(threat.domain, str)
        if eight_bit and not isinstance(model, nn.Module):
            raise InputError(
                "x is uint8, and this model could take that in two ways.",
                cure="Pass `domain=feint.Pixels()` if it takes floats in [0, 1], or "
                "`domain=(0, 255)` if it takes the raw values.",
            )

    def complete(self, job: Job) -> Result:
        """One failed audit starts the run again without proofs, since all rest on one copy."""
        try:
            return self._complete(job)
        except Disagreement:
            if not isinstance(self._model, UnpackedPipeline):  # Only these can do without proofs.
                raise
            self._model = self._model.as_refuted()
            return self._complete(job)

    def measure(
        self, of_block: Callable[[Search, slice], Value], passes: float
    ) -> tuple[list[Value], list[Finding], Cost]:
        """For work that asks the model about each block, and gives no verdict."""
        job = Job("", lambda search, _: torch.zeros_like(search.judge.open), passes)
        worker, values, notes = (
            Worker(self._model, self.space, self._labels, self.options, job),
            [],
            [],
        )
        with worker.at_work(self._began):
            for index, span in enumerate(self.space.spans):
                with worker.begin(index, Progress(1, False)) as search:
                    search.set_eps(self.space.threat.budgets[0])
                    values.append(of_block(search, span))
                notes += [*search.model.notes, *search.findings]
            return values, list(dict.fromkeys(notes)), worker.cost()

    def _complete(self, job: Job) -> Result:
        worker = Worker(self._model, self.space, self._labels, self.options, job)
        with ExitStack() as stack:
            progress = stack.enter_context(Progress(len(self.space), self.options.progress))
            saved = None
            if self.options.checkpoint is not None:
                saved = stack.enter_context(checkpoints(worker))
            blocks = map(self._as_wanted, self._blocks(worker, saved, progress, stack))
            result = concatenate(blocks, len(self.space))
        if self._format is not None and self.options.examples:
            examples = {"adversarial": result.adversarial, "attempt": result.attempt}
            examples = {name: part.asformat(self._format) for name, part in examples.items()}
            result = replace(result, **examples)
        earlier = saved.seconds if saved else 0
        cost = replace(result.cost, seconds=earlier + time.monotonic() - self._began)
        notes = [*self._findings, *outcome.near_chance(result), *result.findings]
        notes += [*self.space.findings, *(saved.findings if saved else [])]
        findings, originals = list(dict.fromkeys(notes)), outcome.originals(result, self.space)
        return self._as_wanted(replace(result, cost=cost, findings=findings, originals=originals))

    def _as_wanted(self, result: Result) -> Result:
        return result if self.options.examples else result.without_examples()

    def _blocks(
        self, worker: Worker, saved: Checkpoints | None, progress: Progress, stack: ExitStack
    ) -> Iterator[Result]:
        every = range(len(self.space.spans))
        wanted = [index for index in every if not (saved and saved.has(index))]
        if self.options.ray is not None and wanted:
            fresh = stack.enter_context(on_ray(worker, wanted, progress))
        else:
            stack.enter_context(worker.at_work(self._began))
            fresh = (worker.attack(index, progress) for index in wanted)
        for index in every:
            if saved and saved.has(index):
                yield saved.get(index)
                continue
            result = next(fresh)
            if saved:
                saved.put(index, result)
            yield result


def _check_stored_zeros(model: Any, x: Any) -> None:
    """Feint stores none, so the model must be one that is known to read both kinds alike."""
    if x.count_nonzero() == x.nnz or isinstance(model, nn.Module):
        return
    if not (isinstance(model, UnpackedPipeline) and model.reads_absent_as_zero):
        raise InputError(
            "x stores some zeros and leaves others out, and this model may tell them apart: "
            "XGBoost takes those left out for missing values. If both mean the same, call "
            "x.eliminate_zeros().",
            cure="If not, pass an array with NaN for those that are missing, and "
            "`domain=feint.Columns.of(x)`.",
        )
