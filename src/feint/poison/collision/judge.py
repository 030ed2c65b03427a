"""Judges clean-label poison by retraining with it and without it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from feint.core.arrays import Data, as_array, first_row, samples
from feint.errors import InputError
from feint.poison.features import Features
from feint.poison.retrain import networks as retraining
from feint.poison.retrain.networks import Examples, LastLayer
from feint.poison.tables import pair
from feint.search.goal import Labels

_SHOWN = 200


def class_indices(name: str, y: Any, count: int, classes: Any, outputs: int) -> tuple[Tensor, Any]:
    """Each label's place among the model's outputs, and the label of each place."""
    try:
        labels = Labels(count, y, None, classes)
        labels.bind(max(outputs, 2))
    except InputError as error:
        raise InputError(f"In {name}: {error}") from None
    return labels.goal(slice(None), torch.empty(0)).label, labels.classes


def shaped_like(name: str, x: Any, shape: tuple[int, ...]) -> Data:
    x = samples(x, name)
    if tuple(x.shape[1:]) != shape:
        raise InputError(
            f"{name} holds samples shaped {tuple(x.shape[1:])}, but the bases are shaped {shape}. "
            "Resize and lay out all images in the same way."
        )
    finite = x.isfinite() if isinstance(x, Tensor) else torch.from_numpy(np.isfinite(x))
    if (row := first_row(~finite)) is not None:
        raise InputError(f"{name} holds NaN or infinite values, first in row {row}.")
    return x


class RetrainingJudge:
    """The victim's training and test sets, and the model that it gets without poison.

    Attributes:
        classes: The label of each output.
        clean: The model after the same retraining, without poison.
    """

    def __init__(
        self,
        features: Features,
        shape: tuple[int, ...],
        train: Any,
        test: Any,
        classes: Any,
        retrain: Any,
        *,
        epochs: int,
        learning_rate: float,
        seed: int,
    ) -> None:
        self._features, self._retrain, self._shape, self.classes = features, retrain, shape, classes
        self._recipe, self._seed = (epochs, learning_rate), seed
        if features.head is None and classes is None:
            self.classes = np.unique(as_array(pair("train", train)[1]))
        self.train = self._examples("train", train)
        self.test = self.train if test is None else self._examples("test", test)
        if len(self.train.classes.unique()) < 2:
            raise InputError("train holds one class. Retraining needs samples of at least two.")
        self._start = features.model
        if retrain == "last" or features.head is None:
            self._last = LastLayer(features, self.train, len(self.classes), seed)
            self._start = self._last.install(*self._last.fit())

    def _examples(self, name: str, data: Any) -> Examples:
        x, y = pair(name, data)
        x = shaped_like(name, x, self._shape)
        outputs = self._features.outputs if self._features.head else len(self.classes)
        indices, self.classes = class_indices(name, y, len(x), self.classes, outputs)
        return Examples(x, indices)

    def train_clean(self, targets: Data, advance: Callable[[float], None]) -> None:
        if self._retrain != "last":
            self.clean = self._whole([self.train], advance)
            return
        self.clean = self._start
        # The last layer's decision stands in for the model's, so the two have to agree.
        logits = self._features.all_logits(self.clean, targets)
        chosen = _decide(self._last.fit(), self._features.penultimate(targets, exact=True))
        if (logits.gather(1, chosen[:, None])[:, 0] < logits.amax(1)).any():
            raise InputError(
                f"The last layer, {self._features.head!r}, does not decide the model's prediction "
                'alone. Pass retrain="all".'
            )

    def predict(self, model: nn.Module, x: Data) -> Tensor:
        return self._features.all_logits(model, x).argmax(1)

    def poison_classes(self, labels: Any, bases: Data) -> Tensor:
        if labels is None:
            return self.predict(self.clean, bases)
        indices, _ = class_indices(
            "base_labels", labels, len(bases), self.classes, len(self.classes)
        )
        if (row := first_row(~torch.isin(indices, self.train.classes))) is not None:
            raise InputError(
                f"base_labels holds {self.classes[indices[row]]}, first in row {row}, and the "
                "training set has no sample of that class. Choose bases from one of its classes."
            )
        return indices

    def judge(
        self, targets: Data, poison: Examples, advance: Callable[[float], None]
    ) -> dict[str, Any]:
        """The outcome's fields. Consecutive poisons serve one target."""
        count, wanted = len(targets), self.test.classes
        if self._retrain == "last":
            model, tested, aimed, learned = self._judge_last(targets, poison, advance)
        else:
            model = self._whole([self.train, poison], advance)
            tested = [self.predict(m, self.test.x) for m in (self.clean, model)]
            tested, aimed = tested + tested[1:] * count, self.predict(model, targets)
            learned = self.predict(model, poison.x)
        accuracies = np.array([(found == wanted).double().mean().item() for found in tested])
        return {
            "model": retraining.trainable(model).to(self._features.home),
            "clean_prediction": self.classes[self.predict(self.clean, targets).numpy()],
            "joint_prediction": self.classes[self.predict(model, targets).numpy()],
            "prediction": self.classes[aimed.numpy()],
            "learned": (learned == poison.classes).numpy(),
            "clean_accuracy": float(accuracies[0]),
            "joint_accuracy": float(accuracies[1]),
            "accuracies": accuracies[2:],
            "test_size": len(wanted),
        }

    def shown(self) -> tuple[Tensor, np.ndarray]:
        """The colliding features and the labels of some training samples, for the picture."""
        rows = np.linspace(0, len(self.train.x) - 1, min(len(self.train.x), _SHOWN)).astype(int)
        known = self._retrain == "last" and self._features.layer is None
        some = self.train[rows]
        points = self._last.train_features[rows] if known else self._features.colliding(some.x)
        return points, self.classes[some.classes.numpy()]

    def _judge_last(
        self, targets: Data, poison: Examples, advance: Callable[[float], None]
    ) -> tuple[nn.Module, list[Tensor], Tensor, Tensor]:
        """Retrains once with all the poison, and once with each target's own."""
        goals, tests, rows = (
            self._features.penultimate(x, exact=True) for x in (targets, self.test.x, poison.x)
        )
        poison, each = Examples(rows, poison.classes), len(rows) // len(goals)
        joint = self._last.fit(poison)
        tested, aimed, learned = [_decide(self._last.fit(), tests), _decide(joint, tests)], [], []
        for index, goal in enumerate(goals):
            own = poison[index * each : (index + 1) * each]
            layer = self._last.fit(own) if len(goals) > 1 else joint
            tested.append(_decide(layer, tests))
            aimed.append(_decide(layer, goal[None]))
            learned.append(_decide(layer, own.x))
            advance(1 / len(goals))
        return self._last.install(*joint), tested, torch.cat(aimed), torch.cat(learned)

    def _whole(self, sets: list[Examples], advance: Callable[[float], None]) -> nn.Module:
        if callable(self._retrain):
            return retraining.with_own_loop(
                self._retrain, self._features, self._start, sets, self._seed
            )
        return retraining.fine_tune(
            self._features, self._start, sets, *self._recipe, self._seed, advance
        )


def _decide(layer: tuple[Tensor, Tensor], features: Tensor) -> Tensor:
    return nn.functional.linear(features.cpu().double(), *layer).argmax(1)
