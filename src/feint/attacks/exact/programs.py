"""Mixed-integer linear programs, built a few rows at a time and solved by HiGHS."""

import math
from typing import Any, NamedTuple

import highspy
import numpy as np
from scipy import sparse

# The programs are many and small. Heuristics, restarts and stored cuts cost more than they save.
_OPTIONS: dict[str, Any] = {
    "output_flag": False,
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
        floor, ceiling = map(np.concatenate, zip(*self._sides, strict=True))
        solver = highspy.Highs()
        for name, value in (_OPTIONS | {"mip_max_nodes": nodes, "mip_rel_gap": gap}).items():
            solver.setOptionValue(name, value)
        solver.passModel(
            *(self.size, self._height, matrix.nnz, int(highspy.MatrixFormat.kColwise)),
            *(int(highspy.ObjSense.kMinimize), 0.0, objective),
            *(bounds.astype(float) for bounds in (low, high, floor, ceiling)),
            *(matrix.indptr, matrix.indices, matrix.data, whole.astype(np.int32)),
        )
        solver.run()
        status, info = solver.getModelStatus(), solver.getInfo()
        if status == highspy.HighsModelStatus.kInfeasible:
            return Solution(None, math.inf, max(0, info.mip_node_count))
        solved = status == highspy.HighsModelStatus.kOptimal
        stopped = status == highspy.HighsModelStatus.kSolutionLimit
        bound = info.mip_dual_bound if whole.any() else info.objective_function_value
        feasible = info.primal_solution_status == highspy.kSolutionStatusFeasible
        return Solution(
            np.array(solver.getSolution().col_value) if feasible else None,
            bound if (solved or stopped) and math.isfinite(bound) else -math.inf,
            max(0, info.mip_node_count),
        )
