"""Calls the user's own estimator, and reads its answers."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.errors import InputError
from feint.models.estimators.libraries import guarded
from feint.models.estimators.pipeline import UnpackedPipeline
from feint.threats.numeric import NumericSpace
from feint.threats.tabular.frames import is_frame

_SEVERAL_LABELS = "The model gives several labels per sample; Feint needs one."


class EstimatorCaller:
    """Each call gets data of its own, since a step may work in place.

    Attributes:
        scoring: The name of the method that gives scores, if the model has one.
    """

    def __init__(
        self,
        pipeline: UnpackedPipeline,
        space: NumericSpace,
        threshold: float | None = None,
        outputs: str | None = None,
    ) -> None:
        assert pipeline.classes is not None
        self.classes = pipeline.classes
        self._model, self._space, self._threshold = pipeline.whole, space, threshold
        self._places = {label: place for place, label in enumerate(self.classes.tolist())}
        self.scoring = self._scoring_method(outputs)
        if is_frame(space.x):
            pipeline.check_columns(list(space.x.columns))

    def scores(self, batch: Tensor, method: str) -> np.ndarray:
        return np.asarray(guarded(getattr(self._model, method), self._space.present(batch)))

    def decide(self, batch: Tensor, probabilities: Any) -> Tensor:
        """Each sample's class: by `predict`, or by the threshold on the `probabilities`."""
        if self._threshold is None:
            return self.predict(batch)
        if (np.abs(probabilities.sum(1) - 1) > 1e-3).any():
            raise InputError(_SEVERAL_LABELS)
        return torch.from_numpy(probabilities[:, 1] > self._threshold).long()

    def predict(self, batch: Tensor) -> Tensor:
        labels = self.scores(batch, "predict")
        if labels.size != len(batch):
            raise InputError(_SEVERAL_LABELS)
        try:
            return torch.tensor([self._places[label] for label in labels.reshape(-1).tolist()])
        except KeyError as error:
            raise InputError(f"The model predicts {error}, which is not in its classes_.") from None

    def _scoring_method(self, outputs: str | None) -> str | None:
        model = self._model
        if self._threshold is not None:
            if len(self._places) != 2:
                raise InputError(
                    f"threshold is for binary models, and this one has {len(self._places)} classes."
                )
            if not hasattr(model, "predict_proba") or outputs == "labels":
                raise InputError("threshold is a probability, and the model has no predict_proba.")
            return "predict_proba"
        if outputs == "labels":
            return None
        names = ["decision_function", "predict_proba"]
        if outputs == "probabilities":
            names.reverse()
        return next((name for name in names if hasattr(model, name)), None)
