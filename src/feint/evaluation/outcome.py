"""Turns a finished search into a result, and says what there is to note about it."""

import platform
import sys
from typing import Any

import numpy as np
import torch

from feint import __version__
from feint.core.arrays import as_array, rows_of
from feint.core.options import Options
from feint.evaluation import findings
from feint.search.judge import Disagreement
from feint.search.result import Cost, Result
from feint.search.search import Search
from feint.threats.space import Space
from feint.threats.tabular.frames import listing

_SHOWN = 12
_ENOUGH_ROWS = 200


def block_result(
    search: Search, space: Space, span: slice, cost: Cost, settings: dict[str, Any]
) -> Result:
    judge, classes = search.judge, search.classes()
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
    outputs = "probabilities" if model.output_format.probabilities else "logits"
    knowledge = "white box" if search.read_structure or model.gradients else "black box"
    origin = getattr(space.threat.domain, "scales_from", None)
    return {
        "random_model": search.judge.draws > 1,
        "knowledge": knowledge,
        "levels": space.levels,
        "scales_from": origin and str(origin),
        "seed": int(options.seed),
        "device": str(model.device),
        "batch_size": int(model.batch_size),
        "precision": "fast" if model.has_half_copy else "full",
        "outputs": outputs if "scores" in model.offers else "labels",
        "threshold": options.threshold and float(options.threshold),
        "queries": options.queries and int(options.queries),
        "time_limit": options.time_limit and float(options.time_limit),
        "channel_axis": options.channel_axis,
        "versions": {"feint": __version__, "python": platform.python_version()}
        | {
            name: str(sys.modules[name].__version__)
            for name in ("torch", "numpy", *model.libraries)
        },
    }


def overall_findings(result: Result, space: Space) -> list[str]:
    return [*_near_chance(result), *result.findings, *_about_columns(space)]


def originals(result: Result, space: Space) -> dict[str, Any]:
    """A few broken samples, of as many labels as there are."""
    broken = np.flatnonzero(result.status == "broken")
    firsts = np.sort(broken[np.unique(result.label[broken], return_index=True)[1]])
    rows = np.sort(np.append(firsts, np.setdiff1d(broken[: 2 * _SHOWN], firsts))[:_SHOWN])
    inputs = rows_of(space.x, rows)
    return {"rows": rows, "inputs": inputs.detach() if isinstance(inputs, torch.Tensor) else inputs}


def _notes(search: Search, status: np.ndarray, has_gap: np.ndarray) -> list[str]:
    judge, starved, fixed = search.judge, search.budget.starved, search.judge.block.eps is not None
    undecided = torch.from_numpy(status == "undecided").to(judge.open.device)
    lost = (undecided & ~judge.gave_nan & ~starved).any()
    unproven = status == "survived" if fixed else has_gap | (status == "undecided")
    cut_short = (starved & ~(judge.found & fixed) & ~judge.certified).any()
    notes = {
        findings.NOTHING_FOUND: not fixed and lost,
        findings.NO_START: fixed and lost and search.lacked_starts,
        findings.NAN: (undecided & judge.gave_nan).any(),
        findings.OUT_OF_QUERIES: cut_short and search.budget.cap is not None,
        findings.OUT_OF_TIME: search.budget.timed_out,
        findings.UNPROVEN: search.tried_proofs and unproven.any() and not search.budget.timed_out,
    }
    return [*search.model.notes, *search.findings, *(note for note in notes if notes[note])]


def _about_columns(space: Space) -> list[str]:
    if space.table is None:
        return []
    constant = [column.name for column in space.table.columns if column.moves == "constant"]
    origin, notes = space.origin, []
    if origin and origin.rows < _ENOUGH_ROWS and (origin.under_test or origin.file):
        notes.append(findings.FEW_ROWS.format(count=origin.rows))
    if origin and origin.hides_splits:
        notes.append(findings.HIDDEN_SPLITS)
    named = {
        findings.CONSTANT: constant,
        findings.GUESSED: origin.guessed if origin else (),
        findings.NARROWED: space.table.narrowed,
    }
    return notes + [note.format(names=listing(names)) for note, names in named.items() if names]


def _near_chance(result: Result) -> list[str]:
    """A finding if the clean accuracy is what wrong preprocessing or labels would give."""
    count, chance = len(result), 1 / max(2, len(result.classes))
    accuracy = float(result.clean_correct.mean(dtype=np.float64))
    near = accuracy <= chance + 0.1 * (1 - chance) + (chance * (1 - chance) / count) ** 0.5
    if not near or count < 10 or not result.settings["labelled"]:
        return []
    return [findings.NEAR_CHANCE.format(accuracy=accuracy, chance=chance)]
