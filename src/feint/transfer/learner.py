"""The network that learns to imitate an oracle, and its training."""

import copy
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from feint.attacks.objectives import LogOdds
from feint.attacks.pictures import Layout, layout_if_pictures
from feint.errors import InputError
from feint.models.outputs import OutputFormat, as_scores, infer_format, unwrap
from feint.models.watch import Watch
from feint.search.goal import Goal

_BATCH, _RATE = 64, 3e-3
_MOST_NUMBERED = 1000
_VALUES_AT_ONCE = 2**18


class _Intake(nn.Module):
    """Standardises samples, and lays pictures out with their channels first."""

    mean: Tensor
    spread: Tensor

    def __init__(self, points: Tensor, layout: Layout | None, per_feature: bool) -> None:
        super().__init__()
        self.layout = layout
        values = points.nan_to_num(0) if per_feature else points.flatten()
        spread = values.std(0, correction=0)
        self.register_buffer("mean", values.mean(0).float())
        self.register_buffer("spread", spread.where(spread > 0, 1).float())

    def forward(self, x: Tensor) -> Tensor:
        rows = (x.flatten(1).nan_to_num(0) - self.mean) / self.spread
        return rows if self.layout is None else self.layout.pictures(rows)


def default_network(points: Tensor, layout: Layout | None, classes: int) -> nn.Sequential:
    """A small convolutional network for pictures, and a perceptron for anything else."""
    spreads = points.nan_to_num(0).std(0, correction=0)
    # Features on one scale keep it, or those that barely vary in the seeds would be blown up.
    one_scale = layout is not None or bool(((points >= 0) & (points <= 1)).all())
    layers: list[nn.Module] = [_Intake(points, layout, not one_scale and bool(spreads.any()))]
    if layout is None:
        layers += [nn.Linear(points.shape[1], 128), nn.ReLU()]
        width = 128
    else:
        channels, size = layout.pictures(points[:1]).shape[1], layout.size
        while len(layers) == 1 or min(size) > 7:
            wider, kernel = min(16 * 2 ** (len(layers) // 3), 64), 5 if min(size) > 14 else 3
            layers += [
                nn.Conv2d(channels, wider, kernel, padding="same"),
                nn.MaxPool2d(2),
                nn.ReLU(),
            ]
            channels, size = wider, tuple(side // 2 for side in size)
        layers.append(nn.Flatten())
        width = channels * math.prod(size)
    network = nn.Sequential(*layers, nn.Linear(width, 128), nn.ReLU(), nn.Linear(128, classes))
    return network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def picture_layout(points: Tensor, shape: tuple[int, ...], axis: int | None) -> Layout | None:
    """The seeds' layout if they are pictures, which may be square ones that were flattened."""
    side = math.isqrt(shape[0])
    return layout_if_pictures(points, (side, side) if shape == (side**2,) else shape, axis)


class Learner:
    """Trains a copy of the user's network, or the default one, on flattened points.

    Attributes:
        classes: The label of each output.
    """

    network: nn.Module

    def __init__(
        self,
        given: nn.Module | None,
        seeds: Tensor,
        shape: tuple[int, ...],
        layout: Layout | None,
        classes: Any,
        device: torch.device | None,
    ) -> None:
        self._seeds, self._shape, self._layout = seeds, shape, layout
        self._listed = None if classes is None else np.asarray(classes).tolist()
        self._device, self._dtype = device or seeds.device, torch.float32
        self._reading, self._given = OutputFormat(False, 2), given is not None
        self.classes: list[Hashable] = []
        self.passes = 0
        if given is not None:
            self._adopt(given, device)

    def _adopt(self, given: nn.Module, device: torch.device | None) -> None:
        if not isinstance(given, nn.Module) or not any(w.requires_grad for w in given.parameters()):
            raise InputError("model must be a torch.nn.Module with weights to train, or None.")
        self.network = copy.deepcopy(given).to(device).eval()
        weights = next(self.network.parameters())
        self._device, self._dtype = weights.device, weights.dtype
        batch = self._seeds[:8].to(weights).reshape(-1, *self._shape).clone()
        try:
            with Watch() as watch:
                output = unwrap(self.network(batch))
        except RuntimeError as error:
            raise InputError(f"model failed on samples shaped {self._shape}: {error}") from error
        ending = watch.ending(output)[0]
        outputs = "probabilities" if ending in ("softmax", "sigmoid") else "logits"
        self._reading = infer_format(as_scores(output, len(batch)), ending, outputs, None)

    def learn(self, points: Tensor, labels: Sequence[Hashable], steps: int) -> None:
        """Goes on training with Adam, on pictures shifted by up to a fourteenth of their side."""
        classes = self._classes(labels)
        if not self._given and classes != self.classes:
            self.network = default_network(self._seeds, self._layout, max(2, len(classes)))
            self.network.to(self._device)
        self.classes = classes
        points, indices = points.to(self._device, self._dtype), self._indices(labels)
        weights = [weight for weight in self.network.parameters() if weight.requires_grad]
        optimizer = torch.optim.Adam(weights, _RATE, fused=True)
        order = torch.empty(0, dtype=torch.long)
        self.network.train()
        for step in range(steps):
            while len(order) < _BATCH:
                order = torch.cat([order, torch.randperm(len(points))])
            rows, order = order[:_BATCH].to(self._device), order[_BATCH:]
            optimizer.param_groups[0]["lr"] = _RATE * min((step + 1) / 10, 1 - step / steps)
            with torch.enable_grad():
                logits = self._logits(self._shifted(points[rows]))
                functional.cross_entropy(logits, indices[rows]).backward()
            optimizer.step()
            optimizer.zero_grad()
        self.network.eval()
        self.passes += steps * _BATCH

    def agreement(self, points: Tensor, labels: Sequence[Hashable]) -> float:
        predictions = torch.cat([self._logits(batch).argmax(1) for batch in self._batches(points)])
        return float((predictions == self._indices(labels)).float().mean())

    def slopes(self, points: Tensor, labels: Sequence[Hashable]) -> Tensor:
        """Gradients with the sign of those of the network's probability for each label."""
        slopes, batches = [], self._batches(points)
        for batch, own in zip(batches, self._indices(labels).split(len(batches[0])), strict=True):
            with torch.enable_grad():
                odds = LogOdds()(self._logits(leaf := batch.clone().requires_grad_()), Goal(own))
                slopes.append(torch.autograd.grad(odds.sum(), leaf, materialize_grads=True)[0])
        self.passes += len(points)
        return torch.cat(slopes).nan_to_num(0).to(points.device)

    def _batches(self, points: Tensor) -> Sequence[Tensor]:
        return points.to(self._device, self._dtype).split(1 + _VALUES_AT_ONCE // points.shape[1])

    def _logits(self, points: Tensor) -> Tensor:
        output = unwrap(self.network(points.reshape(-1, *self._shape).clone()))
        return self._reading.logits(as_scores(output, len(points)))

    def _indices(self, labels: Sequence[Hashable]) -> Tensor:
        places = {label: place for place, label in enumerate(self.classes)}
        return torch.tensor([places.get(label, -1) for label in labels], device=self._device)

    def _shifted(self, points: Tensor) -> Tensor:
        if self._layout is None or not (reach := min(self._layout.size) // 14):
            return points
        padded = functional.pad(self._layout.pictures(points), [reach] * 4, mode="replicate")
        windows = padded.unfold(2, self._layout.size[0], 1).unfold(3, self._layout.size[1], 1)
        down, across = torch.randint(2 * reach + 1, (2, len(points)))
        return self._layout.rows(windows[torch.arange(len(points)), :, down, across])

    def _classes(self, labels: Sequence[Any]) -> list[Hashable]:
        """Labels that number the outputs keep their place, so that `craft` needs no `classes`."""
        seen = sorted(set(labels), key=lambda label: (isinstance(label, str), label))
        width = self._reading.class_count if self._given else None
        classes = self._listed or seen
        if not self._listed and all(label in range(width or _MOST_NUMBERED) for label in seen):
            classes = list(range(width or max(2, max(seen) + 1)))
        if missing := set(seen) - set(classes):
            raise InputError(f"The oracle gave the label {missing.pop()!r}, which classes lacks.")
        if width is not None and len(classes) > width:
            raise InputError(
                f"There are {len(classes)} classes, but model has outputs for {width}."
            )
        return classes
