"""FGSM and its iterated forms, for a given eps. Each is a short recipe on the one loop.

x' is the iterate, g the gradient of the cross-entropy, a the step size, and P the projection
onto the ball and the domain. Under L2, g / |g| takes the place of sign g.
"""

from dataclasses import KW_ONLY, dataclass

from feint.attacks.descent import Descent, Recipe, at_input, at_random
from feint.attacks.gradients import Backprop
from feint.attacks.objectives import LogOdds
from feint.attacks.steps import Momentum, Steepest


@dataclass(frozen=True, kw_only=True)
class FGSM(Recipe):
    """x' = P(x + eps sign g) (Goodfellow, Shlens and Szegedy, 2015)."""

    early_stop: bool = True

    steps = 1

    def recipe(self) -> Descent:
        return Descent(
            LogOdds(), Backprop(), Steepest(share=1), steps=1, early_stop=self.early_stop
        )


@dataclass(frozen=True)
class BIM(Recipe):
    """Repeats x' = P(x' + a sign g) from the input (Kurakin, Goodfellow and Bengio, 2017).

    Args:
        step_size: a, in the data's units. By default the steps add up to 1.25 eps, as the
            paper's do.
        early_stop: Drop a sample as soon as it is broken.
    """

    steps: int = 10
    step_size: float | None = None
    _: KW_ONLY
    early_stop: bool = True

    def recipe(self) -> Descent:
        step = Steepest(self.step_size, share=1.25 / self.steps)
        return Descent(LogOdds(), Backprop(), step, steps=self.steps, early_stop=self.early_stop)


@dataclass(frozen=True)
class PGD(Recipe):
    """BIM from a uniform random start (Madry and others, 2018).

    Args:
        step_size: a, in the data's units. By default the steps add up to 2.5 eps.
        restarts: How many runs a sample gets, until one succeeds.
        early_stop: Drop a sample as soon as it is broken.
    """

    steps: int = 40
    step_size: float | None = None
    _: KW_ONLY
    restarts: int = 1
    random_start: bool = True
    early_stop: bool = True

    def recipe(self) -> Descent:
        return Descent(
            LogOdds(),
            Backprop(),
            Steepest(self.step_size, share=2.5 / self.steps),
            steps=self.steps,
            start=at_random if self.random_start else at_input,
            restarts=self.restarts,
            early_stop=self.early_stop,
        )


@dataclass(frozen=True)
class MIFGSM(Recipe):
    """BIM along s = decay * s + g / |g|_1 (Dong and others, 2018).

    Args:
        step_size: a, in the data's units. By default the steps add up to eps.
        early_stop: Drop a sample as soon as it is broken.
    """

    steps: int = 10
    step_size: float | None = None
    _: KW_ONLY
    decay: float = 1.0
    early_stop: bool = True

    def recipe(self) -> Descent:
        step = Momentum(Steepest(self.step_size, share=1 / self.steps), self.decay)
        return Descent(LogOdds(), Backprop(), step, steps=self.steps, early_stop=self.early_stop)
