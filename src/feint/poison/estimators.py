"""Retrains clones of the user's scikit-learn estimator. The original is only read."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import sklearn
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.pipeline import Pipeline
from sklearn.utils.class_weight import compute_sample_weight

from feint import __version__
from feint.core.eval_mode import seeded
from feint.errors import InputError


def unpack(estimator: Any) -> tuple[list[Any], Any]:
    """A pipeline's transformers, and its last step. A bare estimator has no transformers."""
    if not isinstance(estimator, Pipeline):
        return [], estimator
    *steps, last = (step for _, step in estimator.steps)
    inner, last = unpack(last)
    return [step for step in steps if step not in (None, "passthrough")] + inner, last


def unsupported(learner: Any, supported: str) -> InputError:
    if isinstance(learner, type):
        return InputError(f"estimator is the class {learner.__name__}; pass an instance of it.")
    searched = " Pass the search's best_estimator_." if hasattr(learner, "cv") else ""
    return InputError(
        f"estimator must be {supported}, not a {type(learner).__name__}. Poisoning differentiates "
        f"through training, so it has to know what the learner minimises.{searched}"
    )


def row_costs(learner: Any, labels: np.ndarray) -> np.ndarray:
    """The weight of each row's loss in the learner's objective: C times its class's weight."""
    cost = getattr(learner, "C", 1.0)
    weights = getattr(learner, "class_weight", None)
    shares = np.ones(len(labels)) if weights is None else compute_sample_weight(weights, labels)
    return shares * (cost if np.isfinite(cost) else 1.0)


@contextmanager
def searching(seed: int) -> Iterator[None]:
    """Silences the fits of a search, and keeps them off the user's global random state."""
    unchecked = sklearn.config_context(skip_parameter_validation=True)
    with seeded(seed), unchecked, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


class Retrainer:
    """Fits fresh clones with the user's own settings. Every reported figure comes from these."""

    def __init__(self, estimator: Any, seed: int) -> None:
        self._estimator, self._seed = estimator, seed
        self._converged = True
        self.fits = 0

    def __call__(self, x: Any, y: np.ndarray) -> Any:
        self.fits += 1
        with seeded(self._seed), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                model = clone(self._estimator).fit(x, y)
            except ValueError as error:
                raise InputError(
                    f"The estimator cannot be trained on this data: {error}"
                ) from error
        self._converged &= not any(item.category is ConvergenceWarning for item in caught)
        return model

    @property
    def findings(self) -> list[str]:
        if self._converged:
            return []
        return [
            "The estimator stops before it converges, and the attack's gradients assume that it "
            "does, so a stronger attack may exist. Scale the features or raise max_iter."
        ]

    def settings(self, **options: Any) -> dict[str, Any]:
        return {
            "estimator": " ".join(repr(self._estimator).split()),
            **options,
            "seed": int(self._seed),
            "versions": {"feint": __version__, "scikit-learn": sklearn.__version__},
        }
