"""What a model must answer if Feint's copy of it is right, given rounding."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from feint.models.estimators.copies import Copy
from feint.models.estimators.forest import Forest
from feint.models.estimators.libraries import dense
from feint.models.estimators.links import Link
from feint.models.estimators.preprocessor import AffinePreprocessor
from feint.models.estimators.smooth import Linear, Neighbours, OneVsOne

_FEW_SCORES = 2**20


class Scores(NamedTuple):
    """A row for each point, and how far rounding can move each entry."""

    values: np.ndarray
    noise: np.ndarray

    def rule_out(self, prediction: np.ndarray) -> np.ndarray:
        """Whether each predicted class is behind another, however the scores are rounded."""
        at_best = np.take_along_axis(self.values + self.noise, prediction[:, None], 1)[:, 0]
        return ~(at_best >= (self.values - self.noise).max(1))

    def through(self, link: Link, dtype: np.dtype) -> "Scores":
        rounding = 8 * self.values.shape[1] * np.finfo(dtype).eps
        noise = 2 * link.slope * self.noise.max(1, keepdims=True) + rounding
        return Scores(link.probabilities(self.values), noise)

    def differ_from(self, given: np.ndarray) -> np.ndarray:
        # Of two classes the second says all, and a model may give only that.
        own = slice(-1, None) if self.values.shape[1] == 2 else slice(None)
        gap = np.abs(given.reshape(len(given), -1)[:, own] - self.values[:, own])
        return ~(gap <= self.noise[:, own]).all(1)


class Copied(NamedTuple):
    """`deciding` scores pick the class. `raw` ones are those of `decision_function` or a link."""

    deciding: Scores
    raw: Scores | None


def copied(copy: Copy[Any], points: Tensor) -> Copied:
    """The scores of a solvable copy."""
    classifier, preprocessor = copy.classifier, copy.preprocessor
    values = points.cpu().double().numpy()
    if isinstance(classifier, Forest):
        return _of_forest(classifier, preprocessor.exact(values))
    if isinstance(classifier, Neighbours):
        return Copied(_of_neighbours(classifier, preprocessor, values), None)
    linear = RoundedScores(classifier, preprocessor, values)
    raw = Scores(linear.values, linear.noise)
    if classifier.voting is not None:
        return _of_votes(classifier.voting, raw)
    return Copied(Scores(raw.values - copy.shift.numpy(), raw.noise + copy.shift_noise), raw)


class RoundedScores:
    """A linear copy's scores at some points.

    Attributes:
        drift: How each score's noise grows with a move of each of a search's features.
        overflow_noise: The noise of a sum so large that the library may overflow in it.
    """

    def __init__(
        self, linear: Linear, preprocessor: AffinePreprocessor, points: np.ndarray
    ) -> None:
        self.values = preprocessor.features(points) @ linear.weights.numpy().T
        self.values += linear.bias.numpy()
        error = preprocessor.rounding + linear.rounding
        by_entry, besides = preprocessor.magnitudes(linear.sizes.numpy())
        self._entries, self._by_entry = np.abs(dense(preprocessor.expand(points))), error * by_entry
        self._besides = error * (besides + linear.bias.abs().numpy())
        self.drift = self._by_entry[:, : preprocessor.searched].copy()
        self.drift[:, len(preprocessor.low) :] = 0
        self.overflow_noise = error * linear.largest_sum / 2

    @cached_property
    def noise(self) -> np.ndarray:
        return self._entries @ self._by_entry.T + self._besides

    @property
    def most_noise(self) -> np.ndarray:
        """For each point, no less than any score's."""
        return np.einsum("ij,j->i", self._entries, self._by_entry.max(0)) + self._besides.max()

    def noise_at(self, rows: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """The same for one score of each of some points."""
        if self.values.size <= _FEW_SCORES:
            return self.noise[rows, scores]
        terms = np.einsum("ij,ij->i", self._entries[rows], self._by_entry[scores])
        return terms + self._besides[scores]


def distance_noise(
    neighbours: Neighbours, preprocessor: AffinePreprocessor, sizes: Any, spread: Any
) -> np.ndarray:
    """How far rounding can move a squared distance, beside what it adds to all of them alike.

    Args:
        sizes: The length of the magnitudes that go into the features of a point.
        spread: How far the point and the training points are from the centre, together.
    """
    # Libraries expand the square around the origin, so errors grow with the distance from it.
    lengths = spread + 2 * float(neighbours.centre.norm())
    expanded = 2**-51 * (neighbours.points.shape[1] + 8) * lengths**2
    moved = preprocessor.rounding * sizes
    return expanded + neighbours.rounding * spread**2 + moved * (2 * spread + moved)


def _of_forest(forest: Forest, values: np.ndarray) -> Copied:
    scores = forest.scores(forest.leaves(forest.cells(values)))
    noise = np.full_like(scores, forest.slack)
    return Copied(Scores(scores, noise / 2), Scores(scores - forest.shift, noise))


def _of_neighbours(
    neighbours: Neighbours, preprocessor: AffinePreprocessor, points: np.ndarray
) -> Scores:
    features = torch.from_numpy(preprocessor.features(points)) - neighbours.centre
    squares = torch.addmm(neighbours.squares, features, neighbours.points.T, alpha=-2)
    nearest = torch.stack([own.amin(1) for own in neighbours.by_class(squares)], 1).numpy()
    spread = (features.norm(dim=1) + neighbours.squares.max().sqrt()).numpy()
    sizes = np.linalg.norm(preprocessor.feature_magnitudes(points), axis=1)
    return Scores(-nearest, distance_noise(neighbours, preprocessor, sizes, spread)[:, None])


def _of_votes(voting: OneVsOne, raw: Scores) -> Copied:
    values, noise = (voting.table(torch.from_numpy(part)).numpy() for part in raw)
    noise = np.abs(noise)
    # Each class also ties with itself.
    votes = Scores((values > 0).sum(2), (np.abs(values) <= noise).sum(2) - 1)
    total = values.sum(2)
    confidence = total / (3 * (np.abs(total) + 1))
    ranked = Scores(votes.values + confidence, votes.noise + noise.sum(2) + 2**-48 * voting.count)
    return Copied(ranked if voting.break_ties else votes, raw if voting.are_given else ranked)
