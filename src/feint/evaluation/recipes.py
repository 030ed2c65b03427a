"""The descents that the engine races against each other."""

from dataclasses import replace

from feint.attacks.descent import Descent, at_closest
from feint.attacks.minimal_steps import Shrinking, SigmaZeroStep
from feint.attacks.objectives import Margin
from feint.attacks.sparse_steps import Accumulated, Exchange, Sharp
from feint.attacks.steps import Annealed, Momentum, Step
from feint.evaluation.diagnosis import Route, Widths

# Half precision is too coarse for the end of a run, where steps are small and margins near 0.
_EXACT_SHARE = 0.25
_LAST_STEPS = 40

# Wide smoothing sees past units that training has switched firmly off. Narrow smoothing
# leaves more of a run for the fine detail. Which one a model needs shows only by trying.
_MEDIUM, _LIGHT, _WIDE = (6.0, 0.08, 0.15), (2.0, 0.04, 0.25), (20.0, 0.1, 0.25)
_MILD, _FAINT = (0.5, 0.1, 0.5), (0.15, 0.01, 0.5)

Style = tuple[str, Widths, Step]


def _styles(p: float, power: float) -> list[Style]:
    if p == 0:
        return [
            ("smoothed descent", _MEDIUM, Accumulated(2, 0.1)),
            ("lightly smoothed descent", _LIGHT, Accumulated(4, 0.05)),
            ("restless descent", _MILD, Accumulated(8, 0, forget=0.5)),
            ("faintly smoothed descent", _FAINT, Accumulated(4, 0, forget=0.3, overshoot=3)),
        ]
    if p == 1:
        return [
            ("smoothed descent", _MEDIUM, Sharp()),
            ("lightly smoothed descent", _LIGHT, Sharp()),
            ("mildly smoothed descent", _MILD, Sharp()),
            ("momentum descent", _FAINT, Momentum(Sharp(), 0.8)),
            ("restless descent", _LIGHT, Sharp(spread=0.7)),
        ]
    return [
        ("smoothed descent", _MEDIUM, Annealed(power=power)),
        ("lightly smoothed descent", _LIGHT, Annealed(power=power)),
        ("widely smoothed descent", _WIDE, Annealed(power=power)),
        ("momentum descent", None, Momentum(Annealed(1, 2), 0.5)),
    ]


def _minimal_styles(p: float) -> list[Style]:
    shares = (0.2, 0.04) if p == 0 else (0.1, 0.003)
    # A radius that follows the boundary needs more of the run at small steps to settle.
    styles: list[Style] = [
        (name, widths, Shrinking(step, *shares)) for name, widths, step in _styles(p, power=2)
    ]
    return styles + [("sigma-zero", _FAINT, SigmaZeroStep(pace=0.03))] * (p == 0)


def last_steps(route: Route, p: float, minimal: bool) -> Descent:
    """Goes on in small steps from where a sample's best run ended."""
    if p == 0:
        style: Style = ("exchanges", (0.5, 0.5, 0.5), Exchange())
    else:
        step: Step = Momentum(Sharp(0.3) if p == 1 else Annealed(0.25, 2), 0.7)
        style = ("refinement", _FAINT, Shrinking(step, 0.01, 0.0005) if minimal else step)
    recipe = _on_routes([route], [style])[0]
    steps = _LAST_STEPS * (1 if p else 2)
    return replace(recipe, objective=Margin(0.002), steps=steps, start=at_closest, fp32_share=1)


def default_step(p: float, minimal: bool) -> Step:
    return (_minimal_styles(p) if minimal else _styles(p, power=1))[0][2]


def recipes(routes: list[Route], p: float) -> list[Descent]:
    """For a given eps. The default comes first."""
    return _on_routes(routes, _styles(p, power=1))


def minimal_recipes(routes: list[Route], p: float) -> list[Descent]:
    """For the smallest perturbation. The default comes first."""
    return _on_routes(routes, _minimal_styles(p))


def _on_routes(routes: list[Route], styles: list[Style]) -> list[Descent]:
    found: list[Descent] = []
    for route in routes:
        for name, widths, step in styles:
            if not route.shifts and "smoothed" in name:
                name = "descent"
            recipe = Descent(Margin(0.05), route.gradient(widths), step, fp32_share=_EXACT_SHARE)
            recipe = replace(recipe, label=f"straight-through {name}" if route.bridge else name)
            if recipe not in found:
                found.append(recipe)
    return found
