"""Changes a training set so that a linear learner ends at the attacker's weights."""

import copy
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from feint.core import checks
from feint.core.arrays import as_array
from feint.core.call import Call
from feint.core.findings import Finding
from feint.core.options import Options
from feint.core.outcome import Cost
from feint.errors import InputError
from feint.poison.data import Rows, flat_labels
from feint.poison.implicit import TrainingObjective, weights_of
from feint.poison.retrain.estimators import Retrainer, quiet_fits, steps_and_learner
from feint.poison.teaching.outcome import Teaching
from feint.poison.teaching.problem import Attempt, TeachingProblem
from feint.poison.teaching.search import search

_WEIGHTS, _ENTRIES = 4096, 2**27
_NOT_WORTH_IT = Finding(
    "tradeoff_too_high", "No change was found that is worth a tradeoff of {tradeoff:g}. Lower it."
)
_STOPPED_SHORT = Finding(
    "weights_not_reached",
    "The search stopped short of the weights, which does not show that the model is safe. The "
    "learner may be unable to reach them, its tol may be too loose to tell them apart, or the "
    "search may need more steps.",
)


def teach(
    estimator: Any,
    x: Any,
    y: Any,
    weights: Any,
    *,
    intercept: Any = None,
    tradeoff: float | None = None,
    change: str = "features",
    steps: int = 60,
    seed: int = 0,
    progress: bool | None = None,
) -> Teaching:
    """Finds the least change to (x, y) after which the estimator learns the given weights.

    It minimises ||w - weights|| + tradeoff ||change||, both Euclidean, where w is what the
    estimator learns from the changed set.

    Args:
        estimator: A linear `SVC`, `LinearSVC`, `LogisticRegression`, `LinearRegression` or
            `Ridge`, fitted or not. Behind a `StandardScaler`, the weights and the size of the
            change are in the scaler's units.
        x, y: The training set. x is an array, a tensor or a data frame of numbers. Whole numbers
            that may change come back as float64.
        weights: The `coef_` to reach.
        intercept: The `intercept_` to reach. By default, any will do.
        tradeoff: The distance that one unit of change must close to be worth making. `None`
            goes all the way to the weights.
        change: What may change: `"features"`, or for a regression `"responses"` or `"both"`.
        steps: The most steps in each stage of the search.
        seed: The same seed gives the same result.
        progress: Whether to show a bar. By default, for long work in a terminal or notebook.

    >>> from sklearn.linear_model import LinearRegression
    >>> x, y = [[-1.0], [0.0], [1.0]], [1.0, 3.0, 5.0]
    >>> result = teach(LinearRegression(), x, y, [0.5], change="responses")
    >>> result.y, result.model.coef_
    (array([2.5, 3. , 3.5]), array([0.5]))
    """
    checks.one_of("change", change, ("features", "responses", "both"))
    checks.integer("steps", steps)
    if tradeoff is not None:
        checks.positive("tradeoff", tradeoff, or_zero=True)
    transformers, learner = steps_and_learner(estimator)
    objective = TrainingObjective.of(learner)
    rows = Rows(x, "x", fractional=change != "responses")
    if [type(step) for step in transformers] not in ([], [StandardScaler]):
        raise InputError(
            "teach takes a pipeline only if a StandardScaler is its one transformer. Transform x "
            "yourself, and pass the pipeline's last step."
        )
    labels, responses = _outputs(y, len(rows.values), objective, change)
    _check_size(rows.values, labels, objective)
    with Call(Options(seed=seed, progress=progress)) as call:
        retrainer = Retrainer(estimator, seed)
        scalers, clean = steps_and_learner(retrainer(rows.feed(rows.values), labels.copy()))
        target = _target(weights, intercept, clean, rows, objective)

        def scaled(values: np.ndarray) -> np.ndarray:
            return np.asarray(scalers[0].transform(rows.named(values))) if scalers else values

        values, learner, bar = rows.values, _capped(learner, clean), call.progress(1)
        problem = TeachingProblem(
            learner, scaled(values), labels, target, change, bool(scalers), seed
        )
        with quiet_fits():
            path = search(
                problem, problem.judge(problem.x, labels, clean), tradeoff or 0, steps, bar
            )

        if change != "responses":
            units = scalers[0].scale_ if scalers and scalers[0].with_std else 1
            values = rows.rounded(values + (path[-1].x - problem.x) * units)
        if responses is None:
            y = copy.deepcopy(y)
        else:
            y = responses.like_x(path[-1].y.reshape(len(values), -1))
            labels = responses.encode(y, "The poisoned data").reshape(labels.shape)
        model = retrainer(rows.feed(values), labels.copy())
        path[-1] = problem.judge(scaled(values), labels, steps_and_learner(model)[1])
        moves = path[-1].x - problem.x
        if responses is not None:
            moves = np.column_stack([moves, labels - problem.y])
        history = [(at.distance, at.change) for at in path]
        return Teaching(
            x=rows.like_x(values),
            y=y,
            history=pd.DataFrame(history, columns=["distance", "change"]).rename_axis("step"),
            model=model,
            weights=_compared(rows.names, clean, target, path[-1].model),
            row_changes=np.linalg.norm(moves, axis=1),
            findings=retrainer.findings + _shortfall(path, tradeoff),
            cost=Cost(0, problem.gradients, call.seconds, problem.retrainer.fits + retrainer.fits),
            settings=retrainer.settings(
                tradeoff=tradeoff and float(tradeoff), change=change, steps=int(steps)
            ),
        )


