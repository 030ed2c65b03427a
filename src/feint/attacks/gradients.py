"""Ways to get a gradient, or something that serves as one."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from feint.attacks.objectives import Objective
from feint.core import checks
from feint.models.backward.bpda import BPDA
from feint.models.backward.smoothing import SmoothActivations
from feint.search.state import Walk


class Estimate(NamedTuple):
    logits: Tensor
    loss: Tensor
    gradient: Tensor


class Gradient(Protocol):
    """Measures the objective at `delta`, in `passes` model passes per lane."""

    @property
    def passes(self) -> int: ...

    def __call__(self, walk: Walk, objective: Objective, delta: Tensor) -> Estimate: ...


@dataclass(frozen=True)
class Smoothing:
    """Widths for a smoothed backward pass, which narrow geometrically during a run.

    Args:
        shifts: How far the attack moves each activation's input.
        start, end: The first activation's width, as a multiple of its shift.
        deeper: A factor on the later ones. Robust training often turns the first layer into
            hard thresholds, which need more smoothing than the rest.
    """

    shifts: tuple[float, ...]
    start: float
    end: float
    deeper: float = 1.0

    def at(self, progress: float) -> list[float]:
        share = self.start * (self.end / self.start) ** progress
        return [share * shift * (self.deeper if k else 1) for k, shift in enumerate(self.shifts)]


@dataclass(frozen=True)
class Backprop:
    """The model's own gradient.

    Args:
        bridge: Pass straight through rounding, `detach`, `no_grad` and NumPy steps.
        smoothing: Smooth the activations' slopes.
    """

    bridge: bool = False
    smoothing: Smoothing | None = None

    passes = 1

    def __call__(self, walk: Walk, objective: Objective, delta: Tensor) -> Estimate:
        modes: list = []
        if self.smoothing is not None:
            modes.append(
                partial(SmoothActivations, self.smoothing.at((walk.index + 0.5) / walk.steps))
            )
        if self.bridge:
            modes.append(BPDA)

        def loss(logits: Tensor, place: slice) -> Tensor:
            return objective(logits, walk.goal[place])

        points = walk.region.origin + delta
        return Estimate(*walk.search.differentiate(walk.rows, points, loss, modes, half=walk.half))


@dataclass(frozen=True)
class Averaged:
    """The mean over a random model's draws (EOT; Athalye and others, 2018)."""

    gradient: Gradient = Backprop()
    draws: int = 20

    def __post_init__(self) -> None:
        checks.integer("draws", self.draws)

    @property
    def passes(self) -> int:
        return self.draws * self.gradient.passes

    def __call__(self, walk: Walk, objective: Objective, delta: Tensor) -> Estimate:
        totals = list(self.gradient(walk, objective, delta))
        for _ in range(self.draws - 1):
            draw = self.gradient(walk, objective, delta)
            totals = [total + part for total, part in zip(totals, draw, strict=True)]
        return Estimate(*(total / self.draws for total in totals))


@dataclass(frozen=True)
class ScoresOnly:
    """No gradient at all, for step rules that go by the loss alone."""

    passes = 1

    def __call__(self, walk: Walk, objective: Objective, delta: Tensor) -> Estimate:
        logits = walk.search.query(walk.rows, walk.region.origin + delta)
        return Estimate(logits, objective(logits, walk.goal), delta.new_empty(len(delta), 0))


@dataclass(frozen=True)
class FiniteDifferences:
    """A gradient from scores: the change in the loss when one run of features moves.

    The moves are long, so that they get over plateaus such as rounding makes.

    Args:
        probes: How many runs the features are cut into. One per feature is the most exact.
        reach: The length of a move, which shrinks to a quarter during a run.
    """

    probes: int
    reach: float

    @property
    def passes(self) -> int:
        return self.probes + 1

    def __call__(self, walk: Walk, objective: Objective, delta: Tensor) -> Estimate:
        region, search = walk.region, walk.search
        logits, loss, _ = ScoresOnly()(walk, objective, delta)
        reach = self.reach * 0.25**walk.progress
        up, down = (region.high - delta).clamp(0, reach), (region.low - delta).clamp(-reach, 0)
        features = delta.shape[1]
        shift = torch.randint(features, (), generator=search.generator, device=delta.device)
        run = (
            (torch.arange(features, device=delta.device) + shift)
            % features
            * self.probes
            // features
        )
        # A run moves as one, in the direction that has more room.
        room = loss.new_zeros(len(delta), self.probes).index_add_(1, run, up + down)
        move = torch.where(room[:, run] >= 0, up, down)
        length = torch.zeros_like(room).index_add_(1, run, move)

        points, rise = region.origin + delta, torch.empty_like(room)
        for probes in torch.arange(self.probes, device=delta.device).split(
            max(1, 2**20 // delta.numel())
        ):
            lanes = torch.arange(len(delta), device=delta.device).repeat(len(probes))
            moved = (points + move * (run == probes[:, None, None])).flatten(0, 1)
            losses = objective(search.query(walk.rows[lanes], moved), walk.goal[lanes])
            rise[:, probes] = (losses.view(len(probes), -1) - loss).T
        return Estimate(logits, loss, (rise / length).nan_to_num(0, 0, 0)[:, run])
