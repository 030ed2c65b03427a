"""The validation loss of an SVM or a pipeline, as a function of the poison that it trains on."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from feint.errors import InputError
from feint.poison.data import Rows
from feint.poison.implicit import row_costs
from feint.poison.retrain.estimators import steps_and_learner
from feint.poison.svm_attack.solvers import DualSVM, PrimalSVM

_REFIT_WORK = 10**8
_KERNEL_ENTRIES = 2**28


@dataclass(frozen=True)
class Labelled:
    """Rows in float64, with each one's class as -1 or 1."""

    x: np.ndarray
    signs: np.ndarray

    def labels(self, classes: np.ndarray) -> np.ndarray:
        return classes[(self.signs > 0).astype(int)]

    def __add__(self, other: "Labelled") -> "Labelled":
        return Labelled(np.vstack([self.x, other.x]), np.append(self.signs, other.signs))

    def damage(self, scores: np.ndarray) -> tuple[float, float]:
        """The mean hinge loss, and the share of errors."""
        loss = (1 - self.signs * scores).clip(min=0).mean()
        return float(loss), float(((scores > 0) != (self.signs > 0)).mean())


class ValidationLoss:
    """Retrains on the training set and the poison, and differentiates the validation loss.

    Poison also shifts what is learned before the SVM: a pipeline's transformers, and
    gamma="scale". On small sets these are refitted at every step. On large ones, where that
    is slow and a few points shift them little, they are fitted once.

    Attributes:
        known: The training and validation rows.
        refits: Whether there are such settings, and they are refitted.
    """

    def __init__(
        self, clean: Any, table: Rows, train: Labelled, validation: Labelled, points: int
    ) -> None:
        steps, self._learner = steps_and_learner(clean)
        self.table, self._validation, self._count = table, validation, len(train.x) + points
        self._signs, self._poison = train.signs, slice(len(train.x), self._count)
        self._x = np.vstack([train.x, np.zeros((points, train.x.shape[1])), validation.x])
        self.known = train + validation
        self._z: Any = None
        self._steps = make_pipeline(*steps) if steps else None
        clean_z = self._transform(train.x)
        self._steps = self._steps and clone(self._steps)
        self._only_scaled = [type(step) for step in steps] == [StandardScaler]

        dual = isinstance(self._learner, SVC)
        self._solver = (DualSVM if dual else PrimalSVM)(self._learner, clean_z, points)
        entries = len(self._x) * (len(self._learner.support_) + points if dual else 20)
        if entries > _KERNEL_ENTRIES:
            raise InputError(
                f"Support vectors times rows come to {entries:,}, and the limit is "
                f"{_KERNEL_ENTRIES:,}. Poison a sample of the training set, or use a LinearSVC."
            )
        self._scales_gamma = (
            dual and self._learner.gamma == "scale" and self._learner.kernel != "linear"
        )
        small = entries * (clean_z.shape[1] + 100) <= _REFIT_WORK
        self.refits = small and (bool(steps) or self._scales_gamma)
        self.fits = self.gradients = 0

    def begin(self, signs: np.ndarray) -> None:
        """Takes the poison's classes."""
        self._signs = np.append(self._signs[: self._poison.start], signs)
        self._labels = self._learner.classes_[(self._signs > 0).astype(int)]
        self._solver.begin(self._signs, row_costs(self._learner, self._labels))

    def retrain(self, poison: np.ndarray) -> tuple[float, float]:
        """The validation loss and error after training with the poison."""
        self.fits += 1
        self._x[self._poison] = poison
        afresh = self.refits or self._z is None
        if afresh and self._steps:
            self._steps.fit(self.table.named(self._x[: self._count]), self._labels)
        if afresh:
            self._z = self._transform(self._x)
        else:
            self._z[self._poison] = self._transform(poison)
        self._scores = self._solver.train(self._z, afresh=afresh)[self._count :]
        return self._validation.damage(self._scores)

    def gradient(self) -> np.ndarray:
        """The gradient of the last loss by the poison."""
        self.gradients += 1
        signs, z, poison = self._validation.signs, self._z, self._poison
        cotangent = np.append(
            np.zeros(self._count), -signs * (signs * self._scores < 1) / len(signs)
        )
        if not self.refits:
            return self._through_steps(self._solver.gradient(cotangent, poison))
        by_z, trained = self._solver.gradient(cotangent, slice(None)), z[: self._count]
        if self._scales_gamma and (variance := trained.var()):
            # The kernel sees z only as z / std(z).
            stretch = np.vdot(by_z, z) / (trained.size * variance)
            by_z[: self._count] -= stretch * (trained - trained.mean())
        if not self._only_scaled:
            return self._through_steps(by_z[poison])
        scaler: Any = self._steps and self._steps[0]
        gradient = by_z[poison]
        if scaler.with_mean:
            gradient = gradient - by_z.sum(0) / self._count
        if not scaler.with_std:
            return gradient
        stretch = np.einsum("ij,ij->j", by_z, z) / self._count
        return (gradient - stretch * (z[poison] - trained.mean(0))) / scaler.scale_

    def _transform(self, x: np.ndarray) -> np.ndarray:
        if self._steps is None:
            return x
        try:
            z = self._steps.transform(self.table.named(x))
        except ValueError as error:
            raise InputError(
                f"Poison moves by fractions, and the pipeline refuses such rows: {error}. Encode "
                "categories before the pipeline."
            ) from error
        return np.array(z.toarray() if sparse.issparse(z) else z, np.float64, order="C")

    def _through_steps(self, by_z: np.ndarray) -> np.ndarray:
        """Carries a gradient back through the fitted transformers, taken as fixed."""
        if self._steps is None:
            return by_z
        if self._only_scaled:
            return by_z / (self._steps[0].scale_ if self._steps[0].with_std else 1)
        x, z = self._x[self._poison], self._z[self._poison]
        # Differences are taken towards the data, since a transformer may be flat outside it.
        towards = self.table.values.mean(0) - x
        nudges = 1e-5 * np.copysign(np.abs(towards) + 1e-3 * np.abs(x), towards)
        nudges[nudges == 0] = 1e-5
        return np.array(
            [
                (self._transform(point + np.diag(nudge)) - image) @ by_image / nudge
                for point, image, by_image, nudge in zip(x, z, by_z, nudges, strict=True)
            ]
        )
