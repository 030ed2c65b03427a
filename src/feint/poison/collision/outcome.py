"""What a feature collision gives back."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from feint.core import checks, gallery
from feint.core.arrays import Data, as_array
from feint.core.images import ImageLayout
from feint.core.intervals import Rate
from feint.core.outcome import Outcome, PageParts, Terms, stored
from feint.core.plotting import blank_figure, open_axes
from feint.poison.collision.places import draw_places
from feint.poison.display import counted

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

    kind = "feature collision"
    terms = Terms("poisoning", targeted=True, white_box=True)

    x: Data = stored("x")
    y: Any = stored("y", shareable=True)
    history: pd.DataFrame = stored("history", shareable=True)
    bases: Data = stored("bases")
    targets: Data = stored("targets")
    target_index: np.ndarray = stored("target_index", shareable=True)
    base_distance: np.ndarray = stored("base_distance", shareable=True)
    distance: np.ndarray = stored("distance", shareable=True)
    size: np.ndarray = stored("size", shareable=True)
    places: pd.DataFrame = stored("places")
    model: Any = None
    clean_prediction: Any = stored("clean_prediction", shareable=True, default=None)
    prediction: Any = stored("prediction", shareable=True, default=None)
    joint_prediction: Any = stored("joint_prediction", shareable=True, default=None)
    learned: Any = stored("learned", shareable=True, default=None)
    clean_accuracy: Any = stored("clean_accuracy", shareable=True, default=None)
    accuracies: Any = stored("accuracies", shareable=True, default=None)
    joint_accuracy: Any = stored("joint_accuracy", shareable=True, default=None)
    test_size: Any = stored("test_size", shareable=True, default=None)

    @property
    def flipped(self) -> np.ndarray | None:
        """Whether poison changes each target's label to its own."""
        return None if self.prediction is None else self._flips(self.prediction)

    @property
    def success_rate(self) -> float | None:
        """The share that flip, of the targets that do not have the poison's label anyway."""
        if self.prediction is None or not self.exposed:
            return None
        return int(self._flips(self.prediction).sum()) / self.exposed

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
            f"{self._flips(self.prediction).sum()} of {counted(self.exposed, 'target')}, and "
            f"takes accuracy from {self.clean_accuracy:.1%} to {self.accuracy:.1%}."
        )

    @property
    def key_figures(self) -> list[tuple[str, str]]:
        figures, settings = [], self.settings
        if self.success_rate is not None:
            figures.append(("Flipped", str(Rate(self.success_rate, self.exposed))))
        if self.accuracy is not None:
            measured = "test sample" if settings["held_out"] else "training sample"
            figures += [
                ("Clean accuracy", str(Rate(self.clean_accuracy, self.test_size))),
                ("With poison", str(Rate(self.accuracy, self.test_size))),
                ("Measured on", counted(self.test_size, measured)),
            ]
            if settings["retrain"] == "last" and self._target_count > 1:
                flips = self._flips(self.joint_prediction).sum()
                figures.append(("All at once", f"{flips} flip; accuracy {self.joint_accuracy:.1%}"))
        before, after = self.base_distance.mean(), self.distance.mean()
        distances = f"{before:.3g} for the bases, {after:.3g} for the poison"
        return [
            *figures,
            ("Feature distance", f"{distances}, at {settings['features']}"),
            ("Change to bases", f"at most {self.size.max():.4g} in {settings['norm']}"),
        ]

    def json_figures(self) -> dict[str, Any]:
        names = ("clean_accuracy", "distance", "clean_prediction", "prediction", "joint_accuracy")
        return {name: getattr(self, name) for name in names}

    def page_parts(self) -> PageParts:
        return PageParts(self.plot)

    def plot(self, count: int = 5) -> Figure:
        """Base, poison and target for up to `count` poisons, and their places in feature space."""
        self.require_examples("the plot")
        checks.integer("count", count)
        rows = np.unique(np.linspace(0, len(self.x) - 1, count).round().astype(int))
        aims = self.target_index[rows]
        axis = self.settings["channel_axis"]  # within a sample
        layout = ImageLayout.of(self.x.shape[1:], None if axis is None else axis + 1)
        pictures = gallery.pictures(layout, self.bases[rows], self.x[rows], self.targets[aims])
        titles, captions = [], []
        if self.y is not None:
            titles = [f"labelled {label}" for label in as_array(self.y)[rows]]
        if self.prediction is not None:
            changes = zip(self.clean_prediction[aims], self.prediction[aims], strict=True)
            captions = [f"{before} \N{RIGHTWARDS ARROW} {after}" for before, after in changes]
        width = 1.2 * len(rows) + 0.4
        figure = blank_figure(width + 5, 4.3)
        ((left, right),) = figure.subfigures(1, 2, squeeze=False, width_ratios=[width, 5])
        named = dict(zip(("base", "poison", "target"), pictures, strict=True))
        gallery.draw_gallery(left, named, titles, captions)
        draw_places(open_axes(right.subplots()), self.places)
        return figure

    @property
    def _target_count(self) -> int:
        return int(self.target_index.max()) + 1

    @property
    def _labels(self) -> np.ndarray:
        """The poisons' labels, with a row per target."""
        return as_array(self.y).reshape(self._target_count, -1)

    @property
    def exposed(self) -> int:
        """How many targets do not get their poison's label without it."""
        return int((self._labels != self.clean_prediction[:, None]).any(1).sum())

    def _flips(self, prediction: np.ndarray) -> np.ndarray:
        return (self._labels == prediction[:, None]).any(1) & (prediction != self.clean_prediction)
