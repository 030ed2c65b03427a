"""Makes an outcome fit to share with someone who must not see the data.

What stays is listed, so a field or detail that is added later is left out until it is listed too.
"""

from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from feint.core.json_values import plain
from feint.core.redaction import redacted
from feint.errors import InputError
from feint.search.result import Result
from feint.threats.norms import Threat
from feint.threats.tabular.columns import Columns
from feint.threats.tabular.frames import as_frame, is_frame
from feint.threats.tabular.space import rules_of

if TYPE_CHECKING:
    import pandas as pd

Outcome = TypeVar("Outcome")

_RESULT_FIELDS = (
    *("status", "distance", "lower_bound", "label", "target", "prediction", "clean_prediction"),
    *("correct", "clean_correct", "method", "queries", "classes"),
)
_DETAILS = ("correct_at_eps", "harmful", "crossing_distance", "size", "stop")
# Which of a row's one-hot columns changed gives its category away, so only the means stay.
_AVERAGED_DETAILS = ("changed", "reliance")
_PRIVATE_SETTINGS = ("sample_names", "domain")


@dataclass(frozen=True, repr=False)
class Withheld(Columns):
    """Stands in for a domain that was left out. No data fits it, so nothing can run under it."""

    columns: tuple[()] = ()

    def __repr__(self) -> str:
        return "withheld"


def has_examples(outcome: Any) -> bool:
    return outcome.settings.get("examples", True)


def require_examples(outcome: Any, use: str) -> None:
    if not has_examples(outcome):
        raise InputError(f"This run was kept without its examples, and {use} needs them.")


def keeping(outcome: Any, *kept: str, **changes: Any) -> Any:
    """A copy with these fields and changes, its cost, and settings and findings that hold no data.

    All its other fields are `None`.
    """
    settings = changes.pop("settings", outcome.settings)
    settings = {name: value for name, value in settings.items() if name not in _PRIVATE_SETTINGS}
    names = [
        *(settings.get("class_names") or ()),
        *(entry["column"] for entry in settings.get("columns", ())),
        *getattr(outcome, "classes", ()),
    ]
    findings = list(dict.fromkeys(redacted(finding, names) for finding in outcome.findings))
    changes |= {"findings": findings, "settings": settings | {"examples": False}}
    dropped = {item.name: None for item in fields(outcome) if item.name not in (*kept, "cost")}
    return replace(outcome, **dropped | changes)


def without_examples(outcome: Outcome) -> Outcome:
    """The same figures, with no value of the inputs. Labels and the names of columns stay."""
    if not isinstance(outcome, Result):
        return outcome.without_examples()  # type: ignore[attr-defined]
    result, settings = outcome, outcome.settings
    if has_examples(result) and (reach := column_reach(result)) is not None:
        moves = reach[["may_fall", "may_rise"]] > 0
        settings = settings | {"columns": plain(moves.assign(kind=reach["kind"]))}
    details = {name: values for name, values in result.details.items() if name in _DETAILS}
    for name in result.details.keys() & _AVERAGED_DETAILS:
        details[name] = _averaged(result.details[name])
    # Enough of a linear model's scores can be solved for its input.
    no_scores = np.empty((len(result), 0), result.scores.dtype)
    return keeping(
        result,
        *_RESULT_FIELDS,
        scores=no_scores,
        clean_scores=no_scores,
        details=details,
        threat=_shareable(result.threat),
        settings=settings,
    )


def column_reach(result: Result) -> "pd.DataFrame | None":
    """How far each column of a table may move. Without examples, only whether it may."""
    if not has_examples(result):
        import pandas as pd

        listed = result.settings.get("columns")
        return None if listed is None else pd.DataFrame(listed).set_index("column")
    threat, named = result.threat, is_frame(result.adversarial)
    if not (named or isinstance(threat.domain, Columns)):
        return None
    rules = rules_of(threat.domain, as_frame(result.adversarial, "x"), named=named)
    table = Columns(tuple(rules)).reach(threat.name, threat.budgets[-1])
    if threat.mask is not None:
        writable = np.broadcast_to(np.atleast_2d(threat.mask).any(0), len(table))
        table.loc[~writable, ["may_fall", "may_rise"]] = 0.0
    return table


def _averaged(values: np.ndarray) -> np.ndarray:
    """The mean of the rows that hold no NaN, in place of each of them."""
    values = values.astype(float)
    measured = ~np.isnan(values).any(1)
    if measured.any():
        values[measured] = values[measured].mean(0)
    return values


def _shareable(threat: Threat) -> Threat:
    """Rules of columns, arrays of bounds and masks are commonly made from the data."""
    domain = threat.domain
    has_arrays = isinstance(domain, tuple) and any(np.ndim(end) for end in domain)
    if threat.mask is not None:
        return replace(threat, domain=Withheld(), mask=True)
    if has_arrays or isinstance(domain, Columns):
        return replace(threat, domain=Withheld())
    return threat
