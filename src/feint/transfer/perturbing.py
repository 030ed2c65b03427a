"""Runs a method on the surrogates so that it perturbs every sample, and never stops early."""

from collections.abc import Sequence
from dataclasses import dataclass, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from feint.attacks.descent import Descent, Recipe, descend
from feint.attacks.steps import stretched
from feint.attacks.transfer_recipe import Transfer
from feint.core.findings import Finding
from feint.errors import InputError
from feint.evaluation import jobs
from feint.models.base import Model
from feint.search.driver import groups
from feint.search.iterate import Iterate
from feint.search.search import Attack, Search
from feint.threats.balls import noise
from feint.threats.space import Threat
from feint.transfer.surrogates import Ensemble, Surrogate

Members = Sequence[tuple[Model, Tensor | None]]  # each model, and the order of its logits

NOISE_ONLY = Finding(
    "noise_only",
    "The attack left some samples as they were, so they got random noise of the same size.",
)
_TARGETED_STEPS, _SAMPLED_STEPS, _MOST_STEPS = 200, 25, 1000


def full_noise(search: Search) -> Tensor:
    """A random perturbation of each sample that is as large as the threat allows."""
    region = search.region
    draws = noise(region.origin, search.generator, normal=True)
    return region.project(draws.mul_(1e3 * region.eps.clamp(min=region.width)))


@dataclass(frozen=True)
class Perturbations:
    """A block's, and whether a real search went into each."""

    delta: Tensor
    covered: Tensor

    @classmethod
    def none(cls, search: Search) -> "Perturbations":
        return cls(torch.zeros_like(search.region.origin), torch.zeros_like(search.judge.open))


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

    def __call__(self, search: Search, span: slice, members: Members) -> Perturbations:
        method: Any = self.method
        if isinstance(method, Descent | Recipe | Transfer) and method.needs_eps:
            return _by_descent(search, members, method)
        if method is None:
            made = self._by_default(search, span, members)
        elif len(members) > 1:
            raise InputError(
                "This method attacks one model at a time. With several surrogates, leave the "
                "method out, or use a gradient attack for a given eps."
            )
        else:
            if is_dataclass(method) and getattr(method, "early_stop", False):
                method = replace(method, early_stop=False)  # type: ignore[type-var]
            trial = search.afresh()
            covered = jobs.named_attack(method, self.threat).search(trial, span)
            made = Perturbations(_best_of(trial), covered | trial.judge.found)
        if (idle := _movable(search) & ~made.delta.any(1)).any():
            made.delta[idle] = full_noise(search)[idle]
            search.findings.append(NOISE_ONLY)
        return made

    def _by_default(self, search: Search, span: slice, members: Members) -> Perturbations:
        ensemble = Ensemble([Surrogate(search, *member, resourceful=True) for member in members])
        made = Perturbations.none(search)
        for rows in _by_passes_left(search):
            if (steps := self._steps(search, rows, ensemble)) > 0:
                _descend(Transfer(steps).recipe_for(search), search, ensemble, rows, made)
            else:
                search.budget.cut_short(torch.zeros_like(made.covered).index_fill_(0, rows, True))
        made = replace(made, delta=stretched(search.region, made.delta))
        if len(members) == 1 and ensemble.is_sampled and not search.budget.limited:
            self._mend(search, span, made)
        return made

    def _steps(self, search: Search, rows: Tensor, ensemble: Ensemble) -> int:
        if search.budget.cap is not None:
            most = (search.budget.left(rows) - search.judge.draws) // ensemble.passes
            return min(self.steps or _MOST_STEPS, most)
        if ensemble.is_sampled:
            return self.steps or _SAMPLED_STEPS
        return self.steps or (Transfer.steps if search.goal.target is None else _TARGETED_STEPS)

    def _mend(self, search: Search, span: slice, made: Perturbations) -> None:
        """Where an estimated gradient did not fool the surrogate, the search for its kind may."""
        trial = search.afresh(findings=[])
        rows = trial.open_rows()
        trial.judge.submit(rows, made.delta[rows], None)
        if not len(failed := trial.open_rows()):
            return
        covered = jobs.default_search(self.threat, "quick").search(trial, span)
        made.covered.logical_or_(covered | trial.judge.found)
        if len(rows := failed[trial.judge.found[failed]]):
            found, region = trial.examples(rows), search.region[rows]
            # The features that the example leaves alone can keep what the descent gave them.
            full = stretched(region, region.project(found.where(found != 0, made.delta[rows])))
            holds = search.judge.afresh().submit(rows, full, None)
            made.delta[rows] = full.where(holds[:, None], found)


def _by_descent(
    search: Search, members: Members, method: Descent | Recipe | Transfer
) -> Perturbations:
    jobs.check_offer(method, search)
    if isinstance(method, Transfer):
        recipe = method.recipe_for(search)
    else:
        recipe = method if isinstance(method, Descent) else method.recipe()
    ensemble = Ensemble([Surrogate(search, *member, resourceful=False) for member in members])
    made = Perturbations.none(search)
    for rows in _by_passes_left(search):
        _descend(replace(recipe, label=method.name), search, ensemble, rows, made)
    jobs.note_without_gradient(search, method, _movable(search) & ~made.covered)
    return made


def _descend(
    recipe: Descent, search: Search, ensemble: Ensemble, rows: Tensor, made: Perturbations
) -> None:
    """Fills in these rows of `made`."""
    context, budget = replace(search.context, oracle=ensemble), search.budget

    def affordable(rows: Tensor) -> bool:
        return not budget.limited or bool(budget.allows(rows, recipe.passes + 1).all())

    def goes_on(at: Iterate, gradient: Tensor) -> bool:
        made.covered[at.rows] |= gradient.any(1) | (gradient.shape[1] == 0)
        search.progress.advance(len(at.rows) / len(rows) / at.steps)
        return affordable(at.rows)

    search.progress.stage(recipe.name, 1)
    for group in groups(rows, search.features):
        if affordable(own := rows[group]):
            region, goal = search.region[own], search.goal[own]
            made.delta[own] = descend(recipe, context, region, goal, own, goes_on)


def _movable(search: Search) -> Tensor:
    return ~(search.judge.skipped | search.judge.gave_nan | search.region.pinned())


def _by_passes_left(search: Search) -> list[Tensor]:
    """The movable rows. Under a cap, those that were used to probe the model go by themselves."""
    movable, spent = _movable(search), search.budget.spent
    if search.budget.cap is None:
        spent = torch.zeros_like(spent)
    return [(movable & (spent == used)).nonzero()[:, 0] for used in spent[movable].unique()]


def _best_of(search: Search) -> Tensor:
    """The examples that the judge accepted, and elsewhere the last iterates."""
    delta, rows = search.attempts.delta.clone(), search.judge.found.nonzero()[:, 0]
    if len(rows):
        delta[rows] = search.examples(rows)
    return delta
