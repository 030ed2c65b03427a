"""The surrogate's and the victim's loss along the line of an attack, plain and smoothed."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import torch

from feint.attacks.fixed_budget import FGSM
from feint.attacks.objectives import CrossEntropy
from feint.core import checks
from feint.core.arrays import as_array
from feint.core.locking import synchronized
from feint.core.options import Options
from feint.core.outcome import Outcome
from feint.errors import InputError
from feint.evaluation.run import Job, Run
from feint.search.privacy import keeping
from feint.search.result import Cost, Result
from feint.search.search import Attack, Search
from feint.threats.balls import noise
from feint.threats.norms import Threat
from feint.transfer.crafting import craft, run_on, victim_view
from feint.transfer.judging import rows_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ROLES = ("surrogate", "victim")


@dataclass(frozen=True, eq=False, repr=False)
class LossSlice(Outcome):
    """Cross-entropy at x + t delta, as the mean over the samples.

    Attributes:
        losses: Indexed by t, from -1 to 1, with the columns `surrogate`, `surrogate smoothed`,
            `victim` and `victim smoothed`. With a target, they hold the target's loss.
    """

    losses: pd.DataFrame
    findings: list[str]
    cost: Cost
    settings: dict[str, Any]

    def _move(self, column: str) -> str:
        values = self.losses[column]
        return f"from {np.interp(0, values.index, values):.3g} to {values.iloc[-1]:.3g}"

    @property
    def verdict(self) -> str:
        return (
            f"Along the perturbation of {self.settings['method']}, the surrogate's loss goes "
            f"{self._move('surrogate')} and the victim's {self._move('victim')}."
        )

    @property
    def figures(self) -> list[tuple[str, str]]:
        return [(str(column).capitalize(), self._move(column)) for column in self.losses.columns]

    def without_examples(self) -> Self:
        return keeping(self, "losses")

    def plot(self) -> "Figure":
        from feint.core.plotting import BLUE, GREY, ORANGE, new_figure

        figure, axes = new_figure(6.0, 3.4)
        axes.axvline(0, color=GREY, linewidth=0.6)
        for role, colour in zip(_ROLES, (BLUE, ORANGE), strict=True):
            for column, style in ((role, "-"), (f"{role} smoothed", "--")):
                axes.plot(self.losses[column], style, color=colour, label=column)
        axes.set(
            xlabel=f"Share of the {self.settings['method']} perturbation", ylabel="Cross-entropy"
        )
        axes.legend(frameon=False)
        return figure


@synchronized
def loss_slice(
    surrogate: Any,
    victim: Any,
    x: Any,
    y: Any,
    threat: Threat,
    method: Attack | None = FGSM(),  # noqa: B008
    *,
    sigma: float = 15 / 255,
    draws: int = 20,
    points: int = 41,
    victim_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> LossSlice:
    """Follows both models' loss along the perturbation that `method` finds on the surrogate.

    Each model makes `points * (draws + 1)` passes per sample, so give it one sample or a few.

    Args:
        method: As for `craft`; `None` is its default.
        sigma, draws: The smoothed loss is the mean over so many draws of N(0, sigma^2), as in
            `attacks.SmoothedGradient`. All points share the draws.
        victim_options: As for `craft`.

    >>> import feint
    >>> same, x = torch.nn.Identity(), torch.tensor([[1.5, 0.5]])
    >>> line = loss_slice(same, same, x, [0], feint.Linf(0.5, domain=None), points=3)
    >>> line.losses["victim"].round(3).tolist()
    [0.127, 0.313, 0.693]
    """
    checks.positive("sigma", sigma, or_zero=True)
    checks.integer("draws", draws)
    checks.integer("points", points, least=3)
    crafted = craft(surrogate, x, y, threat, method, **options)
    shares, chosen = np.linspace(-1, 1, points), Options.of(options)
    judging = victim_view(options, victim_options)
    views = [replace(view, queries=None, time_limit=None) for view in (chosen, judging)]
    losses, cost, labels = {}, crafted.cost, crafted.label if y is None else y
    for role, model, view in zip(_ROLES, (surrogate, victim), views, strict=True):
        run = run_on(model, x, labels, threat, view)
        result = _along(run, crafted.adversarial, shares, sigma, draws)
        if result.settings["outputs"] == "labels":
            raise InputError(f"The {role} gives only labels, and a loss needs scores.")
        losses[role], losses[f"{role} smoothed"] = result.details["loss"][result.counted].mean(0)
        cost += result.cost
    settings = {name: crafted.settings[name] for name in ("method", "seed", "versions")}
    settings |= {"threat": repr(threat), "sigma": float(sigma), "draws": int(draws)}
    frame = pd.DataFrame(losses, pd.Index(shares, name="t"), dtype=float)
    return LossSlice(losses=frame, findings=crafted.findings, cost=cost, settings=settings)


def _along(run: Run, examples: Any, shares: np.ndarray, sigma: float, draws: int) -> Result:
    """A result whose `details["loss"]` is shaped (samples, plain or smoothed, points)."""
    given = run.space.others(examples, "examples")

    def search(search: Search, span: slice) -> None:
        region, block, device = search.domain, search.judge.block, search.attempt.device
        every = torch.arange(len(block), device=block.inputs.device)
        delta = block.perturbations(every, rows_of(run.space, given, search, span))
        steps = torch.from_numpy(shares).to(region.origin)[:, None]
        losses = []
        for row in range(len(block)):
            rows = torch.full((len(shares),), row, device=device)
            line = region.origin[row] + region[rows].clip(steps * delta[row].to(steps))
            # In float32, so that both models get the same draws whatever their precision.
            moves = sigma * noise(
                line.new_empty(draws, line.shape[1]).float(), search.generator, normal=True
            )
            values = [
                CrossEntropy()(search.query(rows, line + move), search.goal[rows]).abs()
                for move in (0.0, *moves)
            ]
            losses.append(torch.stack([values[0], torch.stack(values[1:]).mean(0)]))
        search.details["loss"] = as_array(torch.stack(losses))
        search.searched[:] = True

    return run.complete(Job("The slice", search, passes=len(shares) * draws))
