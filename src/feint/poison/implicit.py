"""How a linear model's trained weights move with its training data (Mei and Zhu, 2015).

Training solves the KKT conditions G(w, D) = 0, so that the implicit gradient is

    dw/dD = -(dG/dw)^-1 dG/dD.

Weights are a matrix with a row per output, whose last column is the intercept.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, optimize, special
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.svm import SVC, LinearSVC
from sklearn.utils.class_weight import compute_sample_weight

from feint.errors import InputError

_ON_MARGIN = 5e-3


@dataclass(frozen=True)
class TrainingObjective:
    """sum_i cost_i loss_i + ridge/2 ||w||^2 + intercept_ridge/2 b^2.

    Attributes:
        loss: "squared", "logistic", "hinge" or "squared_hinge".
        intercept_ridge: 0 for a free intercept, and infinite where there is none.
    """

    loss: str
    ridge: float
    intercept_ridge: float

    @classmethod
    def of(cls, learner: Any) -> "TrainingObjective":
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


class Sensitivity(NamedTuple):
    """The derivative of p functions of the weights by the n rows of d features, in factors.

    With K outputs, function q has

        d/dx_i = -sum_k (residuals[i, k] adjoints[k, :, q] + row_adjoints[i, k, q] weights[k]),

    and in least squares d/dy_ik = row_adjoints[i, k, q]. A residual is the derivative of a row's
    loss by its score, and an adjoint solves the transposed KKT system for a function's gradient.
    """

    residuals: np.ndarray  # (n, K)
    adjoints: np.ndarray  # (K, d, p)
    row_adjoints: np.ndarray  # (n, K, p)
    weights: np.ndarray  # (K, d)

    def gradient(self, mix: np.ndarray, rows: Any = slice(None)) -> np.ndarray:
        """The gradient, by the features of `rows`, of the functions' sum weighted by `mix`."""
        across = self.residuals[rows] @ (self.adjoints @ mix)
        return -across - (self.row_adjoints[rows] @ mix) @ self.weights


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


def weights_of(model: Any) -> np.ndarray:
    coefficients = np.atleast_2d(model.coef_).astype(np.float64)
    return np.column_stack([coefficients, np.broadcast_to(model.intercept_, len(coefficients))])


def differentiate(
    objective: TrainingObjective,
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
        residuals = scores - y.reshape(scores.shape)
        curvature = np.eye(len(weights))[None]
    elif objective.loss == "logistic":
        binary = len(weights) == 1
        chances = special.expit(scores) if binary else special.softmax(scores, 1)
        residuals = chances - (y[:, None] == (model.classes_[1:] if binary else model.classes_))
        curvature = chances[:, :, None] * (np.eye(len(weights)) - chances[:, None])
    else:
        signs = np.where(y == model.classes_[1], 1.0, -1.0)
        if objective.loss == "hinge":
            duals = hinge_duals(objective, model, x, signs, costs)
            held = (duals != 0) & (np.abs(duals) < costs * (1 - 1e-9))
            return _through_rows(objective, weights, x, duals, held, 0.0, functions[0])
        residuals = -2 * signs[:, None] * (1 - signs[:, None] * scores).clip(min=0)
        held = residuals[:, 0] != 0
        if held.sum() < x.shape[1]:
            duals, give = -costs * residuals[:, 0], 0.5 / costs[held]
            return _through_rows(objective, weights, x, duals, held, give, functions[0])
        curvature = 2.0 * held[:, None, None]
    residuals, curvature = costs[:, None] * residuals, costs[:, None, None] * curvature
    return _through_weights(objective, weights, x, residuals, curvature, functions)


def hinge_duals(
    objective: TrainingObjective, model: Any, x: np.ndarray, signs: np.ndarray, costs: np.ndarray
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
        limits = (signs * costs)[near]
        duals[near] = limits * optimize.lsq_linear(rows.T * limits, missing, (0, 1), "bvls").x
    return duals


def solve_on_margin(gram: np.ndarray, sides: np.ndarray, total: Any) -> tuple[np.ndarray, Any]:
    """The a and b with gram a + b = sides and sum a = total. A total of `None` sets b to 0.

    Repeated rows, or more rows than features, make the Gram matrix singular. A faint ridge then
    gives the least-squares answer, at a tenth of the cost of a factorisation that reveals rank.
    """
    size = len(gram)
    system = np.ones((size + 1, size + 1))
    system[:size, :size], system[size, size] = gram, 0
    system.flat[: -1 : size + 2] += 1e-12 * (gram.trace() or 1.0)
    if total is None:
        return np.linalg.solve(system[:size, :size], sides), 0.0
    solution = np.linalg.solve(system, np.concatenate([sides, [total]]))
    return solution[:size], solution[size]


def _through_weights(
    objective: TrainingObjective,
    weights: np.ndarray,
    x: np.ndarray,
    residuals: np.ndarray,
    curvature: np.ndarray,
    functions: np.ndarray,
) -> Sensitivity:
    """Solves with the objective's Hessian, for smooth losses."""
    outputs, width = weights.shape
    has_intercept = np.isfinite(objective.intercept_ridge)
    # A free intercept absorbs a shift. Centring conditions the Hessian, and where that is
    # singular, picks the least weights as scikit-learn does.
    centre = x.mean(0) if objective.intercept_ridge == 0 else np.zeros(width - 1)
    rows = np.column_stack([x - centre, np.full(len(x), float(has_intercept))])
    functions = functions - np.append(centre, 0)[:, None] * functions[:, -1:]
    intercept_ridge = objective.intercept_ridge if has_intercept else 1.0
    ridges = np.append(np.full(width - 1, objective.ridge), intercept_ridge)
    hessian = np.block(
        [[rows.T * curvature[:, k, j] @ rows for j in range(outputs)] for k in range(outputs)]
    ) + np.diag(np.tile(ridges, outputs))
    sides = functions.reshape(weights.size, -1)
    if objective.ridge and outputs == 1:
        moves = np.linalg.solve(hessian, sides)
    else:
        moves = linalg.pinvh(hessian) @ sides
    moves = moves.reshape(functions.shape)
    row_adjoints = curvature @ (rows @ moves).transpose(1, 0, 2)
    return Sensitivity(residuals, moves[:, :-1], row_adjoints, weights[:, :-1])


def _through_rows(
    objective: TrainingObjective,
    weights: np.ndarray,
    x: np.ndarray,
    duals: np.ndarray,
    held: np.ndarray,
    give: Any,
    functions: np.ndarray,
) -> Sensitivity:
    """Solves for the duals of an SVM's `held` rows, which keep f(x_i) + give_i a_i = y_i."""
    by_weights, by_intercept = functions[:-1], functions[-1]
    rows, row_adjoints = x[held], np.zeros((len(x), functions.shape[1]))
    if held.any():
        free = objective.intercept_ridge == 0
        offset = 0.0 if free else 1 / objective.intercept_ridge
        gram = rows @ rows.T + offset + give * np.eye(len(rows))
        sides = rows @ by_weights + offset * by_intercept
        row_adjoints[held] = solve_on_margin(gram, sides, by_intercept if free else None)[0]
    adjoints = by_weights - rows.T @ row_adjoints[held]
    return Sensitivity(-duals[:, None], adjoints[None], row_adjoints[:, None], weights[:, :-1])
