"""Mixed-integer linear programs, built a few rows at a time and solved by HiGHS."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize, sparse


class Solution(NamedTuple):
    """`values` is `None` if none were found. `bound` is infinite if there are none."""

    values: np.ndarray | None
    bound: float
    nodes: int


class Program:
    """Minimises a sum of costs."""

    def __init__(self) -> None:
        self.size = self._height = 0
        self._columns: list[list[np.ndarray]] = []
        self._entries: list[list[np.ndarray]] = []
        self._sides: list[list[np.ndarray]] = []

    def variables(self, count: int, low: Any = 0, high: Any = 1, whole: Any = False) -> np.ndarray:
        self._columns.append([np.broadcast_to(part, count) for part in (low, high, whole)])
        self.size += count
        return np.arange(self.size - count, self.size)

    def constrain(
        self, count: int, *terms: tuple[Any, Any, Any], low: Any = -math.inf, high: Any = math.inf
    ) -> None:
        """Adds `count` rows. Each term gives rows, variables and factors, which broadcast."""
        for row, variable, factor in terms:
            parts = np.broadcast_arrays(np.add(row, self._height), variable, factor)
            self._entries.append([part.reshape(-1) for part in parts])
        self._sides.append([np.broadcast_to(side, count) for side in (low, high)])
        self._height += count

    def solve(self, variables: Any, costs: Any, nodes: int, gap: float = 1e-6) -> Solution:
        low, high, whole = map(np.concatenate, zip(*self._columns, strict=True))
        row, column, factor = map(np.concatenate, zip(*self._entries, strict=True))
        places = (row.astype(np.int32), column.astype(np.int32))
        matrix = sparse.csc_array((factor.astype(float), places), (self._height, self.size))
        objective = np.zeros(self.size)
        np.add.at(objective, variables, costs)
        result = optimize.milp(
            objective,
            integrality=whole,
            bounds=(low, high),
            constraints=(matrix, *map(np.concatenate, zip(*self._sides, strict=True))),
            options={"node_limit": nodes, "mip_rel_gap": gap},
        )
        if result.status == 2 and "infeasible" in result.message:
            return Solution(None, math.inf, 0)
        bound = result.fun if result.status == 0 and not whole.any() else result.mip_dual_bound
        known = bound is not None and math.isfinite(bound)
        return Solution(result.x, bound if known else -math.inf, result.mip_node_count or 0)
