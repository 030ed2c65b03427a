"""The one loop that every iterative attack runs on."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace

import torch
from torch import Tensor

from feint.attacks.gradients import Backprop, Gradient, ScoresOnly
from feint.attacks.keeping import AnySuccess, Smallest
from feint.attacks.objectives import Margin, Objective
from feint.attacks.steps import Annealed, Step
from feint.core import checks
from feint.search.search import Method, Search
from feint.search.state import Walk

Start = Callable[[Walk], Tensor]
Observer = Callable[[Walk, Tensor], None]

# Lanes run in groups of about this many values. It does not depend on the batch size, so
# neither do the random numbers that a lane gets.
_GROUP_VALUES = {"cpu": 2**19, "cuda": 2**25}
_LEAST_GROUP = 8


def at_input(walk: Walk) -> Tensor:
    return torch.zeros_like(walk.region.origin)


def at_random(walk: Walk) -> Tensor:
    """A uniform draw from the ball, projected into the domain."""
    return walk.region.sample(walk.search.generator)


def at_closest(walk: Walk) -> Tensor:
    """Where the sample's best run so far ended."""
    return walk.search.attempt[walk.rows]


@dataclass(frozen=True)
class Descent(Method):
    """An attack made of parts: measure `objective` by `gradient`, then move by `step`.

    Args:
        steps: How many steps a run takes.
        start: Where a run starts: `at_input` or `at_random`.
        restarts: How many runs a sample gets, until one succeeds.
        early_stop: Drop a sample as soon as the judge accepts an example for it.
        label: The name that results give for this method.
        minimal: Ignore eps while descending, and keep the smallest success. `step` must then
            set its own radius, as `Shrinking` does.
        confidence: With `minimal`, by how much in logits a success must be past the boundary.
        exact_share: The last share of each run that stays in full precision.

    >>> from feint import attacks
    >>> step = attacks.Momentum(attacks.Annealed(), decay=0.5)
    >>> Descent(attacks.Margin(), attacks.Backprop(), step, steps=30).name
    'Descent'
    """

    objective: Objective = Margin()
    gradient: Gradient = Backprop()
    step: Step = Annealed()
    _: KW_ONLY
    steps: int = 40
    start: Start = at_input
    restarts: int = 1
    early_stop: bool = True
    label: str = "Descent"
    fp32_share: float = 0.0
    minimal: bool = False
    confidence: float = 0.0

    def __post_init__(self) -> None:
        checks.integer("steps", self.steps)
        checks.integer("restarts", self.restarts)

    @property
    def name(self) -> str:
        return self.label

    def run(self, search: Search) -> None:
        with search.within(None if self.minimal else search.region.radius):
            for restart in range(self.restarts):
                search.progress.stage(self.name, 1 / (self.restarts - restart))
                self.descend(search, search.open_rows())

    def descend(
        self,
        search: Search,
        rows: Tensor,
        rival: Tensor | None = None,
        observe: Observer | None = None,
    ) -> None:
        """One run for each entry of `rows`. `observe` is shown the logits along the way."""
        values = _GROUP_VALUES["cpu" if rows.is_cpu else "cuda"]
        group = max(_LEAST_GROUP, values // search.attempt.shape[1])
        every_lane = torch.arange(len(rows), device=rows.device)
        for lanes in every_lane.tensor_split(math.ceil(len(rows) / group) or 1):
            share = len(lanes) / max(1, len(rows))
            lanes = lanes[search.judge.open[rows[lanes]]]
            own = rows[lanes]
            goal = replace(search.goal[own], rival=None if rival is None else rival[lanes])
            walk = Walk(search, lanes, own, goal, search.region[own], torch.empty(0), self.steps)
            if len(lanes):
                walk.delta = self.start(walk)
                self._walk(walk, observe, share)
            search.progress.advance(share * (1 - walk.progress))

    def _walk(self, walk: Walk, observe: Observer | None, share: float) -> None:
        search, judge = walk.search, walk.search.judge
        uninformed = True
        while walk.index < self.steps:
            if search.budget.limited:
                wanted = self.gradient.passes + 1 + 2 * judge.draws
                self._finish(walk, ~search.budget.allows(walk.rows, wanted), observe)
            if not len(walk.rows):
                return
            walk.half = search.model.has_half_copy and walk.progress < 1 - self.fp32_share
            logits, walk.loss, gradient = self.gradient(walk, self.objective, walk.delta)
            if uninformed:
                informed = gradient.any(1) | (gradient.shape[1] == 0)
                search.searched[walk.rows[informed]] = True
                uninformed = not informed.all()
            met = self._measure(walk, logits, observe)
            if met:
                self._keeper(walk).notice(walk)

            delta, walk.delta = walk.delta, self.step(walk, gradient)
            walk.index += 1
            search.progress.advance(share / self.steps)
            if met and self.early_stop and not (wanted_still := judge.open[walk.rows]).all():
                done = ~wanted_still
                search.record(walk.rows[done], delta[done], walk.margin[done])
                walk.keep(wanted_still)
            if "stopped" in walk.memory:
                self._finish(walk, walk.memory.pop("stopped"), observe)
        self._finish(walk, torch.ones_like(walk.rows, dtype=torch.bool), observe)

    def _keeper(self, walk: Walk) -> AnySuccess | Smallest:
        if self.minimal or walk.search.judge.block.eps is None:
            return Smallest(self.name, self.confidence)
        return AnySuccess(self.name, self.early_stop)

    def _measure(self, walk: Walk, logits: Tensor, observe: Observer | None) -> bool:
        """Takes in the logits at the current perturbations. Says whether any may meet the goal."""
        walk.margin = walk.goal.margin(logits)
        if observe is not None:
            observe(walk, logits)
        if (walk.margin > 0).all():
            return False
        if not walk.half:
            walk.search.judge.gave_nan[walk.rows[walk.margin.isnan()]] = True
        return True

    def _finish(self, walk: Walk, ended: Tensor, observe: Observer | None) -> None:
        """Hands the flagged lanes' results to the judge, and drops those lanes."""
        if not ended.any():
            return
        last, keeper = replace(walk, half=False, memory=dict(walk.memory)), self._keeper(walk)
        if not ended.all():
            last.keep(ended)
        walk.keep(~ended)
        if not last.index:
            return
        # Where nobody needs the last margin, the judge's own pass is the only one.
        needed = observe is not None or isinstance(keeper, Smallest)
        if measured := needed and last.search.judge.draws == 1:
            self._measure(last, ScoresOnly()(last, self.objective, last.delta).logits, observe)
        keeper.finish(last, measured)
