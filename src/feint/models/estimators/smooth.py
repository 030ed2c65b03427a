"""Copies of smooth classifiers in PyTorch, from a pipeline's features to logits, in float64."""

from collections.abc import Callable
from itertools import combinations, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from feint.models.estimators.libraries import Unsupported, dense, known_as

Smooth = Callable[[Tensor], Tensor]

_LINEAR = (
    *("LogisticRegression", "LogisticRegressionCV", "LinearSVC", "SGDClassifier", "Perceptron"),
    *("RidgeClassifier", "RidgeClassifierCV", "PassiveAggressiveClassifier"),
    "LinearDiscriminantAnalysis",
)
_LEAD = 1e-3
_MORE_NEIGHBOURS = 4


def smooth_copy(core: Any) -> Smooth | None:
    name = known_as(core)
    if name in ("SVC", "NuSVC") and core.kernel != "linear":
        return KernelSVM(core)
    if name in ("SVC", "NuSVC"):
        linear = Linear(core.coef_, core.intercept_, _voting_of(core))
        # libsvm adds up a product with each support vector, and never forms the weights.
        sizes = _tensor(core.dual_coef_).abs().amax(0) @ _tensor(core.support_vectors_).abs()
        linear.sizes = sizes.expand_as(linear.weights)
        linear.rounding += 2**-53 * len(core.support_)
        return linear
    if name in _LINEAR:
        return Linear(core.coef_, core.intercept_)
    if name == "MultinomialNB":
        return Linear(core.feature_log_prob_, core.class_log_prior_)
    if name == "ComplementNB":  # It ignores its priors.
        return Linear(core.feature_log_prob_, 0.0)
    if name == "MLPClassifier":
        return MLP(core)
    return Neighbours(core) if name == "KNeighborsClassifier" else None


def agree(logits: Tensor, prediction: Tensor) -> Tensor:
    """The logits, with the predicted class put just ahead wherever it is not.

    The further behind it was, the smaller its lead, so that a search still has a slope to follow.
    """
    plain, place = logits.detach(), prediction[:, None]
    behind = plain.scatter(1, place, -torch.inf).amax(1, True) - plain.gather(1, place)
    return logits.scatter_add(1, place, (behind + _LEAD / (1 + behind)).where(behind >= 0, 0.0))


def _voting_of(machine: Any) -> "OneVsOne | None":
    return OneVsOne(machine) if len(machine.classes_) > 2 else None


def _tensor(values: Any) -> Tensor:
    return torch.tensor(dense(values))


def _two_columns(scores: Tensor) -> Tensor:
    return functional.pad(scores, (1, 0)) if scores.shape[1] == 1 else scores


class OneVsOne:
    """One-vs-one voting. A class's logit is its worst duel, which is positive if it wins all.

    Attributes:
        are_given: Whether the model's `decision_function` gives the duels, and not the votes.
    """

    def __init__(self, core: Any) -> None:
        self.count, self.break_ties = len(core.classes_), core.break_ties
        self.are_given = core.decision_function_shape == "ovo"
        self.first, self.second = torch.tensor(list(combinations(range(self.count), 2))).T

    def table(self, duels: Tensor) -> Tensor:
        """For each sample, each class's lead over each other."""
        table = duels.new_zeros(len(duels), self.count, self.count)
        table[:, self.first, self.second], table[:, self.second, self.first] = duels, -duels
        return table

    def __call__(self, duels: Tensor) -> Tensor:
        table = self.table(duels)
        votes = (table > 0).sum(2).double()
        if self.break_ties:
            total = table.detach().sum(2)
            votes += total / (3 * (total.abs() + 1))
        worst = table.masked_fill(torch.eye(self.count, dtype=torch.bool), torch.inf).min(2).values
        return agree(worst, votes.argmax(1))


class Linear:
    """`weights` has a row for each class, or for each duel of its `voting`.

    The library's sums and Feint's together err by at most `rounding` times `sizes` @ |features|.
    """

    def __init__(self, weights: Any, bias: Any, voting: OneVsOne | None = None) -> None:
        self.weights, self.voting = torch.atleast_2d(_tensor(weights)), voting
        self.bias = _tensor(bias).reshape(-1).expand(len(self.weights))
        self.weights, self.bias = _two_columns(self.weights.T).T, _two_columns(self.bias[None])[0]
        if not (self.weights.isfinite().all() and self.bias.isfinite().all()):
            raise Unsupported("weights that are not finite")
        if weights.dtype not in (np.float32, np.float64, np.int64):
            raise Unsupported(f"weights in {weights.dtype}")
        single = weights.dtype == np.float32
        self.sizes = self.weights.abs()
        self.rounding = (2**-24 if single else 2**-51) * (self.weights.shape[1] + 8)
        self.largest_sum = float(np.finfo(np.float32 if single else np.float64).max)

    def __call__(self, features: Tensor) -> Tensor:
        scores = torch.addmm(self.bias, features, self.weights.T)
        return scores if self.voting is None else self.voting(scores)


