"""Has finished examples judged, and keeps the model's answer about those that fail too."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.core.arrays import as_array
from feint.evaluation import findings
from feint.models.base import Answer, Model
from feint.search.search import Search
from feint.threats.space import Space


def scratch_copy(search: Search) -> Search:
    """The same search with a judge of its own, so that what it finds decides nothing."""

    def copied(owner: Any) -> Any:
        clone = copy.copy(owner)
        for name, value in vars(owner).items():
            if isinstance(value, Tensor | np.ndarray | list | dict):
                setattr(clone, name, value.clone() if isinstance(value, Tensor) else value.copy())
        return clone

    scratch = copied(search)
    scratch.judge = copied(search.judge)
    return scratch


class _Overheard:
    """A model that remembers its last answer."""

    last: Answer | None = None

    def __init__(self, model: Model) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def answer(self, points: Tensor) -> Answer:
        self.last = self._model.answer(points)
        return self.last


def hand_in(search: Search, examples: Tensor, method: str) -> None:
    """Submits one example for each sample of the block. Each costs the model one pass."""
    judge, block = search.judge, search.judge.block
    every = torch.arange(len(block), device=examples.device)
    valid = block.admits(every, examples)
    search.details["size"] = as_array(block.distance(every, examples))
    if not valid.all():
        search.findings.append(findings.INVALID_EXAMPLES)
    rows = (valid.to(judge.open.device) & ~judge.skipped).nonzero()[:, 0]
    rows = rows[search.budget.allows(rows, judge.draws, verdict=judge.draws == 1)]
    if not len(rows):
        return
    model, overheard = judge.model, _Overheard(judge.model)
    judge.model = overheard  # type: ignore[assignment]
    judge.submit_examples(rows, examples[rows.to(examples.device)], method)
    judge.model = model
    search.searched[rows] = True
    if overheard.last is not None and judge.draws == 1:
        judge.scores[rows], _, judge.prediction[rows] = overheard.last
        right = judge.prediction[rows] == judge.goal.label[rows]
        judge.correct[rows] = (right & ~judge.gave_nan[rows]).float()


def rows_of(space: Space, examples: Any, search: Search, span: slice) -> Tensor:
    """A block's part of the examples that `space.others` has read."""
    return space.rows(examples, span).to(search.judge.block.inputs.device)
