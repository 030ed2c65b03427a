"""SVMs that retrain quickly after a few rows have moved, and differentiate through training.

Both kinds work on one matrix z: the training rows, whose last few are the poison, and then the
validation rows. They train on the rows near the margin, and check that the rest lie beyond it.
"""

from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.svm import SVC

from feint.poison.implicit import TrainingObjective, differentiate, solve_on_margin, weights_of

KERNELS = ("linear", "rbf", "poly")
_NEAR = 1.1
_TOLERANCE = 1e-6
_BOLD_ROUNDS, _LEAST_SOLVES = 3, 40


@dataclass(frozen=True)
class Kernel:
    name: str
    gamma: float
    degree: int
    coef0: float

    @classmethod
    def of(cls, svc: Any, x: np.ndarray) -> "Kernel":
        """The kernel that an SVC uses when it is trained on x."""
        gamma = svc.gamma
        if gamma == "auto":
            gamma = 1 / x.shape[1]
        elif gamma == "scale":
            gamma = 1 / (x.shape[1] * x.var() or 1.0)
        return cls(svc.kernel, gamma, svc.degree, svc.coef0)

    def __call__(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        products = left @ right.T
        if self.name == "linear":
            return products
        if self.name == "poly":
            return (self.gamma * products + self.coef0) ** self.degree
        products -= np.einsum("ij,ij->i", left, left)[:, None] / 2
        products -= np.einsum("ij,ij->i", right, right) / 2
        products *= 2 * self.gamma
        return np.exp(products, out=products)

    def gradient(self, left: np.ndarray, right: np.ndarray, mix: np.ndarray) -> np.ndarray:
        """The gradient of sum_j mix_j K(x, right_j) at each row x of `left`."""
        if self.name == "linear":
            return np.broadcast_to(mix @ right, left.shape)
        right, mix = right[mix != 0], mix[mix != 0]
        if self.name == "poly":
            inner = (self.gamma * left @ right.T + self.coef0) ** max(self.degree - 1, 0)
            return self.degree * self.gamma * (inner * mix) @ right
        weighted = self(left, right) * mix
        return 2 * self.gamma * (weighted @ right - weighted.sum(1, keepdims=True) * left)


class DualSVM:
    """An SVC in its dual form, f(x) = sum_i a_i K(x_i, x) + b with a_i = y_i alpha_i."""

    def __init__(self, clean: Any, clean_z: np.ndarray, points: int) -> None:
        self._svc, self._poison = clean, len(clean_z) + np.arange(points)
        self._rows = np.concatenate([self._poison, clean.support_])
        self._clean_duals = np.concatenate([np.zeros(points), clean.dual_coef_[0]])
        self._tolerance = min(clean.tol, 1e-3)

    def begin(self, signs: np.ndarray, costs: np.ndarray) -> None:
        """Takes the training rows' labels and costs, and forgets earlier poison."""
        self._signs, self._costs = signs, costs
        self._duals = np.pad(self._clean_duals, (0, len(self._rows) - len(self._clean_duals)))

    def train(self, z: np.ndarray, *, afresh: bool) -> np.ndarray:
        """The scores of all rows. Unless `afresh`, only the poison has moved, and gamma stays."""
        self._z, size = z, len(self._signs)
        if afresh:
            self._kernel = Kernel.of(self._svc, z[:size])
            self._gram = self._kernel(z[self._rows], z)
        else:
            moved = self._gram[: len(self._poison)] = self._kernel(z[self._poison], z)
            self._gram[:, self._poison] = moved[:, self._rows].T
        while True:
            scores = self._pivot()
            self._scores = self._from_scratch() if scores is None else scores
            near = _left_out(self._signs * self._scores[:size], self._rows)
            if not len(near):
                return self._scores
            self._rows = np.append(self._rows, near)
            self._duals = np.pad(self._duals, (0, len(near)))
            self._gram = np.vstack([self._gram, self._kernel(z[near], z)])

    def gradient(self, cotangent: np.ndarray, rows: Any) -> np.ndarray:
        """The gradient of sum_k cotangent_k f(z_k) by z[rows], as the SVM retrains.

        The margin vectors S keep f = y, and sum a stays 0 (Biggio, Nelson and Laskov, 2012):

            K_SS da + db = -dK_S. a,    sum da = 0.

        Solving the transposed system once, for beta, serves every row and feature: the change
        is r' dK a, where r is `cotangent` less beta on S. The poison may itself be in S.
        """
        duals, signs = self._duals, self._signs[self._rows]
        low, high = self._bounds()
        held = np.flatnonzero((duals > low) & (duals < high))
        left, right = cotangent.copy(), np.zeros(len(cotangent))
        right[self._rows] = duals
        if len(held):
            gram = self._gram[held]
            beta, _ = solve_on_margin(gram[:, self._rows[held]], gram @ cotangent, cotangent.sum())
            left[self._rows[held]] -= beta
        else:  # libsvm puts b midway between the two rows that confine it.
            slack = signs - self._scores[self._rows]
            left[self._rows[np.where(duals < high, slack, -np.inf).argmax()]] -= cotangent.sum() / 2
            left[self._rows[np.where(duals > low, slack, np.inf).argmin()]] -= cotangent.sum() / 2
        gradient, at = np.zeros_like(self._z[rows]), self._z[rows]
        for outer, inner in ((left[rows], right), (right[rows], left)):
            if len(wanted := np.flatnonzero(outer)):
                by_row = self._kernel.gradient(at[wanted], self._z, inner)
                gradient[wanted] += outer[wanted, None] * by_row
        return gradient

    def _bounds(self) -> tuple[np.ndarray, np.ndarray]:
        limits = (self._signs * self._costs)[self._rows]
        return np.minimum(limits, 0), np.maximum(limits, 0)

    def _pivot(self) -> np.ndarray | None:
        """Moves the last duals to the optimum by an active-set method, or gives up.

        Each round frees the duals whose rows are on the wrong side of the margin, and solves for
        the free ones, pinning those that meet a bound. The first rounds pin many at once, which
        is quick but can cycle. Later ones stop at the first bound in their way, which cannot.
        """
        rows, signs, (low, high) = self._rows, self._signs[self._rows], self._bounds()
        duals = self._duals.clip(low, high)
        scores, free = duals @ self._gram, (duals > low) & (duals < high)
        # Beyond this many, libsvm would be quicker.
        solves = min(_LEAST_SOLVES + 20 * len(rows) ** 2 // (10**4 + free.sum() ** 3 // 30), 1000)
        for round_ in count():
            first = held = np.flatnonzero(free)
            before, block = duals[held], self._gram[held]
            gram, slack = block[:, rows[held]], signs[held] - scores[rows[held]]
            while True:
                if not len(held) or (solves := solves - 1) < 0:
                    return None
                now = duals[held]
                move, intercept = solve_on_margin(gram, slack, -duals.sum())
                ends = np.where(move > 0, high[held], low[held])
                reach = np.divide(ends - now, move, out=np.ones(len(held)), where=move != 0)
                if reach.min() >= 1:
                    duals[held] += move
                    break
                bold = round_ < _BOLD_ROUNDS and np.abs(move).max() < 2 * np.abs(duals).max()
                share = 1.0 if bold else reach.min()
                stays = reach > share
                duals[held] = np.where(stays, now + share * move, ends)
                slack = (slack - gram @ (duals[held] - now))[stays]
                held, gram = held[stays], gram[stays][:, stays]
            scores += (duals[first] - before) @ block
            error = signs - scores[rows] - intercept
            wrong = np.where(error > 0, duals < high, duals > low) & (abs(error) > _TOLERANCE)
            free = (duals > low + 1e-12) & (duals < high - 1e-12)
            if not wrong.any():
                break
            free |= wrong
        self._duals = duals
        return scores + intercept if free.any() else None

    def _from_scratch(self) -> np.ndarray:
        rows, svc = self._rows, self._svc
        solver = SVC(kernel="precomputed", tol=self._tolerance, max_iter=svc.max_iter)
        solver.fit(self._gram[:, rows], self._signs[rows], self._costs[rows])
        self._duals = np.zeros(len(rows))
        # libsvm leaves out rows that cost nothing before it numbers them.
        self._duals[np.flatnonzero(self._costs[rows])[solver.support_]] = solver.dual_coef_[0]
        return self._duals @ self._gram + solver.intercept_[0]


class PrimalSVM:
    """A LinearSVC, which liblinear retrains."""

    def __init__(self, clean: Any, clean_z: np.ndarray, points: int) -> None:
        self._model, self._objective = clone(clean), TrainingObjective.of(clean)
        self._clean_scores = clean_z @ clean.coef_[0] + clean.intercept_
        self._poison = len(clean_z) + np.arange(points)

    def begin(self, signs: np.ndarray, costs: np.ndarray) -> None:
        self._signs, self._costs = signs, costs
        weights = {sign: costs[signs == sign][0] for sign in (-1, 1)}
        self._model.set_params(C=1.0, class_weight=weights)
        near = signs[: self._poison[0]] * self._clean_scores < _NEAR
        near[[signs.argmin(), signs.argmax()]] = True
        self._rows = np.append(np.flatnonzero(near), self._poison)

    def train(self, z: np.ndarray, *, afresh: bool) -> np.ndarray:
        self._z = z
        while True:
            (weights,) = weights_of(self._model.fit(z[self._rows], self._signs[self._rows]))
            scores = z @ weights[:-1] + weights[-1]
            near = _left_out(self._signs * scores[: len(self._signs)], self._rows)
            if not len(near):
                return scores
            self._rows = np.append(self._rows, near)

    def gradient(self, cotangent: np.ndarray, rows: Any) -> np.ndarray:
        z, used = self._z, self._rows
        function = np.append(cotangent @ z, cotangent.sum())[None, :, None]
        sensitivity = differentiate(
            self._objective, self._model, z[used], self._signs[used], self._costs[used], function
        )
        gradient = cotangent[rows, None] * sensitivity.weights
        place = np.full(len(z), -1)
        place[used] = np.arange(len(used))
        trained = place[rows] >= 0
        gradient[trained] += sensitivity.gradient(np.ones(1), place[rows][trained])
        return gradient


def _left_out(margins: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The other rows near the margin, if any of them is inside it."""
    margins[rows] = np.inf
    return np.flatnonzero(margins < _NEAR) if margins.min() < 1 - _TOLERANCE else rows[:0]
