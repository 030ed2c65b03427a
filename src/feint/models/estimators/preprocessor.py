"""A pipeline's preprocessing as an affine map, measured by calling it."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy import sparse

from feint.errors import InputError
from feint.models.estimators.libraries import Unsupported, dense, guarded
from feint.models.estimators.lineage import ColumnLineage
from feint.threats.numeric import NumericSpace
from feint.threats.tabular.space import TableSpace

_PROBE_VALUES = 2**22
# The Jacobian is measured over a move so long that no offset's rounding shows in it.
_LONG_MOVE = 2.0**400
# Sparse matrices take longer to set up than this many columns take to multiply.
_DENSE_OPTIONS = 500


def differs(features: np.ndarray, start: np.ndarray) -> np.ndarray:
    return (features != start) & ~(np.isnan(features) & np.isnan(start))


def _product(left: Any, right: Any) -> np.ndarray:
    if sparse.issparse(left) or sparse.issparse(right):
        return dense(left @ right)
    # In a search's loop, NumPy's threads and PyTorch's would keep each other waiting.
    return (torch.from_numpy(left) @ torch.from_numpy(right)).numpy()


class AffinePreprocessor:
    """features = expand(points) @ matrix + offset.

    `expand` gives the columns that are numbers, then an indicator for each option of each
    choice, then one for each column's being missing. Its first `searched` entries match a
    search's features.

    Attributes:
        low, high: The range of each column over all samples, in exact values. It may be infinite.
        precision: The values that each column can take.
    """

    def __init__(self, steps: list[Any], lineage: ColumnLineage, space: NumericSpace) -> None:
        self._steps, self._space, self.mixes = steps, space, lineage.mixes
        self.choices = space.table.choices if isinstance(space, TableSpace) else []
        self.low, self.high, self.gaps = space.extent
        self._constants = np.array([feature.constants for feature in lineage.features])
        self.precision = space.precision
        self.plain = np.ones(len(self.low), dtype=bool)
        self.plain[[place for choice in self.choices for place in choice.columns]] = False
        movable = [len(choice.options) for choice in self.choices if choice.offered.any()]
        self.searched = len(self.low) + sum(movable)

        if lineage.unknown:
            raise Unsupported(lineage.unknown[0])
        if self.plain[list(lineage.encoded)].any():
            raise Unsupported("a column that it takes for categories and the threat for a number")
        if self.gaps[list(lineage.filled)].any():
            raise Unsupported("missing values that are filled in from other columns")
        # A row that the steps accept, to vary one column of at a time.
        self.base = np.clip(0, self.low, self.high)
        for choice in self.choices:
            self.base[choice.columns] = choice.options[0]

    @property
    def has_steps(self) -> bool:
        return bool(self._steps)

    @cached_property
    def narrowest(self) -> np.finfo:
        """The float type of least precision that the steps may work in."""
        return np.finfo(min(self._space.float_types, key=lambda kind: kind.itemsize))

    @property
    def rounding(self) -> float:
        """A bound on the features' error, as a share of the magnitudes that go into them."""
        terms = 16 * len(self._steps) + (self._space.levels > 1) + self.mixes * len(self.low)
        return terms * float(self.narrowest.eps) + self.off_grid

    @cached_property
    def off_grid(self) -> float:
        """Under `Pixels`, how far a float of x is from its level's own, as a share of itself."""
        space, most = self._space, 0.0
        if space.levels == 1 or not space.dtype.is_floating_point:
            return most
        for span in space.spans:
            given = space.rows(space.x, span)
            on_grid = ((given.double() * space.levels).round() / space.levels).to(given.dtype)
            most = max(most, float(((given - on_grid) / given).abs().nan_to_num(0).max()))
        return most

    def magnitudes(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The most that each row of weights sums: for each entry of `expand`, and besides."""
        by_entry = dense(abs(self.matrix) @ weights.T).T
        # Any option may be taken, so all are counted from the start.
        options = by_entry[:, len(self.low) : self.searched].sum(1)
        return by_entry, options + weights @ self._constant_terms

    def feature_magnitudes(self, points: np.ndarray, moves: Any = 0) -> np.ndarray:
        """The most that goes into each feature, after a move of each column by up to `moves`."""
        entries = np.abs(dense(self.expand(points)))
        entries[:, : len(self.low)] += moves
        entries[:, len(self.low) : self.searched] = 1
        return dense(entries @ abs(self.matrix)) + self._constant_terms

    @cached_property
    def longest_jump(self) -> float:
        """No change of options moves the features farther than this."""
        by_option = abs(self.matrix[len(self.low) : self.searched])
        return 2 * float(np.linalg.norm(np.asarray(by_option.sum(0))))

    def exact(self, points: np.ndarray) -> np.ndarray:
        """The exact values of what a model is given."""
        levels = self._space.levels
        return (points * levels).round() if levels > 1 else points

    @cached_property
    def _constant_terms(self) -> np.ndarray:
        if not self._steps:
            return np.abs(self.offset)
        if self._constants.shape != self.offset.shape:
            return np.abs(self.offset).clip(self._constants.max(initial=0))
        return np.maximum(np.abs(self.offset), self._constants)

    def transform(self, values: np.ndarray, *, wide: bool = False) -> Any:
        """What the classifier gets for exact values."""
        data = self._space.present(torch.from_numpy(values / self._space.levels), wide=wide)
        try:
            with np.errstate(over="ignore"):
                for step in self._steps:
                    data = guarded(step.transform, data)
        except InputError as error:
            # Its message could quote a value, and findings hold none.
            raise Unsupported("a step that refuses the values that it is measured with") from error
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

    def gradients(self, by_feature: np.ndarray) -> np.ndarray:
        """Gradients over the features, as gradients over a search's."""
        if not self._steps and not self.choices:
            return by_feature
        return _product(by_feature, self._searched_rows.T)

    @cached_property
    def _searched_rows(self) -> Any:
        return self.matrix[: self.searched]

    def _measured(self, values: np.ndarray) -> np.ndarray:
        features = dense(self.transform(values, wide=True))
        if np.isinf(features).any():
            raise Unsupported("a step whose output overflows")
        return np.nan_to_num(features)

    def measure(self) -> None:
        """Measures the map now, so that a step that resists is met before any search."""
        if self._steps and not np.isfinite(self.offset).all():
            raise Unsupported("a step whose output overflows")

    @cached_property
    def _at_base(self) -> np.ndarray:
        return self._measured(self.base[None])

    @cached_property
    def matrix(self) -> Any:
        if not self._steps and not self.choices and not self.gaps.any():
            return sparse.identity(len(self.base), format="csr")
        if self.mixes:
            places = list(enumerate(self._far))
            moves = [self._measured(rows) - self._at_base for rows in self._one_at_a_time(places)]
            jacobian = sparse.csr_array(np.vstack(moves))
        else:
            column, far = self.sources(self._measured)
            feature = np.flatnonzero(column >= 0)
            change = far[feature] - self._at_base[0, feature]
            shape = (len(self.base), len(column))
            jacobian = sparse.csr_array((change, (column[feature], feature)), shape)
        jumps = [sparse.csr_array(self._measured(rows) - self._at_base) for rows in self.jumps()]
        matrix = sparse.vstack([jacobian / _LONG_MOVE, *jumps], "csr")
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

    @property
    def _far(self) -> np.ndarray:
        return np.where(self.plain, _LONG_MOVE * self._space.levels, self.base)

    def sources(self, measure: Callable[[np.ndarray], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """The number column that moves each feature, or -1, and the features when all move far.

        No feature may mix columns. Each probe moves the columns with one bit set in their number.
        """
        numbers = np.arange(1, len(self.base) + 1) * self.plain
        bits = 1 << np.arange(len(self.base).bit_length())
        moved = np.vstack([np.zeros_like(self.plain), self.plain, numbers & bits[:, None] > 0])
        start, end, *probed = measure(np.where(moved, self._far, self.base))
        return bits @ differs(np.array(probed), start) - 1, end

    def jumps(self) -> Iterator[np.ndarray]:
        """Batches of rows that differ from `base` in one option or gap, in `expand`'s order."""
        changes: list[tuple[Any, Any]] = []
        changes += [(one.columns, option) for one in self.choices for option in one.options]
        changes += [(place, np.nan) for place in np.flatnonzero(self.gaps & self.plain)]
        return self._one_at_a_time(changes)

    def _one_at_a_time(self, changes: list[tuple[Any, Any]]) -> Iterator[np.ndarray]:
        size = max(1, _PROBE_VALUES // (len(changes) + len(self.base)))
        for start in range(0, len(changes), size):
            rows = np.tile(self.base, (len(changes[start : start + size]), 1))
            for row, (place, value) in zip(rows, changes[start : start + size], strict=True):
                row[place] = value
            yield rows
