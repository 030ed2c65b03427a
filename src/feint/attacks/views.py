"""Gradient parts that wrap another, and change where it looks or what it returns.

They move only what the model is shown. The iterate itself is never transformed.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks.gradients import Estimate, Gradient
from feint.attacks.objectives import Objective
from feint.attacks.pictures import Layout, Transform, blurred
from feint.core import checks
from feint.search.state import Walk
from feint.threats.balls import noise


def moved(walk: Walk, delta: Tensor, move: Tensor) -> Tensor:
    """delta + move, wherever the mask lets a feature change. It may leave the ball."""
    return delta.addcmul(move, (walk.region.high - walk.region.low).sign_())


@dataclass(frozen=True)
class Wrapper:
    """The base of parts that call another gradient part once."""

    gradient: Gradient

    @property
    def passes(self) -> int:
        return self.gradient.passes


@dataclass(frozen=True)
class Transformed(Wrapper):
    """The gradient of the loss at T(x'), for a fresh random transform T of the picture.

    Args:
        transform: `ResizePad`, `Warp`, `ShuffleBlocks`, or any differentiable function of
            pictures shaped (samples, channels, height, width) and a `torch.Generator`.
        probability: How often a step uses the transform.
    """

    transform: Transform
    probability: float = 1.0

    def __post_init__(self) -> None:
        checks.share("probability", self.probability)

    def __call__(self, walk: Walk, objective: Objective, delta: Tensor) -> Estimate:
        search, origin = walk.search, walk.region.origin
        layout = Layout.of(search.shape, search.channel_axis)
        if self.probability < 1 and noise(delta[0, 0], search.generator) >= self.probability:
            return self.gradient(walk, objective, delta)
        points = (origin + delta).requires_grad_()
        with torch.enable_grad():
            shown = layout.rows(self.transform(layout.pictures(points), search.generator))
        logits, loss, slope = self.gradient(walk, objective, shown.detach() - origin)
        # Passing `slope` to autograd instead would make it import SymPy, which takes a while.
        with torch.enable_grad():
            product = shown.flatten() @ slope.flatten().to(shown)
        return Estimate(logits, loss, torch.autograd.grad(product, points)[0])


@dataclass(frozen=True)
class Noisy(Wrapper):
    """The gradient at x' + N(0, sigma^2), with `sigma` in the data's units."""

    sigma: float

    def __post_init__(self) -> None:
        checks.positive("sigma", self.sigma, or_zero=True)

    def __call__(self, walk: Walk, objective: Objective, delta: Tensor) -> Estimate:
        draws = noise(delta, walk.search.generator, normal=True)
        return self.gradient(walk, objective, moved(walk, delta, draws.mul_(self.sigma)))


@dataclass(frozen=True)
class Partway(Wrapper):
    """The gradient at x + share * delta.

    The surrogate is fooled long before a victim is. Partway there it still sees the features
    of the true class, which are the ones that the victim shares.
    """

    share: float = 0.5

    def __post_init__(self) -> None:
        checks.share("share", self.share)

    def __call__(self, walk: Walk, objective: Objective, delta: Tensor) -> Estimate:
        return self.gradient(walk, objective, self.share * delta)


@dataclass(frozen=True)
class Blurred(Wrapper):
    """The gradient, blurred by a Gaussian of `sigma` pixels (TI; Dong and others, 2019)."""

    sigma: float = 1.0

    def __post_init__(self) -> None:
        checks.positive("sigma", self.sigma)

    def __call__(self, walk: Walk, objective: Objective, delta: Tensor) -> Estimate:
        layout = Layout.of(walk.search.shape, walk.search.channel_axis)
        logits, loss, slope = self.gradient(walk, objective, delta)
        return Estimate(logits, loss, layout.rows(blurred(layout.pictures(slope), self.sigma)))
