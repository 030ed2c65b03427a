"""The default search for a given eps."""

from dataclasses import dataclass

import torch

from feint.attacks.fixed_budget import APGD
from feint.evaluation import findings
from feint.evaluation.black_box import FULL_QUERIES, BlackBox, full_queries, is_rugged
from feint.evaluation.boundary import linearise
from feint.evaluation.diagnosis import describe_outputs, find_routes, note_misleading
from feint.evaluation.halving import Halving, Rung
from feint.evaluation.labels_only import search_labels
from feint.evaluation.pairs import Pairs
from feint.search.search import Method, Search
from feint.threats.norms import NORMS

EFFORTS = ("quick", "standard", "thorough")

_QUICK = (Rung(12, 0.15, 8),)
_STANDARD = (
    Rung(10, 1, 24),
    Rung(30, 0.2, 10, rounds=4),
    Rung(60, 0.05, 4, rounds=8, patience=2, refined=0.04),
)
# Under L1 and L0 a short run says less about where a long one would end.
_SPARSE = (
    Rung(20, 2, 32, refined=0.5),
    Rung(30, 0.8, 16, rounds=8, patience=3, refined=0.3, recipes=5),
    Rung(80, 0.15, 6, rounds=6, patience=2, refined=0.2, recipes=3),
)
_THOROUGH = (
    Rung(30, 3, 64, rounds=2, patience=2),
    Rung(100, 0.4, 32, rounds=6, patience=2),
    Rung(300, 0.04, 12, rounds=10, patience=4, refined=0.5),
)


@dataclass(frozen=True)
class Engine(Method):
    """Diagnoses the model, then spends passes where they can change the answer.

    A thorough search is a standard one and then more, so it never leaves more survivors.
    """

    effort: str = "standard"

    needs = "scores"
    norms = tuple(NORMS)

    def run(self, search: Search) -> None:
        if not search.judge.open.any():
            return
        describe_outputs(search)
        pairs = Pairs(search)
        black_box = BlackBox(search, pairs)
        budget, pinned = search.budget, search.region.pinned()
        blind = search.judge.open.clone()
        competent = torch.zeros_like(blind)
        halving = None

        if routes := find_routes(search):
            halving = Halving(search, pairs, routes)
            halving.open()
            if search.region.ball.p < 2:  # Only here can a few steps miss a linear model's optimum.
                linearise(search, pairs, routes[0].gradient(None))
            # Under a cap, the race would take from some samples what their minimum search needs.
            if not budget.limited:
                halving.race()
            halving.try_rivals()
            competent = ~budget.starved
            if budget.limited:
                halving.race()
            rungs = _SPARSE if search.region.ball.p < 2 else _STANDARD
            _climb(halving, _QUICK if self.effort == "quick" else rungs, self._share)
            blind = search.judge.open & ~search.searched
            competent &= search.searched
            if blind.any():
                search.findings.append(findings.SOME_WITHOUT_GRADIENT)
            # A bridged gradient is only a stand-in, so it gets a harder test.
            elif black_box.beats_gradients() or (
                routes[0].bridge and black_box.breaks_nearest(FULL_QUERIES // 5)
            ):
                note_misleading(search)
                blind = search.judge.open.clone()

        if blind.any():
            black_box.minimum_search(blind)
            had_minimum = blind & ~budget.starved
            black_box.full_search(blind, FULL_QUERIES // (5 if self.effort == "quick" else 1))
            competent |= had_minimum & black_box.moved
            flat = had_minimum & search.judge.open & ~competent
            if flat.any():
                search.findings.append(findings.FLAT)
            # The scores of trees and rules say little about a boundary that is some way off.
            stepwise = blind & search.judge.open if len(search.shape) == 1 and not routes else flat
            if stepwise.any():
                competent |= search_labels(
                    search, stepwise, full_queries(search, self.effort) // (1 if flat.any() else 3)
                )
        elif is_rugged(search):
            search.progress.stage("Steps without gradients", 0.5)
            black_box.coordinates(search.open_rows(), full_queries(search, self.effort) // 4)

        if self.effort == "thorough":
            _go_further(search, halving, black_box)
        search.searched = competent | pinned

    @property
    def _share(self) -> float:
        return 0.1 if self.effort == "thorough" else 0.9


def _climb(halving: Halving, rungs: tuple[Rung, ...], share_of_progress: float) -> None:
    for done, rung in enumerate(rungs):
        halving.climb(rung, share_of_progress / (len(rungs) - done))


def _go_further(search: Search, halving: Halving | None, black_box: BlackBox) -> None:
    """Longer rungs, and AutoAttack's own methods as a second opinion."""
    if halving is None:
        black_box.full_search(search.judge.open.clone(), 4 * FULL_QUERIES)
        return
    _climb(halving, _THOROUGH, 0.4)
    if search.judge.draws == 1 and search.region.ball.p >= 2:
        for method in (APGD(), APGD(rivals=2)):
            method.run(search)
    black_box.breaks_nearest(FULL_QUERIES)
