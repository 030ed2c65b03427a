"""An ensemble and its preprocessing, as trees over the user's own columns."""

import numpy as np

from feint.models.estimators.ensembles import TreeEnsemble
from feint.models.estimators.libraries import Unsupported
from feint.models.estimators.preprocessor import AffinePreprocessor
from feint.models.estimators.splits import MISSING, Splits

_CHECKED_POINTS = 256
# The least step away from 0 would vanish when its size is measured.
_FAINTEST = 1e-100


class Forest(Splits):
    """The splits, with the scores at their leaves.

    Attributes:
        label: The class that each tree adds to, or -1 if its leaves have a score for each.
        base: The score that each class starts from.
        shift: What a threshold on the probability adds to those.
        slack: How far rounding can move the difference of two scores.
    """

    def __init__(
        self,
        ensemble: TreeEnsemble,
        preprocessor: AffinePreprocessor,
        classes: int,
        threshold: float | None,
    ) -> None:
        super().__init__(ensemble, preprocessor)
        self.label, self.link = np.array([tree.label for tree in ensemble.trees]), ensemble.link
        self.value = self._ensemble.joined("value")
        self.base, self.shift = np.zeros(classes), np.zeros(classes)
        if not np.isfinite(self.value[self.left < 0]).all():
            raise Unsupported("leaves that are not finite")
        self._calibrate(threshold)

    def __len__(self) -> int:
        return len(self.roots)

    def goes_left(self, nodes: np.ndarray, cells: np.ndarray) -> np.ndarray:
        left = cells <= self.cut[nodes]
        if len(self.subsets):
            chosen = np.flatnonzero((subset := self.subset[nodes]) >= 0)
            options = cells[chosen] - self.first[self.attribute[nodes[chosen]]]
            left[chosen] = self.subsets[subset[chosen], options]
        if self._preprocessor.gaps.any():
            left = np.where(cells == MISSING, self.missing_left[nodes], left)
        return left

    def cells(self, values: np.ndarray) -> np.ndarray:
        """Exact values as points."""
        points = np.empty((len(values), len(self.first) - 1), np.int64)
        for at, column in enumerate(self.numbers):
            ends = self.most[self.first[at] : self.first[at + 1]]
            cell = self.first[at] + np.searchsorted(ends, values[:, column])
            points[:, at] = np.where(np.isnan(values[:, column]), MISSING, cell)
        for at, choice in enumerate(self.choices, len(self.numbers)):
            points[:, at] = self.first[at] + choice.which(values)
        return points

    def values(self, points: np.ndarray, near: np.ndarray) -> np.ndarray:
        """The exact values in each point's cells that are nearest to `near`."""
        values, cells = near.copy(), points[:, : len(self.numbers)]
        own, ends = near[:, self.numbers], (self.least[cells], self.most[cells])
        moved = own.clip(*ends)
        is_faint = (moved != own) & (moved != 0) & (np.abs(moved) < _FAINTEST)
        moved = np.where(is_faint, np.copysign(_FAINTEST, moved), moved)
        values[:, self.numbers] = moved.clip(*ends)
        for at, choice in enumerate(self.choices, len(self.numbers)):
            values[:, choice.columns] = choice.options[points[:, at] - self.first[at]]
        return values

    def leaves(self, points: np.ndarray) -> np.ndarray:
        """The leaf that each point reaches in each tree."""
        nodes = np.tile(self.roots, len(points))
        moving = np.flatnonzero(self.left[nodes] >= 0)
        while len(moving):
            here = nodes[moving]
            left = self.goes_left(here, points[moving // len(self), self.attribute[here]])
            nodes[moving] = here = np.where(left, self.left[here], self.right[here])
            moving = moving[self.left[here] >= 0]
        return nodes.reshape(len(points), len(self))

    def scores(self, leaves: np.ndarray) -> np.ndarray:
        if self.value.ndim == 2:
            return self.base + self.value[leaves].sum(1)
        return self.base + self.value[leaves] @ (self.label[:, None] == np.arange(len(self.base)))

    def _calibrate(self, threshold: float | None) -> None:
        """Sets the base scores, and checks the whole reading against the library's own sums."""
        ensemble, preprocessor = self._ensemble, self._preprocessor
        random, first = np.random.default_rng(0), self.first
        points = random.integers(first[:-1], first[1:], (_CHECKED_POINTS, len(first) - 1))
        gaps = np.flatnonzero(preprocessor.gaps[self.numbers])
        is_missing = random.random((len(points), len(gaps))) < 0.2
        points[:, gaps] = np.where(is_missing, MISSING, points[:, gaps])
        values = self.values(points, np.tile(preprocessor.base, (len(points), 1)))
        sums = self.scores(self.leaves(points))
        leaf_sizes = np.abs(self.value).reshape(len(self.left), -1).max(1) * (self.left < 0)
        largest = np.maximum.reduceat(leaf_sizes, self.roots)
        # Each class adds up its own trees.
        size, terms = (np.bincount(self.label + 1, weights).max() for weights in (largest, None))
        rounding = float(np.finfo(ensemble.precision).eps)
        if ensemble.raw is None:
            self.slack = 2 * rounding * terms * size if len(self) > 1 else 0.0
            if threshold is not None:
                self.shift[0] = self.base[0] = self.link.cut(threshold)[0]
                self.value = self.value * [0, 1]
            return
        raw = np.reshape(ensemble.raw(preprocessor.transform(values)), (len(values), -1))
        bases = np.pad(raw, ((0, 0), (len(self.base) - raw.shape[1], 0))) - sums
        self.base = np.median(bases, 0)
        # The copy's own sums are rounded too, and a library may decide by rounded probabilities.
        magnitude = size + np.abs(self.base).max() + 1 / self.link.slope
        self.slack = (rounding + 2**-52) * (terms + 8) * magnitude
        if raw.shape[1] > 1:
            self.slack *= 2
        if not np.abs(bases - self.base).max() <= self.slack:
            raise Unsupported("how it adds up its trees")
        if threshold is not None:
            self.shift[0], steepness = self.link.cut(threshold)
            self.base += self.shift
            self.slack += 4 * rounding / steepness
