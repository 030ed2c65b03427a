"""SVM kernels, their derivatives, and the linear system on the margin."""

from dataclasses import dataclass
from typing import Any

import numpy as np

KERNELS = ("linear", "rbf", "poly")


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

    def slope(self, left: np.ndarray, right: np.ndarray, mix: np.ndarray) -> np.ndarray:
        """The gradient of sum_j mix_j K(x, right_j) at each row x of `left`."""
        if self.name == "linear":
            return np.broadcast_to(mix @ right, left.shape)
        right, mix = right[mix != 0], mix[mix != 0]
        if self.name == "poly":
            inner = (self.gamma * left @ right.T + self.coef0) ** max(self.degree - 1, 0)
            return self.degree * self.gamma * (inner * mix) @ right
        pulls = self(left, right) * mix
        return 2 * self.gamma * (pulls @ right - pulls.sum(1, keepdims=True) * left)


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
