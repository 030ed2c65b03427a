"""Retrains a copy of a network on its training set and some poison."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn
from torch.nn import functional

from feint.core import checks
from feint.core.arrays import Data
from feint.core.eval_mode import seeded
from feint.core.outcome import Cost
from feint.core.progress import Progress
from feint.errors import InputError
from feint.poison.retrain.estimators import quiet_fits
from feint.poison.retrain.network_copy import NetworkCopy

_C = 1e5  # for features whose distance from their mean is 1 in the mean square
_RULED_OUT = -1e4
_BATCH = 32


@dataclass(frozen=True)
class Examples:
    """Samples, and each one's class as an index of the model's outputs."""

    x: Data
    classes: Tensor

    def __getitem__(self, rows: Any) -> "Examples":
        return Examples(self.x[rows], self.classes[rows])


class Linear(NamedTuple):
    """A row of weights and a bias for each class, in float64 on the CPU."""

    weight: Tensor
    bias: Tensor

    def predict(self, features: Tensor) -> Tensor:
        return functional.linear(features.cpu().double(), self.weight, self.bias).argmax(1)


class LastLayer:
    """Fits the last layer alone, as a nearly unregularised logistic regression.

    Features are computed once, so that each target can have a retraining of its own.

    Attributes:
        clean: The layer without poison.
    """

    def __init__(self, network: NetworkCopy, train: Examples, class_count: int) -> None:
        self._network, self._class_count = network, class_count
        if network.head is not None and not network.head_is_plain():
            raise InputError(
                f"The last layer, {network.head!r}, is no plain linear map of one feature vector, "
                "so it cannot be refitted as a logistic regression.",
                cure='Pass `retrain="all"`.',
            )
        self.train_features = network.read(train.x)
        rows = self.train_features.cpu().double().numpy()
        biased = not network.head or network.model.get_submodule(network.head).bias is not None
        self._centre = rows.mean(0) if biased else np.zeros(rows.shape[1])
        self._scale = np.linalg.norm(rows - self._centre) / math.sqrt(len(rows)) or 1.0
        self._rows, self._classes = (rows - self._centre) / self._scale, train.classes.numpy()
        self._solver = LogisticRegression(
            C=_C, solver="newton-cg", tol=1e-7, max_iter=200, fit_intercept=biased, warm_start=True
        )
        with quiet_fits():
            self.clean = self._layer(self._solver.fit(self._rows, self._classes))

    def fit(self, poison: Examples) -> Linear:
        """The layer with poison, which comes as its features."""
        rows = (poison.x.cpu().double().numpy() - self._centre) / self._scale
        rows, classes = np.vstack([self._rows, rows]), np.append(self._classes, poison.classes)
        with quiet_fits():
            return self._layer(copy.deepcopy(self._solver).fit(rows, classes))

    def _layer(self, fitted: Any) -> Linear:
        self._network.retrained += Cost(retrainings=1)
        weight = np.zeros((self._class_count, len(self._centre)))
        bias = np.full(self._class_count, _RULED_OUT if fitted.fit_intercept else 0.0)
        found = fitted.coef_ / self._scale
        halves = np.array([-0.5, 0.5]) if len(fitted.classes_) == 2 else np.ones(1)
        weight[fitted.classes_] = halves[:, None] * found
        bias[fitted.classes_] = halves * (fitted.intercept_ - found @ self._centre)
        return Linear(torch.from_numpy(weight), torch.from_numpy(bias))

    def install(self, layer: Linear) -> nn.Module:
        """A copy of the model that ends in this layer."""
        model, (weight, bias) = copy.deepcopy(self._network.model), layer
        if self._network.head is None:
            head = nn.Linear(weight.shape[1], len(weight), device="meta")
            head.weight, head.bias = (nn.Parameter(self._network.feed(part)) for part in layer)
            return nn.Sequential(model, nn.Flatten(), head).eval()
        own: Any = model.get_submodule(self._network.head)
        if len(own.weight) == 1:
            weight, bias = weight.diff(dim=0), bias.diff()
        own.weight.copy_(weight.reshape(own.weight.shape).to(own.weight.dtype))
        if own.bias is not None:
            own.bias.copy_(bias.to(own.bias.dtype))
        return model


@dataclass(frozen=True)
class Recipe:
    """How the victim trains: "last" or "all" layers, or by the user's function (model, x, y)."""

    retrain: str | Callable[..., Any]
    epochs: int
    learning_rate: float
    seed: int

    def __post_init__(self) -> None:
        checks.integer("epochs", self.epochs)
        checks.positive("learning_rate", self.learning_rate)
        if not callable(self.retrain):
            checks.one_of("retrain", self.retrain, ("last", "all"))

    @property
    def settings(self) -> dict[str, Any]:
        if self.retrain != "all":
            return {"retrain": "own" if callable(self.retrain) else self.retrain}
        epochs, rate = int(self.epochs), float(self.learning_rate)
        return {"retrain": "all", "epochs": epochs, "learning_rate": rate}

    def train(
        self, network: NetworkCopy, start: nn.Module, sets: list[Examples], bar: Progress
    ) -> nn.Module:
        """A copy of `start` with every layer trained on all the sets."""
        model = trainable(copy.deepcopy(start))
        network.retrained += Cost(retrainings=1)
        classes = torch.cat([examples.classes for examples in sets]).to(network.caller.device)
        with seeded(self.seed):
            if not callable(self.retrain):
                network.trainee(model).fit(self._steps(network, sets, classes, bar))
                network.retrained += Cost(gradients=self.epochs * len(classes))
                return model
            x = torch.cat([network.feed(examples.x) for examples in sets])
            with torch.enable_grad():
                trained = self.retrain(model, x, classes)
        return (trained if isinstance(trained, nn.Module) else model).eval()

    def _steps(
        self, network: NetworkCopy, sets: list[Examples], classes: Tensor, bar: Progress
    ) -> Iterator[tuple[Tensor, Tensor, float]]:
        """Shuffled batches, at a rate that falls linearly."""
        samples = [part.x[row : row + 1] for part in sets for row in range(len(part.x))]
        batches = math.ceil(len(samples) / _BATCH)
        steps = self.epochs * batches
        epochs = (torch.randperm(len(samples)).tensor_split(batches) for _ in range(self.epochs))
        for step, rows in enumerate(chain.from_iterable(epochs)):
            batch = torch.cat([network.feed(samples[row]) for row in rows.tolist()])
            yield batch, classes[rows], self.learning_rate * (1 - step / steps)
            bar.advance(1 / steps)


def trainable(model: nn.Module) -> nn.Module:
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.is_floating_point())
    return model
