"""Some samples before a forest: what each cell costs them, and their best examples so far."""

import math

import numpy as np
import torch
from torch import Tensor

from feint.certify.base import FARTHEST, block_of, submit
from feint.certify.trees.paths import Paths
from feint.models.estimators.splits import MISSING
from feint.search.search import Search
from feint.threats.tabular.block import TableBlock

IMPOSSIBLE = MISSING - 1
_TRIED_STARTS, _DRAWN_STARTS = 20, 200


class Samples:
    """A cost is a size to the power p, so that costs add up. Under Linf it is the size itself.

    Attributes:
        costs: Per sample and cell. Two more columns serve `IMPOSSIBLE` and `MISSING`.
        origin: The samples as points.
        budget: The greatest cost that is still of use to each sample.
        refused: The rows and examples that the judge did not accept. Proofs rest on that.
        ruled_out: Per sample and rival class, no example by that rival costs this much or less.
    """

    def __init__(self, search: Search, paths: Paths, rows: Tensor) -> None:
        self.search, self.paths, self.forest, self.rows = search, paths, paths.forest, rows
        block, forest, p = block_of(search), paths.forest, search.region.ball.p
        self.adds_up, self.fixed = p < math.inf, block.eps is not None
        self._power = p if 0 < p < math.inf else 1
        self._values = block.exact(block.inputs[rows]).numpy()
        self.origin = forest.cells(self._values)
        self.label = search.goal.label[rows].numpy()
        self.target = None if search.goal.target is None else search.goal.target[rows].numpy()

        numbers = forest.first[len(forest.numbers)]
        column = forest.cell_columns
        own = self._values[:, column]
        value = own.clip(forest.least[:numbers], forest.most[:numbers])
        inside = value >= block.low[rows].numpy()[:, column]
        inside &= value <= block.high[rows].numpy()[:, column]
        if isinstance(block, TableBlock):
            sizes = np.abs(value - own) * block.cost.numpy()[column] / block.scale.numpy()[column]
            options = [block.option_costs(choice)[rows].numpy() for choice in forest.choices]
        else:
            sizes, options = np.abs(value - own) / block.levels, []
        sizes = np.where(value != own, sizes.clip(math.ulp(0)), sizes)
        ends = np.tile([math.inf, 0], (len(rows), 1))
        sizes = np.hstack([np.where(inside, sizes, math.inf), *options, ends])
        self._sees_all = ~(np.isfinite(sizes) & (sizes > FARTHEST)).any(1) | (not p)
        with np.errstate(over="ignore"):
            self.costs = sizes**self._power if p else np.where(np.isinf(sizes), sizes, sizes > 0)

        self._nearest_option = np.full((len(rows), len(paths.option_sets) + 1), IMPOSSIBLE)
        for at, attribute in enumerate(paths.set_attribute):
            if len(cells := forest.first[attribute] + np.flatnonzero(paths.option_sets[at])):
                self._nearest_option[:, at] = cells[self.costs[:, cells].argmin(1)]
        self._has_missing = bool((self.origin == MISSING).any())
        radius = min(block.radius, FARTHEST) * (1 + 1e-12 * self.adds_up)
        self.budget = np.full(len(rows), radius**self._power)
        wanted = self._would_do(np.arange(len(rows))[:, None], np.arange(len(forest.base)))
        self.ruled_out = np.where(wanted, -1.0, math.inf)
        self.refused: list[tuple[Tensor, Tensor]] = []

    def __len__(self) -> int:
        return len(self.rows)

    def open_rivals(self) -> np.ndarray:
        """Whether each rival of each sample could still give a better example."""
        still = self.search.judge.open[self.rows].numpy()
        return still[:, None] & (self.ruled_out < self.budget[:, None])

    def is_open(self, sample: int, rival: int) -> bool:
        still = self.search.judge.open[self.rows[sample]]
        return bool(self.ruled_out[sample, rival] < self.budget[sample] and still)

    def rule_out(self, sample: np.ndarray | int, rival: np.ndarray | int, cost: float) -> None:
        """A proof looks no further than the budget, and so says nothing of what lies beyond."""
        cost = np.minimum(cost, self.budget[sample])
        self.ruled_out[sample, rival] = np.maximum(self.ruled_out[sample, rival], cost)

    def pairs(self, sample: int, rival: int) -> list[tuple[int, int]]:
        """The rival, with each class that it must overtake."""
        if self.target is None:
            return [(int(self.label[sample]), rival)]
        return [(own, rival) for own in range(len(self.forest.base)) if own != rival]

    def cost(self, samples: np.ndarray, points: np.ndarray) -> np.ndarray:
        costs = self.costs[samples[:, None], points]
        return costs.sum(1) if self.adds_up else costs.max(1)

    def starting_points(
        self, samples: np.ndarray, rival: np.ndarray, random: np.random.Generator
    ) -> np.ndarray:
        """A near point that the rival wins, as far as each sample can afford it."""
        block, own = block_of(self.search), self.origin[samples]
        points = self.forest.cells(block.exact(block.inputs).numpy())
        # Random points stand in for a class that the block lacks.
        first = self.forest.first
        drawn = random.integers(first[:-1], first[1:], (_DRAWN_STARTS, len(first) - 1))
        labels = self.forest.scores(self.forest.leaves(drawn)).argmax(1)
        known = self.search.judge.clean_prediction.numpy()
        new = ~np.isin(labels, known)
        points, winners = np.vstack([points, drawn[new]]), np.append(known, labels[new])
        order = winners.argsort(kind="stable")
        first, last = (np.searchsorted(winners[order], rival, side) for side in ("left", "right"))
        best, least = own, np.full(len(samples), math.inf)
        for _ in range(_TRIED_STARTS):
            start = points[order[random.integers(first, np.maximum(last, first + 1)) % len(order)]]
            costs = np.where(start == MISSING, math.inf, self.costs[samples[:, None], start])
            affordable = costs <= self.budget[samples, None]
            far = np.minimum(costs, self.budget[samples, None]).sum(1)
            better = (far < least) & (first < last)
            best = np.where(better[:, None], np.where(affordable, start, own), best)
            least = np.where(better, far, least)
        return best

    def below(self, cost: np.ndarray) -> np.ndarray:
        """The greatest cost that counts as less."""
        if not self.search.region.ball.p:
            return cost - 1
        return np.minimum(cost * (1 - 1e-5 * self.adds_up - 1e-15), np.nextafter(cost, 0))

    def meets_goal(
        self, samples: np.ndarray, scores: np.ndarray, might: bool = False
    ) -> np.ndarray:
        """Whether scores meet the goal however they are rounded, or `might` if rounded kindly."""
        if self.forest.value.ndim == 1:
            own = (self.label if self.target is None else self.target)[samples]
            slack = self.forest.slack * (1 if (self.target is None) != might else -1)
            scores = scores + slack * (np.arange(scores.shape[1]) == own[:, None])
        return self._would_do(samples, scores.argmax(1))

    def _would_do(self, samples: np.ndarray, winner: np.ndarray) -> np.ndarray:
        if self.target is None:
            return winner != self.label[samples]
        return winner == self.target[samples]

    def examples(self, samples: np.ndarray, points: np.ndarray) -> Tensor:
        """The inputs in the points' cells that are nearest to the samples."""
        block = block_of(self.search)
        values = torch.from_numpy(self.forest.values(points, self._values[samples]))
        examples = values / block.levels if block.inputs.is_floating_point() else values
        inputs = block.inputs[self.rows[samples]]
        return examples.to(inputs.dtype).where(values != block.exact(inputs), inputs)

    def submit(self, samples: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Says for each point whether the judge accepts it."""
        examples = self.examples(samples, points)
        accepted = submit(self.search, self.rows[samples], examples).numpy()
        self.refused.append((self.rows[samples[~accepted]], examples[~accepted]))
        costs = self.cost(samples, points)[accepted]
        np.minimum.at(self.budget, samples[accepted], self.below(costs))
        return accepted

    def finish(self) -> None:
        """Hands the proofs to the judge."""
        cost = self.ruled_out.min(1)
        size = np.nextafter(cost.clip(0) ** (1 / self._power), np.where(cost < 0, 0, math.inf))
        size = np.where((size >= FARTHEST / 2) & self._sees_all, math.inf, size)
        self.search.judge.prove(self.rows, torch.from_numpy(size))

    def nearest_cell(self, samples: np.ndarray, nodes: np.ndarray) -> np.ndarray:
        """The cheapest cell of each node's attribute that leads to it."""
        paths = self.paths
        own = self.origin[samples, paths.attribute[nodes]]
        low, high = paths.low[nodes], paths.high[nodes]
        cell = np.where(low <= high, np.minimum(np.maximum(own, low), high), IMPOSSIBLE)
        if len(paths.option_sets):
            options = paths.options[nodes]
            cell = np.where(options >= 0, self._nearest_option[samples, options], cell)
        if self._has_missing:
            cell = np.where(own == MISSING, MISSING - ~paths.takes_missing[nodes], cell)
        return cell

    def edge_cost(self, samples: np.ndarray, nodes: np.ndarray) -> np.ndarray:
        return self.costs[samples, self.nearest_cell(samples, nodes)]

    def nearest_point(self, samples: np.ndarray, leaves: np.ndarray) -> np.ndarray:
        """The cheapest point that reaches all of a row of leaves, which must have one."""
        paths, first, numbers = self.paths, self.forest.first, len(self.forest.numbers)
        places, edges = paths.above(leaves.reshape(-1))
        at = (places // leaves.shape[1], paths.attribute[edges])
        low = np.tile(first[:-1], (len(samples), 1))
        high = np.tile(first[1:] - 1, (len(samples), 1))
        flat = np.ravel_multi_index(at, low.shape)
        np.maximum.at(low.reshape(-1), flat, paths.low[edges])
        np.minimum.at(high.reshape(-1), flat, paths.high[edges])
        own = self.origin[samples]
        points = np.where(own == MISSING, own, own.clip(low, high))
        for attribute in np.unique(at[1][at[1] >= numbers]):
            cells, here = np.arange(first[attribute], first[attribute + 1]), at[1] == attribute
            asked = np.zeros((len(samples), len(paths.option_sets)), np.float32)
            asked[at[0][here], paths.options[edges[here]]] = 1
            barred = asked @ ~paths.option_sets[:, : len(cells)] > 0
            costs = np.where(barred, math.inf, self.costs[samples][:, cells])
            points[:, attribute] = cells[costs.argmin(1)]
        return points
