"""Trains a module of Feint's own, such as a copy of the user's."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from feint.models.caller import Caller
from feint.models.outputs import OutputFormat, as_scores


class Trainee(NamedTuple):
    """A module in its `caller`. It is `squashed` if it ends in a softmax or sigmoid."""

    caller: Caller
    squashed: bool

    def logits(self, points: Tensor) -> Tensor:
        """A column per class, with a graph to the weights."""
        parts = points.split(self.caller.batch or len(points))
        scores = torch.cat([as_scores(self.caller(part), len(part)) for part in parts])
        return OutputFormat(self.squashed, scores.shape[1]).logits(scores)

    def fit(self, steps: Iterable[tuple[Tensor, Tensor, float]]) -> None:
        """Adam on the cross-entropy. Each step is points, their classes and a learning rate."""
        module: Any = self.caller.model
        weights = [weight for weight in module.train().parameters() if weight.requires_grad]
        optimizer = torch.optim.Adam(weights, fused=True)
        for points, classes, rate in steps:
            optimizer.param_groups[0]["lr"] = rate
            with torch.enable_grad():
                functional.cross_entropy(self.logits(points), classes).backward()
            optimizer.step()
            optimizer.zero_grad()
        module.eval()
