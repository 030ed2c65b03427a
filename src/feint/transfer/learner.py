"""The network that learns to imitate an oracle, and its training."""

import copy
import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from feint.attacks.objectives import LogOdds
from feint.core.call import Call
from feint.core.images import ImageLayout
from feint.core.options import Options
from feint.errors import InputError
from feint.models.caller import Caller, InputFormat
from feint.models.connect import connect
from feint.models.network import Network
from feint.models.training import Trainee
from feint.search.goal import Goal
from feint.threats.space import Space
from feint.threats.tabular.space import TableSpace

_BATCH, _RATE = 64, 3e-3
_MOST_NUMBERED = 1000


class _Intake(nn.Module):
    """Standardises samples, and lays pictures out with their channels first."""

    mean: Tensor
    spread: Tensor

    def __init__(self, points: Tensor, layout: ImageLayout | None, per_feature: bool) -> None:
        super().__init__()
        self.layout = layout
        values = points.nan_to_num(0) if per_feature else points.flatten()
        spread = values.std(0, correction=0)
        self.register_buffer("mean", values.mean(0).float())
        self.register_buffer("spread", spread.where(spread > 0, 1).float())

    def forward(self, x: Tensor) -> Tensor:
        rows = (x.flatten(1).nan_to_num(0) - self.mean) / self.spread
        return rows if self.layout is None else self.layout.images(rows)


