"""What an attack gives back."""

from collections import Counter
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from feint.core.arrays import Data
from feint.core.findings import Finding
from feint.core.intervals import Rate
from feint.core.json_values import plain
from feint.core.outcome import Outcome, PageParts, Terms, stored
from feint.search import breakdowns, privacy
from feint.threats.block import budget_in_levels
from feint.threats.norms import Threat
from feint.threats.tabular.columns import FREE, Columns
from feint.threats.tabular.frames import as_frame, is_frame
from feint.threats.tabular.space import rules_of

if TYPE_CHECKING:
    import pandas as pd

STATUSES = ("misclassified", "broken", "survived", "certified", "undecided", "skipped")
_ONE_METHOD = Finding(
    "one_method",
    "'Survived' says only that this method failed, not that the model is robust: "
    "use evaluate for that.",
)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result(Outcome):
    """The judged outcome for each sample.

    `adversarial` and `attempt` have the type, dtype and device of the inputs. The other
    per-sample fields are NumPy arrays. With `examples=False`, those two and `originals` are
    `None`, and the scores have no columns.

    Attributes:
        adversarial: The example found, or the input itself where there is none.
        attempt: The search's last valid iterate, successful or not.
        status: One of `STATUSES`.
        distance: The example's size, in the units of eps. It is 0 for a misclassified sample,
            infinite for a survivor, and NaN for one that is undecided or skipped.
        lower_bound: No example is smaller than this. It is 0 unless proven.
        label: The label that the sample was attacked away from.
        target: The label that it was attacked towards; `None` for an untargeted attack.
        prediction: The model's label for `adversarial`.
        clean_prediction: The model's label for the input.
        scores, clean_scores: The model's outputs for `adversarial` and for the input. They have
            no columns if it gives only labels.
        correct, clean_correct: The share of calls in which the model gets `adversarial`, or
            the input, right. It is 0 or 1 unless the model is random.
        method: What found the example; empty where there is none.
        queries: The model passes spent on the sample.
        details: More that a method has to say, by name, with one entry per sample.
        classes: The label of each class, in the order of the model's outputs.
        originals: The `rows` of a few examples and their `inputs`, for a gallery.
    """

    kind = "attack"

    adversarial: Data = stored("adversarial", per_sample=True)
    attempt: Data = stored("attempt", per_sample=True)
    status: np.ndarray = stored("status", per_sample=True, shareable=True)
    distance: np.ndarray = stored("distance", per_sample=True, shareable=True)
    lower_bound: np.ndarray = stored("lower_bound", per_sample=True, shareable=True)
    label: np.ndarray = stored("label", per_sample=True, shareable=True)
    target: np.ndarray | None = stored("target", per_sample=True, shareable=True)
    prediction: np.ndarray = stored("prediction", per_sample=True, shareable=True)
    clean_prediction: np.ndarray = stored("clean_prediction", per_sample=True, shareable=True)
    scores: np.ndarray = stored("scores", per_sample=True)
    clean_scores: np.ndarray = stored("clean_scores", per_sample=True)
    correct: np.ndarray = stored("correct", per_sample=True, shareable=True)
    clean_correct: np.ndarray = stored("clean_correct", per_sample=True, shareable=True)
    method: np.ndarray = stored("method", per_sample=True, shareable=True)
    queries: np.ndarray = stored("queries", per_sample=True, shareable=True)
    details: dict[str, np.ndarray] = stored("details")
    threat: Threat = stored("threat")
    classes: np.ndarray = stored("classes", shareable=True)
    originals: dict[str, Any] | None = stored("originals", default=None)

    def __len__(self) -> int:
        return len(self.status)

    @property
    def success(self) -> np.ndarray:
        """Whether the returned example meets the goal, as a misclassified input does."""
        return np.isin(self.status, ("misclassified", "broken"))

    @property
    def optimal(self) -> np.ndarray:
        """Whether the distance is proven to be the least."""
        return self.success & (self.distance <= self.lower_bound * (1 + 1e-4))

    @property
    def counted(self) -> np.ndarray:
        """Whether the sample counts in rates, as all but the skipped ones do."""
        return self.status != "skipped"

    @property
    def success_rate(self) -> float:
        return self.share(self.success)

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% interval of `success_rate`."""
        return Rate.of(self.success[self.counted]).interval

    @property
    def clean_accuracy(self) -> float:
        return self.share(self.clean_correct)

    @property
    def counts(self) -> dict[str, int]:
        return {status: int((self.status == status).sum()) for status in STATUSES}

    def to_frame(self) -> "pd.DataFrame":
        """One row per sample, without the inputs and scores."""
        import pandas as pd

        names = ["label", "target", "clean_prediction", "prediction", "status", "success"]
        names += ["distance", "lower_bound", "optimal", "method", "queries"]
        columns = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        flat = {name: values for name, values in self.details.items() if values.ndim == 1}
        return pd.DataFrame(columns | flat)

    def share(self, values: np.ndarray) -> float:
        """The mean over the samples that count."""
        return float(values[self.counted].mean(dtype=np.float64))

    @property
    def attackable(self) -> np.ndarray:
        """The samples that a median distance is over."""
        return (self.clean_correct >= 0.5) & (self.status != "misclassified") & self.counted

    def class_table(self, name: str, values: np.ndarray, undecided: np.ndarray) -> "pd.DataFrame":
        """A row per label, with the rate of `values` under that name, and its range."""
        rates = {"clean_accuracy": self.clean_correct, name: values}
        rates[f"{name}_high"] = values + undecided
        distances = {}
        if self.threat.eps is None:
            for column, ends in breakdowns.distance_columns(self.distance).items():
                distances[column] = np.where(self.attackable, ends, np.nan)
        counts = {status: self.status == status for status in STATUSES if status != "skipped"}
        return breakdowns.class_table(self.label, rates, distances, counts, self.counted)

    @property
    def columns(self) -> "pd.DataFrame | None":
        """See `Report.columns`."""
        if "reliance" not in self.details or (reach := self._column_reach()) is None:
            return None
        return breakdowns.column_table(reach, self.details, self.counts["broken"])

    @property
    def violations(self) -> "pd.DataFrame | None":
        """See `Report.violations`."""
        if "harmful" not in self.details:
            return None
        crossing, harmful = self.details["crossing_distance"], self.details["harmful"]
        minimal = self.threat.eps is None
        return breakdowns.violation_table(crossing[self.counted], harmful[self.counted], minimal)

    @property
    def verdict(self) -> str:
        method = self.settings["method"] or "the default search"
        goal = "gets the model wrong on" if self.target is None else "reaches the target for"
        return (
            f"Under {self.threat_in_words}, {method} {goal} {self.success_rate:.1%} of the samples."
        )

    @property
    def key_figures(self) -> list[tuple[str, str]]:
        own = [("Success rate", str(Rate.of(self.success[self.counted])))]
        if (broken := self.status == "broken").any():
            own.append(("Median distance", f"{np.median(self.distance[broken]):.4g}"))
        return [*self.clean_figures, *own, *self.search_figures]

    @property
    def clean_figures(self) -> list[tuple[str, str]]:
        """The samples, and how the model does on them untouched."""
        counts = ", ".join(f"{count:,} {status}" for status, count in self.counts.items() if count)
        figures = [("Samples", f"{len(self):,}: {counts}")]
        if self.settings["labelled"]:
            figures.append(("Clean accuracy", f"{self.clean_accuracy:.1%}"))
        return figures

    @property
    def search_figures(self) -> list[tuple[str, str]]:
        """What was proven, and how the examples were made."""
        figures, broken = [], self.status == "broken"
        if self.threat.eps is None and self.lower_bound.any():
            proven = f"{self.optimal[broken].sum():,} of {broken.sum():,} distances"
            figures.append(("Proven least", proven + self.scales_in_words))
        if self.threat.eps is not None and self.target is None and self.counts["certified"]:
            proven = f"at least {self.share(self.status == 'certified'):.1%}, by proof"
            figures.append(("Certified", proven + self.scales_in_words))
        if (violations := self.violations) is not None:
            figures += breakdowns.violation_figures(violations)
        if (columns := self.columns) is not None:
            figures += breakdowns.column_figures(columns)
        if methods := Counter(self.method[broken].tolist()).most_common():
            figures.append(("Broken by", ", ".join(f"{name} ({n:,})" for name, n in methods)))
        return figures

    @property
    def threat_in_words(self) -> str:
        name, eps = self.threat.name, self.threat.budgets[-1]
        return name if eps is None else f"{name} at eps {self.size_in_words(eps)}"

    def size_in_words(self, eps: float) -> str:
        name, levels = self.threat.name, self.settings["levels"]
        if 0 < eps <= FREE:
            return "0 (free changes)"
        if levels == 1 or name == "L0":
            return f"{eps:.4g}"
        budget = budget_in_levels(eps, levels, per_feature=name == "Linf")
        return f"{eps:.4g} ({budget:.4g} of {levels} levels)"

    @property
    def scales_in_words(self) -> str:
        """What a proof's inferred scales came from. Other rows would prove something else."""
        source = self.settings.get("scales_from")
        return f", on scales from {source}" if source else ""

    def class_name(self, label: Any) -> str:
        """What the data's files call a label, if they do."""
        names = self.settings.get("class_names") or ()
        known = isinstance(label, int | np.integer) and 0 <= label < len(names)
        return str(names[label] if known else label)

    @property
    def caveats(self) -> list[Finding]:
        return [_ONE_METHOD] if self.settings["method"] and self.counts["survived"] else []

    @property
    def terms(self) -> Terms:
        return Terms(
            violation="integrity and availability" if "harmful" in self.details else "integrity",
            targeted=self.target is not None,
            white_box=self.settings.get("knowledge") == "white box" or self.cost.gradients > 0,
        )

    def json_figures(self) -> dict[str, Any]:
        threat = self.threat
        domain = privacy.NAMED_DOMAINS | {Columns: "columns"}
        return {
            "samples": int(self.counted.sum()),
            "counts": self.counts,
            "clean_accuracy": self.clean_accuracy,
            "success_rate": self.success_rate,
            "interval": self.interval,
            "threat": {
                "norm": threat.name,
                "eps": threat.eps,
                "domain": domain.get(type(threat.domain), threat.domain),
                "masked": threat.mask is not None,
            },
        }

    def page_parts(self) -> PageParts:
        by_class = self.class_table("success_rate", self.success, self.status == "undecided")
        return self.page_tables(by_class)

    def page_tables(self, by_class: "pd.DataFrame") -> PageParts:
        telling = (by_class != 0).any() | by_class.columns.str.endswith(("accuracy", "rate"))
        by_class = by_class.loc[:, telling].rename(index=self.class_name)
        frames = {"Harm": self.violations, "Columns": self.columns, "By class": by_class}
        tables = {
            title: breakdowns.for_page(frame)
            for title, frame in frames.items()
            if frame is not None
        }
        return PageParts(
            tables=tables, tables_show_samples="Columns" in tables and self.has_examples
        )

    def without_examples(self) -> Self:
        """The same figures, with no value of the inputs. Labels and the names of columns stay."""
        result, names = self, list(self.classes)
        if (reach := self._column_reach()) is not None:
            moves = (reach[["may_fall", "may_rise"]] > 0).assign(kind=reach["kind"])
            result = self.annotated(columns=plain(moves))
            names += list(reach.index)
        # Enough of a linear model's scores can be solved for its input.
        no_scores = np.empty((len(self), 0), self.scores.dtype)
        return result._shareable(
            names,
            scores=no_scores,
            clean_scores=no_scores,
            details=privacy.shareable_details(self.details),
            threat=privacy.shareable_threat(self.threat),
        )

    def _column_reach(self) -> "pd.DataFrame | None":
        """How far each column of a table may move. Without examples, only whether it may."""
        if "columns" in self.settings and not self.has_examples:
            import pandas as pd

            return pd.DataFrame(self.settings["columns"]).set_index("column")
        threat, named = self.threat, is_frame(self.adversarial)
        if not (self.has_examples and (named or isinstance(threat.domain, Columns))):
            return None
        rules = rules_of(threat.domain, as_frame(self.adversarial, "x"), named=named)
        table = Columns(tuple(rules)).reach(threat.name, threat.budgets[-1])
        if threat.mask is not None:
            writable = np.broadcast_to(np.atleast_2d(threat.mask).any(0), len(table))
            table.loc[~writable, ["may_fall", "may_rise"]] = 0.0
        return table


PER_SAMPLE = tuple(item.name for item in fields(Result) if item.metadata.get("per_sample"))
