"""A named attack's result as a verdict and figures. It claims no robust accuracy."""

from dataclasses import dataclass

import numpy as np

from feint.core.intervals import clopper_pearson
from feint.core.outcome import Outcome
from feint.report import summary
from feint.report.report import Report
from feint.search.result import Result
from feint.transfer.crafted import Crafted


@dataclass(frozen=True, repr=False)
class AttackSummary(Outcome):
    result: Result

    @property
    def findings(self) -> list[str]:
        named = self.result.settings["method"] and self.result.counts["survived"]
        caveat = (
            "'Survived' says only that this method failed, not that the model is robust: "
            "use evaluate for that."
        )
        return [*([caveat] if named else []), *self.result.findings]

    @property
    def interval(self) -> tuple[float, float]:
        count = int(self.result.counted.sum())
        return clopper_pearson(self.result.success_rate * count, count)

    @property
    def verdict(self) -> str:
        result = self.result
        goal = "gets the model wrong on" if result.target is None else "reaches the target for"
        return (
            f"Under {summary.threat_in_words(Report(result))}, "
            f"{result.settings['method'] or 'the default search'} {goal} "
            f"{result.success_rate:.1%} of the samples."
        )

    @property
    def figures(self) -> list[tuple[str, str]]:
        result, rates = self.result, ("Robust accuracy", "Stability", "Success rate", "")
        rows = [row for row in Report(result).figures if row[0] not in rates]
        own = [
            (
                "Success rate",
                "{:.1%} (95% interval {:.1%} to {:.1%})".format(
                    result.success_rate, *self.interval
                ),
            )
        ]
        if (broken := result.status == "broken").any():
            own.append(("Median distance", f"{np.median(result.distance[broken]):.4g}"))
        return [*rows[:1], *own, *rows[1:]]


@dataclass(frozen=True, repr=False)
class TransferSummary(Outcome):
    """The same for what `transfer.craft` gives."""

    result: Crafted

    @property
    def findings(self) -> list[str]:
        caveat = "An attacker who sees the victim does better: use evaluate for that."
        return [caveat, *self.result.findings]

    @property
    def transfer_rate(self) -> float | None:
        return self.result.transfer_rate

    @property
    def interval(self) -> tuple[float, float] | None:
        return self.result.interval

    @property
    def verdict(self) -> str:
        return repr(self.result).partition("\n")[0]

    @property
    def figures(self) -> list[tuple[str, str]]:
        shared = ("Samples", "Clean accuracy", "Cost")
        rows = [row for row in Report(self.result).figures if row[0] in shared]
        if self.interval is not None and self.result.eligible.any():
            text = "{:.1%} (95% interval {:.1%} to {:.1%})".format(
                self.transfer_rate or 0, *self.interval
            )
            rows.insert(-1, ("Transfer rate", text))
        return rows
