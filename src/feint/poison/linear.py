"""How a linear model's trained weights move with its training data (Mei and Zhu, 2015).

Training solves G(w, D) = 0, where G is the objective's gradient, so that

    dw/dD = -(dG/dw)^-1 dG/dD.

Weights are a matrix with a row per output, whose last column is the intercept.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import linalg, optimize, special
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.svm import SVC, LinearSVC

from feint.errors import InputError
from feint.poison.estimators import unsupported
from feint.poison.kernels import solve_on_margin

_ON_MARGIN = 5e-3


@dataclass(frozen=True)
class Objective:
    """sum_i cost_i loss_i + ridge/2 ||w||^2 + intercept_ridge/2 b^2.

    Attributes:
        loss: "squared", "logistic", "hinge" or "squared_hinge".
        intercept_ridge: 0 for a free intercept, and infinite where there is none.
    """

    loss: str
    ridge: float
    intercept_ridge: float

    @classmethod
    def of(cls, learner: Any) -> "Objective":
        kind, liblinear = type(learner), False
        if kind is LinearRegression or kind is Ridge:
            if learner.positive or np.size(getattr(learner, "alpha", 0)) > 1:
                raise InputError("The regression must have positive=False and a single alpha.")
            loss, ridge = "squared", np.asarray(getattr(learner, "alpha", 0.0), float).item()
        elif kind is LogisticRegression:
            penalised = getattr(learner, "penalty", "l2") is not None and np.isfinite(learner.C)
            loss, ridge, liblinear = "logistic", float(penalised), learner.solver == "liblinear"
        elif kind is LinearSVC and learner.multi_class == "ovr":
            loss, ridge, liblinear = learner.loss, 1.0, True
        elif kind is LinearSVC:
            raise InputError('LinearSVC must have multi_class="ovr", which is its default.')
        elif kind is SVC and learner.kernel == "linear":
            loss, ridge = "hinge", 1.0
        elif kind is SVC:
            raise InputError('Only an SVC with kernel="linear" has weights to teach.')
        else:
            names = "SVC, LinearSVC, LogisticRegression, LinearRegression or Ridge"
            raise unsupported(learner, f"scikit-learn's {names}")
        penalty = getattr(learner, "penalty", "deprecated")
        if penalty in ("l1", "elasticnet") or (
            penalty == "deprecated" and ridge and getattr(learner, "l1_ratio", 0)
        ):
            raise InputError(
                "An L1 penalty pins weights at 0, where they have no gradient to follow. "
                "Use the L2 penalty, or none."
            )
        if not getattr(learner, "fit_intercept", True):
            return cls(loss, ridge, np.inf)
        # liblinear's intercept is the weight of a constant feature, penalised like the rest.
        return cls(loss, ridge, learner.intercept_scaling**-2.0 if liblinear else 0.0)


@dataclass(frozen=True)
class Sensitivity:
    """The derivative of p functions of the weights by the n rows of d features, in factors.

    With K outputs, function q has

        d/dx_i = -sum_k (slopes[i, k] turns[k, :, q] + bends[i, k, q] weights[k]),

    and in least squares d/dy_ik = bends[i, k, q].
    """

    slopes: np.ndarray  # (n, K)
    turns: np.ndarray  # (K, d, p)
    bends: np.ndarray  # (n, K, p)
    weights: np.ndarray  # (K, d)

    def gradient(self, mix: np.ndarray, rows: Any = slice(None)) -> np.ndarray:
        """The gradient, by the features of `rows`, of the functions' sum weighted by `mix`."""
        return -self.slopes[rows] @ (self.turns @ mix) - (self.bends[rows] @ mix) @ self.weights


def weights_of(model: Any) -> np.ndarray:
    coefficients = np.atleast_2d(model.coef_).astype(np.float64)
    return np.column_stack([coefficients, np.broadcast_to(model.intercept_, len(coefficients))])


