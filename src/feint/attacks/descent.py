"""The one loop that every iterative attack runs on."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace

import torch
from torch import Tensor

from feint import checks
from feint.attacks.gradients import Backprop, Gradient, ScoresOnly
from feint.attacks.objectives import Margin, Objective
from feint.attacks.search import Method, Search
from feint.attacks.steps import Annealed, Step
from feint.attacks.walk import Walk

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
    exact_share: float = 0.0

    def __post_init__(self) -> None:
        checks.whole("steps", self.steps)
        checks.whole("restarts", self.restarts)

    @property
    def name(self) -> str:
        return self.label

    def run(self, search: Search) -> None:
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
        for lanes in torch.arange(len(rows), device=rows.device).tensor_split(
            len(rows) // group + 1
        ):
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
        unsearched = True
        while walk.index < self.steps:
            if search.budget.limited:
                wanted = self.gradient.passes + 1 + 2 * judge.draws
                self._finish(walk, ~search.budget.allows(walk.rows, wanted), observe)
            if not len(walk.rows):
                return
            walk.rough = walk.progress < 1 - self.exact_share
            logits, walk.loss, gradient = self.gradient(walk, self.objective, walk.delta)
            walk.margin = walk.goal.margin(logits)
            if unsearched:
                informed = gradient.any(1) | (gradient.shape[1] == 0)
                search.searched[walk.rows[informed]] = True
                unsearched = not informed.all()
            self._notice(walk, logits, observe)

            delta = walk.delta
            walk.delta = self.step(walk, gradient)
            walk.index += 1
            search.progress.advance(share / self.steps)
            if self.early_stop and not (still_open := judge.open[walk.rows]).all():
                search.record(walk.rows[~still_open], delta[~still_open], walk.margin[~still_open])
                stopped = walk.stopped
                walk.keep(still_open)
                walk.stopped = None if stopped is None else stopped[still_open]
            if walk.stopped is not None:
                self._finish(walk, walk.stopped, observe)
        self._finish(walk, torch.ones_like(walk.rows, dtype=torch.bool), observe)

    def _notice(self, walk: Walk, logits: Tensor, observe: Observer | None) -> None:
        """Acts on the logits at the current perturbations."""
        judge = walk.search.judge
        if observe is not None:
            observe(walk, logits)
        if (walk.margin > 0).all():
            return
        if not (walk.rough and walk.search.model.has_half_copy):
            judge.gave_nan[walk.rows[walk.margin.isnan()]] = True
        if judge.draws > 1:
            return  # One draw of a random model says little; only the end of a run is judged.
        if self.early_stop:
            self._submit(walk, walk.margin <= 0, walk.delta)
        else:
            _keep_least(walk, walk.margin.where(walk.margin <= 0, torch.inf))

    def _submit(self, walk: Walk, flagged: Tensor, delta: Tensor) -> None:
        flagged = flagged & walk.search.judge.open[walk.rows]
        if flagged.any():
            walk.search.judge.submit(walk.rows[flagged], delta[flagged], self.name)

    def _finish(self, walk: Walk, ended: Tensor, observe: Observer | None) -> None:
        """Judges the flagged lanes' last perturbations, and drops those lanes."""
        if not ended.any():
            return
        last, search = replace(walk, rough=False, memory=dict(walk.memory)), walk.search
        if not ended.all():
            last.keep(ended)
        walk.keep(~ended)
        if not last.index:
            return
        margin = search.closest[last.rows]
        promising = torch.ones_like(last.rows, dtype=torch.bool)
        if observe is not None and search.judge.draws == 1:
            logits = ScoresOnly()(last, self.objective, last.delta).logits
            margin = last.goal.margin(logits)
            observe(last, logits)
            promising = ~(margin > 0)
        search.record(last.rows, last.delta, margin)
        self._submit(last, promising, last.delta)
        if "kept" in last.memory:
            self._submit(last, last.memory["kept_key"].isfinite(), last.memory["kept"])


def _keep_least(walk: Walk, key: Tensor) -> None:
    """Remembers, per lane, the perturbation with the least key so far."""
    memory = walk.memory
    if "kept" not in memory:
        memory.update(kept=torch.zeros_like(walk.delta), kept_key=torch.full_like(key, torch.inf))
    better = (key < memory["kept_key"]).nonzero()[:, 0]
    memory["kept"][better], memory["kept_key"][better] = walk.delta[better], key[better]
