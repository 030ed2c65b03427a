"""The attacks of Carlini and Wagner (2017).

Each is a series of Adam runs on distance + c f(x'), in the variable w of x' = (tanh w + 1) / 2.
Every sample moves through its series at its own pace, so none waits for the slowest.
"""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from feint.attacks.descent import Descent
from feint.attacks.gradients import Backprop
from feint.attacks.minimal_steps import adam
from feint.core import checks
from feint.search.goal import Goal
from feint.search.search import Method, Search
from feint.search.state import Walk
from feint.threats.balls import L0Ball

OBJECTIVES = ("margin", "probability_margin", "softplus", "probability")
_CHECKS_PER_RUN = 10


@dataclass(frozen=True)
class CarliniWagner(Method):
    """Minimises distance + c f(x'), with a search on c for each sample.

    - L2: the distance is |d|^2. c is multiplied by 10 until a run succeeds, then bisected.
    - Linf: the distance is the sum of max(|d_i| - tau, 0). After each success, tau becomes
      0.9 min(tau, |d|_inf). c doubles after a failure, up to 20.
    - L0: runs of the L2 attack. After each success, the features of least |d_i g_i| are
      frozen. c doubles after a failure, up to 2e6.

    A run also ends when a tenth of its steps have brought no progress.

    Args:
        steps: The most steps in one run: by default 10,000 under L2, and 1,000 otherwise.
        step_size: Adam's rate: by default 0.005 under Linf, and 0.01 otherwise.
        confidence: kappa, by how much in logits an example must be past the boundary.
        rounds: How many values of c are tried under L2.
        c: The first c: by default 1e-5 under Linf, and 0.001 otherwise.
        objective: f. With F the probabilities and u the margin between them, `"margin"` is
            max(the logits' margin + kappa, 0); `"probability_margin"` is max(u, 0);
            `"softplus"` is ln(1 + e^u) - ln 2; and `"probability"` is max(0.5 - F_target, 0),
            or max(F_label - 0.5, 0) without a target. The last three saturate.
        abort_early: End a run that makes no progress.
    """

    steps: int | None = None
    step_size: float | None = None
    _: KW_ONLY
    confidence: float = 0.0
    rounds: int = 9
    c: float | None = None
    objective: Literal["margin", "probability_margin", "softplus", "probability"] = "margin"
    abort_early: bool = True

    norms = ("L2", "Linf", "L0")
    minimal = True

    def __post_init__(self) -> None:
        checks.integer("steps", 1 if self.steps is None else self.steps)
        checks.integer("rounds", self.rounds)
        checks.positive("confidence", self.confidence, or_zero=True)
        checks.one_of("objective", self.objective, OBJECTIVES)
        for name in ("step_size", "c"):
            if getattr(self, name) is not None:
                checks.positive(name, getattr(self, name))

    def run(self, search: Search) -> None:
        step = {2: _L2Series, math.inf: _LinfSeries, 0: _L0Series}[search.region.ball.p](self)
        Descent(
            self.loss,
            Backprop(),
            step,
            steps=step.run_length * step.most_runs,
            minimal=True,
            confidence=self.confidence,
            label=self.name,
        ).run(search)

    def loss(self, logits: Tensor, goal: Goal) -> Tensor:
        """f, for each row."""
        if self.objective == "margin":
            return (goal.margin(logits) + self.confidence).clamp(min=0)
        own = (goal.label if goal.target is None else goal.target)[:, None]
        sign = 1 if goal.target is None else -1
        handicap = torch.zeros_like(logits).scatter_(1, own, sign * self.confidence)
        probabilities = (logits + handicap).softmax(1)
        if self.objective == "probability":
            return (sign * (probabilities.gather(1, own)[:, 0] - 0.5)).clamp(min=0)
        u = goal.margin(probabilities)
        return (
            functional.softplus(u) - math.log(2) if self.objective == "softplus" else u.clamp(min=0)
        )


