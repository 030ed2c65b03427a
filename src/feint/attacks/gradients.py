"""Ways to get a gradient, or something that serves as one."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from feint.core import checks
from feint.search.iterate import Gradient, Iterate
from feint.search.oracle import Estimate, Objective, Query


def mean_of(estimates: Iterable[Estimate]) -> Estimate:
    """Holds only two at a time."""
    remaining = iter(estimates)
    totals, count = list(next(remaining)), 1
    for estimate in remaining:
        totals = [total + part for total, part in zip(totals, estimate, strict=True)]
        count += 1
    return Estimate(*(total / count for total in totals))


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
        bridge: Pass straight through rounding, `detach`, `no_grad` and NumPy steps (BPDA).
        smoothing: Smooth the activations' slopes.
    """

    bridge: bool = False
    smoothing: Smoothing | None = None

    passes = 1

    def __call__(self, at: Iterate, objective: Objective, delta: Tensor) -> Estimate:
        widths = self.smoothing.at((at.index + 0.5) / at.steps) if self.smoothing else ()
        backward = replace(at.backward, widths=widths, straight_through=self.bridge)
        query = at.query(delta, half=at.half)
        return at.context.oracle.gradient(query, objective, at.goal, backward)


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

    def __call__(self, at: Iterate, objective: Objective, delta: Tensor) -> Estimate:
        return mean_of(self.gradient(at, objective, delta) for _ in range(self.draws))


@dataclass(frozen=True)
class ScoresOnly:
    """No gradient at all, for step rules that go by the loss alone."""

    passes = 1

    def __call__(self, at: Iterate, objective: Objective, delta: Tensor) -> Estimate:
        logits = at.context.oracle.logits(at.query(delta))
        return Estimate(logits, objective(logits, at.goal), delta.new_empty(len(delta), 0))


@dataclass(frozen=True)
class FiniteDifferences:
    """A gradient from scores: the change in the loss when one segment of the features moves.

    The moves are long, so that they get over plateaus such as rounding makes.

    Args:
        probes: How many segments the features are cut into. One per feature is the most exact.
        reach: The length of a move, which shrinks to a quarter during a run.
    """

    probes: int
    reach: float

    @property
    def passes(self) -> int:
        return self.probes + 1

    def __call__(self, at: Iterate, objective: Objective, delta: Tensor) -> Estimate:
        region, context = at.region, at.context
        logits, loss, _ = ScoresOnly()(at, objective, delta)
        reach = self.reach * 0.25**at.progress
        up, down = (region.high - delta).clamp(0, reach), (region.low - delta).clamp(-reach, 0)
        features = delta.shape[1]
        shift = torch.randint(features, (), generator=context.generator, device=delta.device)
        places = (torch.arange(features, device=delta.device) + shift) % features
        segment = places * self.probes // features
        # A segment moves as one, in the direction that has more room.
        room = loss.new_zeros(len(delta), self.probes).index_add_(1, segment, up + down)
        move = torch.where(room[:, segment] >= 0, up, down)
        length = torch.zeros_like(room).index_add_(1, segment, move)

        points, rise = region.origin + delta, torch.empty_like(room)
        every_probe = torch.arange(self.probes, device=delta.device)
        for probes in every_probe.split(max(1, 2**20 // delta.numel())):
            runs = torch.arange(len(delta), device=delta.device).repeat(len(probes))
            moved = (points + move * (segment == probes[:, None, None])).flatten(0, 1)
            losses = objective(context.oracle.logits(Query(at.rows[runs], moved)), at.goal[runs])
            rise[:, probes] = (losses.view(len(probes), -1) - loss).T
        return Estimate(logits, loss, (rise / length).nan_to_num(0, 0, 0)[:, segment])
