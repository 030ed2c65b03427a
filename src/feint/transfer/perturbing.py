"""Runs a method on the surrogates so that it perturbs every sample, and never stops early."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, is_dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from feint.attacks.descent import Descent
from feint.attacks.fixed_budget import Recipe
from feint.attacks.steps import stretched
from feint.attacks.transfer_recipe import Transfer
from feint.errors import InputError
from feint.evaluation import jobs
from feint.models.base import Model
from feint.search.search import Attack, Search
from feint.threats.balls import noise
from feint.threats.norms import Threat
from feint.transfer.judging import scratch_copy
from feint.transfer.surrogates import Surrogate, combined, mean_logits

Members = Sequence[tuple[Model, Tensor | None]]  # each model, and the order of its logits

NOISE_ONLY = "The attack left some samples as they were, so they got random noise of the same size."
_TARGETED_STEPS, _SAMPLED_STEPS, _MOST_STEPS = 200, 25, 1000


def full_noise(search: Search) -> Tensor:
    """A random perturbation of each sample that is as large as the threat allows."""
    region = search.region
    draws = noise(region.origin, search.generator, normal=True)
    return region.project(draws.mul_(1e3 * region.eps.clamp(min=region.width)))


@dataclass(frozen=True)
class Perturber:
    """Makes a block's perturbations.

    Attributes:
        method: `None` for the default.
        steps: The default's gradients per sample, if the user set them.
    """

    threat: Threat
    method: Attack | None
    steps: int | None

    def __call__(self, search: Search, span: slice, members: Members) -> tuple[Tensor, Tensor]:
        """The perturbations, and whether a real search went into each."""
        method: Any = self.method
        if is_dataclass(method) and getattr(method, "early_stop", False):
            method = replace(method, early_stop=False)  # type: ignore[type-var]
        if isinstance(method, Descent | Recipe | Transfer) and not method.minimal:
            scratch, _ = _unjudged(search, members, resourceful=False)
            jobs.named_attack(method, self.threat).search(scratch, span)
            return scratch.attempt, scratch.searched
        if method is None:
            delta, searched = self._by_default(search, span, members)
        elif len(members) > 1:
            raise InputError(
                "This method attacks one model at a time. With several surrogates, leave the "
                "method out, or use a gradient attack for a given eps."
            )
        else:
            scratch = scratch_copy(search)
            scratch.findings = search.findings
            jobs.named_attack(method, self.threat).search(scratch, span)
            delta, searched = _best_of(scratch), scratch.searched | scratch.judge.found
        if (idle := _movable(search) & ~delta.any(1)).any():
            delta[idle] = full_noise(search)[idle]
            search.findings.append(NOISE_ONLY)
        return delta, searched

    def _by_default(self, search: Search, span: slice, members: Members) -> tuple[Tensor, Tensor]:
        scratch, surrogates = _unjudged(search, members, resourceful=True)
        budget, movable = search.budget, _movable(search)
        # Under a cap, the samples that were used to probe the model have fewer passes left.
        spent = budget.spent * (budget.cap is not None)
        for used in spent[movable].unique():
            scratch.judge.open = movable & (spent == used)
            if (steps := self._steps(search, scratch.open_rows(), surrogates)) > 0:
                Transfer(steps).run(scratch)
            else:
                budget.starved |= scratch.judge.open
        delta, searched = stretched(search.region, scratch.attempt), scratch.searched
        if len(surrogates) == 1 and surrogates[0].is_sampled and not budget.limited:
            self._mend(search, span, delta, searched)
        return delta, searched

    def _steps(self, search: Search, rows: Tensor, surrogates: Sequence[Surrogate]) -> int:
        if search.budget.cap is not None:
            left = search.budget.left(rows) - search.judge.draws
            most = left // sum(surrogate.passes for surrogate in surrogates)
            return min(self.steps or _MOST_STEPS, most)
        if all(surrogate.is_sampled for surrogate in surrogates):
            return self.steps or _SAMPLED_STEPS
        return self.steps or (Transfer.steps if search.goal.target is None else _TARGETED_STEPS)

    def _mend(self, search: Search, span: slice, delta: Tensor, searched: Tensor) -> None:
        """Where an estimated gradient did not fool the surrogate, the search for its kind may."""
        scratch = scratch_copy(search)
        rows = scratch.open_rows()
        scratch.judge.submit(rows, delta[rows], None)
        failed = scratch.open_rows()
        if not len(failed):
            return
        jobs.default_search(self.threat, "quick").search(scratch, span)
        searched |= scratch.searched | scratch.judge.found
        rows = failed[scratch.judge.found[failed]]
        if len(rows):
            found, region = _best_of(scratch)[rows], search.region[rows]
            # The features that the example leaves alone can keep what the descent gave them.
            full = stretched(region, region.project(found.where(found != 0, delta[rows])))
            holds = scratch_copy(search).judge.submit(rows, full, None)
            delta[rows] = full.where(holds[:, None], found)


def _movable(search: Search) -> Tensor:
    return ~(search.judge.skipped | search.judge.gave_nan | search.region.pinned())


def _best_of(search: Search) -> Tensor:
    """The examples that the judge accepted, and elsewhere the last iterates."""
    delta, rows = search.attempt.clone(), search.judge.found.nonzero()[:, 0]
    if len(rows):
        delta[rows] = search.judge.perturbations(rows).to(delta)
    return delta


def _unjudged(
    search: Search, members: Members, *, resourceful: bool
) -> tuple[Search, list[Surrogate]]:
    """A search on all the surrogates, in which every sample stays open and no verdict is asked."""
    scratch, surrogates = scratch_copy(search), []
    scratch.findings = search.findings
    for model, columns in members:
        own = copy.copy(scratch)
        own.model = model
        surrogates.append(Surrogate(own, columns, resourceful))
    judge: Any = scratch.judge
    judge.open = _movable(search)
    judge.submit = lambda rows, *_: torch.zeros_like(rows, dtype=torch.bool)
    judge.draws = 0
    scratch.differentiate = partial(combined, surrogates)  # type: ignore[method-assign]
    if len(surrogates) > 1:
        scratch.query = partial(mean_logits, surrogates)  # type: ignore[method-assign]
    return scratch, surrogates
