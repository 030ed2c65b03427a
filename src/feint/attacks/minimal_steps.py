"""What attacks on the smallest perturbation share. Their step rules set their own radius."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from feint.attacks.descent import Descent, Recipe
from feint.attacks.gradients import Backprop
from feint.core import checks
from feint.search.iterate import Iterate, StatefulStep, Step, may_have_any
from feint.search.oracle import Objective

# In widths of the domain. It keeps a radius finite where there are no bounds.
FARTHEST = 1e6


class MinimalRecipe(Recipe):
    """Keeps its smallest success. Given an eps, the judge holds the result to it."""

    steps: int

    needs_eps = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name != "steps":
                checks.positive(name, value)
        super().__post_init__()

    def descent(self, objective: Objective, step: Step) -> Descent:
        return Descent(objective, Backprop(), step, steps=self.steps, minimal=True, fp32_share=0.25)


@dataclass(frozen=True)
class Linearised:
    """Jumps to the nearest point past the boundary, taking the loss as linear."""

    def __call__(self, at: Iterate, gradient: Tensor) -> Tensor:
        loss = at.loss - (gradient * at.delta).sum(1)
        drop = 1.0001 * loss + 2 * at.goal.tolerance
        return at.region.project(at.region.cheapest(gradient, drop[:, None]))


@dataclass
class ShrinkingState:
    """`streak` counts the steps in a row that ended on the same side of the boundary."""

    radius: Tensor
    largest: Tensor
    streak: Tensor
    was_adversarial: Tensor


@dataclass(frozen=True)
class Shrinking(StatefulStep[ShrinkingState]):
    """Runs any step rule for a given eps inside a radius that follows the boundary.

    As in FMN, the radius falls after a success and rises after a failure, by a share that
    narrows geometrically from `start` to `end`. It begins at the sample's best distance so
    far, or else at a linear estimate. It grows quickly until the sample has an example, and
    falls ever faster during a streak of successes.
    """

    step: Step
    start: float = 0.1
    end: float = 0.003

    def init(self, at: Iterate, gradient: Tensor) -> ShrinkingState:
        region, radius = at.region, at.known_size[:, None]
        if may_have_any(radius.isinf()):
            guess = region.ball.size(Linearised()(at, gradient))[:, None]
            guess = guess.where(guess > 0, torch.inf).minimum(0.1 * region.diameter(1))
            radius = radius.where(radius.isfinite(), guess)
        streak = torch.zeros_like(radius)
        return ShrinkingState(radius, region.diameter(FARTHEST), streak, at.is_adversarial())

    def update(self, state: ShrinkingState, at: Iterate, gradient: Tensor) -> Tensor:
        ball, least = at.region.ball, at.least_size.minimum(at.known_size[:, None])
        if at.index:
            self._follow_boundary(state, at, least)
        # Only a smaller example is of use, and a wider ball would lead the run elsewhere. Under
        # L1 that is wanted: a wider ball is how a run comes upon other features.
        if ball.counts:
            ceiling = (least - 1).clamp(min=1)
        else:
            ceiling = (2 if ball.is_sparse else 1.05) * least
        state.radius = state.radius.minimum(state.largest).minimum(ceiling)
        radius = state.radius.round().clamp(min=1) if ball.counts else state.radius
        return self.step(replace(at, region=at.region.within(radius)), gradient)

    def _follow_boundary(self, state: ShrinkingState, at: Iterate, least: Tensor) -> None:
        ball, adversarial = at.region.ball, at.is_adversarial()
        state.streak = (state.streak + 1) * (adversarial == state.was_adversarial)
        state.was_adversarial = adversarial
        share = self.start * (self.end / self.start) ** at.progress
        haste = (1.5 ** (state.streak - 1).clamp(0, 20)).where(adversarial, 1)
        factor = 1 + (share * haste).clamp(max=0.6)
        used = ball.size(at.delta)[:, None] + (0.5 if ball.counts else 0)
        risen = state.radius * factor.where(least.isfinite(), 1.4)
        state.radius = torch.where(adversarial, state.radius.minimum(used) / factor, risen)
