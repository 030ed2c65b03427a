"""What `matrix` gives back."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from feint.core.intervals import Rate
from feint.core.outcome import Outcome, PageParts, Terms, stored

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Matrix(Outcome):
    """How often each source's examples fool each target. Sources are in rows.

    Attributes:
        fooled: Of the samples that the target got right, how many examples meet the goal.
        wrong: The same of all samples.
        targets: For each target, how many samples it got right, and the two counts for noise.
        methods: What attacked each source.
    """

    kind = "transfer matrix"

    fooled: pd.DataFrame = stored("fooled", shareable=True)
    wrong: pd.DataFrame = stored("wrong", shareable=True)
    targets: pd.DataFrame = stored("targets", shareable=True)
    samples: int = stored("samples", shareable=True)
    methods: list[str] = stored("methods", shareable=True)

    @property
    def rates(self) -> pd.DataFrame:
        """Shares of the samples that the target got right before the attack."""
        return self.fooled / self.targets["right"]

    @property
    def published_rates(self) -> pd.DataFrame:
        """Shares of all samples, as Papernot and others (2016) count: clean errors included."""
        return self.wrong / self.samples

    @property
    def noise(self) -> pd.Series:
        """Each target's rate under random noise of the same size."""
        return (self.targets["fooled by noise"] / self.targets["right"]).rename("noise")

    @property
    def low(self) -> pd.DataFrame:
        """The lower end of each rate's 95% interval."""
        return self._ends(0)

    @property
    def high(self) -> pd.DataFrame:
        """The upper end of each rate's 95% interval."""
        return self._ends(1)

    def _ends(self, end: int) -> pd.DataFrame:
        right = self.targets["right"].tolist()
        ends = [
            [Rate(*pair).interval[end] for pair in zip(row, right, strict=True)]
            for row in self.rates.to_numpy().tolist()
        ]
        return pd.DataFrame(ends, self.fooled.index, self.fooled.columns)

    def to_frame(self) -> pd.DataFrame:
        """One row for each pair of a source and a target."""
        grids = {"rate": self.rates, "low": self.low, "high": self.high}
        grids |= {"published_rate": self.published_rates, "fooled": self.fooled}
        columns = {"right": self.targets["right"], "noise": self.noise}
        sources, targets = self.fooled.shape
        return pd.DataFrame(
            {"source": self.fooled.index.repeat(targets), "target": [*self.fooled] * sources}
            | {name: grid.to_numpy().ravel() for name, grid in grids.items()}
            | {name: np.tile(values, sources) for name, values in columns.items()}
        )

    def _across(self) -> pd.DataFrame:
        pairs = self.to_frame().dropna()
        return pairs[pairs["source"] != pairs["target"]].reset_index(drop=True)

    @property
    def verdict(self) -> str:
        if (pairs := self._across()).empty:
            return "There is no pair of different models with a rate, so nothing transferred."
        worst = pairs.iloc[int(pairs["rate"].to_numpy().argmax())]
        verb = "reach their target" if self.settings["targeted"] else "fool it"
        return (
            f"Under {self.settings['threat']}, {worst['target']} is the most exposed: examples "
            f"made on {worst['source']} {verb} on {worst['rate']:.1%} of the samples that it got "
            f"right, and random noise on {worst['noise']:.1%}."
        )

    @property
    def key_figures(self) -> list[tuple[str, str]]:
        lines = [("Samples", f"{self.samples:,}")]
        for target, pairs in self._across().groupby("target", sort=False):
            worst = pairs.iloc[int(pairs["rate"].to_numpy().argmax())]
            interval = Rate(worst["rate"], worst["right"]).interval_in_words
            text = f"{worst['rate']:.1%} from {worst['source']} ({interval})"
            lines.append((f"Worst for {target}", f"{text}; noise {worst['noise']:.1%}"))
        return lines

    @property
    def terms(self) -> Terms:
        return Terms(targeted=self.settings["targeted"])

    def json_figures(self) -> dict[str, Any]:
        return {"samples": self.samples, "rates": self.rates}

    def page_parts(self) -> PageParts:
        tables = {
            "Rates, with sources in rows": self.rates.map("{:.1%}".format, na_action="ignore")
        }
        return PageParts(self.plot, plot_shows_samples=False, tables=tables)

    def plot(self, *, published: bool = False) -> "Figure":
        """A heat map of `rates`, or of `published_rates`, above the row for noise."""
        from feint.core.plotting import new_figure

        noise = self.targets["wrong under noise"] / self.samples if published else self.noise
        shares = np.vstack([self.published_rates if published else self.rates, noise])
        height, width = shares.shape
        figure, axes = new_figure(max(4.5, 2.4 + 0.7 * width), 1.6 + 0.45 * height)
        image = axes.imshow(100 * shares, cmap="Oranges", vmin=0, vmax=100, aspect="auto")
        for (row, column), share in np.ndenumerate(shares):
            text, colour = f"{100 * share:.0f}", "white" if share > 0.65 else "black"
            axes.text(column, row, text.replace("nan", "-"), ha="center", va="center", c=colour)
        columns, rows = [*map(str, self.fooled.columns)], [*map(str, self.fooled.index)]
        slanted: dict[str, Any] = (
            {"rotation": 30, "ha": "right"} if max(map(len, columns)) > 7 else {}
        )
        axes.set_xticks(range(width), columns, parse_math=False, **slanted)
        axes.set_yticks(range(height), [*rows, "random noise"], parse_math=False)
        axes.axhline(height - 1.5, color="white", linewidth=5)
        axes.spines[:].set_visible(False)
        axes.tick_params(length=0)
        axes.set(xlabel="Target", ylabel="Source", title=self.settings["threat"])
        among = "all samples" if published else "those right before"
        figure.colorbar(image, label=f"% fooled, of {among}")
        return figure
