"""Transfer attacks that seek a flat region of the loss, by sampling around the iterate.

Their papers' g ascends the cross-entropy, and so is minus the gradient that parts return. Under
L2, eps / sqrt(features) takes the place of eps in a draw.
"""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from feint.attacks.gradients import Averaged, Estimate, Gradient
from feint.attacks.objectives import Objective
from feint.attacks.pictures import uniform
from feint.attacks.steps import Momentum, Steepest, Step, per_feature
from feint.attacks.transferable import Transferable
from feint.attacks.views import moved
from feint.core import checks
from feint.search.state import Walk
from feint.threats.balls import L1Ball


def _nearby(walk: Walk, delta: Tensor, reach: float) -> Tensor:
    draws = uniform(delta, walk.search.generator, *delta.shape)
    return moved(walk, delta, draws.mul_(reach * per_feature(walk.region, walk.region.eps)))


def _over_mean_size(gradient: Tensor) -> Tensor:
    return L1Ball().unit(gradient).mul_(gradient.shape[1])


@dataclass(frozen=True)
class _Extrapolated:
    """One of PGN's samples."""

    attack: "PGN"

    @property
    def passes(self) -> int:
        return 2 * self.attack.gradient.passes

    def __call__(self, walk: Walk, objective: Objective, delta: Tensor) -> Estimate:
        attack = self.attack
        length = per_feature(walk.region, attack.step_size or walk.region.eps / walk.steps)
        near = _nearby(walk, delta, attack.reach)
        logits, loss, first = attack.gradient(walk, objective, near)
        stepped = moved(walk, near, length * _over_mean_size(first))
        second = attack.gradient(walk, objective, stepped).gradient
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

    def __call__(self, walk: Walk, objective: Objective, delta: Tensor) -> Estimate:
        lead, totals = self.lead * per_feature(walk.region, walk.region.eps), [torch.zeros(())] * 3
        for draw in range(self.draws):
            h = walk.memory.get(f"lead {draw}", delta.new_zeros(()))
            sample = moved(walk, _nearby(walk, delta, self.reach), lead * h)
            estimate = self.gradient(walk, objective, sample)
            walk.memory[f"lead {draw}"] = -_over_mean_size(estimate.gradient) - 0.9 * h
            totals = [total + part for total, part in zip(totals, estimate, strict=True)]
        return Estimate(*(total / self.draws for total in totals))
