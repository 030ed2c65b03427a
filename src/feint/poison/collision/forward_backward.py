"""Forward-backward splitting towards a feature collision (Shafahi and others, 2018)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from feint.core import checks
from feint.core.arrays import Data, as_array
from feint.core.progress import Progress
from feint.errors import InputError
from feint.poison.retrain.network_copy import NetworkCopy
from feint.threats.balls import LinfBall, peak_of_one
from feint.threats.region import Region
from feint.threats.space import Space

_LOOKS = 0.02  # what turning into the target costs by default, as a share of the first loss
_DECAY = 0.9
_FLOOR = 0.05
_LEAST_STEP, _MOST_STEP = 0.01, 0.2  # per feature, in widths of the domain
_GROWTH, _SHRINKAGE = 1.1, 0.7


class Aims(NamedTuple):
    """For each base: its target, the target's features, and its own."""

    targets: Data
    goals: Tensor
    origins: Tensor


@dataclass(frozen=True)
class Collider:
    """Turns bases into poison, block by block. The settings are `feature_collision`'s."""

    steps: int
    beta: float | None
    watermark: float

    def __post_init__(self) -> None:
        checks.integer("steps", self.steps)
        checks.positive("watermark", self.watermark, or_zero=True)
        if self.watermark >= 1:
            raise InputError(f"watermark is an opacity below 1, such as 0.3, not {self.watermark}.")
        if self.beta is not None:
            checks.positive("beta", self.beta, or_zero=True)

    def craft(
        self, network: NetworkCopy, layer: str | None, space: Space, aims: Aims, bar: Progress
    ) -> tuple[Data, np.ndarray, np.ndarray]:
        """The poison, its distance from the bases, and the mean feature distance at each step."""
        features, modes = network.features(layer), network.gradient_modes(layer)

        def loss_and_gradient(goals: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
            def loss(found: Tensor, place: slice) -> Tensor:
                return (found - goals[place]).square().sum(1)

            bar.advance(len(points) / len(space) / (self.steps + 1))
            return features.gradient(points, loss, modes)[1:]

        poisons, sizes, distances, eps = [], [], [], space.threat.eps
        for span in space.spans:
            block, goals = space.block(span, eps), aims.goals[span]
            region, rows = block.region(features.device, features.dtype), torch.arange(len(block))
            ones = region.origin.new_ones(len(block), 1)
            towards = network.feed(aims.targets[span]).flatten(1) - region.origin
            beta = (self.beta or 0) * ones
            if self.beta is None and eps is None:
                losses = (aims.origins[span] - goals).square().sum(1, keepdim=True)
                beta = _LOOKS * losses / towards.square().sum(1, keepdim=True).clamp(min=1e-30)
            region = region.within(None if eps is None else eps * ones)
            delta, steps_taken = forward_backward(
                partial(loss_and_gradient, goals),
                region,
                self.watermark * towards,
                beta,
                self.steps,
            )
            poisons.append(block.realize(rows, delta))
            sizes.append(block.distance(rows, poisons[-1]))
            distances.append(steps_taken)
        x = space.restore(torch.cat(poisons), slice(0, len(space)))
        return x, as_array(torch.cat(sizes)), as_array(torch.cat(distances, 1).mean(1))


def forward_backward(
    loss_and_gradient: Callable[[Tensor], tuple[Tensor, Tensor]],
    region: Region,
    anchor: Tensor,
    beta: Tensor,
    steps: int,
) -> tuple[Tensor, Tensor]:
    """Minimises ||h(x) - h(target)||^2 + beta ||x - b||^2 over x = base + delta, from x = b.

    A forward step of size a on the first term alternates with the second's proximal step,

        x <- (x + 2 a beta b) / (1 + 2 a beta),

    and a projection. The paper takes over a thousand plain gradient steps. Here the forward step
    has Nesterov momentum, and each feature's a is divided by its recent gradients, as in Adam,
    so that nothing depends on the features' scale. a grows while the objective falls and shrinks
    when it rises, under an envelope that falls linearly.

    Args:
        loss_and_gradient: Gives the first term and its gradient, for flattened samples.
        anchor: b less the base: 0, or the watermark.
        beta: A column with an entry per sample.

    Returns:
        Each sample's best delta, and its feature distance at each step, shaped (steps, samples).
    """
    delta = best = region.project(anchor)
    momentum, power, distances = torch.zeros_like(delta), torch.zeros_like(delta), []
    least = previous = torch.full_like(beta, torch.inf)
    length = torch.full_like(beta, _LEAST_STEP)
    # Only in a box is the nearest point the same when features take steps of different sizes.
    in_box = region.radius is None or isinstance(region.ball, LinfBall)
    for step in range(steps + 1):
        loss, gradient = loss_and_gradient(region.origin + delta)
        distances.append(loss.sqrt())
        objective = loss[:, None] + beta * (delta - anchor).square().sum(1, keepdim=True)
        better = objective < least
        least, best = objective.where(better, least), delta.where(better, best)
        if step == steps:
            break
        length *= torch.where(objective < previous, _GROWTH, _SHRINKAGE)
        length, previous = length.clamp(_LEAST_STEP, _MOST_STEP), objective

        unit = peak_of_one(gradient * (region.high > region.low))
        unit /= unit.square().mean(1, keepdim=True).sqrt().clamp(min=1e-9)
        steepness = (gradient * unit).mean(1, keepdim=True).clamp(min=1e-30)
        rate = length * region.width * (1 - step / steps)
        if in_box:
            power.lerp_(unit.square(), 1 - _DECAY)
            rate = rate / (power / (1 - _DECAY ** (step + 1))).sqrt_().add_(_FLOOR)
        forward = delta - rate * momentum.lerp_(unit, 1 - _DECAY).lerp(unit, 1 - _DECAY)
        delta = region.project(anchor + (forward - anchor) / (1 + rate * (2 * beta / steepness)))
    return best, torch.stack(distances)
