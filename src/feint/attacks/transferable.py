"""The named attacks whose examples are meant to fool other models too.

Each is BIM, or MI-FGSM if `decay` is above 0, along a gradient of its own kind. So each is also
a gradient part: `MDIFGSM(gradient=LinBP())` and `Descent(Margin(), LinBP(), step)` both work.
As a part, it ignores its `steps`, `step_size`, `decay` and `early_stop`.

The loss is the log-odds, so copies that are averaged count equally. Under the papers'
cross-entropy, a copy that the model still gets right with confidence would count less.
"""

from dataclasses import KW_ONLY, dataclass
from functools import partial

from torch import Tensor

from feint.attacks.descent import Descent, Recipe
from feint.attacks.gradients import Averaged, Backprop
from feint.attacks.objectives import LogOdds
from feint.attacks.steps import Momentum, Steepest
from feint.attacks.transforms import ResizePad, ShuffleBlocks
from feint.attacks.wrappers import Noisy, Transformed, UnderMode
from feint.core import checks
from feint.errors import InputError
from feint.models.backward.linbp import LinearActivations
from feint.models.backward.smoothing import SmoothEverywhere
from feint.search.iterate import Gradient, Iterate, Step
from feint.search.oracle import Estimate, Objective


@dataclass(frozen=True)
class Transferable(Recipe):
    """What these attacks share.

    Args:
        step_size: In the data's units. By default the steps add up to eps with momentum, and
            to 1.25 eps without.
        decay: The momentum.
        gradient: The part that this one wraps.
        early_stop: Drop a sample as soon as it is broken, which makes it transfer far less.
    """

    steps: int = 10
    step_size: float | None = None
    _: KW_ONLY
    decay: float = 0.0
    gradient: Gradient = Backprop()
    early_stop: bool = False

    def __post_init__(self) -> None:
        checks.positive("decay", self.decay, or_zero=True)
        if isinstance(self.gradient, type) or not hasattr(self.gradient, "passes"):
            raise InputError(
                f"gradient must be a gradient part, such as attacks.LinBP(), not {self.gradient!r}."
            )
        super().__post_init__()
        self.part()  # The parts check the other settings.

    def part(self) -> Gradient:
        return self.gradient

    @property
    def passes(self) -> int:
        return self.part().passes

    def __call__(self, at: Iterate, objective: Objective, delta: Tensor) -> Estimate:
        return self.part()(at, objective, delta)

    def step(self) -> Step:
        if self.decay:
            return Momentum(Steepest(self.step_size, share=1 / self.steps), self.decay)
        return Steepest(self.step_size, share=1.25 / self.steps)

    def recipe(self) -> Descent:
        return Descent(LogOdds(), self, self.step(), steps=self.steps, early_stop=self.early_stop)


@dataclass(frozen=True, kw_only=True)
class DIFGSM(Transferable):
    """BIM, with g taken through a random resize and padding (Xie and others, 2019).

    Args:
        probability: How often a step uses the transform. At 0 this is BIM.
        least: The smallest size of the picture, as a share of its frame.
    """

    probability: float = 0.5
    least: float = ResizePad.least

    def part(self) -> Gradient:
        return Transformed(self.gradient, ResizePad(self.least), self.probability)


@dataclass(frozen=True, kw_only=True)
class MDIFGSM(DIFGSM):
    """`DIFGSM` with momentum. With `probability=0` it is `MIFGSM`."""

    decay: float = 1.0


@dataclass(frozen=True, kw_only=True)
class SmoothedGradient(Transferable):
    """BIM along the mean of g at x' + N(0, sigma^2) (Wu and Zhu, 2020).

    Args:
        draws: How many gradients a step averages.
        sigma: In the data's units.
    """

    draws: int = 20
    sigma: float = 15 / 255

    def part(self) -> Gradient:
        return Averaged(Noisy(self.gradient, self.sigma), self.draws)


@dataclass(frozen=True, kw_only=True)
class BSR(Transferable):
    """MI-FGSM along the mean of g over shuffled and turned blocks (Wang and others, 2024).

    Args:
        draws: How many transformed copies a step averages.
        blocks, degrees: As in `ShuffleBlocks`.
    """

    decay: float = 1.0
    draws: int = 20
    blocks: int = 3
    degrees: float = 24.0

    def part(self) -> Gradient:
        transform = ShuffleBlocks(self.blocks, self.degrees)
        return Averaged(Transformed(self.gradient, transform), self.draws)


@dataclass(frozen=True, kw_only=True)
class SmoothBackprop(Transferable):
    """BIM with ReLU forward, and softplus's slope, sigmoid(beta z), backward.

    Any other activation, a sigmoid too, gets its mean slope over z +- 2 / beta.
    """

    beta: float = 1.0

    def part(self) -> Gradient:
        checks.positive("beta", self.beta)
        return UnderMode(self.gradient, partial(SmoothEverywhere, 1 / self.beta), method=self.name)


@dataclass(frozen=True, kw_only=True)
class LinBP(Transferable):
    """BIM with late activations taken for the identity backward (Guo, Li and Chen, 2020).

    Each residual branch's gradient is scaled, per sample, to its ordinary L2 norm, and an
    activation after a residual sum is kept.

    Args:
        start: The share of the activations, from the input on, that stay as they are. In a
            ResNet-50, a half ends before the third stage's second block, as in the paper.
    """

    start: float = 0.5

    def part(self) -> Gradient:
        checks.share("start", self.start)
        mode = partial(LinearActivations, self.start)
        return UnderMode(self.gradient, mode, outer=True, method=self.name)