class _Series:
    """The step rule: Adam in w, with a run's end and the next run's set-up left to each norm.

    Per lane, memory holds `w`, `c`, and `count`, the steps of the current run.
    """

    run_length, rate, first_c, most_runs = 1000, 0.01, 1e-3, 1000

    def __init__(self, settings: CarliniWagner) -> None:
        self.settings = settings
        self.run_length = settings.steps or self.run_length
        self.rate = settings.step_size or self.rate
        self.first_c = settings.c or self.first_c

    def begin(self, walk: Walk) -> None:
        """Adds to memory what the series needs."""

    def distance(self, walk: Walk) -> tuple[Tensor, Tensor]:
        """The distance term, as a column, and its gradient."""
        return walk.delta.square().sum(1, keepdim=True), 2 * walk.delta

    def is_success(self, walk: Walk, met: Tensor) -> Tensor:
        """Whether the run is over because it has what it came for."""
        return met

    def next_run(self, walk: Walk, ended: Tensor, success: Tensor, gradient: Tensor) -> Tensor:
        """Sets up the next run of the ended lanes. Flags those that have none."""
        raise NotImplementedError

    def __call__(self, walk: Walk, gradient: Tensor) -> Tensor:
        memory = walk.memory
        if not walk.index:
            self._begin(walk)
        met = walk.beyond(self.settings.confidence)[:, None]
        distance, slope = self.distance(walk)
        slope = slope.addcmul_(gradient, memory["c"]).mul_(memory["stretch"])
        memory["count"] += 1
        memory["w"].addcdiv_(*adam(walk, slope, memory["count"]), value=-self.rate)

        success = self.is_success(walk, met)
        ended = success | self._is_over(memory, distance.addcmul_(memory["c"], walk.loss[:, None]))
        if ended.any():
            walk.stop((self.next_run(walk, ended, success, gradient) & ended)[:, 0])
            lanes = ended.nonzero()[:, 0]
            for name, value in {
                "mean": 0,
                "square": 0,
                "count": 0,
                "least": math.inf,
                "checked": math.inf,
            }.items():
                memory[name].index_fill_(0, lanes, value)
        return self._perturbation(walk)

    def _begin(self, walk: Walk) -> None:
        region, column = walk.region, torch.zeros_like(walk.delta[:, :1])
        # tanh needs a box. Features without one get a wide one, and Adam's rate keeps its meaning.
        bounded = (region.high - region.low).isfinite()
        self._bounded = bool(bounded.all())
        half = (
            (region.high - region.low) / 2
            if self._bounded
            else torch.full_like(walk.delta, region.width / 2)
        )
        middle = region.low + half if self._bounded else torch.zeros_like(half)
        start = (-0.999999 * middle / half).nan_to_num(0).atanh()
        walk.memory.update(half=half, middle=middle, start=start, w=start.clone())
        walk.memory.update(c=column + self.first_c, count=column.clone())
        walk.memory.update(least=column + math.inf, checked=column + math.inf)
        self.begin(walk)
        self._perturbation(walk)

    def _perturbation(self, walk: Walk) -> Tensor:
        """d for the current w. Its derivative by w is left in memory as `stretch`."""
        memory = walk.memory
        if not self._bounded:
            memory["stretch"] = memory["half"]
            return walk.region.clip(memory["w"] * memory["half"])
        squashed = memory["w"].tanh()
        scaled = squashed * memory["half"]
        memory["stretch"] = torch.addcmul(memory["half"], scaled, squashed, value=-1)
        return scaled.add_(memory["middle"])

    def _is_over(self, memory: dict[str, Tensor], total: Tensor) -> Tensor:
        over = memory["count"] >= self.run_length
        if not self.settings.abort_early:
            return over
        memory["least"] = least = memory["least"].fmin(total)
        due = memory["count"] % math.ceil(self.run_length / _CHECKS_PER_RUN) == 0
        stalled = due & ~(least < memory["checked"] - 1e-4 * least.abs())
        memory["checked"] = least.where(due, memory["checked"])
        return over | stalled


class _L2Series(_Series):
    run_length = 10_000

    def begin(self, walk: Walk) -> None:
        c = walk.memory["c"]
        walk.memory.update(fails=0 * c, works=c + math.inf, runs=0 * c, met=c < 0)

    @property
    def most_runs(self) -> int:  # type: ignore[override]
        return self.settings.rounds

    def is_success(self, walk: Walk, met: Tensor) -> Tensor:
        walk.memory["met"] |= met
        return torch.zeros_like(met)

    def next_run(self, walk: Walk, ended: Tensor, success: Tensor, gradient: Tensor) -> Tensor:
        memory = walk.memory
        c, met = memory["c"], memory["met"]
        works, fails = c.where(ended & met, memory["works"]), c.where(ended & ~met, memory["fails"])
        following = torch.where(works.isinf(), 10 * c, (works + fails) / 2)
        memory.update(works=works, fails=fails, c=following.where(ended, c), met=met & ~ended)
        memory.update(runs=memory["runs"] + ended, w=memory["start"].where(ended, memory["w"]))
        return memory["runs"] >= self.settings.rounds


class _LinfSeries(_Series):
    rate, first_c, largest_c = 0.005, 1e-5, 20

    def begin(self, walk: Walk) -> None:
        walk.memory["tau"] = torch.full_like(walk.memory["c"], walk.region.width)

    def distance(self, walk: Walk) -> tuple[Tensor, Tensor]:
        excess = walk.delta.abs().sub_(walk.memory["tau"]).clamp_(min=0)
        return excess.sum(1, keepdim=True), excess.sign().copysign_(walk.delta)

    def is_success(self, walk: Walk, met: Tensor) -> Tensor:
        # The penalty lets entries hover just above tau.
        return met & (walk.region.ball.size(walk.delta)[:, None] <= 1.05 * walk.memory["tau"])

    def next_run(self, walk: Walk, ended: Tensor, success: Tensor, gradient: Tensor) -> Tensor:
        memory = walk.memory
        tighter = 0.9 * memory["tau"].minimum(walk.region.ball.size(walk.delta)[:, None])
        memory["tau"] = tighter.where(success, memory["tau"])
        memory["c"] = (2 * memory["c"]).where(ended & ~success, memory["c"])
        return (memory["c"] > max(self.largest_c, self.first_c)) | (
            memory["tau"] < 1e-5 * walk.region.width
        )


class _L0Series(_Series):
    largest_c = 2e6

    def next_run(self, walk: Walk, ended: Tensor, success: Tensor, gradient: Tensor) -> Tensor:
        memory, ball = walk.memory, walk.region.ball
        assert isinstance(ball, L0Ball)
        # f is flat once the goal is met, so Adam's mean gradient stands in for g.
        pull = (memory["mean"] / memory["stretch"]).nan_to_num_(0, 0, 0)
        worth = (walk.delta * (pull - 2 * walk.delta)).abs_()
        free = ball.size(memory["half"])[:, None]
        moved = ball.size(walk.delta * (walk.delta.abs() > 1e-4 * walk.region.width))[:, None]
        remaining = (free - (0.3 * free.sqrt()).clamp(min=1).floor()).minimum(moved)
        kept = ball.keep(torch.ones_like(worth), worth + (memory["half"] > 0), remaining)
        for name in ("half", "middle"):
            memory[name] = (memory[name] * kept).where(success, memory[name])
        memory["c"] = (2 * memory["c"]).where(ended & ~success, memory["c"])
        return (memory["c"] > max(self.largest_c, self.first_c)) | (success & (remaining < 1))
