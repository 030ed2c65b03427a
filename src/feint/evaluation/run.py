"""Runs a search over a data set, block by block, and gathers the judge's results."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from feint import __version__
from feint.attacks.search import Search
from feint.budget import Budget
from feint.errors import InputError
from feint.evaluation import findings
from feint.goal import Labels
from feint.judge import appoint
from feint.models.borrowing import Loan, seeded
from feint.models.network import Network
from feint.options import Options
from feint.progress import Progress
from feint.result import Cost, Result, concatenate
from feint.threats.arrays import as_array
from feint.threats.norms import Threat
from feint.threats.space import Space


@dataclass(frozen=True)
class Job:
    """What to do with each block.

    Attributes:
        name: The named method, or `None` for the default search.
        search: Does the work, given the block's search and its samples' place in the data.
        passes: Roughly how many model passes a sample takes, which says whether tuning pays.
    """

    name: str | None
    search: Callable[[Search, slice], None]
    passes: float


class Run:
    """One call's model, samples and options."""

    def __init__(self, model: Any, x: Any, y: Any, threat: Threat, options: Options) -> None:
        self._began = time.monotonic()
        self.options = options
        self.space = Space(x, threat, options.channel_axis)
        self._labels = Labels(len(self.space), y, options.target, options.classes)
        self._model = model
        self._tuned = False
        eight_bit = self.space.dtype == torch.uint8 and isinstance(threat.domain, str)
        if eight_bit and callable(model) and not isinstance(model, nn.Module):
            raise InputError(
                "x is uint8, and a function could take that in two ways. Give the threat "
                "domain=feint.Pixels() if it takes floats in [0, 1], or domain=(0, 255) if it "
                "takes the raw values."
            )

    def complete(self, job: Job) -> Result:
        options, spans = self.options, self.space.spans
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            Loan() as loan,
            Progress(len(self.space), options.progress) as progress,
        ):
            network = Network(
                self._model,
                self.space,
                loan,
                device=options.device,
                batch_size=options.batch_size,
                outputs=options.outputs,
                threshold=options.threshold,
            )
            blocks = [self._block(network, job, index, progress) for index in range(len(spans))]
        result = concatenate(blocks)
        cost = replace(result.cost, seconds=time.monotonic() - self._began)
        return replace(result, cost=cost, findings=_near_chance(result) + result.findings)

    def _block(self, network: Network, job: Job, index: int, progress: Progress) -> Result:
        options, space, span = self.options, self.space, self.space.spans[index]
        search_seed, model_seed = np.random.SeedSequence([options.seed, index]).generate_state(2)
        deadline = options.time_limit and self._began + options.time_limit * span.stop / len(space)
        before = Cost(-network.forwards, -network.gradients)
        budgets = space.threat.budgets
        block = space.block(span, budgets[0])
        budget = Budget(len(block), network.device, options.queries, deadline, len(budgets))

        def goal_for(prediction: torch.Tensor) -> Any:
            if not index:
                self._labels.bind(network.reading.class_count)
            return self._labels.goal(span, prediction)

        with seeded(int(model_seed)):
            judge = appoint(network, block, budget, goal_for, probes=1 if job.name else 4)
            search = Search(judge, space.shape, space.channel_axis, int(search_seed), progress)
            if judge.draws > 1:
                search.findings.append(findings.RANDOM)
            self._tune(search, job)
            robust = []
            for done, eps in enumerate(budgets):
                progress.block(span, done, len(budgets))
                search.set_eps(eps)
                job.search(search, span)
                judge.give_verdicts()
                robust.append(
                    as_array(judge.correct) * (judge.status(search.searched) != "undecided")
                )
        if isinstance(space.threat.eps, tuple):
            search.details["correct_at_eps"] = np.minimum.accumulate(np.stack(robust, 1), 1)
        return self._result(search, job, before + Cost(network.forwards, network.gradients))

    def _tune(self, search: Search, job: Job) -> None:
        network, rows = search.model, search.open_rows()
        # Checking a copy takes queries, and a random model gives nothing to check it against.
        unchecked = self.options.queries is not None or search.judge.draws > 1
        if self._tuned or unchecked or not len(rows):
            return
        if len(rows) * job.passes >= 32 or network.is_locked:
            precision = self.options.precision
            half = precision == "fast" or (precision == "auto" and not job.name and network.is_wide)
            network.tune(
                search.region.origin[rows[:2]], search.judge.clean_logits[rows[:2]], half=half
            )
            self._tuned = True

    def _result(self, search: Search, job: Job, cost: Cost) -> Result:
        judge, space, classes = search.judge, self.space, self._labels.classes
        block, goal = judge.block, judge.goal
        rows = torch.arange(len(block), device=block.inputs.device)
        status = judge.status(search.searched)
        attempt = block.realize(rows, search.attempt)
        found = judge.found.to(rows.device)
        attempt[found] = judge.examples[found]
        distance = np.select(
            [status == "survived", np.isin(status, ("undecided", "skipped"))],
            [np.inf, np.nan],
            as_array(block.distance(rows, judge.examples)),
        )
        undecided = torch.from_numpy(status == "undecided").to(judge.open.device)
        notes = list(dict.fromkeys(search.findings))
        if block.eps is None and (undecided & ~judge.gave_nan & ~search.budget.starved).any():
            notes.append(findings.NOTHING_FOUND)
        if (undecided & judge.gave_nan).any():
            notes.append(findings.NAN)
        if (search.budget.starved & ~(judge.found & (block.eps is not None))).any():
            notes.append(findings.STARVED)
        return Result(
            adversarial=space.restore(judge.examples),
            attempt=space.restore(attempt),
            status=status,
            distance=distance,
            lower_bound=np.zeros(len(block)),
            label=classes[as_array(goal.label)],
            target=None if goal.target is None else classes[as_array(goal.target)],
            prediction=classes[as_array(judge.prediction)],
            clean_prediction=classes[as_array(judge.clean_prediction)],
            scores=as_array(judge.scores),
            clean_scores=as_array(judge.clean_scores),
            correct=as_array(judge.correct),
            clean_correct=as_array(judge.clean_correct),
            method=np.where(status == "broken", judge.method.astype(str), ""),
            queries=as_array(search.budget.spent),
            details=search.details,
            threat=space.threat,
            classes=classes,
            cost=cost,
            findings=notes,
            settings=self._settings(search, job),
        )

    def _settings(self, search: Search, job: Job) -> dict[str, Any]:
        options, network = self.options, search.model
        return {
            "method": job.name,
            "labelled": self._labels.given,
            "random_model": search.judge.draws > 1,
            "levels": self.space.levels,
            "seed": int(options.seed),
            "device": str(network.device),
            "batch_size": int(network.batch_size),
            "precision": "fast" if network.has_half_copy else "full",
            "outputs": "probabilities" if network.reading.probabilities else "logits",
            "threshold": options.threshold and float(options.threshold),
            "queries": options.queries and int(options.queries),
            "time_limit": options.time_limit and float(options.time_limit),
            "channel_axis": options.channel_axis,
            "versions": {"feint": __version__, "torch": str(torch.__version__)},
        }


def _near_chance(result: Result) -> list[str]:
    """A finding if the clean accuracy is what wrong preprocessing or labels would give."""
    count, chance = len(result), 1 / len(result.classes)
    accuracy = float(result.clean_correct.mean(dtype=np.float64))
    near = accuracy <= chance + 0.1 * (1 - chance) + (chance * (1 - chance) / count) ** 0.5
    if not near or count < 10 or not result.settings["labelled"]:
        return []
    return [findings.NEAR_CHANCE.format(accuracy=accuracy, chance=chance)]
