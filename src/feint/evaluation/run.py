"""Runs a search over a data set, block by block, and gathers the judge's results."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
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
from feint.models.adapter import Model
from feint.models.borrowing import Loan, seeded
from feint.models.estimators import Parts
from feint.models.kinds import adapt, recognise
from feint.models.labels import LabelReading
from feint.options import Options
from feint.progress import Progress
from feint.result import Cost, Result, concatenate
from feint.threats.arrays import as_array
from feint.threats.frames import listing
from feint.threats.norms import Threat
from feint.threats.space import Space
from feint.threats.table_space import space_for


@dataclass(frozen=True)
class Job:
    """What to do with each block.

    Attributes:
        name: The named method, or `None` for the default search.
        search: Does the work, given the block's search and its samples' place in the data.
        passes: Roughly how many model passes a sample takes, which says whether tuning pays.
        finish: Has the last word on a block, after the search at every eps.
    """

    name: str | None
    search: Callable[[Search, slice], None]
    passes: float
    finish: Callable[[Search], None] = lambda _: None


class Run:
    """One call's model, samples and options."""

    def __init__(self, model: Any, x: Any, y: Any, threat: Threat, options: Options) -> None:
        self._began = time.monotonic()
        self.options = options
        self._model = model = recognise(model)
        encoded = model.encoded if isinstance(model, Parts) else None
        self.space = space_for(x, threat, options.channel_axis, encoded)
        self._labels = Labels(len(self.space), y, options.target, options.classes)
        self._expected = self._labels.expected
        self._tuned = False
        eight_bit = self.space.dtype == torch.uint8 and isinstance(threat.domain, str)
        if eight_bit and not isinstance(model, nn.Module):
            raise InputError(
                "x is uint8, and this model could take that in two ways. Give the threat "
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
            network = adapt(self._model, self.space, loan, options)
            blocks = [self._block(network, job, index, progress) for index in range(len(spans))]
        result = concatenate(blocks)
        cost = replace(result.cost, seconds=time.monotonic() - self._began)
        return replace(
            result,
            cost=cost,
            findings=_near_chance(result) + result.findings + _about_columns(self.space),
        )

    def _block(self, network: Model, job: Job, index: int, progress: Progress) -> Result:
        options, space, span = self.options, self.space, self.space.spans[index]
        search_seed, model_seed = np.random.SeedSequence([options.seed, index]).generate_state(2)
        deadline = options.time_limit and self._began + options.time_limit * span.stop / len(space)
        before = Cost(-network.forwards, -network.gradients)
        budgets = space.threat.budgets
        block = space.block(span, budgets[0])
        limits = (options.queries, deadline, len(budgets), network.calls)
        budget = Budget(len(block), network.device, *limits)
        network.expect(*self._expected)

        def goal_for(prediction: torch.Tensor) -> Any:
            if not index:
                self._labels.bind(network.reading.class_count, network.classes)
            return self._labels.goal(span, prediction)

        with seeded(int(model_seed)):
            judge = appoint(network, block, budget, goal_for, probes=1 if job.name else 4)
            layout, classes = (space.shape, space.channel_axis), partial(self._classes, network)
            search = Search(judge, *layout, int(search_seed), progress, classes)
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
            job.finish(search)
        if isinstance(space.threat.eps, tuple):
            search.details["correct_at_eps"] = np.minimum.accumulate(np.stack(robust, 1), 1)
        return self._result(search, job, span, before + Cost(network.forwards, network.gradients))

    def _classes(self, network: Model) -> np.ndarray:
        reading = network.reading
        return reading.labels if isinstance(reading, LabelReading) else self._labels.classes

    def _tune(self, search: Search, job: Job) -> None:
        network, rows = search.model, search.open_rows()
        # Checking a copy takes queries, and a random model gives nothing to check it against.
        unchecked = self.options.queries is not None or search.judge.draws > 1
        if self._tuned or unchecked or not len(rows):
            return
        if len(rows) * job.passes >= 32 or network.is_locked:
            precision = self.options.precision
            half = precision == "fast" or (precision == "auto" and not job.name and network.is_wide)
            points = search.judge.block.points(rows[:2], search.region.origin[rows[:2]])
            network.tune(points, search.judge.clean_logits[rows[:2]], half=half)
            self._tuned = True

    def _result(self, search: Search, job: Job, span: slice, cost: Cost) -> Result:
        judge, space, classes = search.judge, self.space, search.classes()
        block, goal = judge.block, judge.goal
        rows = torch.arange(len(block), device=block.inputs.device)
        status = judge.status(search.searched)
        attempt = block.realize(rows, search.attempt)
        found = judge.found.to(rows.device)
        attempt[found] = judge.examples[found]
        distance = np.select(
            [np.isin(status, ("survived", "certified")), np.isin(status, ("undecided", "skipped"))],
            [np.inf, np.nan],
            as_array(block.distance(rows, judge.examples)),
        )
        lower_bound = as_array(judge.lower_bound)
        if (lower_bound > distance * (1 + 1e-9)).any():
            raise RuntimeError(
                "An example is smaller than a bound that Feint proved. The model does not behave "
                "as its parts say, or Feint has a bug."
            )
        # On a grid there is nothing between the last level and eps.
        lower_bound = lower_bound.clip((status == "certified") * (block.eps or 0))
        return Result(
            adversarial=space.restore(judge.examples, span),
            attempt=space.restore(attempt, span),
            status=status,
            distance=distance,
            lower_bound=lower_bound,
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
            findings=_notes(search, status, lower_bound < distance * (1 - 1e-2)),
            settings=self._settings(search, job),
        )

    def _settings(self, search: Search, job: Job) -> dict[str, Any]:
        options, network = self.options, search.model
        outputs = "probabilities" if network.reading.probabilities else "logits"
        return {
            "method": job.name,
            "labelled": self._labels.given,
            "random_model": search.judge.draws > 1,
            "levels": self.space.levels,
            "seed": int(options.seed),
            "device": str(network.device),
            "batch_size": int(network.batch_size),
            "precision": "fast" if network.has_half_copy else "full",
            "outputs": outputs if "scores" in network.offers else "labels",
            "threshold": options.threshold and float(options.threshold),
            "queries": options.queries and int(options.queries),
            "time_limit": options.time_limit and float(options.time_limit),
            "channel_axis": options.channel_axis,
            "versions": {"feint": __version__, "torch": str(torch.__version__)},
        }


def _notes(search: Search, status: np.ndarray, has_gap: np.ndarray) -> list[str]:
    judge, starved, fixed = search.judge, search.budget.starved, search.judge.block.eps is not None
    undecided = torch.from_numpy(status == "undecided").to(judge.open.device)
    lost = undecided & ~judge.gave_nan & ~starved
    unproven = status == "survived" if fixed else has_gap | (status == "undecided")
    notes = {
        findings.NOTHING_FOUND: not fixed and lost.any(),
        findings.NO_START: fixed and lost.any() and "gradients" not in search.model.offers,
        findings.NAN: (undecided & judge.gave_nan).any(),
        findings.STARVED: (starved & ~(judge.found & fixed) & ~judge.certified).any(),
        findings.UNPROVEN: search.tried_proofs and unproven.any(),
    }
    return [*search.model.notes, *search.findings, *(note for note in notes if notes[note])]


def _about_columns(space: Space) -> list[str]:
    if space.table is None:
        return []
    constant = [column.name for column in space.table.columns if column.moves == "constant"]
    named = ((findings.CONSTANT, constant), (findings.NARROWED, space.table.narrowed))
    return [finding.format(names=listing(names)) for finding, names in named if names]


def _near_chance(result: Result) -> list[str]:
    """A finding if the clean accuracy is what wrong preprocessing or labels would give."""
    count, chance = len(result), 1 / max(2, len(result.classes))
    accuracy = float(result.clean_correct.mean(dtype=np.float64))
    near = accuracy <= chance + 0.1 * (1 - chance) + (chance * (1 - chance) / count) ** 0.5
    if not near or count < 10 or not result.settings["labelled"]:
        return []
    return [findings.NEAR_CHANCE.format(accuracy=accuracy, chance=chance)]
