"""Mixed-integer linear programs, built a few rows at a time and solved by HiGHS."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from feint.search.budget import Budget

Ends = tuple[np.ndarray, np.ndarray]

# The programs are many and small. Heuristics, restarts and stored cuts cost more than they save.
_OPTIONS: dict[str, Any] = {
    "output_flag": False,
    "dual_feasibility_tolerance": 1e-9,
    "mip_allow_restart": False,
    "mip_detect_symmetry": False,
    "mip_heuristic_effort": 0.0,
    "mip_pscost_minreliable": 0,
    "mip_pool_soft_limit": 1,
    "mip_allow_cut_separation_at_nodes": False,
} | {
    f"mip_heuristic_run_{name}": False
    for name in ("feasibility_jump", "rins", "rens", "root_reduced_cost")
}
# HiGHS silently drops factors under 1e-9, and its tolerances are absolute. So its bounds, and its
# word that there is no solution, count only for a program whose numbers are all in this range.
_LEAST_FACTOR, WIDEST = 1e-8, 1e6


class Solution(NamedTuple):
    """`values` is `None` if none were found.

    `bound` is infinite if there are none, and minus infinity if nothing is known.
    """

    values: np.ndarray | None
    bound: float
    nodes: int


class Program:
    """Minimises a sum of costs."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.size = self._height = 0
        self._columns: list[list[np.ndarray]] = []
        self._entries: list[list[np.ndarray]] = []
        self._sides: list[list[np.ndarray]] = []

    def variables(
        self, count: int, low: Any = 0, high: Any = 1, integer: Any = False
    ) -> np.ndarray:
        self._columns.append([np.broadcast_to(part, count) for part in (low, high, integer)])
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
        import highspy  # Every evaluation imports this module, and few need the solver.

        low, high, integer = map(np.concatenate, zip(*self._columns, strict=True))
        row, column, factor = map(np.concatenate, zip(*self._entries, strict=True))
        places = (row.astype(np.int32), column.astype(np.int32))
        matrix = sparse.csc_array((factor.astype(float), places), (self._height, self.size))
        objective = np.zeros(self.size)
        np.add.at(objective, variables, costs)
        floor, ceiling = map(np.concatenate, zip(*self._sides, strict=True))
        numbers = np.concatenate([matrix.data, objective, low, high])
        if self._budget.late or not np.isfinite(numbers).all() or np.isnan([floor, ceiling]).any():
            return Solution(None, -math.inf, 0)
        floor, ceiling = _drop_small_factors(matrix, (low, high), (floor, ceiling))
        sides = np.append(floor, ceiling)
        trusted = np.abs(np.append(numbers, sides[np.isfinite(sides)])).max() <= WIDEST
        solver = highspy.Highs()
        limits = {"mip_max_nodes": nodes, "mip_rel_gap": gap}
        limits["time_limit"] = max(1e-3, self._budget.seconds_left)
        for name, value in (_OPTIONS | limits).items():
            solver.setOptionValue(name, value)
        solver.passModel(
            *(self.size, self._height, matrix.nnz, int(highspy.MatrixFormat.kColwise)),
            *(int(highspy.ObjSense.kMinimize), 0.0, objective),
            *(bounds.astype(float) for bounds in (low, high, floor, ceiling)),
            *(matrix.indptr, matrix.indices, matrix.data, integer.astype(np.int32)),
        )
        solver.run()
        status, info = solver.getModelStatus(), solver.getInfo()
        if status == highspy.HighsModelStatus.kInfeasible:
            return Solution(None, math.inf if trusted else -math.inf, max(0, info.mip_node_count))
        solved = status == highspy.HighsModelStatus.kOptimal
        stopped = status == highspy.HighsModelStatus.kSolutionLimit
        trusted &= not self._budget.late and (solved or stopped)
        bound = info.mip_dual_bound if integer.any() else info.objective_function_value
        feasible = info.primal_solution_status == highspy.kSolutionStatusFeasible
        return Solution(
            np.array(solver.getSolution().col_value) if feasible else None,
            bound if trusted and math.isfinite(bound) else -math.inf,
            max(0, info.mip_node_count),
        )


def _drop_small_factors(matrix: Any, ranges: Ends, sides: Ends) -> Ends:
    """Takes them out of the matrix, and gives sides that are wider by all that they could add."""
    small = np.flatnonzero(np.abs(matrix.data) < _LEAST_FACTOR)
    row, column = matrix.indices[small], np.searchsorted(matrix.indptr, small, "right") - 1
    terms = np.stack([matrix.data[small] * end[column] for end in ranges])
    least, most = (np.bincount(row, part, matrix.shape[0]) for part in np.sort(terms, 0))
    matrix.data[small] = 0
    matrix.eliminate_zeros()
    return sides[0] - most, sides[1] - least
