"""The quick bound: no example is cheaper than the cost at which each tree's best leaf would do."""

import numpy as np

from feint.certify.trees.reach import Reached
from feint.certify.trees.samples import Samples


def bound_by_leaves(samples: Samples, sample: int, reached: Reached, rival: int) -> None:
    paths, is_leaf = samples.paths, samples.forest.left[reached.node] < 0
    pairs = samples.pairs(sample, rival)
    is_leaf &= paths.concerning(pairs)[paths.tree[reached.node]]
    leaves, cost = reached.node[is_leaf], reached.cost[is_leaf]
    by_cost = cost.argsort()
    order = by_cost[paths.tree[leaves[by_cost]].argsort(kind="stable")]
    first = np.diff(paths.tree[leaves[order]], prepend=-1) != 0
    for pair in pairs:
        lead = paths.lead(leaves[order], *pair)
        # Each tree's least lead so far, by ranks that fall from one tree to the next.
        values, rank = np.unique(lead, return_inverse=True)
        drop = len(values) * first.cumsum()
        least = values[np.minimum.accumulate(rank - drop) + drop]
        falls = np.empty_like(least)
        falls[order] = np.where(first, 0, np.diff(least, prepend=0))
        total = least[first].sum() + falls[by_cost].cumsum()
        enough = np.flatnonzero(total <= paths.limit(leaves, *pair) + 1e-14 * np.abs(lead).sum())
        needed = cost[by_cost[enough[0]]] if len(enough) else np.inf
        samples.rule_out(sample, rival, needed * (1 - 1e-12) - 1e-300)
