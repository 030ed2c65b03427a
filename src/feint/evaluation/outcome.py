"""Turns a finished search into a result, and says what there is to note about it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.attacks.boundary_points import NO_START
from feint.attacks.exact import UNPROVEN
from feint.core.arrays import as_array, rows_of
from feint.core.call import versions
from feint.core.findings import Finding
from feint.core.options import Options
from feint.core.outcome import Cost
from feint.evaluation import findings
from feint.search.judge import Disagreement
from feint.search.result import Result
from feint.search.search import Search
from feint.threats.space import Space

_SHOWN = 12


def block_result(
    search: Search, covered: Tensor, space: Space, span: slice, cost: Cost, settings: dict[str, Any]
) -> Result:
    judge, classes = search.judge, search.classes()
    block, goal = judge.block, judge.goal
    rows = torch.arange(len(block), device=block.inputs.device)
    status = judge.status(covered)
    attempt = block.realize(rows, search.attempts.delta)
    found = judge.found.to(rows.device)
    attempt[found] = judge.examples[found]
    distance = np.select(
        [np.isin(status, ("survived", "certified")), np.isin(status, ("undecided", "skipped"))],
        [np.inf, np.nan],
        as_array(block.distance(rows, judge.examples)),
    )
    lower_bound = as_array(judge.lower_bound)
    if (lower_bound > distance * (1 + 1e-9)).any():
        raise Disagreement("An example is smaller than a proven bound.")
    # On a grid there is nothing between the last level and eps.
    lower_bound = lower_bound.clip((status == "certified") * (block.eps or 0))
    width = None if "scores" in search.model.offers else 0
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
        scores=as_array(judge.scores[:, :width]),
        clean_scores=as_array(judge.clean_scores[:, :width]),
        correct=as_array(judge.correct),
        clean_correct=as_array(judge.clean_correct),
        method=np.where(status == "broken", judge.method.astype(str), ""),
        queries=as_array(search.budget.spent),
        details=search.details,
        threat=space.threat,
        classes=classes,
        cost=cost,
        findings=_notes(search, status, lower_bound < 0.99 * distance),
        settings=settings,
    )


def settings_of(search: Search, space: Space, options: Options) -> dict[str, Any]:
    model = search.model
    knowledge = "white box" if search.read_structure or model.gradients else "black box"
    origin = getattr(space.threat.domain, "scales_from", None)
    return {
        "random_model": search.judge.is_random,
        "knowledge": knowledge,
        "levels": space.levels,
        "scales_from": origin and str(origin),
        "seed": int(options.seed),
        **model.settings,
        "queries": options.queries and int(options.queries),
        "time_limit": options.time_limit and float(options.time_limit),
        "channel_axis": options.channel_axis,
        "versions": versions(*model.libraries),
    }


def originals(result: Result, space: Space) -> dict[str, Any]:
    """A few broken samples, of as many labels as there are."""
    broken = np.flatnonzero(result.status == "broken")
    firsts = np.sort(broken[np.unique(result.label[broken], return_index=True)[1]])
    rows = np.sort(np.append(firsts, np.setdiff1d(broken[: 2 * _SHOWN], firsts))[:_SHOWN])
    inputs = rows_of(space.x, rows)
    return {"rows": rows, "inputs": inputs.detach() if isinstance(inputs, torch.Tensor) else inputs}


def _notes(search: Search, status: np.ndarray, has_gap: np.ndarray) -> list[Finding]:
    judge, starved, fixed = search.judge, search.budget.starved, search.judge.block.eps is not None
    undecided = torch.from_numpy(status == "undecided").to(judge.open.device)
    lost = (undecided & ~judge.gave_nan & ~starved).any()
    unproven = status == "survived" if fixed else has_gap | (status == "undecided")
    cut_short = (starved & ~(judge.found & fixed) & ~judge.certified).any()
    notes = {
        findings.NOTHING_FOUND: not fixed and lost,
        findings.NAN: (undecided & judge.gave_nan).any(),
        findings.OUT_OF_QUERIES: cut_short and search.budget.cap is not None,
        findings.OUT_OF_TIME: search.budget.timed_out,
    }
    # A later method may have decided the samples that these were about.
    still_true = {
        NO_START.code: lost,
        UNPROVEN.code: unproven.any() and not search.budget.timed_out,
    }
    made = [note for note in search.findings if still_true.get(note.code, True)]
    return [*search.model.notes, *made, *(note for note in notes if notes[note])]


def near_chance(result: Result) -> list[Finding]:
    """A finding if the clean accuracy is what wrong preprocessing or labels would give."""
    count, chance = len(result), 1 / max(2, len(result.classes))
    accuracy = float(result.clean_correct.mean(dtype=np.float64))
    near = accuracy <= chance + 0.1 * (1 - chance) + (chance * (1 - chance) / count) ** 0.5
    if not near or count < 10 or not result.settings["labelled"]:
        return []
    return [findings.NEAR_CHANCE.format(accuracy=accuracy, chance=chance)]