def differentiate(
    objective: Objective,
    model: Any,
    x: np.ndarray,
    y: np.ndarray,
    costs: np.ndarray,
    functions: np.ndarray,
) -> Sensitivity:
    """The sensitivity of a model that was trained on (x, y).

    Args:
        functions: The gradient of each function by the weights, shaped (K, d + 1, p).
    """
    weights = weights_of(model)
    scores = x @ weights[:, :-1].T + weights[:, -1]
    if objective.loss == "squared":
        if not objective.ridge and len(x) <= x.shape[1] and len(weights) == 1:
            # The least weights that fit every row: an SVM with all its rows on the margin.
            total = 0.0 if objective.intercept_ridge == 0 else None
            duals, held = solve_on_margin(x @ x.T, y.ravel(), total)[0], np.full(len(x), True)
            return _through_rows(objective, weights, x, duals, held, 0.0, functions[0])
        slopes = scores - y.reshape(scores.shape)
        curvature = np.eye(len(weights))[None]
    elif objective.loss == "logistic":
        binary = len(weights) == 1
        chances = special.expit(scores) if binary else special.softmax(scores, 1)
        slopes = chances - (y[:, None] == model.classes_[binary:])
        curvature = chances[:, :, None] * (np.eye(len(weights)) - chances[:, None])
    else:
        signs = np.where(y == model.classes_[1], 1.0, -1.0)
        if objective.loss == "hinge":
            duals = hinge_duals(objective, model, x, signs, costs)
            held = (duals != 0) & (np.abs(duals) < costs * (1 - 1e-9))
            return _through_rows(objective, weights, x, duals, held, 0.0, functions[0])
        slopes = -2 * signs[:, None] * (1 - signs[:, None] * scores).clip(min=0)
        held = slopes[:, 0] != 0
        if held.sum() < x.shape[1]:
            duals, give = -costs * slopes[:, 0], 0.5 / costs[held]
            return _through_rows(objective, weights, x, duals, held, give, functions[0])
        curvature = 2.0 * held[:, None, None]
    slopes, curvature = costs[:, None] * slopes, costs[:, None, None] * curvature
    return _through_weights(objective, weights, x, slopes, curvature, functions)


def hinge_duals(
    objective: Objective, model: Any, x: np.ndarray, signs: np.ndarray, costs: np.ndarray
) -> np.ndarray:
    """The a_i = y_i alpha_i with w = sum a_i x_i."""
    duals = np.zeros(len(x))
    if hasattr(model, "dual_coef_"):
        duals[model.support_] = model.dual_coef_[0]
        return duals
    # liblinear keeps no duals, but the margins fix all except those of the rows on the margin.
    (weights,) = weights_of(model)
    excess = signs * (x @ weights[:-1] + weights[-1]) - 1
    duals = signs * costs * (excess < -_ON_MARGIN)
    if (near := np.abs(excess) <= _ON_MARGIN).any():
        constant = objective.intercept_ridge**-0.5
        missing = np.append(weights[:-1] - duals @ x, constant * -duals.sum())
        missing[-1] += weights[-1] / constant if constant else 0
        rows = np.column_stack([x[near], np.full(near.sum(), constant)])
        columns = rows.T * (signs * costs)[near]
        duals[near] = (signs * costs)[near] * optimize.lsq_linear(
            columns, missing, (0, 1), "bvls"
        ).x
    return duals


def _through_weights(
    objective: Objective,
    weights: np.ndarray,
    x: np.ndarray,
    slopes: np.ndarray,
    curvature: np.ndarray,
    functions: np.ndarray,
) -> Sensitivity:
    """Solves with the objective's Hessian, for smooth losses."""
    outputs, width = weights.shape
    has_intercept = np.isfinite(objective.intercept_ridge)
    # A free intercept absorbs a shift. Centring conditions the Hessian, and where that is
    # singular, picks the least weights as scikit-learn does.
    centre = x.mean(0) * (objective.intercept_ridge == 0)
    rows = np.column_stack([x - centre, np.full(len(x), float(has_intercept))])
    functions = functions - np.append(centre, 0)[:, None] * functions[:, -1:]
    ridges = np.append(np.full(width - 1, objective.ridge), 1.0)
    ridges[-1] = objective.intercept_ridge if has_intercept else 1.0
    hessian = np.block(
        [[rows.T * curvature[:, k, j] @ rows for j in range(outputs)] for k in range(outputs)]
    ) + np.diag(np.tile(ridges, outputs))
    sides = functions.reshape(weights.size, -1)
    if objective.ridge and outputs == 1:
        moves = np.linalg.solve(hessian, sides)
    else:
        moves = linalg.pinvh(hessian) @ sides
    moves = moves.reshape(functions.shape)
    bends = curvature @ (rows @ moves).transpose(1, 0, 2)
    return Sensitivity(slopes, moves[:, :-1], bends, weights[:, :-1])


def _through_rows(
    objective: Objective,
    weights: np.ndarray,
    x: np.ndarray,
    duals: np.ndarray,
    held: np.ndarray,
    give: Any,
    functions: np.ndarray,
) -> Sensitivity:
    """Solves for the duals of an SVM's `held` rows, which keep f(x_i) + give_i a_i = y_i."""
    by_weights, by_intercept = functions[:-1], functions[-1]
    rows, bends = x[held], np.zeros((len(x), functions.shape[1]))
    if held.any():
        free = objective.intercept_ridge == 0
        offset = 0.0 if free else 1 / objective.intercept_ridge
        gram = rows @ rows.T + offset + give * np.eye(len(rows))
        sides = rows @ by_weights + offset * by_intercept
        bends[held] = solve_on_margin(gram, sides, by_intercept if free else None)[0]
    turns = by_weights - rows.T @ bends[held]
    return Sensitivity(-duals[:, None], turns[None], bends[:, None], weights[:, :-1])
