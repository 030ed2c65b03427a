"""The default search: one plan for every model, which a schedule fills in."""

from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks.exact import Exact
from feint.certify import certifier_for
from feint.evaluation import findings
from feint.evaluation.boundary import try_free_moves
from feint.evaluation.diagnosis import describe_outputs
from feint.evaluation.effort import Effort, fitted
from feint.evaluation.fixed import FixedSchedule
from feint.evaluation.labels_only import search_labels
from feint.evaluation.minimal import MinimalSchedule
from feint.evaluation.schedule import Schedule
from feint.models.estimators import Estimator
from feint.search.search import Method, Search
from feint.threats.norms import NORMS

_FEW_FEATURES = 150


@dataclass(frozen=True)
class DefaultSearch(Method):
    """Solves what can be solved, and searches the rest with the most that the model offers."""

    effort: Effort

    needs = "labels"
    norms = tuple(NORMS)
    needs_eps = False

    def run(self, search: Search) -> Tensor:
        judge, model, minimal = search.judge, search.model, search.judge.block.eps is None
        settled = covered = torch.zeros_like(judge.open)
        if certifier_for(search) is not None:
            settled = Exact(self.effort.exact_work).run(search)
            if search.budget.timed_out:
                return settled
        with judge.only(~settled):
            if not judge.open.any():
                pass
            elif "scores" not in model.offers:
                search.findings.append(findings.LABELS_ONLY)
                queries = fitted(self.effort.label_queries, search.features)
                covered = search_labels(search, queries * (2 if len(search.shape) > 1 else 1))
            elif "gradients" in model.offers or not (isinstance(model, Estimator) and model.proves):
                covered = _follow(
                    (MinimalSchedule if minimal else FixedSchedule)(search, self.effort)
                )
            if minimal:
                try_free_moves(search)
        return covered | settled


def _follow(schedule: Schedule) -> Tensor:
    """Gradients first, then a check that they are honest, then scores for whatever they missed."""
    search, judge = schedule.search, schedule.search.judge
    describe_outputs(search)
    blind = judge.open
    if schedule.find_gradients():
        schedule.descend()
        blind = judge.open & ~schedule.informed
        if blind.any():
            search.findings.append(findings.SOME_WITHOUT_GRADIENT)
        elif schedule.scores_do_better():
            blind = judge.open
            # Whole numbers and categories explain it, and nothing hides in Feint's own copy.
            if not (schedule.is_on_own_copy or search.region.has_steps):
                search.findings.append(findings.MISLEADING)
    if blind.any():
        schedule.search_scores(blind)
    elif schedule.sources and _is_rugged(search):
        schedule.search_coordinates()
    schedule.finish()
    return schedule.covered


def _is_rugged(search: Search) -> bool:
    """Whether gradients are likely to miss something that a few changed features would find.

    Whole numbers and categories jump. Kernels and neighbours make islands in few dimensions.
    """
    has_islands = isinstance(search.model, Estimator) and search.model.has_islands
    return search.region.has_steps or (has_islands and search.features <= _FEW_FEATURES)
