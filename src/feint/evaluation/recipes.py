"""The descents that the engine races against each other."""

from feint.attacks.descent import Descent
from feint.attacks.objectives import Margin
from feint.attacks.steps import Annealed, Momentum
from feint.evaluation.diagnosis import Route

# Half precision is too coarse for the end of a run, where steps are small and margins near 0.
_EXACT_SHARE = 0.2
# Wide smoothing sees past units that training has switched firmly off. Narrow smoothing
# leaves more of a run for the fine detail. Which one a model needs shows only by trying.
_WIDTHS = {
    "smoothed descent": (6.0, 0.08, 0.15),
    "lightly smoothed descent": (2.0, 0.04, 0.25),
    "widely smoothed descent": (20.0, 0.1, 0.25),
}


def recipes(routes: list[Route]) -> list[Descent]:
    """The default comes first."""
    found = []
    for route in routes:
        widths = _WIDTHS if route.shifts else {"descent": None}
        styles = [(name, route.gradient(span), Annealed()) for name, span in widths.items()]
        styles.append(("momentum descent", route.gradient(None), Momentum(Annealed(1, 2), 0.5)))
        for name, gradient, step in styles:
            label = f"straight-through {name}" if route.bridge else name
            found.append(
                Descent(Margin(0.05), gradient, step, label=label, exact_share=_EXACT_SHARE)
            )
    return found
