"""What `evaluate` gives back."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from feint.errors import InputError
from feint.report import summary
from feint.result import STATUSES, Cost, Result
from feint.store import read_result, write_result
from feint.threats.norms import Threat

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """A model's accuracy under a threat. Accuracies are shares in [0, 1].

    Attributes:
        result: The outcome for each sample.
    """

    result: Result

    @property
    def threat(self) -> Threat:
        return self.result.threat

    @property
    def findings(self) -> list[str]:
        """What Feint noticed about the model, and what it did about it."""
        return self.result.findings

    @property
    def cost(self) -> Cost:
        return self.result.cost

    @property
    def samples(self) -> int:
        """How many samples the rates are over."""
        return int(self.result.counted.sum())

    @property
    def clean_accuracy(self) -> float:
        return self._share(self.result.clean_correct)

    @property
    def robust_accuracy(self) -> float | None:
        """The share that survived or is certified: an upper bound. `None` with a target."""
        return self._share(self._robust) if self._has_accuracy else None

    @property
    def certified_accuracy(self) -> float | None:
        """The share that is proven robust: a lower bound. `None` with a target."""
        return self._share(self.result.status == "certified") if self._has_accuracy else None

    @property
    def success_rate(self) -> float:
        return self.result.success_rate

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% Clopper-Pearson interval of `robust_accuracy`, or else of `success_rate`.

        It covers the choice of samples, not what a stronger attack might find.
        """
        share = self.success_rate if self.robust_accuracy is None else self.robust_accuracy
        return clopper_pearson(share * self.samples, self.samples)

    @property
    def by_class(self) -> "pd.DataFrame":
        """The rates and the count of each status, with a row per label."""
        import pandas as pd

        result = self.result
        rates = {"clean_accuracy": result.clean_correct}
        rates |= (
            {"robust_accuracy": self._robust}
            if self._has_accuracy
            else {"success_rate": result.success}
        )
        counts = {status: result.status == status for status in STATUSES if status != "skipped"}
        frame = pd.DataFrame({"label": result.label, "samples": 1} | rates | counts)[result.counted]
        totals = {name: "mean" if name in rates else "sum" for name in frame.columns[1:]}
        return frame.astype(dict.fromkeys(rates, float)).groupby("label").agg(totals)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Stores the report, examples included, for `feint.load`."""
        save(self, path)

    def __repr__(self) -> str:
        return summary.as_text(self)

    def _repr_html_(self) -> str:
        return summary.as_html(self)

    @property
    def _has_accuracy(self) -> bool:
        return self.result.target is None and self.threat.eps is not None

    @property
    def _robust(self) -> np.ndarray:
        """Per sample, the share of calls that are right under attack."""
        return self.result.correct * (self.result.status != "undecided")

    def _share(self, values: np.ndarray) -> float:
        return float(values[self.result.counted].mean(dtype=np.float64))


def clopper_pearson(successes: float, count: int) -> tuple[float, float]:
    """The exact 95% interval of a share.

    >>> [round(end, 4) for end in clopper_pearson(0, 100)]
    [0.0, 0.0362]
    """
    from scipy.special import betaincinv

    successes = round(successes, 6)
    failures = count - successes
    low = betaincinv(successes, failures + 1, 0.025) if successes else 0.0
    high = betaincinv(successes + 1, failures, 0.975) if failures else 1.0
    return float(low), float(high)


def save(run: Report | Result, path: str | os.PathLike[str]) -> None:
    """Stores a report or a result in one file, atomically and without pickle."""
    if isinstance(run, Report):
        write_result(Path(path).expanduser(), "evaluation", run.result)
    elif isinstance(run, Result):
        write_result(Path(path).expanduser(), "attack", run)
    else:
        raise InputError(
            f"save takes a report or a result, then a path, not a {type(run).__name__}."
        )


def load(path: str | os.PathLike[str]) -> Report | Result:
    """Opens what `save` stored. Tensors come back on the CPU."""
    kind, result = read_result(Path(path).expanduser())
    if kind not in ("evaluation", "attack"):
        raise InputError(f"{path} holds a kind of run, {kind!r}, that needs a newer Feint.")
    return Report(result) if kind == "evaluation" else result
