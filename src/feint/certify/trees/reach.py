"""Finds the nodes that samples can reach within their budgets, and a quick bound from them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from feint.certify.trees.samples import Samples

_MOST_REACHED = 2**22


class Reached(NamedTuple):
    """The nodes within a budget, by sample. Only forks and leaves are listed.

    Attributes:
        above: The entry of the nearest fork above, or of the root; -1 for a root.
        is_fork: Whether the node's sibling could be reached too, as far as its attribute goes.
    """

    sample: np.ndarray
    node: np.ndarray
    cost: np.ndarray
    above: np.ndarray
    is_fork: np.ndarray

    def pick(self, entries: np.ndarray) -> "Reached":
        return Reached(*(part[entries] for part in self))


def reach(samples: Samples, chosen: np.ndarray, budget: np.ndarray) -> Reached:
    """Goes down all trees at once, as far as each sample's budget allows."""
    forest, paths = samples.forest, samples.paths
    sample, node = np.repeat(chosen, len(forest)), np.tile(forest.roots, len(chosen))
    limit = np.repeat(budget, len(forest))
    cost, entry, listed = np.zeros(len(node)), np.arange(len(node)), len(node)
    parts = [Reached(sample, node, cost, np.full(len(node), -1), np.zeros(len(node), bool))]
    while (inner := forest.left[node] >= 0).any():
        sample, node, cost, entry, limit = (
            np.tile(part[inner], 2) for part in (sample, node, cost, entry, limit)
        )
        half = len(node) // 2
        node = np.append(forest.left[node[:half]], forest.right[node[:half]])
        price = samples.edge_cost(sample, node)
        is_fork = np.roll(price <= limit, half)
        if samples.adds_up:
            again = np.flatnonzero(paths.previous[node] >= 0)
            price[again] -= samples.edge_cost(sample[again], paths.previous[node[again]])
        cost = cost + price if samples.adds_up else np.maximum(cost, price)
        kept = np.flatnonzero(cost <= limit)
        sample, node, cost, entry, limit, is_fork = (
            np.take(part, kept) for part in (sample, node, cost, entry, limit, is_fork)
        )
        new = np.flatnonzero(is_fork | (forest.left[node] < 0))
        parts.append(Reached(sample, node, cost, entry, is_fork).pick(new))
        entry[new] = listed + np.arange(len(new))
        listed += len(new)
    return Reached(*map(np.concatenate, zip(*parts, strict=True)))


def reach_in_groups(samples: Samples, chosen: np.ndarray) -> Iterator[tuple[np.ndarray, Reached]]:
    """The same for as many samples at a time as fit in memory, while there is time."""
    size = max(1, _MOST_REACHED // len(samples.forest.left))
    while len(chosen) and not samples.search.budget.late:
        some, chosen = chosen[:size], chosen[size:]
        reached = reach(samples, some, samples.budget[some])
        size = max(size, min(4 * size, _MOST_REACHED * size // (8 * len(reached.node))))
        yield some, reached


def reach_each(samples: Samples, chosen: np.ndarray) -> Iterator[tuple[int, Reached]]:
    for some, reached in reach_in_groups(samples, chosen):
        order = reached.sample.argsort(kind="stable")
        place = np.empty_like(order)
        place[order] = np.arange(len(order))
        parts = np.split(order, np.searchsorted(reached.sample[order], some[1:]))
        for sample, entries in zip(some.tolist(), parts, strict=True):
            own = reached.pick(entries)
            own.above[:] = np.where(own.above < 0, -1, place[own.above] - place[entries[0]])
            yield sample, own


def bound_by_leaves(samples: Samples, sample: int, reached: Reached, rival: int) -> None:
    """No example is cheaper than the cost at which each tree's best leaf would do."""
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