class KernelSVM:
    def __init__(self, core: Any) -> None:
        if core.kernel not in ("rbf", "poly", "sigmoid"):
            raise Unsupported("its kernel")
        self._kernel, self._gamma = core.kernel, core._gamma
        self._degree, self._constant = core.degree, core.coef0
        self._vectors, self._bias = _tensor(core.support_vectors_), _tensor(core.intercept_)
        self._squares = self._vectors.square().sum(1)
        self._voting = _voting_of(core)
        # libsvm keeps a vector's coefficient against class j in row j, less one past its own.
        duals, spans = _tensor(core.dual_coef_), [0, *np.cumsum(core.n_support_).tolist()]
        own = [slice(*span) for span in pairwise(spans)]
        self._duals = duals.new_zeros(len(self._vectors), len(self._bias))
        for duel, (i, j) in enumerate(combinations(range(len(own)), 2)):
            self._duals[own[i], duel] = duals[j - 1, own[i]]
            self._duals[own[j], duel] = duals[i, own[j]]

    def __call__(self, features: Tensor) -> Tensor:
        products = features @ self._vectors.T
        if self._kernel == "rbf":
            squares = features.square().sum(1, True) + self._squares - 2 * products
            # Far from the data, a kernel of exactly 0 would leave no gradient.
            exponents = -self._gamma * squares
            kernel = (exponents - (exponents.detach().amax(1, True) + 300).clamp(max=0)).exp()
        else:
            products = self._gamma * products + self._constant
            kernel = products**self._degree if self._kernel == "poly" else products.tanh()
        scores = torch.addmm(self._bias, kernel, self._duals)
        return _two_columns(scores) if self._voting is None else self._voting(scores)


class MLP:
    def __init__(self, core: Any) -> None:
        self._layers = [
            (_tensor(bias), _tensor(weights))
            for bias, weights in zip(core.intercepts_, core.coefs_, strict=True)
        ]
        activations = {"relu": torch.relu, "tanh": torch.tanh, "logistic": torch.sigmoid}
        self._activate = activations.get(core.activation, lambda values: values)

    def __call__(self, features: Tensor) -> Tensor:
        for bias, weights in self._layers[:-1]:
            features = self._activate(torch.addmm(bias, features, weights))
        return _two_columns(torch.addmm(self._layers[-1][0], features, self._layers[-1][1]))


class Neighbours:
    """A soft kNN. A class's logit is minus the squared distance at which it has a majority.

    With two classes that is exact. The gradient blends the neighbours around that distance.

    Attributes:
        points: The training points, sorted by class, less their `centre`.
        rounding: The relative error with which the library may store a squared distance.
    """

    def __init__(self, core: Any) -> None:
        if core.effective_metric_ != "euclidean" or callable(core.weights) or core.metric_params:
            raise Unsupported("its metric or weights")
        self.count, self._by_distance = core.n_neighbors, core.weights == "distance"
        self.labels, order = torch.tensor(core._y).sort(stable=True)
        self.points = _tensor(core._fit_X)[order]
        self.rounding = 2**-22 if core._fit_X.dtype == np.float32 else 0.0
        self.centre = self.points.mean(0)
        self.points -= self.centre
        self.squares = self.points.square().sum(1)
        self._ends = [0, *torch.bincount(self.labels).cumsum(0).tolist()]

    def by_class(self, values: Tensor) -> list[Tensor]:
        """A column for each training point, split by their classes."""
        return [values[:, start:stop] for start, stop in pairwise(self._ends)]

    def __call__(self, features: Tensor) -> Tensor:
        features = features - self.centre
        own = features.square().sum(1, True)
        squares = torch.addmm(self.squares, features.detach(), self.points.T, alpha=-2)
        logits, nearest, labels = [], [], []
        for label, (start, stop) in enumerate(pairwise(self._ends)):
            # A tie goes to the first class.
            majority = (self.count + 1 + (label == 1 and len(self._ends) == 3)) // 2
            wanted = min(stop - start, max(self.count, majority + _MORE_NEIGHBOURS))
            near, places = squares[:, start:stop].topk(wanted, largest=False)
            deciding = near[:, min(majority, wanted) - 1, None]
            softness = (near[:, -1:] - near[:, :1]) / 8 * (self.count > 1) + 1e-300
            blend = ((near - deciding).abs() / -softness).softmax(1)
            guide = functional.embedding_bag(
                places + start, self.points, per_sample_weights=blend, mode="sum"
            )
            guided = 2 * (features * guide).sum(1, True)
            logits.append(guided - guided.detach() - deciding - own)
            nearest.append(near)
            labels += [label] * wanted
        near, places = torch.cat(nearest, 1).topk(self.count, largest=False)
        weight = (near + own.detach()).clamp(min=1e-300) ** (-0.5 * self._by_distance)
        votes = near.new_zeros(len(near), len(logits))
        votes.scatter_add_(1, torch.tensor(labels)[places], weight)
        return agree(torch.cat(logits, 1), votes.argmax(1))
