"""A pipeline's preprocessing as an affine map, measured by calling it."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy import sparse

from feint.models.estimators.names import Unmodelled
from feint.models.estimators.steps import Flow
from feint.threats.space import Space

_PROBE_VALUES = 2**22
_FARTHEST = 1e18
# Sparse matrices take longer to set up than this many columns take to multiply.
_DENSE_OPTIONS = 500


def dense(features: Any) -> np.ndarray:
    if hasattr(features, "to_numpy"):
        return features.to_numpy(float, na_value=np.nan)
    return np.asarray(features.toarray() if sparse.issparse(features) else features, float)


def _product(left: Any, right: Any) -> np.ndarray:
    if sparse.issparse(left) or sparse.issparse(right):
        return dense(left @ right)
    # In a search's loop, NumPy's threads and PyTorch's would keep each other waiting.
    return (torch.from_numpy(left) @ torch.from_numpy(right)).numpy()


class Front:
    """features = expand(points) @ matrix + offset.

    `expand` gives the columns that are numbers, then an indicator for each option of each
    choice, then one for each column's being missing. Its first `searched` entries match a
    search's features.

    Attributes:
        low, high: The range of each column over all samples, in exact values.
        precision: The dtype whose values each column can hold; `None` for whole numbers.
    """

    def __init__(
        self, steps: list[Any], flow: Flow, space: Space, guarded: Callable[..., Any]
    ) -> None:
        self._steps, self._space, self._guarded, self.mixes = steps, space, guarded, flow.mixes
        self.choices = space.table.choices if space.table else []
        self.low, self.high, self.gaps = space.extent
        self.low, self.high = self.low.clip(-_FARTHEST, None), self.high.clip(None, _FARTHEST)
        self.precision = space.precision
        self.plain = np.ones(len(self.low), dtype=bool)
        self.plain[[place for choice in self.choices for place in choice.columns]] = False
        movable = [len(choice.options) for choice in self.choices if choice.offered.any()]
        self.searched = len(self.low) + sum(movable)

        if flow.unknown:
            raise Unmodelled(f"the step {flow.unknown[0]}")
        if self.plain[list(flow.encoded)].any():
            raise Unmodelled("a column that it takes for categories and the threat for a number")
        if self.gaps[list(flow.filled)].any():
            raise Unmodelled("missing values that are filled in from other columns")
        # A row that the steps accept, to vary one column of at a time.
        self.base = np.clip(0, self.low, self.high)
        for choice in self.choices:
            self.base[choice.columns] = choice.options[0]

    @property
    def rounding(self) -> float:
        """A bound on the features' error, as a share of the magnitudes that go into them."""
        terms = 16 * len(self._steps) + (self._space.levels > 1) + self.mixes * len(self.low)
        return terms * max(float(np.finfo(kind).eps) for kind in self._space.float_types)

    def magnitudes(self, points: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each row of weights: the most that it sums at each point, and per unit of a move."""
        by_entry = dense(abs(self.matrix) @ weights.T)
        columns = len(self.low)
        sizes = abs(self.expand(points)) @ by_entry + weights @ np.abs(self.offset)
        # Any option may be taken, so all are counted from the start.
        sizes += by_entry[columns : self.searched].sum(0)
        by_entry[columns:] = 0
        return sizes, by_entry[: self.searched].T

    def transform(self, values: np.ndarray, *, wide: bool = False) -> Any:
        """What the classifier gets for exact values."""
        data = self._space.present(torch.from_numpy(values / self._space.levels), wide=wide)
        for step in self._steps:
            data = self._guarded(step.transform, data)
        return data

    def expand(self, points: np.ndarray) -> Any:
        if not self.choices and not self.gaps.any():
            return points
        missing, lacking = np.isnan(points), self.gaps & self.plain
        numbers, gaps = np.where(missing | ~self.plain, 0, points), missing[:, lacking]
        starts = np.cumsum([0, *(len(choice.options) for choice in self.choices)])
        places = [
            start + one.which(points) for start, one in zip(starts, self.choices, strict=False)
        ]
        ones = (np.tile(np.arange(len(points)), len(places)), np.ravel(places).astype(int))
        if starts[-1] > _DENSE_OPTIONS:
            options = sparse.csr_array((np.ones(len(ones[0])), ones), (len(points), starts[-1]))
            return sparse.hstack(
                [sparse.csr_array(numbers), options, sparse.csr_array(gaps)], "csr"
            )
        options = np.zeros((len(points), starts[-1]))
        options[ones] = 1
        return np.hstack([numbers, options, gaps])

    def features(self, points: np.ndarray) -> np.ndarray:
        if not self._steps and not self.choices:
            return points
        return _product(self.expand(points), self.matrix) + self.offset

    def slopes(self, by_feature: np.ndarray) -> np.ndarray:
        """Gradients over the features, as gradients over a search's."""
        if not self._steps and not self.choices:
            return by_feature
        return _product(by_feature, self._searched_rows.T)

    @cached_property
    def _searched_rows(self) -> Any:
        return self.matrix[: self.searched]

    def _measured(self, values: np.ndarray) -> np.ndarray:
        return np.nan_to_num(dense(self.transform(values, wide=True)))

    @cached_property
    def _at_base(self) -> np.ndarray:
        return self._measured(self.base[None])

    @cached_property
    def matrix(self) -> Any:
        if not self._steps and not self.choices and not self.gaps.any():
            return sparse.identity(len(self.base), format="csr")
        # Long moves leave the rounding of the features far behind.
        reach = 2.0 ** (20 + np.ceil(np.log2(1 + np.abs(self.base))))
        parts = [
            sparse.csr_array(self._measured(rows) - self._at_base)
            for rows in self.probes(self.base + reach * self._space.levels)
        ]
        matrix = sparse.vstack(parts, "csr")
        scale = np.concatenate([1 / reach, np.ones(matrix.shape[0] - len(reach))])
        matrix = sparse.diags_array(scale, format="csr") @ matrix
        # A missing value's row was measured from the base, and `expand` counts it from 0.
        gaps = np.flatnonzero(self.gaps & self.plain)
        rows = matrix.shape[0] - len(gaps) + np.arange(len(gaps))
        shape = (matrix.shape[0],) * 2
        matrix += sparse.csr_array((self.base[gaps], (rows, gaps)), shape) @ matrix
        return matrix.toarray() if np.prod(matrix.shape) < 10 * matrix.nnz + 2**15 else matrix

    @cached_property
    def offset(self) -> np.ndarray:
        return (
            self._at_base - dense(self.expand(self.base[None] / self._space.levels) @ self.matrix)
        )[0]

    def probes(self, far: np.ndarray) -> Iterator[np.ndarray]:
        """Batches of rows that each differ from `base` in one entry of `expand`, in order."""
        moved = np.where(self.plain, far, self.base)
        changes: list[tuple[Any, Any]] = list(enumerate(moved))
        changes += [(one.columns, option) for one in self.choices for option in one.options]
        changes += [(place, np.nan) for place in np.flatnonzero(self.gaps & self.plain)]
        size = max(1, _PROBE_VALUES // len(changes))
        for start in range(0, len(changes), size):
            rows = np.tile(self.base, (len(changes[start : start + size]), 1))
            for row, (place, value) in zip(rows, changes[start : start + size], strict=True):
                row[place] = value
            yield rows
