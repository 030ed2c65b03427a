"""Extra questions to a model, charged to the samples that they are about."""

import logging
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from feint.models.base import Answer, Model
from feint.models.batching import is_out_of_memory
from feint.models.network import Network
from feint.models.outputs import RULED_OUT
from feint.threats.block import Block
from feint.threats.region import Region

_MOST_LOGITS = 2**20


class Budget(Protocol):
    """Counts the passes of each sample."""

    def left(self, rows: Tensor) -> int: ...

    def charge(self, rows: Tensor) -> None: ...


@dataclass(frozen=True)
class Probe:
    """A model that has answered about some samples.

    Attributes:
        points: Those samples, flattened, as the model takes them.
        budget: What the questions are charged to, if they are limited.
        dimmed: Gives valid inputs that are smaller than the samples in some rows.
        is_random: Whether the model is known to be random.
        is_victim: Whether it is a transfer attack's victim, which is asked as little as can be.
    """

    model: Model
    points: Tensor
    clean: Answer
    budget: Budget | None
    dimmed: Callable[[Tensor], Tensor]
    is_random: bool = False
    is_victim: bool = False

    @classmethod
    def in_block(
        cls,
        model: Model,
        block: Block,
        domain: Region,
        clean: Answer,
        budget: Budget,
        **flags: bool,
    ) -> "Probe":
        """`clean` may cover only the block's first samples."""

        def dimmed(rows: Tensor) -> Tensor:
            rows = rows.to(domain.origin.device)
            region = domain[rows]
            # A table's search starts at 0, in units of each column's scale.
            move = torch.full_like(region.origin, -1) if _takes_table(model) else -region.origin / 2
            return block.points(rows, region.origin + region.clip(move))

        points = block.for_model(block.inputs[: len(clean.scores)])
        return cls(model, points, clean, budget, dimmed, **flags)

    @property
    def is_table(self) -> bool:
        """Whether points hold a table's codes, which cannot be scaled."""
        return _takes_table(self.model)

    @property
    def clean_logits(self) -> Tensor:
        """Those of all the samples, or with very many classes, of an even spread of them."""
        logits = self.clean.logits
        return logits[:: math.ceil(len(logits) / max(16, _MOST_LOGITS // logits.shape[1]))]

    def rows(self, count: int, among: Tensor | None = None) -> Tensor:
        """Up to so many rows, evenly spaced among all or the flagged ones."""
        rows = torch.arange(len(self.points), device=self.model.device)
        if among is not None:
            rows = rows[among.to(rows.device)]
        return rows[torch.linspace(0, len(rows) - 1, min(count, len(rows))).round().long()]

    def inputs(self, rows: Tensor) -> Tensor:
        return self.points[rows.to(self.points.device)].to(self.model.device, self.model.dtype)

    def passes_left(self, rows: Tensor) -> int:
        return sys.maxsize if self.budget is None else self.budget.left(rows)

    def ask(self, rows: Tensor, points: Tensor) -> Answer:
        if self.budget is not None:
            self.budget.charge(rows)
        return self.model.answer(points)

    def try_asking(self, rows: Tensor, points: Tensor) -> Answer | None:
        """`None` if the model rejects the points, as it may in any way outside its domain.

        It takes at most half of the passes that a sample has left.
        """
        if 2 * rows.bincount().max() > self.passes_left(rows):
            return None
        try:
            with np.errstate(all="ignore"):
                return self.ask(rows, points)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            logging.getLogger("feint").debug("The model rejected a probe.", exc_info=error)
            return None


def _takes_table(model: Model) -> bool:
    return isinstance(model, Network) and model.caller.inputs.is_table


def leads(logits: Tensor) -> Tensor:
    """Logits less their row's mean, on the CPU. A class that is ruled out, and NaN, get 0."""
    logits = logits.cpu().double()
    logits = logits.where(logits.abs() < RULED_OUT, torch.nan)
    return (logits - logits.nanmean(1, keepdim=True)).nan_to_num(0)


def spread(values: Tensor, dim: int = 1) -> Tensor:
    return values.amax(dim) - values.amin(dim)
