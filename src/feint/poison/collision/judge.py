"""Judges clean-label poison by retraining with it and without it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from feint.core.arrays import Data, as_array, first_row
from feint.core.progress import Progress
from feint.errors import InputError
from feint.poison.data import class_indices, pair, shaped_like
from feint.poison.retrain.network_copy import NetworkCopy
from feint.poison.retrain.networks import Examples, LastLayer, Recipe, trainable

_SHOWN = 200
# The model with all the poison. The classes given to the test set without poison, with all of it,
# and with each target's own. The classes given to the targets, and to the poisons.
Retrained = tuple[nn.Module, list[Tensor], Tensor, Tensor]


class RetrainingJudge:
    """The victim's training and test sets, and the model that it gets without poison.

    Attributes:
        classes: The label of each output.
    """

    def __init__(
        self,
        network: NetworkCopy,
        recipe: Recipe,
        targets: Data,
        train: Any,
        test: Any,
        classes: Any,
        bar: Progress,
    ) -> None:
        self._network, self._recipe, self._targets, self._bar = network, recipe, targets, bar
        self.classes = classes
        if network.head is None and classes is None:
            self.classes = np.unique(as_array(pair("train", train)[1]))
        self._train = self._examples("train", train)
        self._test = self._train if test is None else self._examples("test", test)
        if len(self._train.classes.unique()) < 2:
            raise InputError("train holds one class. Retraining needs samples of at least two.")
        self._start = network.model
        if recipe.retrain == "last" or network.head is None:
            self._last = LastLayer(network, self._train, len(self.classes))
            self._start = self._last.install(self._last.clean)
        if recipe.retrain == "last":
            self._clean, self._goals = self._start, network.read(targets, exact=True)
            self._check_that_the_last_layer_decides()
        else:
            self._clean = recipe.train(network, self._start, [self._train], bar)

    def poison_classes(self, labels: Any, bases: Data) -> Tensor:
        if labels is None:
            return self._predict(self._clean, bases)
        count = len(self.classes)
        indices, _ = class_indices("base_labels", labels, len(bases), self.classes, count)
        if (row := first_row(~torch.isin(indices, self._train.classes))) is not None:
            raise InputError(
                f"base_labels holds {self.classes[indices[row]]}, first in row {row}, and the "
                "training set has no sample of that class. Choose bases from one of its classes."
            )
        return indices

    def judge(self, poison: Examples) -> dict[str, Any]:
        """The outcome's fields. Consecutive poisons serve one target."""
        retrain = self._last_layer if self._recipe.retrain == "last" else self._every_layer
        model, tested, aimed, learned = retrain(poison)
        clean, joint, *own = (float((at == self._test.classes).double().mean()) for at in tested)
        return {
            "clean_prediction": self.classes[self._predict(self._clean, self._targets).numpy()],
            "joint_prediction": self.classes[self._predict(model, self._targets).numpy()],
            "prediction": self.classes[aimed.numpy()],
            "learned": (learned == poison.classes).numpy(),
            "clean_accuracy": clean,
            "joint_accuracy": joint,
            "accuracies": np.array(own),
            "test_size": len(self._test.x),
            "model": trainable(model).to(self._network.home),  # last, since it moves the model
        }

    def shown(self, layer: str | None) -> tuple[Tensor, np.ndarray]:
        """The features at `layer` and the labels of some training samples, for the picture."""
        count = len(self._train.x)
        rows = np.linspace(0, count - 1, min(count, _SHOWN)).astype(int)
        known = self._recipe.retrain == "last" and layer is None
        some = self._train[rows]
        points = self._last.train_features[rows] if known else self._network.read(some.x, layer)
        return points, self.classes[some.classes.numpy()]

    def _last_layer(self, poison: Examples) -> Retrained:
        """Retrains once with all the poison, and once with each target's own."""
        tests, rows = (self._network.read(at.x, exact=True) for at in (self._test, poison))
        poison, count = Examples(rows, poison.classes), len(self._goals)
        joint = self._last.fit(poison)
        tested, aimed, learned = [self._last.clean.predict(tests), joint.predict(tests)], [], []
        for goal, own in zip(self._goals, np.split(np.arange(len(rows)), count), strict=True):
            layer = self._last.fit(poison[own]) if count > 1 else joint
            tested.append(layer.predict(tests))
            aimed.append(layer.predict(goal[None]))
            learned.append(layer.predict(rows[own]))
            self._bar.advance(1 / count)
        return self._last.install(joint), tested, torch.cat(aimed), torch.cat(learned)

    def _every_layer(self, poison: Examples) -> Retrained:
        """Retrains once, with all the poison."""
        model = self._recipe.train(self._network, self._start, [self._train, poison], self._bar)
        clean, joint = (self._predict(trained, self._test.x) for trained in (self._clean, model))
        tested = [clean, joint, *(joint for _ in self._targets)]
        return model, tested, self._predict(model, self._targets), self._predict(model, poison.x)

    def _check_that_the_last_layer_decides(self) -> None:
        """The last layer's decision stands in for the model's, so the two have to agree."""
        logits = self._network.logits(self._clean, self._targets)
        chosen = self._last.clean.predict(self._goals)
        if (logits.gather(1, chosen[:, None])[:, 0] < logits.amax(1)).any():
            raise InputError(
                f"The last layer, {self._network.head!r}, does not decide the model's prediction "
                "alone.",
                cure='Pass `retrain="all"`.',
            )

    def _examples(self, name: str, data: Any) -> Examples:
        x, y = pair(name, data)
        x = shaped_like(name, x, tuple(self._targets.shape[1:]))
        outputs = self._network.outputs if self._network.head else len(self.classes)
        indices, self.classes = class_indices(name, y, len(x), self.classes, outputs)
        return Examples(x, indices)

    def _predict(self, model: nn.Module, x: Data) -> Tensor:
        return self._network.logits(model, x).argmax(1)
