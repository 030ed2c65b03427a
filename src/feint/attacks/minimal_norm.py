"""The named attacks on the smallest perturbation. Each keeps its smallest success.

Given an eps, they descend in the same way, and the judge holds the result to it.
"""

from dataclasses import KW_ONLY, dataclass

from feint.attacks.descent import Descent
from feint.attacks.fixed_budget import Recipe
from feint.attacks.gradients import Backprop
from feint.attacks.minimal_steps import (
    DecoupledStep,
    MinimumNormStep,
    PrimalDualStep,
    SigmaZeroStep,
)
from feint.attacks.objectives import LogOdds, Margin, Objective
from feint.attacks.steps import Step
from feint.core import checks


class MinimalRecipe(Recipe):
    minimal = True

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name != "steps":
                checks.positive(name, value)
        super().__post_init__()

    def _descent(self, objective: Objective, step: Step) -> Descent:
        steps = vars(self)["steps"]
        return Descent(objective, Backprop(), step, steps=steps, minimal=True, fp32_share=0.25)


@dataclass(frozen=True)
class DDN(MinimalRecipe):
    """Decoupled direction and norm (Rony and others, 2019).

    d += a g / |g|, with a on a cosine from 1 to 0.01. Then d is rescaled to a radius that is
    multiplied by 1 - gamma after a success, and by 1 + gamma after a failure.
    """

    steps: int = 100
    _: KW_ONLY
    radius: float = 1.0
    gamma: float = 0.05

    norms = ("L2",)

    def recipe(self) -> Descent:
        return self._descent(LogOdds(), DecoupledStep(self.radius, self.gamma))


@dataclass(frozen=True)
class FMN(MinimalRecipe):
    """The fast minimum-norm attack (Pintor, Roli, Brendel and Biggio, 2021).

    DDN on the margin, with a projection for the rescaling and gamma on a cosine. Before the
    first success the radius is |d| + |margin| / |g|, in the dual norm; here that second term
    is 1 + gamma times as long, so that it crosses a flat boundary and does not only approach it.
    """

    steps: int = 100
    step_size: float = 1.0
    _: KW_ONLY
    gamma: float = 0.05

    norms = ("Linf", "L2", "L1", "L0")

    def recipe(self) -> Descent:
        return self._descent(Margin(), MinimumNormStep(self.step_size, self.gamma))


@dataclass(frozen=True)
class PDPGD(MinimalRecipe):
    """Primal-dual proximal gradient descent (Matyasko and Chau, 2021), under L1.

    Minimises |d| + c softplus(margin). c starts at `weight`, and its logarithm rises after a
    failure and falls after a success. L1's proximal step in Adam's metric has a closed form,
    which is used in place of the paper's inner iterations.
    """

    steps: int = 500
    step_size: float = 0.1
    _: KW_ONLY
    weight: float = 100.0

    norms = ("L1",)

    def recipe(self) -> Descent:
        return self._descent(Margin(), PrimalDualStep(self.step_size, self.weight))


@dataclass(frozen=True)
class SigmaZero(MinimalRecipe):
    """sigma-zero (Cinà and others, 2024).

    Minimises max(margin, 0) + mean(d^2 / (d^2 + sigma)), and zeroes the entries under a
    threshold that rises after a success and falls after a failure.
    """

    steps: int = 1000
    step_size: float = 1.0
    _: KW_ONLY
    sigma: float = 0.001
    threshold: float = 0.3

    norms = ("L0",)

    def recipe(self) -> Descent:
        return self._descent(Margin(), SigmaZeroStep(self.step_size, self.sigma, self.threshold))
