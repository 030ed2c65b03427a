"""Bisection over the values that a dtype can hold."""

from collections.abc import Callable

import numpy as np

# Past this, every float64 is whole, and not every whole number is a float64.
_LAST_EXACT = 2**53
_RANKS_SKIPPED = int(np.float64(_LAST_EXACT).view(np.int64)) - _LAST_EXACT


class Grid:
    """Numbers the values of each column's dtype in order. `None` stands for whole numbers."""

    def __init__(self, kinds: list[np.dtype | None]) -> None:
        sizes = np.array([0 if kind is None else kind.itemsize for kind in kinds])
        self._floats = {size: sizes == size for size in set(sizes.tolist()) - {0}}

    def rank(self, values: np.ndarray) -> np.ndarray:
        ranks = np.floor(values.clip(-_LAST_EXACT, _LAST_EXACT)).astype(np.int64)
        if (large := np.abs(values) > _LAST_EXACT).any():
            ranks[large] = _float_rank(values[large], 8) - np.sign(ranks[large]) * _RANKS_SKIPPED
        for size, own in self._floats.items():
            ranks[..., own] = _float_rank(values[..., own], size)
        return ranks

    def value(self, ranks: np.ndarray) -> np.ndarray:
        values = ranks.astype(float)
        if (large := np.abs(ranks) > _LAST_EXACT).any():
            values[large] = _float_value(ranks[large] + np.sign(ranks[large]) * _RANKS_SKIPPED, 8)
        for size, own in self._floats.items():
            values[..., own] = _float_value(ranks[..., own], size)
        return values


def _float_rank(values: np.ndarray, size: int) -> np.ndarray:
    largest = np.finfo(f"f{size}").max
    floats = values.clip(-largest, largest).astype(f"f{size}")
    return np.abs(floats).view(f"i{size}") * np.where(floats < 0, -1, 1)


def _float_value(ranks: np.ndarray, size: int) -> np.ndarray:
    return np.copysign(np.abs(ranks).astype(f"i{size}").view(f"f{size}"), ranks.astype(float))


def last(
    holds: Callable[[np.ndarray], np.ndarray], low: np.ndarray, high: np.ndarray, tries: int = 255
) -> np.ndarray:
    """The greatest ranks at which a condition holds, given that it does at `low` and not at `high`.

    Each call of `holds` gets `tries` rows of ranks, since a pipeline is slow to start.
    """
    every, turns = np.arange(len(low)), np.arange(1, tries + 1)[:, None]
    while (high > low + 1).any():
        stride = np.maximum(high // (tries + 1) - low // (tries + 1), 1)
        ranks = np.minimum(low + turns * stride, np.maximum(high - 1, low))
        held = holds(ranks).sum(0)
        ranks = np.vstack([low, ranks, high])
        low, high = ranks[held, every], ranks[held + 1, every]
    return low
