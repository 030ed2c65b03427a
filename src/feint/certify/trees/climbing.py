"""Local search on a forest, from the exact effect of every change of one attribute.

A climb adds the changes that gain most for their cost until it meets the goal, takes back those
that it can spare, then gives one up for a while and goes on.
"""

from typing import NamedTuple

import numpy as np

from feint.certify.trees.samples import Samples

_RESTING_STEPS = 3
_RUN_NODES = 2**16


class _Changes(NamedTuple):
    """Moves of one attribute to `cell`: what each takes from the lead, and adds to the cost."""

    run: np.ndarray
    attribute: np.ndarray
    cell: np.ndarray
    gain: np.ndarray
    price: np.ndarray


def climb(
    samples: Samples,
    sample: np.ndarray,
    rival: np.ndarray,
    starts: np.ndarray,
    steps: int,
    random: np.random.Generator,
) -> np.ndarray:
    """One run for each pair of a sample and a rival class. Lower results came nearer."""
    nearness = np.empty(len(sample))
    for some in _groups(samples, len(sample)):
        nearness[some] = _Climb(samples, sample[some], rival[some], starts[some], random).go(steps)
    return nearness


def worst_points(samples: Samples, sample: np.ndarray) -> np.ndarray:
    """For each sample, the changes within its budget that each help its nearest rival most."""
    points = samples.origin[sample]
    for some in _groups(samples, len(sample)):
        points[some] = _Climb.greedy(samples, sample[some])
    return points


