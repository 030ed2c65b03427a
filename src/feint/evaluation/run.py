"""Runs a search over a data set, block by block, and gathers the judge's results."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from feint.errors import InputError
from feint.evaluation import outcome
from feint.evaluation.checkpoints import Checkpoints, checkpoints
from feint.evaluation.shards import on_ray
from feint.evaluation.worker import Job, Worker
from feint.goal import Labels
from feint.models.estimators import Parts
from feint.models.kinds import recognise
from feint.options import Options
from feint.privacy import without_examples
from feint.progress import Progress
from feint.result import Result, concatenate
from feint.threats.norms import Threat
from feint.threats.table_space import space_for

__all__ = ["Job", "Run"]


class Run:
    """One call's model, samples and options."""

    def __init__(
        self,
        model: Any,
        x: Any,
        y: Any,
        threat: Threat,
        options: Options,
        findings: Sequence[str] = (),
    ) -> None:
        self._began, self.options, self._findings = time.monotonic(), options, findings
        self._model = model = recognise(model)
        encoded = model.encoded if isinstance(model, Parts) else None
        self.space = space_for(x, threat, options.channel_axis, encoded)
        self._labels = Labels(len(self.space), y, options.target, options.classes)
        eight_bit = self.space.dtype == torch.uint8 and isinstance(threat.domain, str)
        if eight_bit and not isinstance(model, nn.Module):
            raise InputError(
                "x is uint8, and this model could take that in two ways. Give the threat "
                "domain=feint.Pixels() if it takes floats in [0, 1], or domain=(0, 255) if it "
                "takes the raw values."
            )

    def complete(self, job: Job) -> Result:
        worker = Worker(self._model, self.space, self._labels, self.options, job)
        with ExitStack() as stack:
            progress = stack.enter_context(Progress(len(self.space), self.options.progress))
            saved = None
            if self.options.checkpoint is not None:
                saved = stack.enter_context(checkpoints(worker))
            blocks = map(self._as_wanted, self._blocks(worker, saved, progress, stack))
            result = concatenate(blocks, len(self.space))
        earlier = saved.seconds if saved else 0
        cost = replace(result.cost, seconds=earlier + time.monotonic() - self._began)
        findings, originals = (
            outcome.overall_findings(result, self.space),
            outcome.originals(result, self.space),
        )
        unkept = saved.findings if saved else []
        findings = list(dict.fromkeys([*self._findings, *findings, *unkept]))
        return self._as_wanted(replace(result, cost=cost, findings=findings, originals=originals))

    def _as_wanted(self, result: Result) -> Result:
        return result if self.options.examples else without_examples(result)

    def _blocks(
        self, worker: Worker, saved: Checkpoints | None, progress: Progress, stack: ExitStack
    ) -> Iterator[Result]:
        every = range(len(self.space.spans))
        wanted = [index for index in every if not (saved and saved.has(index))]
        if self.options.ray is not None and wanted:
            fresh = stack.enter_context(on_ray(worker, wanted, progress))
        else:
            stack.enter_context(worker.at_work(self._began))
            fresh = (worker.attack(index, worker.block(index), progress) for index in wanted)
        for index in every:
            if saved and saved.has(index):
                yield saved.get(index)
                continue
            result = next(fresh)
            if saved:
                saved.put(index, result)
            yield result
