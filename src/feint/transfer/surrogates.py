"""One gradient from several surrogates, of any kinds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.attacks.gradients import mean_of
from feint.attacks.steps import per_feature
from feint.core.arrays import as_array
from feint.core.findings import Finding
from feint.errors import InputError
from feint.models.backward.choose import STRAIGHT_THROUGH, try_gradients
from feint.models.base import Model, Modes
from feint.search.goal import Goal
from feint.search.oracle import Backward, Estimate, ModelOracle, Objective, Query
from feint.search.search import Search
from feint.threats.balls import L1Ball, noise

SAMPLED = Finding(
    "sampled_gradient",
    "A surrogate gives no gradient. Feint estimated one from its answers about noisy copies of "
    "each sample.",
)
DRAWS = 16
_LEAST_NOISE = 0.1  # of the domain's width, so that copies get past a tree's splits
_VALUES_AT_ONCE = 2**22


class Surrogate:
    """An oracle for one model over a search's block, which finds its own way to a gradient.

    Args:
        columns: Where its logits hold the classes, in the order of the search's goal.
        resourceful: Whether to find another way if the model's own gradient is of no use.
    """

    def __init__(
        self, search: Search, model: Model, columns: Tensor | None, *, resourceful: bool
    ) -> None:
        self._search, self._model, self._columns = search, model, columns
        self._oracle = ModelOracle(model, search.judge.block, search.budget)
        self.is_sampled = resourceful and "gradients" not in model.offers
        self._has_chosen, self._straight_through = self.is_sampled or not resourceful, False

    def _own(self, query: Query) -> Query:
        return replace(query, points=query.points.to(self._model.device, self._model.dtype))

    def _ordered(self, logits: Tensor, like: Tensor) -> Tensor:
        return logits.to(like) if self._columns is None else logits.to(like)[:, self._columns]

    def logits(self, query: Query) -> Tensor:
        return self._ordered(self._oracle.logits(self._own(query)), query.points)

    def gradient(
        self, query: Query, objective: Objective, goal: Goal, backward: Backward
    ) -> Estimate:
        estimates: list[Estimate] = []

        def ordered(logits: Tensor, goal: Goal) -> Tensor:
            return objective(self._ordered(logits, query.points), goal)

        def backprop(modes: Modes) -> Tensor:
            through = backward.straight_through or self._straight_through or bool(modes)
            wanted = replace(backward, straight_through=through)
            logits, loss, gradient = self._oracle.gradient(self._own(query), ordered, goal, wanted)
            estimates.append(Estimate(self._ordered(logits, query.points), loss, gradient.to(loss)))
            return estimates[-1].gradient

        if not self._has_chosen:
            may_try_twice = bool(self._search.budget.allows(query.rows, 3).all())
            trials, _ = try_gradients(backprop, may_be_cut=self._model.may_be_cut and may_try_twice)
            self._has_chosen, self.is_sampled = True, not (trials and trials[0].alive)
            if not self.is_sampled and trials[0].straight_through:
                self._straight_through = True
                self._search.findings.append(STRAIGHT_THROUGH)
        elif not self.is_sampled:
            backprop(())
        return self._sampled(query, objective, goal) if self.is_sampled else estimates[-1]

    def _sampled(self, query: Query, objective: Objective, goal: Goal) -> Estimate:
        """The mean of u sign(loss(x + u) - loss(x - u)) over random u (Ilyas and others, 2018)."""
        search, rows, points = self._search, query.rows, query.points
        if SAMPLED not in search.findings:
            search.findings.append(SAMPLED)
        gradient, domain = torch.zeros_like(points), search.domain[rows]
        if not search.budget.allows(rows, DRAWS + 1).all():
            return Estimate(search.judge.clean_logits[rows], gradient[:, 0], gradient)
        sigma = per_feature(domain, search.region.eps[rows])
        sigma = torch.as_tensor(sigma).clamp(min=_LEAST_NOISE * domain.width)
        low, high = domain.origin + domain.low, domain.origin + domain.high
        for pairs in torch.arange(DRAWS // 2).split(max(1, _VALUES_AT_ONCE // 2 // points.numel())):
            like = points.float().expand(len(pairs), -1, -1)
            moves = noise(like, search.generator, normal=True).to(points.dtype).mul_(sigma)
            copies = torch.cat([points + moves, points - moves]).clamp_(low, high).flatten(0, 1)
            answers = self.logits(Query(rows.repeat(2 * len(pairs)), copies))
            answers = answers.unflatten(0, (-1, len(rows)))
            losses = torch.stack([objective(logits, goal) for logits in answers])
            rise = (losses[: len(pairs)] - losses[len(pairs) :]).nan_to_num(0).sign()
            gradient += moves.mul_(rise[..., None]).sum(0)
        return Estimate(answers.mean(0), losses.mean(0), gradient)


@dataclass(frozen=True)
class Ensemble:
    """Several surrogates as one oracle, which gives their means.

    Each gradient is scaled to an L1 norm of 1 first, so that a surrogate's say does not depend on
    the scale of its logits.
    """

    members: Sequence[Surrogate]

    @property
    def is_sampled(self) -> bool:
        return all(member.is_sampled for member in self.members)

    @property
    def passes(self) -> int:
        return sum(DRAWS if member.is_sampled else 1 for member in self.members)

    def logits(self, query: Query) -> Tensor:
        return torch.stack([member.logits(query) for member in self.members]).mean(0)

    def gradient(
        self, query: Query, objective: Objective, goal: Goal, backward: Backward
    ) -> Estimate:
        estimates = [member.gradient(query, objective, goal, backward) for member in self.members]
        if len(estimates) == 1:
            return estimates[0]
        return mean_of(each._replace(gradient=L1Ball().unit(each.gradient)) for each in estimates)


def columns_for(model: Model, first: Model, classes: np.ndarray, named: Any) -> Tensor | None:
    """Where `model` keeps the logit of each of the first surrogate's `classes`.

    `named` is the order of its outputs if it has no classes of its own, or `None`.
    """
    width = first.output_format.class_count
    listed = named if model.classes is None else model.classes
    own = None if listed is None else as_array(listed).tolist()
    if own is not None and "scores" not in model.offers:
        # A model that gives only labels has a last column for those that it has not met.
        other = model.output_format.class_count - 1
        places = [min(own.index(c), other) if c in own else other for c in classes.tolist()]
    elif model.output_format.class_count != len(classes):
        raise InputError(
            f"The surrogates must share their classes, but one has {len(classes)} and another "
            f"{model.output_format.class_count}."
        )
    elif own is None:
        places = list(range(len(classes)))
    elif set(own) == set(classes.tolist()):
        places = [own.index(label) for label in classes.tolist()]
    else:
        raise InputError(
            f"The surrogates must share their classes, but one has {classes.tolist()[:10]} and "
            f"another {own[:10]}.",
            cure="Name a network's outputs with `classes=[...]`.",
        )
    return None if places == list(range(width)) else torch.tensor(places, device=first.device)
