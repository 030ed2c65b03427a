"""Transfer attacks that seek a flat region of the loss, by sampling around the iterate.

Their papers' g ascends the cross-entropy, and so is minus the gradient that parts return. Under
L2, eps / sqrt(features) takes the place of eps in a draw.
"""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from feint.attacks.gradients import Averaged, mean_of
from feint.attacks.steps import Momentum, Steepest, per_feature
from feint.attacks.transferable import Transferable
from feint.attacks.transforms import uniform
from feint.attacks.wrappers import moved
from feint.core import checks
from feint.search.iterate import Gradient, Iterate, Step
from feint.search.oracle import Estimate, Objective
from feint.threats.balls import L1Ball


def _nearby(at: Iterate, delta: Tensor, reach: float) -> Tensor:
    draws = uniform(delta, at.context.generator, *delta.shape)
    return moved(at, delta, draws.mul_(reach * per_feature(at.region, at.region.eps)))


def _over_mean_size(gradient: Tensor) -> Tensor:
    return L1Ball().unit(gradient).mul_(gradient.shape[1])


@dataclass(frozen=True)
class _Extrapolated:
    """One of PGN's samples."""

    attack: "PGN"

    @property
    def passes(self) -> int:
        return 2 * self.attack.gradient.passes

    def __call__(self, at: Iterate, objective: Objective, delta: Tensor) -> Estimate:
        attack = self.attack
        length = per_feature(at.region, attack.step_size or at.region.eps / at.steps)
        near = _nearby(at, delta, attack.reach)
        logits, loss, first = attack.gradient(at, objective, near)
        stepped = moved(at, near, length * _over_mean_size(first))
        second = attack.gradient(at, objective, stepped).gradient
        return Estimate(logits, loss, first.lerp(second, attack.balance))


@dataclass(frozen=True, kw_only=True)
class PGN(Transferable):
    """MI-FGSM with a penalty on the gradient's norm (Ge and others, 2023).

    At each of `draws` points x' + U(+-reach eps), it blends g with the gradient after a step of
    -a g / mean|g|, which has the weight `balance`. A draw takes two gradients.
    """

    decay: float = 1.0
    draws: int = 20
    reach: float = 3.0
    balance: float = 0.5

    def part(self) -> Gradient:
        checks.positive("reach", self.reach, or_zero=True)
        checks.share("balance", self.balance)
        return Averaged(_Extrapolated(self), self.draws)


@dataclass
class _Lead:
    h: Tensor


@dataclass(frozen=True)
class MEF(Transferable):
    """Maximin expected flatness (Qiu and others, 2024), by default in steps of eps / 10.

    Sample i is x' + U(+-reach eps) + lead eps h_i, and then h_i = g_i / mean|g_i| - 0.9 h_i.
    The step has momentum along the mean of the g_i.
    """

    steps: int = 20
    _: KW_ONLY
    decay: float = 0.5
    draws: int = 20
    reach: float = 2.0
    lead: float = 0.15

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.integer("draws", self.draws)
        for name in ("reach", "lead"):
            checks.positive(name, getattr(self, name), or_zero=True)

    @property
    def passes(self) -> int:
        return self.draws * self.gradient.passes

    def step(self) -> Step:
        return Momentum(Steepest(self.step_size, share=0.1), self.decay)

    def __call__(self, at: Iterate, objective: Objective, delta: Tensor) -> Estimate:
        return mean_of(self._sample(at, objective, delta) for _ in range(self.draws))

    def _sample(self, at: Iterate, objective: Objective, delta: Tensor) -> Estimate:
        state = at.state_of(_Lead, lambda: _Lead(torch.zeros_like(delta)))
        lead = self.lead * per_feature(at.region, at.region.eps)
        sample = moved(at, _nearby(at, delta, self.reach), lead * state.h)
        estimate = self.gradient(at, objective, sample)
        state.h = -_over_mean_size(estimate.gradient) - 0.9 * state.h
        return estimate
