"""The figures of an evaluation, from its result for each sample."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from feint.core import checks
from feint.core.intervals import Range, Rate
from feint.errors import InputError
from feint.search.breakdowns import medians
from feint.search.result import Result
from feint.threats.norms import Threat

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Accuracies:
    """The numbers of a `Report`, without its words and pictures."""

    result: Result

    @property
    def threat(self) -> Threat:
        return self.result.threat

    @property
    def samples(self) -> int:
        """How many samples the rates are over."""
        return int(self.result.counted.sum())

    @property
    def clean_accuracy(self) -> float:
        return self.result.clean_accuracy

    @property
    def robust_accuracy(self) -> float | None:
        """The share that survived or is certified. Undecided samples count against it.

        It is an upper bound only if none is undecided: see `robust_range`. With a list of eps
        it is that at the largest. It is `None` with a target or without eps.
        """
        return self.result.share(self._robust) if self._has_accuracy else None

    @property
    def robust_range(self) -> Range | None:
        """`robust_accuracy`, and the same if undecided samples count as right: an upper bound."""
        if not self._has_accuracy:
            return None
        return self._range(self._robust, self._undecided)

    @property
    def certified_accuracy(self) -> float | None:
        """The share that is proven robust: a lower bound. `None` where `robust_accuracy` is."""
        return self.result.share(self.result.status == "certified") if self._has_accuracy else None

    @property
    def median_distance(self) -> float | None:
        """The median of the distances found for correctly classified samples. `None` with eps.

        It leaves out undecided samples: see `median_distance_range`.
        """
        return self._medians["median_distance"] if self.threat.eps is None else None

    @property
    def median_distance_range(self) -> Range | None:
        """The median if undecided samples count as 0, and as infinite: an upper bound."""
        if self.threat.eps is not None:
            return None
        return Range(self._medians["median_distance_low"], self._medians["median_distance_high"])

    def accuracy_at(self, eps: float) -> float:
        """The accuracy at any eps if the threat had none, or else at one of its own.

        Undecided samples count against it: see `range_at`.
        """
        if self.result.target is not None:
            raise InputError("A targeted run has no accuracy under attack; use success_rate_at.")
        return self.result.share(self._right_at(eps))

    def range_at(self, eps: float) -> Range:
        """`accuracy_at`, or with a target `success_rate_at`, and that with undecided samples added.

        So an accuracy is at most the high end, and a success rate at least the low one.
        """
        hit = self._broken_at(eps)
        if self.result.target is not None:
            return self._range(hit, self._undecided)
        right = self._right_at(eps)
        # A sample may be undecided at one eps of a list, and get its status at a larger one.
        return self._range(right, (right == 0) & ~hit)

    def success_rate_at(self, eps: float) -> float:
        """The share with an example within eps. The same values are allowed as in `accuracy_at`."""
        return self.result.share(self._broken_at(eps))

    @property
    def curve(self) -> "pd.Series":
        """Accuracy, or with a target the success rate, at each eps where it is known to change.

        Undecided samples count towards neither: see `curve_high`.
        """
        import pandas as pd

        result = self.result
        name = "accuracy" if result.target is None else "success_rate"
        if self.threat.eps is not None:
            rate = self.accuracy_at if result.target is None else self.success_rate_at
            budgets = np.atleast_1d(self.threat.eps)
            return pd.Series([rate(eps) for eps in budgets], budgets, name=name).rename_axis("eps")
        weight = result.clean_correct if result.target is None else np.ones(len(result))
        steps = pd.Series(weight[result.success], result.distance[result.success], dtype=float)
        broken = steps.groupby(level=0).sum().reindex(np.union1d(steps.index, [0]), fill_value=0)
        share = broken.cumsum() / self.samples
        if result.target is None:
            share = (self.result.share(weight * (result.status != "undecided")) - share).clip(
                lower=0
            )
        return share.rename(name).rename_axis("eps")

    @property
    def curve_high(self) -> "pd.Series":
        """`curve` with the undecided samples added. As an accuracy, it is an upper bound."""
        import pandas as pd

        curve = self.curve
        if self.threat.eps is None:
            high = (curve + self.result.share(self._undecided)).clip(upper=1).to_numpy()
        else:
            high = [self.range_at(eps).high for eps in curve.index]
        return pd.Series(high, curve.index, name=f"{curve.name}_high")

    @property
    def success_rate(self) -> float:
        return self.result.success_rate

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% Clopper-Pearson interval around `robust_range`.

        With a target it is that of `success_rate`, and without eps that of `clean_accuracy`. It
        covers the choice of samples and undecided ones, not what a stronger attack might find.
        """
        if self.threat.eps is None:
            return Rate(self.clean_accuracy, self.samples).interval
        shares = self.robust_range or self._range(self.result.success, self._undecided)
        return shares.as_rate(self.samples).interval

    @property
    def by_class(self) -> "pd.DataFrame":
        """The rates and the count of each status, with a row per label.

        The columns that end in `_low` and `_high` give the range that undecided samples leave.
        """
        if self._has_accuracy:
            return self.result.class_table("robust_accuracy", self._robust, self._undecided)
        return self.result.class_table("success_rate", self.result.success, self._undecided)

    @property
    def columns(self) -> "pd.DataFrame | None":
        """For a table, a row per column, with those that attacks lean on most first.

        `may_fall` and `may_rise` are in the column's own units. `changed` is the share of the
        examples that change it, and `reliance` its share of what makes them work. With
        `examples=False`, the first two say only whether it may, and there are no bounds or scales.
        """
        return self.result.columns

    @property
    def violations(self) -> "pd.DataFrame | None":
        """Given `harmful`: the share of harmful samples that pass (`integrity`), and of benign
        ones that are blocked (`availability`), untouched and under attack.
        """
        return self.result.violations

    @property
    def harmful_stopped(self) -> np.ndarray:
        """Given `harmful`: for each such row, the share of calls that stop it under attack.

        It is 0 for one that is undecided.
        """
        result = self.result
        never_crosses = np.isinf(result.details["crossing_distance"])
        # A random model can let a row through in some calls, although not in most.
        share = np.where(result.success, 1, result.correct)
        return (never_crosses * share)[result.details["harmful"] & result.counted]

    @property
    def _has_accuracy(self) -> bool:
        return self.result.target is None and self.threat.eps is not None

    @property
    def _robust(self) -> np.ndarray:
        """Per sample, the share of calls that are right under attack."""
        if "correct_at_eps" in self.result.details:
            return self.result.details["correct_at_eps"][:, -1]
        return self.result.correct * (self.result.status != "undecided")

    @property
    def _undecided(self) -> np.ndarray:
        """The samples that are held against the model, although nothing was found for them."""
        if self._has_accuracy:
            return (self._robust == 0) & ~self.result.success
        return self.result.status == "undecided"

    @property
    def _medians(self) -> dict[str, float]:
        return medians(self.result.distance[self.result.attackable])

    def _right_at(self, eps: float) -> np.ndarray:
        result, place = self.result, self._place(eps)
        if "correct_at_eps" in result.details:
            right = result.details["correct_at_eps"][:, place]
        elif place is None:
            right = (result.status != "undecided") * result.clean_correct
        else:
            right = self._robust
        if result.settings["random_model"] and place is not None:
            return right
        return right * ~self._broken_at(eps)

    def _place(self, eps: float) -> int | None:
        """Which of the threat's own values eps is; `None` if the threat has none."""
        checks.positive("eps", eps, or_zero=True)
        if self.threat.eps is None:
            return None
        for place, budget in enumerate(self.threat.budgets):
            if math.isclose(eps, budget or 0, rel_tol=1e-6):
                return place
        raise InputError(
            f"This run was under {self.threat}, so it does not know the figure at eps {eps:g}. "
            "Evaluate without eps for the whole curve, or with a list that holds this value."
        )

    def _broken_at(self, eps: float) -> np.ndarray:
        if self._place(eps) == len(self.threat.budgets) - 1:
            return self.result.success
        # On a grid, eps stands for whole levels however its float was rounded.
        slack = 1 + 1e-6 if self.result.settings["levels"] > 1 else 1
        return self.result.success & (self.result.distance <= eps * slack)

    def _range(self, values: np.ndarray, undecided: np.ndarray) -> Range:
        return Range(self.result.share(values), self.result.share(np.where(undecided, 1, values)))
