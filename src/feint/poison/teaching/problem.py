"""A teaching problem: a learner, its training set, and the weights that it should reach."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from feint.poison.implicit import (
    Sensitivity,
    TrainingObjective,
    differentiate,
    row_costs,
    weights_of,
)
from feint.poison.retrain.estimators import Retrainer


@dataclass(frozen=True)
class Attempt:
    """A changed training set, and the learner trained on it.

    Attributes:
        miss: The weights less the target, where there is one.
        change: The Euclidean size of the change to the training set.
    """

    x: np.ndarray
    y: np.ndarray
    model: Any
    miss: np.ndarray
    change: float

    @property
    def distance(self) -> float:
        return float(np.linalg.norm(self.miss))

    def objective(self, tradeoff: float) -> float:
        return self.distance + tradeoff * self.change


class TeachingProblem:
    """Retrains the learner on changed sets, and differentiates its weights.

    Args:
        target: The weights to reach, with the intercept last, and NaN where any will do.
        change: "features", "responses" or "both".
        scaled: Whether x comes out of a StandardScaler. Each column then keeps its mean and
            deviation, so that the scaler, and with it the meaning of the weights, stays the same.
    """

    def __init__(
        self,
        learner: Any,
        x: np.ndarray,
        y: np.ndarray,
        target: np.ndarray,
        change: str,
        scaled: bool,
        seed: int,
    ) -> None:
        self.objective, self.costs = TrainingObjective.of(learner), row_costs(learner, y)
        self.x, self.y, self.target, self._scaled = x, y, target, scaled
        self._features, self._responses = change != "responses", change != "features"
        self.retrainer, self.gradients = Retrainer(learner, seed), 0

    def attempt(self, x: np.ndarray, y: np.ndarray) -> Attempt:
        if self._scaled and self._features:
            x = self.x.mean(0) + _unit_columns(x) * self.x.std(0) * np.sqrt(len(x))
        at = self.judge(x, y, self.retrainer(x.copy(), y.copy()))
        # A set on which libsvm does not finish is of no use.
        unfinished = getattr(at.model, "fit_status_", 0)
        return replace(at, miss=np.full_like(at.miss, np.inf)) if unfinished else at

    def judge(self, x: np.ndarray, y: np.ndarray, model: Any) -> Attempt:
        miss = (weights_of(model) - self.target)[~np.isnan(self.target)]
        change = np.linalg.norm(y - self.y) if self._responses else 0.0
        return Attempt(x, y, model, miss, float(np.hypot(change, np.linalg.norm(x - self.x))))

    def jacobian(self, at: Attempt, stiffness: float = 0.0) -> "Jacobian":
        """The derivative, as it would be with `stiffness` added to the learner's ridge."""
        self.gradients += 1
        wanted = ~np.isnan(self.target).ravel()
        functions = np.eye(len(wanted))[:, wanted].reshape(*self.target.shape, -1)
        objective = replace(self.objective, ridge=self.objective.ridge + stiffness)
        sensitivity = differentiate(objective, at.model, at.x, at.y, self.costs, functions)
        kept = []
        if self._scaled:
            varies = np.ptp(self.x, axis=0) > 0
            sensitivity.adjoints[:, ~varies] = sensitivity.weights[:, ~varies] = 0
            kept = [np.full(at.x.shape, len(at.x) ** -0.5), _unit_columns(at.x)]
        return Jacobian(sensitivity, self._features, self._responses, kept)


@dataclass(frozen=True)
class Jacobian:
    """J, the derivative of the p wanted weights by the data that may change. It is never formed.

    Attributes:
        kept: Orthonormal directions, one per column in each array, in which x may not move.
    """

    factors: Sensitivity
    features: bool
    responses: bool
    kept: list[np.ndarray]

    def transposed(self, mix: np.ndarray) -> tuple[Any, Any]:
        """J' mix, as a change to x and one to y."""
        return (
            self._allowed(self.factors.gradient(mix)) if self.features else 0.0,
            self.factors.row_adjoints @ mix if self.responses else 0.0,
        )

    def times(self, change_x: np.ndarray, change_y: Any) -> np.ndarray:
        """The weights' move under a small change to x and y."""
        factors, change_x = self.factors, self._allowed(change_x)
        by_scores = np.tensordot(change_y - change_x @ factors.weights.T, factors.row_adjoints)
        return by_scores - np.tensordot(factors.residuals.T @ change_x, factors.adjoints)

    def gram(self) -> np.ndarray:
        """J J', shaped (p, p)."""
        residuals, adjoints, row_adjoints, weights = self.factors
        both, metric = ((0, 1), (0, 1)), np.eye(len(weights))
        if not self.features:
            return np.tensordot(row_adjoints, row_adjoints, both)
        metric = weights @ weights.T + (metric if self.responses else 0)
        gram = np.tensordot(metric @ row_adjoints, row_adjoints, both)
        gram += np.tensordot(np.tensordot(residuals.T @ residuals, adjoints, 1), adjoints, both)
        cross = np.tensordot(weights @ adjoints, np.tensordot(residuals.T, row_adjoints, 1), both)
        gram += cross + cross.T
        for direction in self.kept:
            along = np.einsum("fk,kfp->fp", direction.T @ residuals, adjoints)
            along += np.einsum("kf,fkp->fp", weights, np.tensordot(direction.T, row_adjoints, 1))
            gram -= along.T @ along
        return gram

    def _allowed(self, change: np.ndarray) -> np.ndarray:
        for direction in self.kept:
            change = change - direction * np.einsum("ij,ij->j", direction, change)
        return change


def _unit_columns(x: np.ndarray) -> np.ndarray:
    """Each column centred and of length 1, or 0 if it is constant."""
    centred = np.where(np.ptp(x, axis=0) > 0, x - x.mean(0), 0)
    return centred / np.linalg.norm(centred, axis=0).clip(min=1e-300)
