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
from feint.attacks.steps import AdamState
from feint.core import checks
from feint.search.goal import Goal
from feint.search.iterate import Iterate, StatefulStep, may_have_any
from feint.search.search import Method, Search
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
    needs_eps = False

    def __post_init__(self) -> None:
        checks.integer("steps", 1 if self.steps is None else self.steps)
        checks.integer("rounds", self.rounds)
        checks.positive("confidence", self.confidence, or_zero=True)
        checks.one_of("objective", self.objective, OBJECTIVES)
        for name in ("step_size", "c"):
            if getattr(self, name) is not None:
                checks.positive(name, getattr(self, name))

    def run(self, search: Search) -> Tensor:
        step = {2: _L2Series, math.inf: _LinfSeries, 0: _L0Series}[search.region.ball.p](
            self, bounded=bool((search.domain.high - search.domain.low).isfinite().all())
        )
        return Descent(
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


@dataclass
class _SeriesState:
    """Where each sample stands in its series.

    Attributes:
        w: d = middle + half tanh(w), and `stretch` is d's derivative by w.
        count: The steps of the present run.
        least, checked: Its least total so far, and at the last check for progress.
        fails, works, met, runs: Under L2: the bracket around c, whether the present run has met
            the goal, and how many runs are over.
        tau: Under Linf.
    """

    adam: AdamState
    w: Tensor
    first_w: Tensor
    middle: Tensor
    half: Tensor
    stretch: Tensor
    c: Tensor
    count: Tensor
    least: Tensor
    checked: Tensor
    fails: Tensor
    works: Tensor
    met: Tensor
    runs: Tensor
    tau: Tensor


class _Series(StatefulStep[_SeriesState]):
    """The step rule: Adam in w, with a run's end and the next run's set-up left to each norm.

    Args:
        bounded: Whether the domain is a box, which tanh needs. If not, d is linear in w.
    """

    run_length, rate, first_c, most_runs = 1000, 0.01, 1e-3, 1000

    def __init__(self, settings: CarliniWagner, bounded: bool) -> None:
        self.settings, self._bounded = settings, bounded
        self.run_length = settings.steps or self.run_length
        self.rate = settings.step_size or self.rate
        self.first_c = settings.c or self.first_c

    def distance(self, state: _SeriesState, at: Iterate) -> tuple[Tensor, Tensor]:
        """The distance term, as a column, and its gradient."""
        return at.delta.square().sum(1, keepdim=True), 2 * at.delta

    def is_success(self, state: _SeriesState, at: Iterate, met: Tensor) -> Tensor:
        """Whether the run is over because it has what it came for."""
        return met

    def next_run(self, state: _SeriesState, at: Iterate, ended: Tensor, success: Tensor) -> Tensor:
        """Sets up the next run where one has ended. Flags the samples that have none."""
        raise NotImplementedError

    def init(self, at: Iterate, gradient: Tensor) -> _SeriesState:
        region, zero = at.region, torch.zeros_like(at.delta[:, :1])
        if self._bounded:
            half = (region.high - region.low) / 2
            middle = region.low + half
        else:  # With this scale, Adam's rate keeps its meaning.
            half, middle = torch.full_like(at.delta, region.width / 2), torch.zeros_like(at.delta)
        w = (-0.999999 * middle / half).nan_to_num(0).atanh()
        state = _SeriesState(
            *(AdamState.at_rest(gradient), w.clone(), w, middle, half, half),
            c=zero + self.first_c,
            count=zero,
            least=zero + math.inf,
            checked=zero + math.inf,
            fails=zero,
            works=zero + math.inf,
            met=zero > 0,
            runs=zero,
            tau=zero + region.width,
        )
        self._perturbation(state, at)
        return state

    def update(self, state: _SeriesState, at: Iterate, gradient: Tensor) -> Tensor:
        distance, by_delta = self.distance(state, at)
        by_w = by_delta.addcmul_(gradient, state.c).mul_(state.stretch)
        state.count = state.count + 1
        state.w.addcdiv_(*state.adam.update(by_w, state.count), value=-self.rate)

        success = self.is_success(state, at, at.is_adversarial(self.settings.confidence))
        ended = success | self._is_over(state, distance.addcmul_(state.c, at.loss[:, None]))
        if may_have_any(ended):
            at.stop((self.next_run(state, at, ended, success) & ended)[:, 0])
            for moment in (state.adam.mean, state.adam.square, state.count):
                moment.masked_fill_(ended, 0)
            for total in (state.least, state.checked):
                total.masked_fill_(ended, math.inf)
        return self._perturbation(state, at)

    def _perturbation(self, state: _SeriesState, at: Iterate) -> Tensor:
        if not self._bounded:
            state.stretch = state.half
            return at.region.clip(state.w * state.half)
        squashed = state.w.tanh()
        scaled = squashed * state.half
        state.stretch = torch.addcmul(state.half, scaled, squashed, value=-1)
        return scaled.add_(state.middle)

    def _is_over(self, state: _SeriesState, total: Tensor) -> Tensor:
        over = state.count >= self.run_length
        if not self.settings.abort_early:
            return over
        state.least = state.least.fmin(total)
        due = state.count % math.ceil(self.run_length / _CHECKS_PER_RUN) == 0
        stalled = due & ~(state.least < state.checked - 1e-4 * state.least.abs())
        state.checked = state.least.where(due, state.checked)
        return over | stalled


class _L2Series(_Series):
    run_length = 10_000

    @property
    def most_runs(self) -> int:  # type: ignore[override]
        return self.settings.rounds

    def is_success(self, state: _SeriesState, at: Iterate, met: Tensor) -> Tensor:
        state.met |= met
        return torch.zeros_like(met)

    def next_run(self, state: _SeriesState, at: Iterate, ended: Tensor, success: Tensor) -> Tensor:
        state.works = state.c.where(ended & state.met, state.works)
        state.fails = state.c.where(ended & ~state.met, state.fails)
        following = torch.where(state.works.isinf(), 10 * state.c, (state.works + state.fails) / 2)
        state.c, state.met = following.where(ended, state.c), state.met & ~ended
        state.runs, state.w = state.runs + ended, state.first_w.where(ended, state.w)
        return state.runs >= self.settings.rounds


class _LinfSeries(_Series):
    rate, first_c, largest_c = 0.005, 1e-5, 20

    def distance(self, state: _SeriesState, at: Iterate) -> tuple[Tensor, Tensor]:
        excess = at.delta.abs().sub_(state.tau).clamp_(min=0)
        return excess.sum(1, keepdim=True), excess.sign().copysign_(at.delta)

    def is_success(self, state: _SeriesState, at: Iterate, met: Tensor) -> Tensor:
        # The penalty lets entries hover just above tau.
        return met & (at.region.ball.size(at.delta)[:, None] <= 1.05 * state.tau)

    def next_run(self, state: _SeriesState, at: Iterate, ended: Tensor, success: Tensor) -> Tensor:
        tighter = 0.9 * state.tau.minimum(at.region.ball.size(at.delta)[:, None])
        state.tau = tighter.where(success, state.tau)
        state.c = (2 * state.c).where(ended & ~success, state.c)
        return (state.c > max(self.largest_c, self.first_c)) | (state.tau < 1e-5 * at.region.width)


class _L0Series(_Series):
    largest_c = 2e6

    def next_run(self, state: _SeriesState, at: Iterate, ended: Tensor, success: Tensor) -> Tensor:
        ball = at.region.ball
        assert isinstance(ball, L0Ball)
        # f is flat once the goal is met, so Adam's mean gradient stands in for g.
        mean_gradient = (state.adam.mean / state.stretch).nan_to_num_(0, 0, 0)
        worth = (at.delta * (mean_gradient - 2 * at.delta)).abs_()
        free = ball.size(state.half)[:, None]
        moved = ball.size(at.delta * (at.delta.abs() > 1e-4 * at.region.width))[:, None]
        remaining = (free - (0.3 * free.sqrt()).clamp(min=1).floor()).minimum(moved)
        kept = ball.keep(torch.ones_like(worth), worth + (state.half > 0), remaining)
        state.half = (state.half * kept).where(success, state.half)
        state.middle = (state.middle * kept).where(success, state.middle)
        state.c = (2 * state.c).where(ended & ~success, state.c)
        return (state.c > max(self.largest_c, self.first_c)) | (success & (remaining < 1))
