"""Gradient parts that wrap another, and change where it looks or how it goes backward.

They move only what the model is shown. The iterate itself is never transformed.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import repeat

import torch
from torch import Tensor

from feint.attacks.transforms import DrawsOnHost, Transform, blurred
from feint.core import checks
from feint.core.findings import Finding
from feint.core.images import ImageLayout
from feint.errors import FeintWarning, InputError
from feint.models.backward.autograd_graph import favour_skips
from feint.models.backward.smoothing import OnActivations, SmoothInProportion
from feint.search.iterate import Gradient, Iterate
from feint.search.oracle import Estimate, Objective
from feint.threats.balls import noise

NO_ACTIVATIONS = Finding(
    "no_activations",
    "{method} found no activations to act on between the model's input and its logits, so it "
    "used the ordinary gradient.",
)


def _image_layout(at: Iterate) -> ImageLayout:
    layout = at.context.layout
    if not layout.is_image:
        raise InputError(
            f"This attack moves pixels about, and samples shaped {layout.shape} are not pictures. "
            "Give x a height and a width, and let the model flatten them; or use a method "
            "for any input, such as attacks.SmoothedGradient()."
        )
    return layout


def moved(at: Iterate, delta: Tensor, move: Tensor) -> Tensor:
    """delta + move, wherever the mask lets a feature change. It may leave the ball."""
    return delta.addcmul(move, (at.region.high - at.region.low).sign_())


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

    def __call__(self, at: Iterate, objective: Objective, delta: Tensor) -> Estimate:
        layout, origin, host = _image_layout(at), at.region.origin, at.context.host_generator
        is_certain = self.probability == 1
        if not (is_certain or torch.rand((), dtype=delta.dtype, generator=host) < self.probability):
            return self.gradient(at, objective, delta)
        generator = host if isinstance(self.transform, DrawsOnHost) else at.context.generator
        points = (origin + delta).requires_grad_()
        with torch.enable_grad():
            shown = layout.rows(self.transform(layout.images(points), generator))
        logits, loss, gradient = self.gradient(at, objective, shown.detach() - origin)
        # Passing `gradient` to autograd instead would make it import SymPy, which takes a while.
        with torch.enable_grad():
            product = shown.flatten() @ gradient.flatten().to(shown)
        return Estimate(logits, loss, torch.autograd.grad(product, points)[0])


@dataclass(frozen=True)
class Noisy(Wrapper):
    """The gradient at x' + N(0, sigma^2), with `sigma` in the data's units."""

    sigma: float

    def __post_init__(self) -> None:
        checks.positive("sigma", self.sigma, or_zero=True)

    def __call__(self, at: Iterate, objective: Objective, delta: Tensor) -> Estimate:
        draws = noise(delta, at.context.generator, normal=True)
        return self.gradient(at, objective, moved(at, delta, draws.mul_(self.sigma)))


@dataclass(frozen=True)
class Partway(Wrapper):
    """The gradient at x + share * delta.

    The surrogate is fooled long before a victim is. Partway there it still sees the features
    of the true class, which are the ones that the victim shares.
    """

    share: float = 0.5

    def __post_init__(self) -> None:
        checks.share("share", self.share)

    def __call__(self, at: Iterate, objective: Objective, delta: Tensor) -> Estimate:
        return self.gradient(at, objective, self.share * delta)


@dataclass(frozen=True)
class Blurred(Wrapper):
    """The gradient, blurred by a Gaussian of `sigma` pixels (TI; Dong and others, 2019)."""

    sigma: float = 1.0

    def __post_init__(self) -> None:
        checks.positive("sigma", self.sigma)

    def __call__(self, at: Iterate, objective: Objective, delta: Tensor) -> Estimate:
        layout = _image_layout(at)
        logits, loss, gradient = self.gradient(at, objective, delta)
        return Estimate(logits, loss, layout.rows(blurred(layout.images(gradient), self.sigma)))


@dataclass(frozen=True)
class UnderMode(Wrapper):
    """The gradient, with a function mode acting on the model's activations.

    Args:
        outer: Whether the mode must see each operation first, to find the nodes that others make.
        method: The name under which to tell the user if the mode found nothing to act on.
    """

    mode: Callable[[], OnActivations]
    outer: bool = False
    method: str | None = None

    def __call__(self, at: Iterate, objective: Objective, delta: Tensor) -> Estimate:
        made: list[OnActivations] = []

        def make() -> OnActivations:
            made.append(self.mode())
            return made[-1]

        def conclude(logits: Tensor) -> None:
            if made:  # An estimator's copy runs under no modes.
                made[-1].conclude(logits)

        backward = replace(at.backward, hooks=(conclude, *at.backward.hooks))
        if self.outer:
            backward = replace(backward, outer=(make, *backward.outer))
        else:
            backward = replace(backward, inner=(*backward.inner, make))
        estimate = self.gradient(replace(at, backward=backward), objective, delta)
        if self.method and not any(mode.acted for mode in made):
            finding = NO_ACTIVATIONS.format(method=self.method)
            if finding not in at.context.findings:
                at.context.findings.append(finding)
                warnings.warn(finding, FeintWarning, stacklevel=2)
        return estimate


@dataclass(frozen=True)
class Softened(Wrapper):
    """Smooths each activation's slope over `share` of the spread of that layer's values.

    Unlike `SmoothBackprop`'s one width, that suits a network whatever the scale of its layers.
    """

    share: float = 0.35

    def __post_init__(self) -> None:
        checks.positive("share", self.share)

    def __call__(self, at: Iterate, objective: Objective, delta: Tensor) -> Estimate:
        smoothed = UnderMode(self.gradient, lambda: SmoothInProportion(repeat(self.share)))
        return smoothed(at, objective, delta)


@dataclass(frozen=True)
class Skipping(Wrapper):
    """Multiplies the gradient of each residual branch by `factor` (SGM; Wu and others, 2020)."""

    factor: float = 0.65

    def __post_init__(self) -> None:
        checks.share("factor", self.factor)

    def __call__(self, at: Iterate, objective: Objective, delta: Tensor) -> Estimate:
        hooks = (*at.backward.hooks, lambda logits: favour_skips(logits, self.factor))
        damped = replace(at, backward=replace(at.backward, hooks=hooks))
        return self.gradient(damped, objective, delta)