def default_network(points: Tensor, layout: ImageLayout | None, classes: int) -> nn.Sequential:
    """A small convolutional network for pictures, and a perceptron for anything else."""
    spreads = points.nan_to_num(0).std(0, correction=0)
    # Features on one scale keep it, or those that barely vary in the seeds would be blown up.
    one_scale = layout is not None or bool(((points >= 0) & (points <= 1)).all())
    layers: list[nn.Module] = [_Intake(points, layout, not one_scale and bool(spreads.any()))]
    if layout is None:
        layers += [nn.Linear(points.shape[1], 128), nn.ReLU()]
        width = 128
    else:
        channels, size = layout.channels, layout.size
        while len(layers) == 1 or min(size) > 7:
            wider, kernel = min(16 * 2 ** (len(layers) // 3), 64), 5 if min(size) > 14 else 3
            layers += [
                nn.Conv2d(channels, wider, kernel, padding="same"),
                nn.MaxPool2d(2),
                nn.ReLU(),
            ]
            channels, size = wider, (size[0] // 2, size[1] // 2)
        layers.append(nn.Flatten())
        width = channels * math.prod(size)
    network = nn.Sequential(*layers, nn.Linear(width, 128), nn.ReLU(), nn.Linear(128, classes))
    return network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _picture_layout(seeds: Tensor, space: Space) -> ImageLayout | None:
    """The seeds' layout if they are pictures, which may be square ones that were flattened."""
    side = math.isqrt(space.shape[0])
    layout = ImageLayout.of((side, side)) if space.shape == (side**2,) else space.layout
    return layout if not isinstance(space, TableSpace) and layout.holds_pictures(seeds) else None


class Learner:
    """Trains a copy of the user's network, or the default one, on flattened points.

    Attributes:
        classes: The label of each output.
    """

    def __init__(self, given: nn.Module | None, seeds: Tensor, space: Space, call: Call) -> None:
        self._seeds, self._shape, self._layout = seeds, space.shape, _picture_layout(seeds, space)
        classes, device = call.options.classes, call.options.device
        self._listed = None if classes is None else np.asarray(classes).tolist()
        home = space.x.device if isinstance(space.x, Tensor) else seeds.device
        self._device, self._dtype, self._squashed = device or home, torch.float32, False
        self._width: int | None = None  # A given network's outputs. The default one is made to fit.
        self.classes: list[Hashable] = []
        self.passes = 0
        if given is not None:
            self._adopt(given, device)
        call.use(self._device)

    def _adopt(self, given: nn.Module, device: torch.device | None) -> None:
        if not isinstance(given, nn.Module) or not any(w.requires_grad for w in given.parameters()):
            raise InputError("model must be a torch.nn.Module with weights to train, or None.")
        self.network = copy.deepcopy(given).to(device).eval()
        weights = next(self.network.parameters())
        self._device, self._dtype = weights.device, weights.dtype
        with self._connected(self._seeds[:8]) as model:
            # The values of an untrained network say nothing, so its last step decides.
            self._squashed = model.ending in ("softmax", "sigmoid")
            self._caller, self._width = model.caller, model.output_format.class_count

    @contextmanager
    def _connected(self, points: Tensor) -> Iterator[Network]:
        """The network as it is now. A call restores its buffers, so none may span training."""
        with Call(Options(outputs="probabilities" if self._squashed else "logits")) as call:
            model = connect(self.network, self._fed(points).reshape(-1, *self._shape), call)
            assert isinstance(model, Network)
            yield model

    def learn(self, points: Tensor, labels: Sequence[Hashable], steps: int) -> None:
        """Goes on training with Adam, on pictures shifted by up to a fourteenth of their side."""
        classes = self._classes(labels)
        if self._width is None and classes != self.classes:
            self.network = default_network(self._seeds, self._layout, max(2, len(classes)))
            inputs = InputFormat(self._shape, self._dtype, self._device)
            self._caller = Caller(self.network.to(self._device), inputs, self._device, self._dtype)
        self.classes = classes
        points, indices = self._fed(points), self._indices(labels)

        def batches() -> Iterator[tuple[Tensor, Tensor, float]]:
            order = torch.empty(0, dtype=torch.long)
            for step in range(steps):
                while len(order) < _BATCH:
                    order = torch.cat([order, torch.randperm(len(points))])
                rows, order = order[:_BATCH].to(self._device), order[_BATCH:]
                rate = _RATE * min((step + 1) / 10, 1 - step / steps)
                yield self._shifted(points[rows]), indices[rows], rate

        Trainee(self._caller, self._squashed).fit(batches())
        self.passes += steps * _BATCH

    def agreement(self, points: Tensor, labels: Sequence[Hashable]) -> float:
        with self._connected(points) as model:
            return float((model.first_answer.prediction == self._indices(labels)).float().mean())

    def gradient(self, points: Tensor, labels: Sequence[Hashable]) -> Tensor:
        """It has the sign of the gradient of the network's probability for each label."""
        goal = Goal(self._indices(labels))
        self.passes += len(points)
        with self._connected(points[:2]) as model:
            found = model.gradient(self._fed(points), lambda z, rows: LogOdds()(z, goal[rows]))
        return found[2].to(points.device)

    def _fed(self, points: Tensor) -> Tensor:
        return points.to(self._dtype).to(self._device)  # The cast comes first: MPS has no float64.

    def _indices(self, labels: Sequence[Hashable]) -> Tensor:
        places = {label: place for place, label in enumerate(self.classes)}
        return torch.tensor([places.get(label, -1) for label in labels], device=self._device)

    def _shifted(self, points: Tensor) -> Tensor:
        if self._layout is None or not (reach := min(self._layout.size) // 14):
            return points
        padded = functional.pad(self._layout.images(points), [reach] * 4, mode="replicate")
        windows = padded.unfold(2, self._layout.size[0], 1).unfold(3, self._layout.size[1], 1)
        down, across = torch.randint(2 * reach + 1, (2, len(points)))
        return self._layout.rows(windows[torch.arange(len(points)), :, down, across])

    def _classes(self, labels: Sequence[Any]) -> list[Hashable]:
        """Labels that number the outputs keep their place, so that `craft` needs no `classes`."""
        seen = sorted(set(labels), key=lambda label: (isinstance(label, str), label))
        classes, width = self._listed or seen, self._width
        if not self._listed and all(label in range(width or _MOST_NUMBERED) for label in seen):
            classes = list(range(width or max(2, max(seen) + 1)))
        if missing := set(seen) - set(classes):
            raise InputError(f"The oracle gave the label {missing.pop()!r}, which classes lacks.")
        if width is not None and len(classes) > width:
            raise InputError(
                f"There are {len(classes)} classes, but model has outputs for {width}."
            )
        return classes
