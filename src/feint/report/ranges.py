"""What undecided samples leave open of a figure."""

import math
from typing import NamedTuple

import numpy as np

from feint.core.intervals import clopper_pearson


class Range(NamedTuple):
    """A figure with every undecided sample counted one way, and with each counted the other."""

    low: float
    high: float

    def interval(self, count: int) -> tuple[float, float]:
        """The 95% interval of a share of so many samples, whichever way those fall."""
        low, _ = clopper_pearson(self.low * count, count)
        _, high = clopper_pearson(self.high * count, count)
        return low, high


def distance_columns(distances: np.ndarray) -> dict[str, np.ndarray]:
    """Distances to take medians of: as they are, and with the undecided ones at either end."""
    undecided = np.isnan(distances)
    return {
        "median_distance": distances,
        "median_distance_low": np.where(undecided, 0, distances),
        "median_distance_high": np.where(undecided, np.inf, distances),
    }


def median(distances: np.ndarray) -> float:
    """The median of the distances that are decided; NaN if none is."""
    decided = distances[~np.isnan(distances)]
    return float(np.median(decided)) if len(decided) else math.nan


def median_range(distances: np.ndarray) -> Range:
    """
    >>> median_range(np.array([1, 2, 3, np.nan, np.nan]))
    Range(low=1.0, high=3.0)
    """
    _, low, high = map(median, distance_columns(distances).values())
    return Range(low, high)
