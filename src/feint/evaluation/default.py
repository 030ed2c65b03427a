"""Picks the search that suits a model: exact, on gradients or scores, or on labels."""

from dataclasses import dataclass

import torch

from feint.attacks import exact
from feint.certify import certifier_for
from feint.evaluation import findings
from feint.evaluation.black_box import full_queries
from feint.evaluation.boundary import try_free_moves
from feint.evaluation.engine import Engine
from feint.evaluation.labels_only import search_labels
from feint.evaluation.minimal import MinimalEngine
from feint.search.search import Method, Search
from feint.threats.norms import NORMS

_WORK = {"quick": 0.1, "standard": 1.0, "thorough": 20.0}


@dataclass(frozen=True)
class DefaultSearch(Method):
    effort: str = "standard"

    needs = "labels"
    norms = tuple(NORMS)
    minimal = True

    def run(self, search: Search) -> None:
        settled, minimal = torch.zeros_like(search.searched), search.judge.block.eps is None
        if certifier_for(search) is not None:
            settled = exact.Exact(_WORK[self.effort]).solve(search).settled
            if search.budget.timed_out:
                return
        with search.without(settled):
            if "scores" not in search.model.offers and search.judge.open.any():
                search.findings.append(findings.LABELS_ONLY)
                queries = full_queries(search, self.effort) * (1 + (len(search.shape) > 1))
                search.searched |= search_labels(search, search.judge.open.clone(), queries)
            elif "gradients" in search.model.offers or not search.model.proves:
                (MinimalEngine if minimal else Engine)(self.effort).run(search)
            if minimal:
                try_free_moves(search)
        search.searched |= settled & ~search.budget.starved
