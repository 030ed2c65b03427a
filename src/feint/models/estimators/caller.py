"""Calls the user's own estimator, and reads its answers."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.core.options import Options
from feint.errors import InputError
from feint.threats.space import Space

_SEVERAL_LABELS = "The model gives several labels per sample; Feint needs one."


class Caller:
    """Each call gets data of its own, since a step may work in place.

    Attributes:
        scoring: The name of the method that gives scores, if the model has one.
    """

    def __init__(self, model: Any, classes: np.ndarray, space: Space, options: Options) -> None:
        self._model, self._space, self._threshold = model, space, options.threshold
        self._places = {label: place for place, label in enumerate(classes.tolist())}
        self.scoring = self._scoring_method(options.outputs)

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
        names = ("decision_function", "predict_proba")[:: -1 if outputs == "probabilities" else 1]
        return next((name for name in names if outputs != "labels" and hasattr(model, name)), None)


def guarded(call: Callable[[Any], Any], data: Any) -> Any:
    """The call's value. If the model or a step refuses the data, the error names a cure."""
    with warnings.catch_warnings():
        # The user has seen these once, and a search makes thousands of calls.
        warnings.filterwarnings("ignore", ".*(feature names|unknown categories)")
        try:
            return call(data)
        except (ValueError, KeyError, TypeError) as error:
            cure = ""
            if "categor" in str(error) or "convert" in str(error):
                cure = (
                    " Leave such rows out of x, and say which categories can exist with "
                    "domain=feint.Columns.of(x, categorical=...)."
                )
            raise InputError(f"The model refused its input: {error}.{cure}") from error
