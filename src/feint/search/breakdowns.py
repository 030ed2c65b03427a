"""A result's figures by class, by column and by kind of harm, as frames and in words."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

_NAMED = 5
_LISTED = 12


def amount(value: float) -> str:
    """Four digits, or all of them before the point."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def distance_columns(distances: np.ndarray) -> dict[str, np.ndarray]:
    """Distances to take medians of: as they are, and with the undecided ones at either end."""
    undecided = np.isnan(distances)
    return {
        "median_distance": distances,
        "median_distance_low": np.where(undecided, 0, distances),
        "median_distance_high": np.where(undecided, np.inf, distances),
    }


def medians(distances: np.ndarray) -> dict[str, float]:
    """The median of each of `distance_columns`; NaN where no distance is decided.

    >>> list(medians(np.array([1, 2, 3, np.nan, np.nan])).values())
    [2.0, 1.0, 3.0]
    """
    return {
        name: math.nan if np.isnan(values).all() else float(np.nanmedian(values))
        for name, values in distance_columns(distances).items()
    }


def column_table(reach: "pd.DataFrame", details: dict[str, Any], broken: int) -> "pd.DataFrame":
    """`reach`, with how much the examples lean on each column."""
    shares = details["reliance"][~np.isnan(details["reliance"]).any(1)]
    table = reach.assign(
        changed=details["changed"].sum(0) / max(1, broken),
        reliance=shares.sum(0, float) / max(1, len(shares)),
    )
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

    figures = []
    leaned_on = table.reliance[table.reliance > 0].iloc[:_NAMED]
    if leaning := ", ".join(f"{name} ({share:.0%})" for name, share in leaned_on.items()):
        figures.append(("Attacks lean on", leaning))
    moves = [
        f"{name} {span(row.kind, row.may_fall, row.may_rise)}"
        for name, row in table.iloc[:_LISTED].iterrows()
    ]
    if len(table) > _LISTED:
        moves.append(f"and {len(table) - _LISTED} more columns")
    return [*figures, ("Columns may move", "; ".join(moves))]


def violation_table(crossing: np.ndarray, harmful: np.ndarray, minimal: bool) -> "pd.DataFrame":
    """From each sample's distance to the other side; with `minimal`, their medians too."""
    import pandas as pd

    rows = {}
    for name, side in (("integrity", harmful), ("availability", ~harmful)):
        own = pd.Series(crossing[side])
        rows[name] = {
            "samples": len(own),
            "clean_rate": (own == 0).mean(),
            "attacked_rate": np.isfinite(own).mean(),
            "attacked_rate_high": (~np.isinf(own)).mean(),
            "undecided": int(own.isna().sum()),
        }
        if minimal:
            rows[name] |= medians(own[own != 0].to_numpy())
    return pd.DataFrame.from_dict(rows, orient="index")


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


def class_table(
    label: np.ndarray,
    rates: dict[str, np.ndarray],
    distances: dict[str, np.ndarray],
    counts: dict[str, np.ndarray],
    counted: np.ndarray,
) -> "pd.DataFrame":
    """For each label, the means of `rates`, the medians of `distances` and the sums of `counts`."""
    import pandas as pd

    rates = {name: values.astype(float) for name, values in rates.items()}
    frame = pd.DataFrame({"label": label, "samples": 1} | rates | distances | counts)
    totals = {"samples": "sum"} | dict.fromkeys(rates, "mean") | dict.fromkeys(distances, "median")
    return frame[counted].groupby("label").agg(totals | dict.fromkeys(counts, "sum"))


def for_page(table: "pd.DataFrame") -> "pd.DataFrame":
    """The table without the ends of ranges that no undecided sample has opened."""
    idle = [
        name + end
        for name in table
        for end in ("_low", "_high")
        if name + end in table and table[name + end].equals(table[name])
    ]
    return table.drop(columns=idle)
