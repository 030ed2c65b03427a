"""Bisection over the values that a dtype can hold."""

from collections.abc import Callable

import numpy as np


class Grid:
    """Numbers the values of each column's dtype in order. `None` stands for whole numbers."""

    def __init__(self, kinds: list[np.dtype | None]) -> None:
        sizes = np.array([0 if kind is None else kind.itemsize for kind in kinds])
        self._floats = {size: sizes == size for size in set(sizes.tolist()) - {0}}

    def rank(self, values: np.ndarray) -> np.ndarray:
        ranks = np.floor(values.clip(-(2**53), 2**53)).astype(np.int64)
        for size, own in self._floats.items():
            largest = np.finfo(f"f{size}").max
            floats = values[..., own].clip(-largest, largest).astype(f"f{size}")
            ranks[..., own] = np.abs(floats).view(f"i{size}") * np.where(floats < 0, -1, 1)
        return ranks

    def value(self, ranks: np.ndarray) -> np.ndarray:
        values = ranks.astype(float)
        for size, own in self._floats.items():
            magnitudes = np.abs(ranks[..., own]).astype(f"i{size}").view(f"f{size}")
            values[..., own] = np.copysign(magnitudes, values[..., own])
        return values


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