def _groups(samples: Samples, runs: int) -> list[np.ndarray]:
    """The runs, in groups that fit in memory."""
    groups = np.array_split(np.arange(runs), runs * len(samples.forest) // _RUN_NODES + 1)
    return [group for group in groups if len(group)]


def _first_of_each(group: np.ndarray, worth: np.ndarray) -> np.ndarray:
    """The place of the worthiest entry in each stretch of equal `group`."""
    starts = np.flatnonzero(np.diff(group, prepend=-1))
    best = np.repeat(np.maximum.reduceat(worth, starts), np.diff([*starts, len(group)]))
    places = np.flatnonzero(worth == best)
    return places[np.diff(group[places], prepend=-1) != 0]


class _Climb:
    def __init__(
        self,
        samples: Samples,
        sample: np.ndarray,
        rival: np.ndarray,
        starts: np.ndarray,
        random: np.random.Generator,
    ) -> None:
        self._samples, self._sample, self._rival, self._random = samples, sample, rival, random
        self._points = starts
        self._best, self._least = self._points.copy(), np.full(len(sample), np.inf)
        self._nearest = np.full(len(sample), np.inf)
        self._resting = np.zeros(self._points.shape, int)
        # Each run favours some attributes, so that another run goes another way.
        self._favour = random.uniform(0.6, 1, self._points.shape)
        self._budget = samples.budget.copy()
        self._haste = np.full(len(sample), 0.0 if samples.fixed else 0.5)

    @classmethod
    def greedy(cls, samples: Samples, sample: np.ndarray) -> np.ndarray:
        points, runs = samples.origin[sample], np.arange(len(sample))
        leaves = samples.forest.leaves(points)
        scores = samples.forest.scores(leaves)
        own = (samples.label if samples.target is None else samples.target)[sample]
        scores[runs, own] = -np.inf
        rival = scores.argmax(1)
        if samples.target is not None:
            own, rival = rival, own
        climber = cls(samples, sample, rival, points, np.random.default_rng(0))
        run, attribute, cell, gain, price = climber._changes(runs, leaves, own)
        worth = gain / price.clip(1e-100) if samples.adds_up else gain
        best = _first_of_each(run * points.shape[1] + attribute, worth) if len(run) else run
        best = best[worth[best] > 0]
        if samples.adds_up:
            best = best[np.lexsort((-worth[best], run[best]))]
            shares = price[best] / samples.budget[sample[run[best]]].clip(1e-300)
            spent = shares.cumsum()
            spent -= (spent - shares)[np.searchsorted(run[best], run[best])]
            best = best[spent <= 1]
        points[run[best], attribute[best]] = cell[best]
        return points

    def go(self, steps: int) -> np.ndarray:
        samples, runs = self._samples, np.arange(len(self._sample))
        for step in range(steps + 1):
            leaves = samples.forest.leaves(self._points[runs])
            scores = samples.forest.scores(leaves)
            met = samples.meets_goal(self._sample[runs], scores)
            self._keep(runs[met], leaves[met])
            if step == steps or samples.search.budget.late:
                break
            going = ~(samples.fixed & (self._budget < samples.budget))[self._sample[runs]]
            if not samples.adds_up:
                leaves[met] = self._draw_in(runs[met])
                scores, met = samples.forest.scores(leaves), np.zeros_like(met)
            runs, leaves, scores, met = (part[going] for part in (runs, leaves, scores, met))
            if not len(runs):
                break
            self._step(runs, leaves, scores, met, step)
        found = np.flatnonzero(self._least <= samples.budget[self._sample])
        found = found[samples.below(self._least[found]) <= self._budget[self._sample[found]]]
        samples.submit(self._sample[found], self._best[found])
        return np.where(np.isfinite(self._least), -1 / self._least.clip(1e-300), self._nearest)

    def _keep(self, runs: np.ndarray, leaves: np.ndarray) -> None:
        samples, sample = self._samples, self._sample[runs]
        self._points[runs] = samples.nearest_point(sample, leaves)
        cost = samples.cost(sample, self._points[runs])
        better = runs[cost < self._least[runs]]
        self._best[better] = self._points[better]
        self._least[runs] = np.minimum(self._least[runs], cost)
        useful = cost <= self._budget[sample]
        np.minimum.at(self._budget, sample[useful], samples.below(cost[useful]))

    def _radius(self, runs: np.ndarray) -> np.ndarray:
        """The most that one attribute may cost."""
        budget = self._budget[self._sample[runs]]
        return budget if self._samples.adds_up else budget * (1 - self._haste[runs])

    def _draw_in(self, runs: np.ndarray) -> np.ndarray:
        """Under Linf: takes back what lies outside the radius, and gives the new leaves."""
        samples, sample = self._samples, self._sample[runs]
        outside = samples.costs[sample[:, None], self._points[runs]] > self._radius(runs)[:, None]
        self._points[runs] = np.where(outside, samples.origin[sample], self._points[runs])
        return samples.forest.leaves(self._points[runs])

    def _step(
        self, runs: np.ndarray, leaves: np.ndarray, scores: np.ndarray, met: np.ndarray, step: int
    ) -> None:
        samples, sample, rival = self._samples, self._sample[runs], self._rival[runs]
        every, own = np.arange(len(runs)), samples.label[sample]
        if samples.target is not None:
            own = np.where(np.arange(scores.shape[1]) == rival[:, None], -np.inf, scores).argmax(1)
        lead = scores[every, own] - scores[every, rival]
        self._nearest[runs] = np.minimum(self._nearest[runs], lead.clip(0))
        run, attribute, cell, gain, price = self._changes(runs, leaves, own)
        need = (np.abs(lead) + samples.forest.slack + 1e-6)[run]
        if not step and not samples.search.region.ball.p:
            # From the sample itself, these changes are all that L0 allows at a distance of 1.
            most = np.zeros(len(runs))
            np.maximum.at(most, run, gain)
            # Gains come from one running sum over all runs, and are rounded.
            hopeless = lead - most > samples.forest.slack + 1e-6 * np.abs(gain).max(initial=1)
            hopeless &= (self._points[runs] == samples.origin[sample]).all(1)
            hopeless &= self._radius(runs) >= 1
            samples.rule_out(sample[hopeless], rival[hopeless], 1.0)
        favour = self._favour[runs[run], attribute]
        awake = self._resting[runs[run], attribute] <= step

        if samples.adds_up:
            adding = np.where(price > 0, np.minimum(gain, need) / price.clip(1e-100), 1e150 * gain)
            # Best is what can be spared outright. Otherwise, what saves most for the lead it costs.
            spared = gain > -np.abs(lead)[run]
            sparing = -price * np.where(spared, 1e100, 1 / (-gain).clip(1e-12))
            worth = np.where(met[run], sparing, adding * awake) * favour
        else:
            unbounded = (self._radius(runs) > 1e100)[run]
            dearness = samples.costs[sample[run], cell].clip(1e-30) ** (2 * unbounded)
            worth = gain * awake * favour / dearness
        # Where nothing helps, any change may open a way.
        stuck = np.bincount(run, worth > 0, len(runs)) == 0
        worth = np.where(stuck[run], self._random.random(len(run)), worth)
        self._haste[runs[stuck]] /= 3

        best = _first_of_each(run * self._points.shape[1] + attribute, worth)
        best = best[worth[best] > 0]
        best = best[np.lexsort((-worth[best], run[best]))]
        starts = np.searchsorted(run[best], run[best])
        effect = np.abs(gain[best]) if samples.adds_up else gain[best]
        total = effect.cumsum()
        total -= (total - effect)[starts]
        # Changes interact, so a step goes only part of the way.
        share = 0.6 if samples.adds_up else 1.5 / (1 + step % 3)
        rank = np.arange(len(best)) - starts
        taken = np.where(stuck[run[best]], rank < 2, (rank == 0) | (total <= share * need[best]))
        best = best[taken]
        self._points[runs[run[best]], attribute[best]] = cell[best]
        too_dear = met[run[best]] & (gain[best] <= -np.abs(lead)[run[best]])
        given_up = best[stuck[run[best]] | too_dear]
        rest = self._random.integers(1, 2 * _RESTING_STEPS, len(given_up))
        self._resting[runs[run[given_up]], attribute[given_up]] = step + 1 + rest
        if len(shaken := np.unique(runs[run[given_up]])):
            self._favour[shaken] = self._random.uniform(0.3, 1, self._favour[shaken].shape)

    def _changes(self, runs: np.ndarray, leaves: np.ndarray, own: np.ndarray) -> _Changes:
        """Every change of one attribute that alters a leaf or saves cost, sorted by run."""
        samples, first = self._samples, self._samples.forest.first
        paths, sample, points = samples.paths, self._sample[runs], self._points[runs]
        run, edge, leaf = self._side_leaves(runs, own)
        classes = (own[run], self._rival[runs][run])
        gain = paths.lead(leaves[run, paths.tree[leaf]], *classes) - paths.lead(leaf, *classes)
        owner, low, high = paths.spans(edge)
        # The cells of the sample itself, and of the point, are always candidates of their own.
        moved, attribute = np.nonzero(points != samples.origin[sample])
        marks = np.append(samples.origin[sample[moved], attribute], points[moved, attribute])
        run = np.append(run[owner], np.tile(moved, 2))
        low, high = np.append(low, marks), np.append(high, marks)
        gain = np.append(gain[owner], np.zeros(len(marks)))

        # Gains are steps along the cells of all runs, laid end to end.
        width = first[-1] + 1
        keys = np.append(run * width + low, run * width + high + 1)
        order = keys.argsort()
        keys, totals = keys[order], np.append(gain, -gain)[order].cumsum()
        covered = np.where(order < len(gain), 1, -1).cumsum() > 0
        starts = np.flatnonzero(covered[:-1] & (keys[1:] != keys[:-1]))
        run, low = np.divmod(keys[starts], width)
        attribute = np.searchsorted(first, low, "right") - 1
        high = low + keys[starts + 1] - keys[starts] - 1
        cell = samples.origin[sample[run], attribute].clip(low, high)
        cost, here = samples.costs[sample[run], cell], points[run, attribute]
        kept = (cost <= self._radius(runs)[run]) & (cell != here)
        price = cost - samples.costs[sample[run], here]
        gain = totals[starts].round(9)
        return _Changes(*(part[kept] for part in (run, attribute, cell, gain, price)))

    def _side_leaves(self, runs: np.ndarray, own: np.ndarray) -> tuple[np.ndarray, ...]:
        """The leaves that one affordable change leads to, each with the edge that says which."""
        samples, forest, paths = self._samples, self._samples.forest, self._samples.paths
        sample, points, radius = self._sample[runs], self._points[runs], self._radius(runs)
        run, tree = np.nonzero(paths.concerns(own, self._rival[runs]))
        node, edge, found = forest.roots[tree], np.full(len(tree), -1), []
        while len(node):
            ended = forest.left[node] < 0
            found.append([part[ended & (edge >= 0)] for part in (run, edge, node)])
            run, edge, node = (part[~ended] for part in (run, edge, node))
            attribute = forest.attribute[node]
            left = forest.goes_left(node, points[run, attribute])
            ahead = np.where(left, forest.left[node], forest.right[node])
            # On the point's own path, any attribute may change. Off it, only the one that did.
            again = (edge >= 0) & (paths.attribute[edge] == attribute)
            forks = np.flatnonzero((edge < 0) | again)
            aside = forest.left[node[forks]] + forest.right[node[forks]] - ahead[forks]
            turning = np.append(run[forks], run[again])
            turns = np.append(aside, ahead[again])
            affordable = samples.edge_cost(sample[turning], turns) <= radius[turning]
            run = np.append(run[~again], turning[affordable])
            edge = np.append(edge[~again], turns[affordable])
            node = np.append(ahead[~again], turns[affordable])
        return tuple(map(np.concatenate, zip(*found, strict=True)))
