"""Gradient descent on a perturbation's size plus c times a loss."""

import math
from dataclasses import KW_ONLY, dataclass

import numpy as np
import torch
from torch import Tensor

from feint.attacks.descent import Descent
from feint.attacks.gradients import Backprop
from feint.attacks.objectives import CrossEntropy
from feint.core import checks
from feint.core.arrays import as_array
from feint.errors import InputError
from feint.search.iterate import Iterate, StatefulStep
from feint.search.oracle import Objective
from feint.search.search import Method, Search
from feint.threats.balls import norm

RULES = ("", "success", "budget", "steps", "stalled")
_LONGEST_PATHS = 2**28


@dataclass(frozen=True)
class PenaltyDescent(Method):
    """x' -= a grad J, with J = |d|_p - c CE(x', y), or |d|_p + c CE(x', t) for a target t.

    The domain binds x', and |d| is given a gradient of 0 at 0. The result's `details["stop"]`
    says which rule ended each sample's descent: `"success"`; `"budget"`, when the next step
    would pass eps, in the threat's norm; `"steps"`; or `"stalled"`, when J changed by at most
    `tolerance`. It is empty for a sample that was not attacked.

    Cross-entropy is almost flat where a model is confident, so there the size term wins and
    the descent fails. `objective=attacks.LogOdds()` with a smaller c does not have that fault.

    Args:
        step_size: a.
        p: Any p of at least 1, or `math.inf`. By default, the threat's.
        objective: Takes the place of the cross-entropy term: `(logits, goal) -> losses` to
            minimise, where `goal.label` and `goal.target` hold class indices.
        keep_path: Add `details["path"]`, shaped (samples, steps + 1, ...), with each iterate,
            and `details["objective"]` with its J. Both are NaN after the stop.

    >>> import feint
    >>> x, method = torch.tensor([[0.6, 0.4]]), PenaltyDescent()
    >>> feint.attack(torch.nn.Identity(), x, [0], feint.L2(), method).details["stop"].tolist()
    ['success']
    """

    steps: int = 1000
    step_size: float = 5e-4
    _: KW_ONLY
    c: float = 100.0
    p: float | None = None
    tolerance: float = 1e-7
    objective: Objective = CrossEntropy()
    keep_path: bool = False

    norms = ("Linf", "L2", "L1")
    needs_eps = False

    def __post_init__(self) -> None:
        checks.integer("steps", self.steps)
        checks.positive("step_size", self.step_size)
        checks.positive("c", self.c)
        checks.positive("tolerance", self.tolerance, or_zero=True)
        if self.p is not None and not self.p >= 1:
            raise InputError(f"p must be at least 1, not {self.p}: below that it is no norm.")

    def run(self, search: Search) -> Tensor:
        step = _PenaltyStep(self, search)
        # The loop measures a point before each step, and the last point needs that too.
        informed = Descent(
            self.objective, Backprop(), step, steps=self.steps + 1, minimal=True, label=self.name
        ).run(search)
        search.details["stop"] = np.array(RULES)[as_array(step.rule)]
        if self.keep_path:
            path = as_array(step.path)
            search.details["path"] = path.reshape(*path.shape[:2], *search.shape)
            search.details["objective"] = as_array(step.values)
        return informed


@dataclass
class _PenaltyState:
    value: Tensor
    rule: Tensor


class _PenaltyStep(StatefulStep[_PenaltyState]):
    def __init__(self, settings: PenaltyDescent, search: Search) -> None:
        self._settings, origin = settings, search.region.origin
        self._eps = search.region.radius
        self.rule = torch.zeros_like(origin[:, 0], dtype=torch.long)
        length = settings.steps + 1 if settings.keep_path else 0
        if length * origin.numel() > _LONGEST_PATHS:
            raise InputError(
                f"keep_path would store {length * origin.numel():,} values, and the limit is "
                f"{_LONGEST_PATHS:,} a block. Pass fewer samples or fewer steps."
            )
        self.path = origin.new_full((len(origin), length, origin.shape[1]), torch.nan)
        self.values = origin.new_full((len(origin), length), torch.nan)

    def init(self, at: Iterate, gradient: Tensor) -> _PenaltyState:
        return _PenaltyState(torch.full_like(at.loss, math.inf), torch.zeros_like(at.rows))

    def update(self, state: _PenaltyState, at: Iterate, gradient: Tensor) -> Tensor:
        settings, region, running = self._settings, at.region, state.rule == 0
        with torch.enable_grad():
            delta = at.delta.detach().requires_grad_()
            size = norm(delta, settings.p or region.ball.p)
            (of_size,) = torch.autograd.grad(size.sum(), delta)
        value = size.detach() + settings.c * at.loss
        if settings.keep_path:
            point = region.origin + at.delta
            self.path[at.rows, at.index] = point.where(running[:, None], torch.nan)
            self.values[at.rows, at.index] = value.where(running, torch.nan)
        total = of_size.nan_to_num(0) + settings.c * gradient
        moved = region.clip(at.delta - settings.step_size * total)

        eps = math.inf if self._eps is None else self._eps[at.rows, 0]
        tests = {
            "stalled": (value - state.value).abs() <= settings.tolerance,
            "budget": region.ball.size(moved) > eps,
            "steps": torch.full_like(running, at.index == settings.steps),
            "success": at.is_adversarial()[:, 0],
        }
        for name, met in tests.items():  # Later rules win.
            state.rule.masked_fill_(met & running, RULES.index(name))
        self.rule[at.rows], state.value = state.rule, value
        at.stop(state.rule > 0)
        return torch.where(state.rule[:, None] > 0, at.delta, moved)
