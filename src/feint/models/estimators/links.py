"""The functions by which classifiers turn scores into probabilities.

Scores have a column for each class. A binary model with one score has 0 in the first.
"""

import math
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from scipy import special

from feint.models.estimators.libraries import known_as


class Link(Protocol):
    @property
    def slope(self) -> float:
        """No probability moves faster than this with a difference of scores."""

    def probabilities(self, scores: np.ndarray) -> np.ndarray: ...

    def cut(self, threshold: float) -> tuple[float, float]:
        """The score at which the second class has this probability, and its slope there."""


@dataclass(frozen=True)
class Softmax:
    slope: float = 1.0

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        return special.softmax(self.slope * scores, 1)

    def cut(self, threshold: float) -> tuple[float, float]:
        odds = threshold / (1 - threshold)
        return math.log(odds) / self.slope, self.slope * threshold * (1 - threshold)


@dataclass(frozen=True)
class ModifiedHuber:
    slope: float = 0.5

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        second = (scores[:, 1].clip(-1, 1) + 1) / 2
        return np.stack([1 - second, second], 1)

    def cut(self, threshold: float) -> tuple[float, float]:
        return 2 * threshold - 1, self.slope


@dataclass(frozen=True)
class Mean:
    """The share of the trees' votes."""

    trees: int

    @property
    def slope(self) -> float:
        return 1 / self.trees

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        return scores / self.trees

    def cut(self, threshold: float) -> tuple[float, float]:
        """The greatest sum whose mean, as it is rounded, does not pass the threshold."""
        total = threshold * self.trees
        while total / self.trees > threshold:
            total = math.nextafter(total, 0)
        while (above := math.nextafter(total, math.inf)) / self.trees <= threshold:
            total = above
        return total, self.slope


def smooth_link(core: Any) -> Link | None:
    """The link of a classifier that is not made of trees, if it is one of those modelled."""
    name = known_as(core)
    if name in ("MultinomialNB", "ComplementNB", "MLPClassifier"):
        return Softmax()
    if len(core.classes_) != 2:
        return None
    if name in ("LogisticRegression", "LogisticRegressionCV"):
        # Asked for a multinomial loss, it takes the softmax of the score and its negative.
        return Softmax(2 if getattr(core, "multi_class", "") == "multinomial" else 1)
    if name == "SGDClassifier":
        links: dict[str, Link] = {"log_loss": Softmax(), "modified_huber": ModifiedHuber()}
        return links.get(core.loss)
    return Softmax() if name == "LinearDiscriminantAnalysis" else None
