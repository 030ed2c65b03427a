"""A run as one JSON object, for other programs."""

from dataclasses import asdict
from typing import Any

from feint.core.json_values import SCHEMA, plain
from feint.core.outcome import Outcome
from feint.files.store.results import NAMED_DOMAINS
from feint.report.attack_summary import AttackSummary, TransferSummary
from feint.report.report import Report
from feint.report.saving import kind_of
from feint.report.terms import terms_of
from feint.search.result import Result
from feint.threats.norms import Threat
from feint.threats.tabular.columns import Columns

_SHARED = ("samples", "clean_accuracy", "robust_accuracy", "certified_accuracy", "interval")
_MORE = {
    "evaluation": (
        *("robust_range", "success_rate", "median_distance", "median_distance_range"),
        *("by_class", "violations", "columns"),
    ),
    "attack": (),
    "transfer": ("transfer_rate",),
    "transfer matrix": ("rates",),
    "loss slice": (),
    "substitute": ("queries", "history"),
    "poisoned SVM": ("clean_error", "error", "flip_errors"),
    "teaching": ("weights",),
    "feature collision": ("distance", "clean_prediction", "prediction", "joint_accuracy"),
    "stickers": ("success_rate", "random_rate", "coverage", "pieces"),
    "drive-by": ("success_rate", "longest_run"),
}


def summarised(run: Any) -> Any:
    """The run, or for a plain result a view of it that has a verdict."""
    if isinstance(run, Outcome):
        return run
    return TransferSummary(run) if kind_of(run) == "transfer" else AttackSummary(run)


def as_json(run: Any) -> dict[str, Any]:
    kind, view, inner = kind_of(run), summarised(run), getattr(run, "result", run)
    facts = {"schema": SCHEMA, "kind": kind, "verdict": view.verdict}
    facts |= {name: getattr(view, name, None) for name in (*_SHARED, *_MORE[kind])}
    facts |= {"counts": None, "threat": inner.settings.get("threat")}
    if isinstance(inner, Result):
        facts |= {"counts": inner.counts, "threat": _threat(inner.threat)}
        facts |= {"samples": Report(inner).samples, "clean_accuracy": Report(inner).clean_accuracy}
    if kind == "attack":
        facts["success_rate"] = inner.success_rate
    if kind == "evaluation" and not isinstance(run.threat.eps, float):
        facts["curve"] = run.curve.to_frame().join(run.curve_high)
    facts |= {"terms": list(terms_of(run)), "findings": view.findings, "figures": view.figures}
    return plain(facts | {"cost": asdict(inner.cost), "settings": inner.settings})


def _threat(threat: Threat) -> dict[str, Any]:
    named = (NAMED_DOMAINS | {Columns: "columns"}).get(type(threat.domain), threat.domain)
    return {
        "norm": threat.name,
        "eps": threat.eps,
        "domain": named,
        "masked": threat.mask is not None,
    }
