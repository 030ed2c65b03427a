"""APGD (Croce and Hein, 2020): PGD that sets its own step size."""

from dataclasses import KW_ONLY, dataclass
from functools import cache
from typing import Literal

import torch
from torch import Tensor

from feint.attacks.descent import Descent, Recipe, at_random
from feint.attacks.gradients import Backprop
from feint.attacks.objectives import DLR, LogOdds
from feint.attacks.steps import downhill
from feint.core import checks
from feint.search.driver import drive
from feint.search.iterate import Iterate, StatefulStep
from feint.search.search import Search


@dataclass(frozen=True)
class APGD(Recipe):
    """`Adaptive` steps from a random start (Croce and Hein, 2020).

    Args:
        loss: `"ce"` for cross-entropy, or `"dlr"` for the difference of logits ratio.
        rivals: If above 0, an untargeted attack makes one run on the targeted DLR loss towards
            each of this many likeliest wrong classes. AutoAttack's APGD-T has 9.
        restarts: How many runs a sample gets, until one succeeds.
        early_stop: Drop a sample as soon as it is broken.
    """

    steps: int = 100
    _: KW_ONLY
    loss: Literal["ce", "dlr"] = "ce"
    rivals: int = 0
    restarts: int = 1
    early_stop: bool = True

    def recipe(self) -> Descent:
        checks.one_of("loss", self.loss, ("ce", "dlr"))
        checks.integer("rivals", self.rivals, least=0)
        return Descent(
            DLR() if self.loss == "dlr" or self.rivals else LogOdds(),
            Backprop(),
            Adaptive(),
            steps=self.steps,
            start=at_random,
            restarts=self.restarts,
            early_stop=self.early_stop,
            label=self.name,
        )

    def run(self, search: Search) -> Tensor:
        if not self.rivals or search.goal.target is not None:
            return super().run(search)
        others = search.goal.split(search.judge.clean_logits)[1]
        likeliest = others.topk(min(self.rivals, others.shape[1] - 1)).indices.T
        rivals, informed = likeliest.repeat(self.restarts, 1), torch.zeros_like(search.judge.open)
        for done, rival in enumerate(rivals):
            search.progress.stage(self.name, 1 / (len(rivals) - done))
            rows = search.open_rows()
            informed |= drive(self.recipe(), search, rows, rival[rows]).informed
        return informed


@dataclass
class AdaptiveState:
    """`falls` counts the steps since the last checkpoint that lowered the loss."""

    size: Tensor
    before: Tensor
    best: Tensor
    best_gradient: Tensor
    best_loss: Tensor
    last_loss: Tensor
    checked_loss: Tensor
    falls: Tensor
    halved: Tensor


@dataclass(frozen=True)
class Adaptive(StatefulStep[AdaptiveState]):
    """APGD's step.

    From a size of 2 eps: z = P(x + a step), and x' = P(x + 0.75 (z - x) + 0.25 (x - x_before)).
    At each checkpoint, a run that has stalled halves its size and returns to its best point.
    """

    def init(self, at: Iterate, gradient: Tensor) -> AdaptiveState:
        size, loss = 2 * at.region.eps, at.loss[:, None]
        falls, halved = torch.zeros_like(loss), torch.zeros_like(loss, dtype=torch.bool)
        return AdaptiveState(size, at.delta, at.delta, gradient, loss, loss, loss, falls, halved)

    def update(self, state: AdaptiveState, at: Iterate, gradient: Tensor) -> Tensor:
        delta, loss = at.delta, at.loss[:, None]
        state.falls, state.last_loss = state.falls + (loss < state.last_loss), loss
        better = loss < state.best_loss
        state.best = delta.where(better, state.best)
        state.best_gradient = gradient.where(better, state.best_gradient)
        state.best_loss = loss.where(better, state.best_loss)

        if interval := checkpoints(at.steps).get(at.index):
            stuck = ~state.halved & (state.best_loss >= state.checked_loss)
            state.halved = stuck | (state.falls <= 0.75 * interval)
            state.checked_loss, state.falls = state.best_loss, torch.zeros_like(loss)
            state.size = (state.size / 2).where(state.halved, state.size)
            delta = state.best.where(state.halved, delta)
            gradient = state.best_gradient.where(state.halved, gradient)

        z = downhill(at, delta, gradient, state.size)
        if at.index:
            z = at.region.project(delta.lerp(z, 0.75).add_(delta - state.before, alpha=0.25))
        state.before = delta
        return z


@cache
def checkpoints(steps: int) -> dict[int, int]:
    """APGD's checkpoints, each with the length of the interval that it ends.

    >>> list(checkpoints(100))
    [22, 41, 57, 70, 80, 87, 93, 99]
    """
    intervals, previous, percent, width = {}, 0, 22, 22
    while (step := -(-percent * steps // 100)) < steps:
        if step > previous:
            intervals[step], previous = step - previous, step
        width = max(width - 3, 6)
        percent += width
    return intervals
