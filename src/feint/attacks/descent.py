"""The one loop that every iterative attack runs on."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace

import torch
from torch import Generator, Tensor

from feint.attacks.gradients import Backprop
from feint.attacks.objectives import Margin
from feint.attacks.steps import Annealed
from feint.core import checks
from feint.core.images import ImageLayout
from feint.search.driver import drive
from feint.search.goal import Goal
from feint.search.iterate import Best, Context, Gradient, Iterate, Start, Step, host_generator_for
from feint.search.oracle import FunctionOracle, Objective
from feint.search.search import Method, Search
from feint.threats.region import Region


def at_input(at: Iterate) -> Tensor:
    return torch.zeros_like(at.region.origin)


def at_random(at: Iterate) -> Tensor:
    """A uniform draw from the ball, projected into the domain."""
    return at.region.sample(at.context.generator)


@dataclass(frozen=True)
class Descent(Method):
    """An attack made of parts: measure `objective` by `gradient`, then move by `step`.

    Args:
        steps: How many steps a run takes.
        start: Where a run starts: `at_input` or `at_random`.
        restarts: How many runs a sample gets, until one succeeds.
        early_stop: Drop a sample as soon as the judge accepts an example for it.
        label: The name that results give for this method.
        minimal: Ignore eps while descending, and keep the smallest success. `step` must then
            set its own radius, as `Shrinking` does.
        confidence: With `minimal`, by how much in logits a success must be past the boundary.
        fp32_share: The last share of each run that stays in full precision.

    >>> from feint import attacks
    >>> step = attacks.Momentum(attacks.Annealed(), decay=0.5)
    >>> Descent(attacks.Margin(), attacks.Backprop(), step, steps=30).name
    'Descent'
    """

    objective: Objective = Margin()
    gradient: Gradient = Backprop()
    step: Step = Annealed()
    _: KW_ONLY
    steps: int = 40
    start: Start = at_input
    restarts: int = 1
    early_stop: bool = True
    label: str = "Descent"
    fp32_share: float = 0.0
    minimal: bool = False
    confidence: float = 0.0

    def __post_init__(self) -> None:
        checks.integer("steps", self.steps)
        checks.integer("restarts", self.restarts)

    @property
    def name(self) -> str:
        return self.label

    @property
    def needs_eps(self) -> bool:  # type: ignore[override]
        return not self.minimal

    @property
    def passes(self) -> int:
        return self.gradient.passes

    def run(self, search: Search) -> Tensor:
        informed = torch.zeros_like(search.judge.open)
        with search.within(None if self.minimal else search.region.radius):
            for restart in range(self.restarts):
                search.progress.stage(self.name, 1 / (self.restarts - restart))
                informed |= drive(self, search, search.open_rows()).informed
        return informed

    def begin(
        self,
        context: Context,
        region: Region,
        goal: Goal,
        rows: Tensor,
        known_size: Tensor | None = None,
    ) -> Iterate:
        """One run for each row of the region, at its start."""
        if known_size is None:
            known_size = torch.full_like(region.origin[:, 0], torch.inf)
        runs = torch.arange(len(rows), device=rows.device)
        at = Iterate(context, region, goal, rows, runs, torch.empty(0), known_size, self.steps)
        at.delta = self.start(at)
        if context.has_half:
            at.half_steps = math.ceil(self.steps * (1 - self.fp32_share))
        if self.minimal:
            at.smallest = Best.none_yet(at.delta)
        return at

    def advance(self, at: Iterate) -> Tensor:
        """Takes one step, and gives its gradient. No shape changes, and no value is read."""
        at.logits, at.loss, gradient = self.gradient(at, self.objective, at.delta)
        self.notice_smallest(at)
        at.move(self.step(at, gradient))
        return gradient

    def notice_smallest(self, at: Iterate) -> None:
        if at.smallest is not None:
            size = at.region.ball.size(at.delta)
            # Half precision misplaces the boundary, so its finds yield to any near their size.
            key = 1.1 * size if at.half else size
            success = at.is_adversarial(self.confidence)[:, 0]
            at.smallest.take(key.where(success, torch.inf), at.delta)


class Recipe(Method):
    """A named attack that is one `Descent`."""

    def __post_init__(self) -> None:
        checks.integer("steps", getattr(self, "steps", 1))
        self.recipe()  # The parts check the other settings.

    def recipe(self) -> Descent:
        raise NotImplementedError

    def run(self, search: Search) -> Tensor:
        return replace(self.recipe(), label=self.name).run(search)


def descend(
    method: Descent,
    context: Context,
    region: Region,
    goal: Goal,
    rows: Tensor | None = None,
    goes_on: Callable[[Iterate, Tensor], bool] = lambda at, gradient: True,
) -> Tensor:
    """The perturbations after one run on each row of the region, with no judge and no verdict.

    They are the last iterates, or the smallest successes of a method that seeks those.

    Args:
        rows: The samples' names for the oracle, if it needs any.
        goes_on: Is shown each step's outcome, and may end the runs early.

    >>> from feint.attacks.steps import Steepest
    >>> from feint.threats.balls import LinfBall
    >>> x, fgsm = torch.tensor([[0.75, 0.125]]), Descent(step=Steepest(share=1), steps=1)
    >>> context = plain_context(torch.nn.Identity(), x, torch.Generator())
    >>> descend(fgsm, context, Region.around(x, LinfBall(), 0.5, (0, 1)), Goal(torch.tensor([0])))
    tensor([[-0.5000,  0.5000]])
    """
    if rows is None:
        rows = torch.arange(len(region.origin), device=region.origin.device)
    at = method.begin(context, region, goal, rows)
    for _ in range(method.steps):
        if not goes_on(at, method.advance(at)):
            break
    if at.smallest is None:
        return at.delta
    return at.smallest.delta.where(at.smallest.key.isfinite()[:, None], at.delta)


def plain_context(model: Callable[[Tensor], Tensor], x: Tensor, generator: Generator) -> Context:
    """For descents on a PyTorch function from samples like those of `x` to logits."""
    oracle, layout = FunctionOracle(model, x.shape[1:]), ImageLayout.of(x.shape[1:])
    return Context(oracle, layout, generator, host_generator_for(generator, x.device))
