"""Bisection over the values that a dtype can hold."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from feint.core.arrays import Precision


class Grid:
    """Numbers the values that each column can take, in order."""

    def __init__(self, precisions: list[Precision]) -> None:
        columns = defaultdict(list)
        for column, precision in enumerate(precisions):
            columns[precision].append(column)
        # Most tables have one kind of column, which needs no picking.
        self._columns: dict[Precision, Any] = {
            precision: np.array(own) if len(columns) > 1 else slice(None)
            for precision, own in columns.items()
        }

    def rank(self, values: np.ndarray) -> np.ndarray:
        ranks = np.empty(values.shape, np.int64)
        for (floats, whole), own in self._columns.items():
            magnitudes = np.abs(values[..., own]).clip(max=np.finfo(floats).max)
            places = _bits(magnitudes, floats)
            if whole:
                exact, skipped = _last_exact(floats)
                counted = magnitudes.clip(max=exact).astype(np.int64)
                places = np.where(magnitudes > exact, places - skipped, counted)
            ranks[..., own] = np.where(values[..., own] < 0, -places, places)
        return ranks

    def value(self, ranks: np.ndarray) -> np.ndarray:
        values = np.empty(ranks.shape)
        for (floats, whole), own in self._columns.items():
            places = np.abs(ranks[..., own])
            exact, skipped = _last_exact(floats) if whole else (0, 0)
            magnitudes = (places + skipped).astype(f"i{floats.itemsize}").view(floats)
            if whole:
                magnitudes = np.where(places > exact, magnitudes, places.astype(float))
            values[..., own] = np.where(ranks[..., own] < 0, -magnitudes, magnitudes)
        return values


def _bits(magnitudes: np.ndarray, floats: np.dtype) -> np.ndarray:
    """Floats from 0 up are in the order of their bits."""
    return magnitudes.astype(floats).view(f"i{floats.itemsize}").astype(np.int64)


def _last_exact(floats: np.dtype) -> tuple[int, int]:
    """The number past which every float is whole, and how many fractions lie below it."""
    exact = 2 ** (np.finfo(floats).nmant + 1)
    return exact, int(_bits(np.array([exact]), floats)[0]) - exact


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
