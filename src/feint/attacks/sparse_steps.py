"""Step rules for L1 and L0, where a step must also decide which features move."""

from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks.steps import unblocked
from feint.search.iterate import Iterate, StatefulStep
from feint.threats.balls import L0Ball, noise, peak_of_one


@dataclass
class _Favour:
    weights: Tensor


def _with_favourites(at: Iterate, gradient: Tensor, spread: float) -> Tensor:
    """The gradient, with features weighted at random for the early part of a run.

    Otherwise runs from any start soon pick the same few features.
    """
    if not spread:
        return gradient

    def draw() -> _Favour:
        return _Favour(noise(gradient, at.context.generator).mul_(2).sub_(1))

    weights = at.state_of(_Favour, draw).weights
    return torch.addcmul(gradient, gradient, weights, value=spread * (1 - at.progress))


@dataclass(frozen=True)
class Sharp:
    """Under L1: each feature moves in proportion to its gradient, in steps that fall to 0.

    Args:
        start: The steepest feature's first step, as a share of how far it may move.
        spread: How much a run favours some features at random.
    """

    start: float = 1.2
    spread: float = 0.0

    def __call__(self, at: Iterate, gradient: Tensor) -> Tensor:
        region = at.region
        length = region.eps.clamp(max=region.width) * (self.start * (1 - at.progress))
        direction = peak_of_one(unblocked(at, _with_favourites(at, gradient, self.spread)))
        return region.project(torch.addcmul(at.delta, direction, length, value=-1))


@dataclass
class AccumulatedState:
    dense: Tensor


@dataclass(frozen=True)
class Accumulated(StatefulStep[AccumulatedState]):
    """Under L0: gradients add up in a dense point, whose best features make the perturbation.

    A feature that is left out keeps gathering evidence, until it displaces one that is in.

    Args:
        start: The first step, in widths of the domain. It falls to a tenth.
        decay: How much of the dense point fades per unit of step.
        forget: How much more of what is left out fades at each step.
        overshoot: How far outside the domain the dense point may go, as a multiple.
        spread: How much a run favours some features at random.
    """

    start: float = 2.0
    decay: float = 0.1
    forget: float = 0.0
    overshoot: float = 8.0
    spread: float = 0.6

    def init(self, at: Iterate, gradient: Tensor) -> AccumulatedState:
        return AccumulatedState(at.delta)

    def update(self, state: AccumulatedState, at: Iterate, gradient: Tensor) -> Tensor:
        region, size = at.region, self.start * (1 - 0.9 * at.progress)
        direction = peak_of_one(_with_favourites(at, gradient, self.spread))
        dense = (state.dense * (1 - self.decay * size)).sub_(direction, alpha=size * region.width)
        dense = dense.div_(self.overshoot).clamp_(region.low, region.high).mul_(self.overshoot)
        delta = region.project(dense)
        state.dense = dense.lerp_(delta, self.forget) if self.forget else dense
        return delta


@dataclass
class ExchangeState:
    """The last point that was accepted, its gradient, and the loss that the next must beat."""

    base: Tensor
    gradient: Tensor
    bar: Tensor


@dataclass(frozen=True)
class Exchange(StatefulStep[ExchangeState]):
    """Under L0, from an example: trades one feature for another, and keeps the trade if it helps.

    A whole jump does not do what its gradient says, so the gradient only suggests trades.
    After each success, one feature is dropped for good.

    Args:
        chance: How far draws may upset the gradient's order of the features.
        tolerance: A trade may raise the loss by this share of the clean margin, falling to 0.
    """

    chance: float = 0.8
    tolerance: float = 0.03

    def init(self, at: Iterate, gradient: Tensor) -> ExchangeState:
        return ExchangeState(at.delta, gradient, torch.full_like(at.loss[:, None], torch.inf))

    def update(self, state: ExchangeState, at: Iterate, gradient: Tensor) -> Tensor:
        region, ball = at.region, at.region.ball
        assert isinstance(ball, L0Ball)
        loss, adversarial = at.loss[:, None], at.is_adversarial()
        accepted = adversarial | (loss < state.bar)
        base = state.base = at.delta.where(accepted, state.base)
        gradient = state.gradient = gradient.where(accepted, state.gradient)
        slack = self.tolerance * (1 - at.progress) * at.goal.unit[:, None]
        state.bar = (loss + slack).where(accepted, state.bar).masked_fill_(adversarial, torch.inf)

        held = ball.per_group(base.abs()).sign()
        worth = ball.per_group(-gradient * base)
        worth = worth / worth.abs().amax(1, keepdim=True).clamp_(min=1e-30)
        draws = noise(worth, at.context.generator)
        leaving = (worth + 3 * self.chance * draws + 100 * (1 - held)).argmin(1, keepdim=True)
        ends = region.clip(gradient.sign().mul_(-region.width))
        gain = ball.per_group(gradient * (base - ends)).mul_(1 - held)
        entering = gain.mul_(draws.mul_(self.chance).add_(1 - self.chance)).argmax(1, keepdim=True)
        entered = torch.zeros_like(held).scatter_(1, entering, (~adversarial).to(held))
        staying = held.scatter_(1, leaving, 0.0)
        return torch.addcmul(base * ball.per_feature(staying), ends, ball.per_feature(entered))
