"""Tells integrity from availability: which samples can cross between harmful and benign."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.core.arrays import as_array
from feint.errors import InputError
from feint.search.goal import Goal
from feint.search.search import Method, Search


def find_crossings(search: Search, covered: Tensor, harmful: Any, method: Method) -> None:
    """Adds `harmful` and `crossing_distance` to the details.

    With several classes on a side, an example may only have moved within it. Such a sample is
    attacked again, towards each class of the other side.
    """
    judge, goal = search.judge, search.goal
    labels = _labels(harmful)
    is_harmful = goal.label.new_tensor([label in labels for label in search.classes().tolist()]) > 0
    side = is_harmful[goal.label]
    distance = _distances(search, covered, is_harmful[judge.prediction] != side)
    distance[as_array(is_harmful[judge.clean_prediction] != side)] = 0
    astray = (judge.found | judge.misclassified) & torch.from_numpy(distance > 0).to(side)
    astray &= is_harmful[judge.prediction] == side
    for target in range(min(len(is_harmful), judge.clean_logits.shape[1])):
        wanted = astray & (side != is_harmful[target])
        if goal.target is not None or not wanted.any():
            continue
        again = search.afresh(Goal(goal.label, torch.full_like(goal.label, target)))
        with again.judge.only(wanted):
            tried = method.run(again)
        again.judge.give_verdicts()
        found, sizes = again.judge.found & wanted, _distances(again, tried, again.judge.found)
        # An undecided try leaves the sample undecided, unless some other try crosses.
        better = as_array(wanted) & np.where(
            np.isfinite(sizes), ~(distance <= sizes), np.isinf(distance)
        )
        distance[better] = sizes[better]
        if judge.block.eps is not None:
            judge.adopt(again.judge, found & ~judge.misclassified)
            astray &= ~found
    search.details |= {"harmful": as_array(side), "crossing_distance": distance}


def _distances(search: Search, covered: Tensor, crossed: Tensor) -> np.ndarray:
    """The size of each example that crosses; otherwise inf, or NaN if the sample is undecided."""
    judge = search.judge
    rows = torch.arange(len(crossed), device=judge.examples.device)
    sizes = as_array(judge.block.distance(rows, judge.examples))
    missing = np.where(judge.status(covered) == "undecided", np.nan, np.inf)
    return np.where(as_array(crossed & judge.found), sizes, missing)


def check(search: Search, harmful: Any) -> None:
    labels, known = _labels(harmful), search.classes().tolist()
    if unknown := [label for label in labels if label not in known]:
        raise InputError(f"harmful names {unknown[0]!r}, but the classes are {str(known)[:200]}.")
    if not labels or (set(labels) == set(known) and len(known) > 1):
        raise InputError("harmful must name some of the classes, but not all.")


def _labels(harmful: Any) -> list[Any]:
    if isinstance(harmful, set | frozenset):
        return list(harmful)
    return np.atleast_1d(as_array(harmful)).tolist()
