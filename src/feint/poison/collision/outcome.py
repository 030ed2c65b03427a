"""What a feature collision gives back."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from feint.core import checks
from feint.core.arrays import Data, as_array
from feint.core.outcome import Outcome
from feint.poison.collision.plot import draw
from feint.poison.display import counted, share
from feint.search.privacy import keeping, require_examples
from feint.search.result import Cost

_RETRAINED = {"last": "the last layer", "all": "every layer", "own": "the model"}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Collision(Outcome):
    """Clean-label poison, and what retraining on it does.

    The fields from `model` to `test_size` are `None` unless a training set was given. Under
    `retrain="last"`, `prediction` and `accuracies` come from a retraining with each target's own
    poison alone. Otherwise there is one retraining, and they equal the joint figures.

    Attributes:
        x, y: The poison, in the bases' type and dtype, and its labels, which are the bases'.
        history: The poisons' mean `distance` from their targets in feature space, per step.
        bases, targets: Each poison's base, and the targets.
        target_index: Which target each poison serves.
        base_distance, distance: Each base's and poison's feature distance from its target.
        size: Each poison's distance from its base, in the threat's norm, or else in Linf.
        places: Where the samples lie on a plane through feature space.
        model: A copy of the model, retrained with all the poison.
        clean_prediction: Each target's label after the same retraining without poison.
        prediction: Each target's label after retraining with poison.
        joint_prediction: Each target's label from `model`.
        learned: Whether the retrained model gives each poison its label.
        clean_accuracy, accuracies, joint_accuracy: The accuracy of those same models.
    """

    x: Data
    y: Any
    history: pd.DataFrame
    bases: Data
    targets: Data
    target_index: np.ndarray
    base_distance: np.ndarray
    distance: np.ndarray
    size: np.ndarray
    places: pd.DataFrame
    model: Any = None
    clean_prediction: Any = None
    prediction: Any = None
    joint_prediction: Any = None
    learned: Any = None
    clean_accuracy: Any = None
    accuracies: Any = None
    joint_accuracy: Any = None
    test_size: Any = None
    findings: list[str]
    cost: Cost
    settings: dict[str, Any]

    @property
    def flipped(self) -> np.ndarray | None:
        """Whether poison changes each target's label to its own."""
        return None if self.prediction is None else self._flips(self.prediction)

    @property
    def success_rate(self) -> float | None:
        """The share that flip, of the targets that do not have the poison's label anyway."""
        if self.prediction is None or not self._exposed:
            return None
        return int(self._flips(self.prediction).sum()) / self._exposed

    @property
    def accuracy(self) -> float | None:
        """The mean accuracy of the poisoned models."""
        return None if self.accuracies is None else float(np.mean(self.accuracies))

    @property
    def verdict(self) -> str:
        each = counted(len(self.target_index) // self._target_count, "poison")
        if self.prediction is None:
            return (
                f"With {each} for each of {counted(self._target_count, 'target')}, the mean "
                f"feature distance falls from {self.base_distance.mean():.3g} to "
                f"{self.distance.mean():.3g}."
            )
        return (
            f"Retraining {_RETRAINED[self.settings['retrain']]} with {each} per target flips "
            f"{self._flips(self.prediction).sum()} of {counted(self._exposed, 'target')}, and "
            f"takes accuracy from {self.clean_accuracy:.1%} to {self.accuracy:.1%}."
        )

    @property
    def figures(self) -> list[tuple[str, str]]:
        figures, settings = [], self.settings
        if self.success_rate is not None:
            figures.append(("Flipped", share(self.success_rate, self._exposed)))
        if self.accuracy is not None:
            measured = "test sample" if settings["held_out"] else "training sample"
            figures += [
                ("Clean accuracy", share(self.clean_accuracy, self.test_size)),
                ("With poison", share(self.accuracy, self.test_size)),
                ("Measured on", counted(self.test_size, measured)),
            ]
            if settings["retrain"] == "last" and self._target_count > 1:
                flips = self._flips(self.joint_prediction).sum()
                figures.append(("All at once", f"{flips} flip; accuracy {self.joint_accuracy:.1%}"))
        return [
            *figures,
            (
                "Feature distance",
                f"{self.base_distance.mean():.3g} for the bases, {self.distance.mean():.3g} for "
                f"the poison, at {settings['features']}",
            ),
            ("Change to bases", f"at most {self.size.max():.4g} in {settings['norm']}"),
            ("Cost", str(self.cost)),
        ]

    def without_examples(self) -> Self:
        return keeping(
            self,
            *("y", "history", "target_index", "base_distance", "distance", "size"),
            *("clean_prediction", "prediction", "joint_prediction", "learned"),
            *("clean_accuracy", "accuracies", "joint_accuracy", "test_size"),
        )

    def plot(self, count: int = 5) -> Figure:
        """Base, poison and target for up to `count` poisons, and their places in feature space."""
        require_examples(self, "the plot")
        checks.integer("count", count)
        rows = np.unique(np.linspace(0, len(self.x) - 1, count).round().astype(int))
        aims = self.target_index[rows]
        shown = [as_array(x) for x in (self.bases[rows], self.x[rows], self.targets[aims])]
        titles, captions = [], []
        if self.y is not None:
            titles = [f"labelled {label}" for label in as_array(self.y)[rows]]
        if self.prediction is not None:
            changes = zip(self.clean_prediction[aims], self.prediction[aims], strict=True)
            captions = [f"{before} \N{RIGHTWARDS ARROW} {after}" for before, after in changes]
        columns = [list(samples) for samples in zip(*shown, strict=True)]
        return draw(columns, titles, captions, self.places, self.settings["channel_axis"])

    @property
    def _target_count(self) -> int:
        return int(self.target_index.max()) + 1

    @property
    def _labels(self) -> np.ndarray:
        """The poisons' labels, with a row per target."""
        return as_array(self.y).reshape(self._target_count, -1)

    @property
    def _exposed(self) -> int:
        return int((self._labels != self.clean_prediction[:, None]).any(1).sum())

    def _flips(self, prediction: np.ndarray) -> np.ndarray:
        return (self._labels == prediction[:, None]).any(1) & (prediction != self.clean_prediction)
