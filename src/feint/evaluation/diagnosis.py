"""Finds out which gradients a model has, on a few of the samples."""

from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks.gradients import Averaged, Backprop, Gradient, Smoothing
from feint.attacks.search import Search
from feint.evaluation import findings
from feint.models.borrowing import seeded
from feint.models.bridging import Bridge
from feint.models.network import Modes
from feint.models.smoothing import RecordActivations

_PROBES = 8
_DRAWS = 8


@dataclass(frozen=True)
class Route:
    """A way to a gradient that works on this model.

    Attributes:
        shifts: How far an attack moves each activation's input. Empty if none was found.
        draws: Over how many draws of the model gradients are averaged.
    """

    bridge: bool
    shifts: tuple[float, ...]
    draws: int

    def gradient(self, widths: tuple[float, float, float] | None) -> Gradient:
        smoothing = Smoothing(self.shifts, *widths) if widths and self.shifts else None
        gradient = Backprop(self.bridge, smoothing)
        return Averaged(gradient, self.draws) if self.draws > 1 else gradient


@dataclass(frozen=True)
class _Probe:
    gradient: Tensor
    margin: Tensor
    activations: list[Tensor]

    @property
    def alive(self) -> int:
        return int(self.gradient.any(1).sum())


def describe_outputs(search: Search) -> None:
    logits, model = search.judge.clean_logits, search.model
    if model.reading.probabilities:
        source = "the logits behind them" if model.unsquashed else "their logarithms"
        search.findings.append(findings.PROBABILITIES.format(source=source))
    elif (
        search.goal.margin(logits).abs().nanmedian() > 80 or logits.amax(1).abs().nanmedian() > 1e3
    ):
        search.findings.append(findings.SATURATED)


def find_routes(search: Search) -> list[Route]:
    """The routes that give a gradient, most promising first. There may be none."""
    rows = search.open_rows()[: min(_PROBES, search.model.batch_size)]
    draws = _DRAWS if search.judge.draws > 1 else 1
    if not search.budget.allows(rows, 8 + search.judge.draws).all():
        return []
    at_input = torch.zeros_like(search.attempt[rows])
    probes, reason = {}, ""
    for bridge in (False, True):
        try:
            probes[bridge] = _probe(search, rows, at_input, bridge)
        except Exception as error:  # A function written for NumPy fails on tensors in any way.
            reason = reason or f" (it raises {type(error.__cause__ or error).__name__} if asked)"
    if len(probes) == 2 and _alike(probes[False].gradient, probes[True].gradient):
        del probes[True]

    routes = []
    for bridge, probe in sorted(probes.items(), key=lambda item: -item[1].alive):
        moved = _probe(search, rows, _typical_move(search, rows, probe), bridge)
        shifts = tuple(
            float((after - before).float().square().nanmean().sqrt())
            if after.shape == before.shape
            else 0.0
            for before, after in zip(probe.activations, moved.activations, strict=False)
        )
        # Smoothing can find a slope where an activation is flat.
        if probe.alive or moved.alive or (not bridge and any(shifts)):
            routes.append(Route(bridge, shifts, draws))
    if not routes:
        search.findings.append(findings.NO_GRADIENT.format(reason=reason))
    elif routes[0].bridge:
        search.findings.append(findings.BRIDGED)
    if routes and draws > 1:
        search.findings.append(findings.AVERAGED.format(draws=draws))
    return routes


def _probe(search: Search, rows: Tensor, delta: Tensor, bridge: bool) -> _Probe:
    record, goal = RecordActivations(), search.goal[rows]
    modes: Modes = [lambda: record, Bridge] if bridge else [lambda: record]
    # The same draws each time, so that a random model's probes can be compared.
    with seeded(0):
        _, margin, gradient = search.differentiate(
            rows, search.region.origin[rows] + delta, lambda z, at: goal[at].margin(z), modes
        )
    return _Probe(gradient, margin, record.inputs)


def _alike(a: Tensor, b: Tensor) -> bool:
    return bool(((a - b).abs().amax(1) <= 0.01 * b.abs().amax(1)).all())


def _typical_move(search: Search, rows: Tensor, probe: _Probe) -> Tensor:
    """A perturbation of the size that the attack will make, along the gradient if there is one."""
    region = search.region[rows]
    blind = region.ball.sample(probe.gradient, region.eps, search.generator)
    direction = torch.where(probe.gradient.any(1, keepdim=True), -probe.gradient, blind)
    return region.project(2 * region.eps * region.ball.unit(direction))
