"""Exact attacks on a linear SVC with several classes, which votes one against one.

A label loses the vote only by losing duels. Given the duels that it loses, some rival must lose
as few or fewer. So the examples are a union of polytopes, which are tried from the nearest.
"""

import heapq
import math
from collections.abc import Iterator
from functools import partial
from itertools import combinations

import torch

from feint.certify.base import Solved
from feint.certify.linear.examples import farthest_along, has_answer, submit_nearest
from feint.certify.linear.halfspace import allowing_for, either_way, least_move
from feint.certify.linear.polytope import LatticeRow, Limits
from feint.certify.linear.scores import LinearScores
from feint.models.estimators.smooth import OneVsOne
from feint.search.search import Search

_POLYTOPES = 40
_MOST_LISTED = 20_000

Wins = frozenset[tuple[int, int]]  # (winner, loser)


def solve(search: Search, scores: LinearScores, voting: OneVsOne, work: float) -> Solved:
    rows, gradients = search.open_rows(), torch.zeros_like(search.region.origin)
    complete = torch.zeros_like(search.judge.open)
    for row in rows.tolist():
        if not search.budget.late:
            sample = _Sample(search, scores, voting, row, work)
            complete[row], duel = sample.solve(), sample.deciding_duel()
            sign = 1 if duel < scores.count else -1
            gradients[row] = sign * scores.gradients[duel % scores.count]
            search.progress.advance(1 / len(rows))
    return Solved(complete & has_answer(search), farthest_along(search, gradients))


class _Sample:
    def __init__(
        self, search: Search, scores: LinearScores, voting: OneVsOne, row: int, work: float
    ) -> None:
        self._search, self._row = search, torch.tensor([row])
        self._limits = Limits(work, search.budget)
        self._voting, self._p = voting, search.region.ball.p
        self._box, same = LatticeRow.of(scores.lattice, row), self._row.expand(scores.count)
        self._widest = LatticeRow.of(scores.widest, row)
        constraints = scores.constraints(same, torch.arange(scores.count), None).with_opposites()
        self._constraints = constraints
        pairs = list(zip(self._voting.first.tolist(), self._voting.second.tolist(), strict=True))
        self._place = {pair: at for at, pair in enumerate(pairs + [pair[::-1] for pair in pairs])}
        drift, rate = torch.from_numpy(constraints.drift), torch.from_numpy(constraints.rates)
        rate, reversible = allowing_for(drift, rate)
        lattice = either_way(scores.widest.of(same.repeat(2)), reversible)
        need = torch.from_numpy(constraints.needs - constraints.noise)
        far = torch.full_like(need, math.inf)
        floors = least_move(search.region.ball, rate, need, lattice, far, work / 100)[1]
        self._floors = floors.tolist()

    def deciding_duel(self) -> int:
        """The constraint of the label's easiest loss, or of the target's hardest win."""
        goal, count = self._search.goal, self._voting.count
        own = int((goal.label if goal.target is None else goal.target)[self._row])
        others = [other for other in range(count) if other != own]
        if goal.target is None:
            return min((self._place[other, own] for other in others), key=self._floors.__getitem__)
        return max((self._place[own, other] for other in others), key=self._floors.__getitem__)

    def solve(self) -> bool:
        """Says whether every polytope that could hold a better example was tried."""
        judge, goal, row = self._search.judge, self._search.goal, self._row
        if goal.target is not None:
            return self._reach(int(goal.target[row]))
        bound, tries, complete = math.inf, math.ceil(self._limits.work * _POLYTOPES), True
        for floor, wins in self._ways_to_lose(int(goal.label[row])):
            is_done = floor > self._cutoff or not judge.open[row]
            if is_done or wins is None or not tries or self._search.budget.late:
                bound, complete = min(bound, floor), is_done
                break
            tries -= 1
            bound = min(bound, max(floor, self._try(wins)))
        judge.prove(row, torch.tensor([bound], dtype=torch.float64))
        return bool(complete)

    @property
    def _cutoff(self) -> float:
        judge = self._search.judge
        return min(judge.block.radius, float(judge.size[self._row]) * (1 - 1e-5))

    def _floor(self, wins: Wins) -> float:
        return max((self._floors[self._place[pair]] for pair in wins), default=0.0)

    def _try(self, wins: Wins) -> float:
        """Submits a polytope's nearest point, and gives a bound on its distance."""
        constraints = self._constraints[[self._place[pair] for pair in sorted(wins)]]
        cutoff = self._cutoff
        solver = partial(constraints.nearest, self._p, self._box, cutoff, self._limits)
        submit_nearest(self._search, self._row, solver, self._box)
        cutoff = min(cutoff, float(self._search.judge.size[self._row]))
        return constraints.bound(self._p, self._widest, cutoff, self._limits)

    def _ways_to_lose(self, label: int) -> Iterator[tuple[float, Wins | None]]:
        """Polytopes by rising bound. `None` stands for all the rest, when there are too many."""
        others = [other for other in range(self._voting.count) if other != label]
        others.sort(key=lambda other: self._floor(frozenset([(other, label)])))
        heap: list[tuple[float, int, bool, Wins]] = []

        def push(wins: Wins, is_polytope: bool) -> None:
            heapq.heappush(heap, (self._floor(wins), len(seen), is_polytope, wins))
            seen.add((wins, is_polytope))

        seen: set[tuple[Wins, bool]] = set()
        for other in others:
            push(frozenset([(other, label)]), is_polytope=False)
        while heap:
            floor, _, is_polytope, wins = heapq.heappop(heap)
            if is_polytope:
                yield floor, wins
                continue
            lost = len(wins)
            if (
                floor > self._cutoff
                or self._search.budget.late
                or len(seen) + len(others) * math.comb(len(others), lost) > _MOST_LISTED
            ):
                yield floor, None
            # Each set of lost duels is listed once, by adding only nearer classes to it.
            for other in others[: min(others.index(winner) for winner, _ in wins)]:
                push(wins | {(other, label)}, is_polytope=False)
            for rival in others:
                spare = lost - (rival > label and not self._voting.break_ties)
                beaten = [other for other in range(self._voting.count) if other != rival]
                for kept in combinations(beaten, max(0, len(beaten) - spare)):
                    needed = wins | {(rival, other) for other in kept}
                    # Beating the label is one more loss for it, which another set covers.
                    if (label not in kept or (rival, label) in wins) and (needed, True) not in seen:
                        push(needed, is_polytope=True)

    def _reach(self, target: int) -> bool:
        """Winning every duel is enough, and winning half of them is needed."""
        wins = frozenset((target, other) for other in range(self._voting.count) if other != target)
        self._try(wins)
        floors = sorted(self._floor(frozenset([pair])) for pair in wins)
        bound = torch.tensor([floors[(len(floors) - 1) // 2]], dtype=torch.float64)
        self._search.judge.prove(self._row, bound)
        return False