def _capped(learner: Any, clean: Any) -> Any:
    """The learner with a limit on libsvm, which can cycle when many rows lie on the margin."""
    if not isinstance(learner, SVC) or learner.max_iter != -1:
        return learner
    return clone(learner).set_params(max_iter=min(20 * int(clean.n_iter_[0]) + 10**5, 2**31 - 1))


def _outputs(
    y: Any, count: int, objective: TrainingObjective, change: str
) -> tuple[np.ndarray, Rows | None]:
    """y as the learner takes it, and its `Rows` if it may change."""
    if objective.loss != "squared":
        if change != "features":
            raise InputError(
                f"change={change!r} is for regressions: a class cannot be moved a little.",
                cure='Use `change="features"`.',
            )
        return flat_labels("x", y, count), None
    rows = Rows(y, "y", fractional=True)
    if len(rows.values) != count:
        raise InputError(f"x has {count} samples, but y has {len(rows.values)} responses.")
    values = rows.values[:, 0] if rows.x.ndim == 1 else rows.values
    return values, None if change == "features" else rows


def _check_size(x: np.ndarray, y: np.ndarray, objective: TrainingObjective) -> None:
    outputs = y[0].size if objective.loss == "squared" else len(np.unique(y))
    if objective.loss != "squared" and outputs == 2:
        outputs = 1
    if outputs > 1 and ("hinge" in objective.loss or 0 < objective.intercept_ridge < np.inf):
        raise InputError(
            f"y has {outputs} classes, and this estimator can be taught with two. Keep the rows of "
            "two classes, or use LogisticRegression with its default solver."
        )
    weights = outputs * x.shape[1]
    if weights > _WEIGHTS or weights * outputs * len(x) > _ENTRIES:
        raise InputError(
            f"teach takes up to {_WEIGHTS:,} weights, and {_ENTRIES:,} rows times weights times "
            f"outputs; this is {len(x):,} by {weights:,} by {outputs}. Use fewer features or rows."
        )


def _target(
    weights: Any, intercept: Any, clean: Any, rows: Rows, objective: TrainingObjective
) -> np.ndarray:
    """The wanted weights with the intercept last, which is NaN if any will do."""
    if isinstance(weights, pd.Series) and rows.columns is not None:
        named = set(weights.index) == set(rows.columns)
        if named and not weights.index.equals(rows.columns):
            weights = weights[rows.columns]
    target = np.full_like(weights_of(clean), np.nan)
    target[:, :-1] = _numbers("weights", weights, "coef_", target[:, :-1].shape)
    if intercept is not None:
        target[:, -1] = _numbers("intercept", intercept, "intercept_", target[:, -1].shape)
    if np.isinf(objective.intercept_ridge):
        if np.nan_to_num(target[:, -1]).any():
            raise InputError("The estimator has fit_intercept=False. Leave the intercept out.")
        target[:, -1] = np.nan
    return target


def _numbers(name: str, given: Any, attribute: str, shape: tuple[int, ...]) -> np.ndarray:
    values = as_array(given)
    if values.dtype.kind not in "fiu" or not np.isfinite(values).all():
        raise InputError(f"{name} must be finite numbers, like a fitted estimator's {attribute}.")
    wanted = np.empty(shape).squeeze().shape
    if values.squeeze().shape != wanted and not (values.ndim == 0 and len(shape) == 1):
        raise InputError(
            f"{name} has shape {values.shape}, but the estimator's {attribute} has {wanted}."
        )
    return values.reshape(shape) if values.ndim else values


def _compared(names: list[str], clean: Any, target: np.ndarray, taught: Any) -> pd.DataFrame:
    names = [*names, "intercept"]
    if len(target) > 1:
        outputs = getattr(clean, "classes_", range(len(target)))
        names = [f"{name} ({output})" for output in outputs for name in names]
    columns = {"clean": weights_of(clean), "target": target, "taught": weights_of(taught)}
    return pd.DataFrame({name: values.ravel() for name, values in columns.items()}, names)


def _shortfall(path: list[Attempt], tradeoff: float | None) -> list[Finding]:
    if tradeoff:
        return [_NOT_WORTH_IT.format(tradeoff=tradeoff)] if len(path) == 1 else []
    return [_STOPPED_SHORT] if path[-1].distance > 0.1 * path[0].distance else []
