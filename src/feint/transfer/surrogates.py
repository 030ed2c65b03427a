"""One gradient from several surrogates, of any kinds."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.attacks.steps import per_feature
from feint.core.arrays import as_array
from feint.errors import InputError
from feint.models.backward.bpda import BPDA
from feint.models.base import Loss, Model, Modes
from feint.search.search import Search
from feint.threats.balls import L1Ball, noise

SAMPLED = (
    "A surrogate gives no gradient. Feint estimated one from its answers about noisy copies of "
    "each sample."
)
BRIDGED = (
    "A surrogate's gradient is cut by a step such as rounding or detach. Feint passed it straight "
    "through that step."
)
DRAWS = 16
_LEAST_NOISE = 0.1  # of the domain's width, so that copies get past a tree's splits
_VALUES_AT_ONCE = 2**22

Estimate = tuple[Tensor, Tensor, Tensor]


class Surrogate:
    """A model in a block's search, with the way in which its gradient is found.

    Args:
        search: The search, with this model in it.
        columns: Where its logits hold the classes, in the order of the search's goal.
        resourceful: Whether to find another way if the model's own gradient is of no use.
    """

    def __init__(self, search: Search, columns: Tensor | None, resourceful: bool) -> None:
        self._search, self._columns = search, columns
        own = "gradients" in search.model.offers or not resourceful
        self._ways = ["own", "bridged", "sampled"] if own else ["sampled"]
        self._settled = not resourceful

    @property
    def model(self) -> Model:
        return self._search.model

    @property
    def is_sampled(self) -> bool:
        return self._ways[0] == "sampled"

    @property
    def passes(self) -> int:
        return DRAWS if self.is_sampled else 1

    def _ordered(self, logits: Tensor, like: Tensor) -> Tensor:
        return logits.to(like) if self._columns is None else logits.to(like)[:, self._columns]

    def logits(self, rows: Tensor, points: Tensor, half: bool) -> Tensor:
        own_points = points.to(self.model.device, self.model.dtype)
        return self._ordered(self._search.query(rows, own_points, half=half), points)

    def differentiate(
        self, rows: Tensor, points: Tensor, loss: Loss, modes: Modes, half: bool
    ) -> Estimate:
        ordered = partial(self._ordered, like=points)

        def own_loss(logits: Tensor, place: slice) -> Tensor:
            return loss(ordered(logits), place)

        search, own_points = self._search, points.to(self.model.device, self.model.dtype)
        while not self.is_sampled:
            bridged = self._ways[0] == "bridged"
            try:
                logits, losses, slopes = search.differentiate(
                    rows, own_points, own_loss, [*modes, *[BPDA] * bridged], half=half
                )
            except InputError:
                if self._settled:
                    raise
            else:
                if self._settled or slopes.any():
                    search.findings += [BRIDGED] * (bridged and not self._settled)
                    self._settled = True
                    return ordered(logits), losses, slopes.to(points)
            self._ways.pop(0)
            if not search.budget.allows(rows, 1 + self.passes).all():
                self._ways = ["sampled"]
        search.findings += [SAMPLED] * (SAMPLED not in search.findings)
        logits, losses, slopes = self._sampled(rows, points, own_loss)
        return ordered(logits), losses, slopes

    def _sampled(self, rows: Tensor, points: Tensor, loss: Loss) -> Estimate:
        """The mean of u sign(loss(x + u) - loss(x - u)) over random u (Ilyas and others, 2018)."""
        search, domain = self._search, self._search.domain[rows]
        if not search.budget.allows(rows, DRAWS + 1).all():
            logits = search.judge.clean_logits[rows]
            return logits, points.new_zeros(len(rows)), torch.zeros_like(points)
        sigma = per_feature(domain, search.region.eps[rows])
        sigma = torch.as_tensor(sigma).clamp(min=_LEAST_NOISE * domain.width)
        low, high = domain.origin + domain.low, domain.origin + domain.high
        slopes, every = torch.zeros_like(points), slice(None)
        for pairs in torch.arange(DRAWS // 2).split(max(1, _VALUES_AT_ONCE // 2 // points.numel())):
            like = points.float().expand(len(pairs), -1, -1)
            moves = noise(like, search.generator, normal=True).to(points.dtype).mul_(sigma)
            copies = torch.cat([points + moves, points - moves]).clamp_(low, high).flatten(0, 1)
            answers = search.query(rows.repeat(2 * len(pairs)), copies.to(self.model.dtype))
            answers = answers.unflatten(0, (-1, len(rows)))
            losses = torch.stack([loss(logits, every) for logits in answers])
            rise = (losses[: len(pairs)] - losses[len(pairs) :]).nan_to_num(0).sign()
            slopes += moves.mul_(rise[..., None]).sum(0)
        return answers.mean(0), losses.mean(0), slopes


def combined(
    surrogates: Sequence[Surrogate],
    rows: Tensor,
    points: Tensor,
    loss: Loss,
    modes: Modes = (),
    *,
    half: bool = False,
) -> Estimate:
    """The means over the surrogates. Each gradient is scaled to an L1 norm of 1 first.

    So a surrogate's say does not depend on the scale of its logits.
    """
    estimates = [each.differentiate(rows, points, loss, modes, half) for each in surrogates]
    if len(estimates) == 1:
        return estimates[0]
    logits, losses, slopes = zip(*estimates, strict=True)
    units = [L1Ball().unit(slope) for slope in slopes]
    return torch.stack(logits).mean(0), torch.stack(losses).mean(0), torch.stack(units).mean(0)


def mean_logits(
    surrogates: Sequence[Surrogate], rows: Tensor, points: Tensor, *, half: bool = False
) -> Tensor:
    return torch.stack([each.logits(rows, points, half) for each in surrogates]).mean(0)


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
            f"another {own[:10]}. Name a network's outputs with classes=[...]."
        )
    return None if places == list(range(width)) else torch.tensor(places, device=first.device)
