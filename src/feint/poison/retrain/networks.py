"""Retrains a copy of a network on its training set and some poison."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn
from torch.nn import functional

from feint.core.arrays import Data
from feint.core.eval_mode import seeded
from feint.errors import InputError
from feint.poison.features import Features
from feint.poison.retrain.estimators import searching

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


class LastLayer:
    """Fits the last layer alone, as a nearly unregularised logistic regression.

    Features are computed once, so that each target can have a retraining of its own.
    """

    def __init__(self, features: Features, train: Examples, class_count: int, seed: int) -> None:
        self._features, self._seed, self._class_count = features, seed, class_count
        self._head: Any = features.model.get_submodule(features.head) if features.head else None
        if self._head is not None and not features.head_is_plain(train.x[:2]):
            raise InputError(
                f"The last layer, {features.head!r}, is no plain linear map of one feature vector, "
                'so it cannot be refitted as a logistic regression. Pass retrain="all".'
            )
        self.train_features = features.penultimate(train.x)
        rows = self.train_features.cpu().double().numpy()
        biased = self._head is None or self._head.bias is not None
        self._centre = rows.mean(0) * biased
        self._scale = np.linalg.norm(rows - self._centre) / math.sqrt(len(rows)) or 1.0
        self._rows, self._classes = (rows - self._centre) / self._scale, train.classes.numpy()
        self._clean = LogisticRegression(
            C=_C, solver="newton-cg", tol=1e-7, max_iter=200, fit_intercept=biased, warm_start=True
        )
        with searching(seed):
            self._clean.fit(self._rows, self._classes)

    def fit(self, poison: Examples | None = None) -> tuple[Tensor, Tensor]:
        """A row of weights and a bias for each class. The poison comes as its features."""
        fitted = self._clean
        if poison is not None:
            rows = (poison.x.cpu().double().numpy() - self._centre) / self._scale
            classes = np.append(self._classes, poison.classes.numpy())
            with searching(self._seed):
                fitted = copy.deepcopy(fitted).fit(np.vstack([self._rows, rows]), classes)
        weight = np.zeros((self._class_count, len(self._centre)))
        bias = np.full(self._class_count, _RULED_OUT * fitted.fit_intercept)
        found = fitted.coef_ / self._scale
        halves = np.array([-0.5, 0.5]) if len(fitted.classes_) == 2 else np.ones(1)
        weight[fitted.classes_] = halves[:, None] * found
        bias[fitted.classes_] = halves * (fitted.intercept_ - found @ self._centre)
        return torch.from_numpy(weight), torch.from_numpy(bias)

    def install(self, weight: Tensor, bias: Tensor) -> nn.Module:
        """A copy of the model that ends in this layer."""
        model, head = copy.deepcopy(self._features.model), nn.Linear(1, 1, device="meta")
        if self._head is None:
            head.out_features, head.in_features = weight.shape
            like = self._features.feed(weight[:0])
            head.weight, head.bias = (nn.Parameter(part.to(like)) for part in (weight, bias))
            return nn.Sequential(model, nn.Flatten(), head).eval()
        head = model.get_submodule(self._features.head)  # type: ignore
        if len(head.weight) == 1:
            weight, bias = weight.diff(dim=0), bias.diff()
        head.weight.copy_(weight.reshape(head.weight.shape))
        if head.bias is not None:
            head.bias.copy_(bias)
        return model


def fine_tune(
    features: Features,
    start: nn.Module,
    sets: list[Examples],
    epochs: int,
    learning_rate: float,
    seed: int,
    advance: Callable[[float], None],
) -> nn.Module:
    """Trains every layer of a copy with Adam, at a rate that falls linearly."""
    model = trainable(copy.deepcopy(start)).train()
    classes = torch.cat([examples.classes for examples in sets]).to(features.device)
    places = [(examples.x, row) for examples in sets for row in range(len(examples.x))]
    batches = math.ceil(len(places) / _BATCH)
    optimizer = torch.optim.Adam(model.parameters(), learning_rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, epochs * batches)
    with seeded(seed), torch.enable_grad():
        for _ in range(epochs):
            for rows in torch.randperm(len(places)).tensor_split(batches):
                chosen = (places[row] for row in rows.tolist())
                batch = torch.cat([features.feed(x[row : row + 1]) for x, row in chosen])
                optimizer.zero_grad()
                functional.cross_entropy(features.logits(model, batch), classes[rows]).backward()
                optimizer.step()
                schedule.step()
                advance(1 / (epochs * batches))
    optimizer.zero_grad()
    features.gradients += epochs * len(places)
    return model.eval()


def with_own_loop(
    loop: Callable[..., Any], features: Features, start: nn.Module, sets: list[Examples], seed: int
) -> nn.Module:
    """Hands a copy of the model and all the samples to the user's training function."""
    model = trainable(copy.deepcopy(start))
    x = torch.cat([features.feed(examples.x) for examples in sets])
    classes = torch.cat([examples.classes for examples in sets]).to(x.device)
    with seeded(seed), torch.enable_grad():
        trained = loop(model, x, classes)
    return (trained if isinstance(trained, nn.Module) else model).eval()


def trainable(model: nn.Module) -> nn.Module:
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.is_floating_point())
    return model
