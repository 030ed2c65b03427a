"""Shares, and how far they could be from the truth given the number of samples."""

import math
from typing import Any, NamedTuple

import numpy as np


class Rate(NamedTuple):
    """A share of so many samples.

    Attributes:
        undecided: A further share that may count or not. The interval holds either way.

    >>> print(Rate(0, 100))
    0.0% (95% interval 0.0% to 3.6%)
    >>> print(Rate.of([True, False, True, True]))
    75.0% (95% interval 19.4% to 99.4%)
    """

    share: float
    samples: int
    undecided: float = 0.0

    @classmethod
    def of(cls, hits: Any) -> "Rate":
        """The share that are true. It is NaN of no samples."""
        hits = np.asarray(hits)
        return cls(float(hits.mean(dtype=np.float64)) if len(hits) else math.nan, len(hits))

    @property
    def interval(self) -> tuple[float, float]:
        """The exact 95% interval (Clopper and Pearson, 1934)."""
        from scipy.special import betaincinv

        if not self.samples:
            return 0.0, 1.0
        # A share times its count is whole only up to rounding.
        least = round(self.share * self.samples, 6)
        most = round((self.share + self.undecided) * self.samples, 6)
        low = betaincinv(least, self.samples - least + 1, 0.025) if least else 0.0
        high = betaincinv(most + 1, self.samples - most, 0.975) if most < self.samples else 1.0
        return float(low), float(high)

    @property
    def interval_in_words(self) -> str:
        return "95% interval {:.1%} to {:.1%}".format(*self.interval)

    def __str__(self) -> str:
        return f"{self.share:.1%} ({self.interval_in_words})"


class Range(NamedTuple):
    """A figure with every undecided sample counted one way, and with each counted the other."""

    low: float
    high: float

    def as_rate(self, samples: int) -> Rate:
        return Rate(self.low, samples, self.high - self.low)
