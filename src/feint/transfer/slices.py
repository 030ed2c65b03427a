"""The surrogate's and the victim's loss along the line of an attack, plain and smoothed."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch

from feint.attacks.fgsm import FGSM
from feint.attacks.objectives import CrossEntropy
from feint.core import checks
from feint.core.arrays import as_array
from feint.core.call import synchronized
from feint.core.options import SEARCHING, Options
from feint.core.outcome import Cost, Outcome, PageParts, Terms, stored
from feint.errors import InputError
from feint.evaluation.run import Run
from feint.search.oracle import Query
from feint.search.search import Attack, Search
from feint.threats.balls import noise
from feint.threats.space import Threat
from feint.transfer.crafting import craft, run_on, victim_view

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ROLES = ("surrogate", "victim")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LossSlice(Outcome):
    """Cross-entropy at x + t delta, as the mean over the samples.

    Attributes:
        losses: Indexed by t, from -1 to 1, with the columns `surrogate`, `surrogate smoothed`,
            `victim` and `victim smoothed`. With a target, they hold the target's loss.
    """

    kind = "loss slice"

    losses: pd.DataFrame = stored("losses", shareable=True)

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
    def key_figures(self) -> list[tuple[str, str]]:
        return [(str(column).capitalize(), self._move(column)) for column in self.losses.columns]

    @property
    def terms(self) -> Terms:
        return Terms()

    def page_parts(self) -> PageParts:
        return PageParts(self.plot, plot_shows_samples=False)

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
    shares, chosen = np.linspace(-1, 1, points), Options.of(options, SEARCHING, "loss_slice")
    judging = victim_view(options, victim_options)
    views = [replace(view, queries=None, time_limit=None) for view in (chosen, judging)]
    losses, cost, labels = {}, crafted.cost, crafted.label if y is None else y
    for role, model, view in zip(_ROLES, (surrogate, victim), views, strict=True):
        run = run_on(model, x, labels, threat, view)
        means, spent = _along(run, role, crafted.adversarial, shares, sigma, draws)
        losses[role], losses[f"{role} smoothed"] = means
        cost += spent
    settings = {name: crafted.settings[name] for name in ("method", "seed", "versions")}
    settings |= {"threat": repr(threat), "sigma": float(sigma), "draws": int(draws)}
    frame = pd.DataFrame(losses, pd.Index(shares, name="t"), dtype=float)
    return LossSlice(losses=frame, findings=crafted.findings, cost=cost, settings=settings)


def _along(
    run: Run, role: str, examples: Any, shares: np.ndarray, sigma: float, draws: int
) -> tuple[np.ndarray, Cost]:
    """The mean loss at each share: plain, and smoothed."""
    given = run.space.others(examples, "examples")

    def of_block(search: Search, span: slice) -> list[np.ndarray]:
        if "scores" not in search.model.offers:
            raise InputError(f"The {role} gives only labels, and a loss needs scores.")
        region, block, losses = search.domain, search.judge.block, []
        delta = block.perturbations(torch.arange(len(block)), run.space.rows(given, span))
        delta, steps = search.as_delta(delta), search.as_delta(torch.from_numpy(shares))[:, None]
        for row in (~search.judge.skipped).nonzero()[:, 0]:
            rows = row.repeat(len(shares))
            line, goal = (
                region.origin[rows] + region[rows].clip(steps * delta[rows]),
                search.goal[rows],
            )
            # In float32, so that both models get the same draws whatever their precision.
            like = line.new_empty(draws, line.shape[1]).float()
            moves = sigma * noise(like, search.generator, normal=True)
            plain, *noisy = (
                CrossEntropy()(search.oracle.logits(Query(rows, line + move)), goal).abs()
                for move in (0.0, *moves)
            )
            losses.append(as_array(torch.stack([plain, torch.stack(noisy).mean(0)])))
        return losses

    blocks, _, cost = run.measure(of_block, passes=len(shares) * draws)
    return np.mean([losses for block in blocks for losses in block], 0), cost
