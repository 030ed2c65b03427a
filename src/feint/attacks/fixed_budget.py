"""The named gradient attacks for a given eps. Each is a short recipe on the one loop.

x' is the iterate, g the gradient of the cross-entropy, a the step size, and P the projection
onto the ball and the domain. Under L2, g / |g| takes the place of sign g.
"""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal

from feint.attacks.descent import Descent, at_input, at_random
from feint.attacks.gradients import Backprop
from feint.attacks.objectives import DLR, LogOdds
from feint.attacks.steps import Adaptive, Momentum, Steepest
from feint.core import checks
from feint.search.search import Method, Search


class Recipe(Method):
    """A named attack that is one `Descent`."""

    def __post_init__(self) -> None:
        checks.integer("steps", getattr(self, "steps", 1))
        self.recipe()  # The parts check the other settings.

    def recipe(self) -> Descent:
        raise NotImplementedError

    def run(self, search: Search) -> None:
        replace(self.recipe(), label=self.name).run(search)


@dataclass(frozen=True)
class FGSM(Recipe):
    """x' = P(x + eps sign g) (Goodfellow, Shlens and Szegedy, 2015)."""

    steps = 1

    def recipe(self) -> Descent:
        return Descent(LogOdds(), Backprop(), Steepest(share=1), steps=1)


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


@dataclass(frozen=True)
class APGD(Recipe):
    """PGD that sets its own step size (Croce and Hein, 2020).

    Args:
        loss: `"ce"` for cross-entropy, or `"dlr"` for the difference of logits ratio.
        rivals: If above 0, an untargeted attack makes one run on the targeted DLR loss towards
            each of this many likeliest wrong classes. AutoAttack's APGD-T has 9.
        restarts: How many runs a sample gets, until one succeeds.
        early_stop: Drop a sample as soon as it is broken.
    """

    steps: int = 100
    _: KW_ONLY
    loss: Literal["ce", "dlr"] = "ce"
    rivals: int = 0
    restarts: int = 1
    early_stop: bool = True

    def recipe(self) -> Descent:
        checks.one_of("loss", self.loss, ("ce", "dlr"))
        checks.integer("rivals", self.rivals, least=0)
        return Descent(
            DLR() if self.loss == "dlr" or self.rivals else LogOdds(),
            Backprop(),
            Adaptive(),
            steps=self.steps,
            start=at_random,
            restarts=self.restarts,
            early_stop=self.early_stop,
            label=self.name,
        )

    def run(self, search: Search) -> None:
        if not self.rivals or search.goal.target is not None:
            return super().run(search)
        others = search.goal.split(search.judge.clean_logits)[1]
        rivals = others.topk(min(self.rivals, others.shape[1] - 1)).indices.T.repeat(
            self.restarts, 1
        )
        for done, rival in enumerate(rivals):
            search.progress.stage(self.name, 1 / (len(rivals) - done))
            rows = search.open_rows()
            self.recipe().descend(search, rows, rival[rows])
        return None
