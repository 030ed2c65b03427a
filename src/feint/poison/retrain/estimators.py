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

from feint.core.call import versions
from feint.core.eval_mode import seeded
from feint.core.findings import Finding
from feint.errors import InputError
from feint.models.estimators.pipeline import split_pipeline

_UNCONVERGED = Finding(
    "estimator_not_converged",
    "The estimator stops before it converges, and the attack's gradients assume that it does, so a "
    "stronger attack may exist. Scale the features or raise max_iter.",
)


def steps_and_learner(estimator: Any) -> tuple[list[Any], Any]:
    """As `split_pipeline`, but it opens subclasses too: they only guide a search, never a proof."""
    steps, learner = split_pipeline(estimator)
    if isinstance(learner, Pipeline):
        inner, learner = steps_and_learner(Pipeline(learner.steps))
        steps += inner
    if samplers := [step for step in steps if hasattr(step, "fit_resample")]:
        raise InputError(
            f"The pipeline's {type(samplers[0]).__name__} resamples the training set, and Feint "
            "has to know which rows the learner gets. Leave it out, and set class_weight instead."
        )
    return steps, learner


@contextmanager
def quiet_fits() -> Iterator[None]:
    """Spares the many fits of a search their warnings and the check of their parameters."""
    with sklearn.config_context(skip_parameter_validation=True), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


class Retrainer:
    """Fits fresh clones with the user's own settings."""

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
    def findings(self) -> list[Finding]:
        return [] if self._converged else [_UNCONVERGED]

    def settings(self, **options: Any) -> dict[str, Any]:
        return {
            "estimator": " ".join(repr(self._estimator).split()),
            **options,
            "seed": int(self._seed),
            "versions": versions("sklearn"),
        }
