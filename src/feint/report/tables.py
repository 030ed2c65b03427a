"""What a report says about a table's columns, and about harm."""

from typing import TYPE_CHECKING

import numpy as np

from feint.report import ranges
from feint.search.privacy import column_reach
from feint.search.result import Result

if TYPE_CHECKING:
    import pandas as pd

_NAMED = 5
_LISTED = 12


def amount(value: float) -> str:
    """Four digits, or all of them before the point."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def column_table(result: Result) -> "pd.DataFrame | None":
    table = column_reach(result) if "reliance" in result.details else None
    if table is None:
        return None
    shares = result.details["reliance"]
    shares = shares[~np.isnan(shares).any(1)]
    changed = result.details["changed"].sum(0) / max(1, result.counts["broken"])
    table = table.assign(changed=changed, reliance=shares.sum(0, float) / max(1, len(shares)))
    return table.sort_values("reliance", ascending=False, kind="stable")


def column_figures(table: "pd.DataFrame") -> list[tuple[str, str]]:
    def span(kind: str, fall: float, rise: float) -> str:
        if not (fall or rise):
            return "not at all"
        if kind in ("category", "one-hot") or (kind == "flag" and fall and rise):
            return "to any value"
        if table["may_rise"].dtype == bool:
            return "up or down" if fall and rise else "up" if rise else "down"
        if fall == rise:
            return f"by {amount(rise)}"
        return f"up by {amount(rise)}" if rise else f"down by {amount(fall)}"

    leaned_on = table.reliance[table.reliance > 0].iloc[:_NAMED]
    moves = [
        f"{name} {span(row.kind, row.may_fall, row.may_rise)}"
        for name, row in table.iloc[:_LISTED].iterrows()
    ]
    more = [f"and {len(table) - _LISTED} more columns"] * (len(table) > _LISTED)
    leaning = ", ".join(f"{name} ({share:.0%})" for name, share in leaned_on.items())
    return [("Attacks lean on", leaning)] * bool(leaning) + [
        ("Columns may move", "; ".join(moves + more))
    ]


def violation_table(result: Result) -> "pd.DataFrame | None":
    import pandas as pd

    if "harmful" not in result.details:
        return None
    distance, harmful = result.details["crossing_distance"], result.details["harmful"]
    rows = {}
    for name, side in (("integrity", harmful), ("availability", ~harmful)):
        own = pd.Series(distance[side & result.counted])
        rows[name] = {
            "samples": len(own),
            "clean_rate": (own == 0).mean(),
            "attacked_rate": np.isfinite(own).mean(),
            "attacked_rate_high": (~np.isinf(own)).mean(),
            "undecided": int(own.isna().sum()),
        }
        if result.threat.eps is None:
            for column, values in ranges.distance_columns(own[own != 0].to_numpy()).items():
                rows[name][column] = ranges.median(values)
    return pd.DataFrame.from_dict(rows, orient="index")


def harmful_stopped(result: Result) -> np.ndarray:
    """For each harmful row, the share of calls that stop it under attack; 0 if it is undecided."""
    never_crosses = np.isinf(result.details["crossing_distance"])
    # A random model can let a row through in some calls, although not in most.
    share = np.where(result.success, 1, result.correct)
    return (never_crosses * share)[result.details["harmful"] & result.counted]


def violation_figures(table: "pd.DataFrame") -> list[tuple[str, str]]:
    lines = []
    for row, what in zip(
        table.itertuples(), ("harmful rows pass", "benign rows are blocked"), strict=True
    ):
        if not row.samples:
            continue
        text = f"at least {row.attacked_rate:.1%} of {row.samples:,} {what}"
        if "median_distance" in table:
            text += f", at a median distance of {row.median_distance_low:.4g}"
            if row.median_distance_low < row.median_distance_high:
                text += f" to {row.median_distance_high:.4g}"
        remarks = f"{row.clean_rate:.1%} untouched"
        if row.undecided:
            remarks += f"; {row.attacked_rate_high:.1%} with the {row.undecided:,} undecided"
        lines.append((row.Index.capitalize(), f"{text} ({remarks})"))
    return lines
