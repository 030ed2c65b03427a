"""The descents that race against each other."""

from dataclasses import dataclass, replace

from torch import Tensor

from feint.attacks.descent import Descent, at_input
from feint.attacks.minimal_steps import Shrinking
from feint.attacks.objectives import Margin
from feint.attacks.sigma_zero import SigmaZeroStep
from feint.attacks.sparse_steps import Accumulated, Exchange, Sharp
from feint.attacks.steps import Annealed, Momentum
from feint.evaluation.diagnosis import GradientSource, Widths
from feint.search.iterate import Iterate, Start, Step
from feint.search.search import Search
from feint.threats.balls import Ball

# Half precision is too coarse for the end of a run, where steps are small and margins near 0.
_FP32_SHARE = 0.25
_LAST_STEPS = 40

# Wide smoothing sees past units that training has switched firmly off. Narrow smoothing
# leaves more of a run for the fine detail. Which one a model needs shows only by trying.
_MEDIUM, _LIGHT, _WIDE = (6.0, 0.08, 0.15), (2.0, 0.04, 0.25), (20.0, 0.1, 0.25)
_MILD, _FAINT = (0.5, 0.1, 0.5), (0.15, 0.01, 0.5)
# Step sizes, with their smoothing. Right at the boundary, only the true gradient will do.
_REFINEMENTS = ((0.25, _FAINT), (0.1, None), (0.03, None))


@dataclass(frozen=True)
class Style:
    """How much to smooth the gradient, and how to follow it.

    Attributes:
        name, plain_name: What results call it, with and without activations to smooth.
        step: For a given eps. `None` if the style serves only the smallest perturbation.
        beyond: The widths of the style that this one takes further. It is worth a place in a
            short race only while that one leads.
    """

    name: str
    plain_name: str
    widths: Widths
    step: Step | None
    minimal_step: Step
    beyond: Widths = None

    @property
    def has_momentum(self) -> bool:
        return isinstance(self.step, Momentum)


def styles(ball: Ball) -> list[Style]:
    """The default comes first."""

    def style(name: str, widths: Widths, step: Step, plain_name: str = "") -> Style:
        # A radius that follows the boundary needs more of the run at small steps to settle.
        inner = replace(step, power=2) if isinstance(step, Annealed) else step
        shrinking = Shrinking(inner, 0.2, 0.04) if ball.counts else Shrinking(inner)
        return Style(name, plain_name or name, widths, step, shrinking)

    def smoothed(how: str, widths: Widths, step: Step) -> Style:
        return style(f"{how} smoothed descent".strip(), widths, step, "descent")

    if ball.counts:
        return [
            smoothed("", _MEDIUM, Accumulated(2, 0.1)),
            smoothed("lightly", _LIGHT, Accumulated(4, 0.05)),
            style("restless descent", _MILD, Accumulated(8, 0, forget=0.5)),
            smoothed("faintly", _FAINT, Accumulated(4, 0, forget=0.3, overshoot=3)),
            Style("sigma-zero", "sigma-zero", _FAINT, None, SigmaZeroStep(pace=0.03)),
        ]
    if ball.is_sparse:
        return [
            smoothed("", _MEDIUM, Sharp()),
            smoothed("lightly", _LIGHT, Sharp()),
            smoothed("mildly", _MILD, Sharp()),
            style("momentum descent", _FAINT, Momentum(Sharp(), 0.8)),
            style("restless descent", _LIGHT, Sharp(spread=0.7)),
        ]
    return [
        smoothed("", _MEDIUM, Annealed()),
        smoothed("lightly", _LIGHT, Annealed()),
        replace(smoothed("widely", _WIDE, Annealed()), beyond=_MEDIUM),
        replace(style("momentum descent", None, Momentum(Annealed(1, 2), 0.5)), beyond=_LIGHT),
    ]


@dataclass(frozen=True)
class Contender:
    """A style on one of the model's gradients."""

    style: Style
    source: GradientSource

    def within_eps(self, steps: int, start: Start = at_input) -> Descent:
        assert self.style.step is not None
        return self._descent(self.style.step, steps, start)

    def minimal(self, steps: int, start: Start = at_input) -> Descent:
        return self._descent(self.style.minimal_step, steps, start)

    def _descent(self, step: Step, steps: int, start: Start) -> Descent:
        name = self.style.name if self.source.shifts else self.style.plain_name
        return Descent(
            Margin(0.05),
            self.source.gradient(self.style.widths),
            step,
            steps=steps,
            start=start,
            label=f"straight-through {name}" if self.source.straight_through else name,
            fp32_share=_FP32_SHARE,
        )


def contenders(sources: list[GradientSource], ball: Ball, minimal: bool = False) -> list[Contender]:
    """Those that differ on this model: without activations, widths make no difference."""
    found: dict[object, Contender] = {}
    for source in sources:
        for style in styles(ball):
            if minimal or style.step is not None:
                key = (source.gradient(style.widths), style.minimal_step)
                found.setdefault(key, Contender(style, source))
    return list(found.values())


def last_steps(search: Search, source: GradientSource, turn: int = 0) -> Descent:
    """Goes on in small steps from where a sample's best run ended."""
    ball = search.region.ball

    def at_attempt(at: Iterate) -> Tensor:
        return search.attempts.delta[at.rows]

    if ball.counts:
        style = Style("exchanges", "exchanges", (0.5, 0.5, 0.5), Exchange(), Exchange())
    else:
        size, widths = _REFINEMENTS[turn]
        step = Momentum(Sharp(1.2 * size) if ball.is_sparse else Annealed(size, 2), 0.7)
        style = Style("refinement", "refinement", widths, step, Shrinking(step, 0.01, 0.0005))
    contender, steps = Contender(style, source), _LAST_STEPS * (2 if ball.counts else 1)
    build = contender.minimal if search.judge.block.eps is None else contender.within_eps
    return replace(build(steps, at_attempt), objective=Margin(0.002), fp32_share=1)
