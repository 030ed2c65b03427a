"""Finds out which gradients a model has, on a few of the samples."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from feint.attacks.gradients import Averaged, Backprop, Gradient, Smoothing
from feint.core.eval_mode import seeded
from feint.evaluation import findings
from feint.models.backward.bpda import BPDA
from feint.models.backward.smoothing import RecordActivations
from feint.models.base import Modes
from feint.search.search import Search

_PROBES = 8
_DRAWS = 8

Widths = tuple[float, float, float] | None  # as in `Smoothing`; `None` for no smoothing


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

    def gradient(self, widths: Widths) -> Gradient:
        smoothing = Smoothing(self.shifts, *widths) if widths and self.shifts else None
        gradient = Backprop(self.bridge, smoothing)
        return Averaged(gradient, self.draws) if self.draws > 1 else gradient


@dataclass(frozen=True)
class _Probe:
    gradient: Tensor
    activations: list[Tensor]

    @property
    def alive(self) -> int:
        return int(self.gradient.any(1).sum())


def describe_outputs(search: Search) -> None:
    logits, model = search.judge.clean_logits, search.model
    if model.classes is not None:  # An estimator's scores are read from its parts.
        return
    if model.output_format.probabilities:
        source = "the logits behind them" if model.unsquashed else "their logarithms"
        search.findings.append(findings.PROBABILITIES.format(source=source))
    elif (
        search.goal.margin(logits).abs().nanmedian() > 80 or logits.amax(1).abs().nanmedian() > 1e3
    ):
        search.findings.append(findings.SATURATED)


def note_misleading(search: Search) -> None:
    # Whole numbers and categories explain it, and nothing can be hidden in Feint's own copy.
    if search.model.may_be_random and not search.region.has_steps:
        search.findings.append(findings.MISLEADING)


def find_routes(search: Search) -> list[Route]:
    """The routes that give a gradient, most promising first. There may be none."""
    if "gradients" not in search.model.offers:
        search.findings.append(findings.NO_GRADIENT.format(reason=""))
        return []
    rows = _probe_rows(search)
    if not len(rows):
        return []
    probes, reason = {}, ""
    for bridge in (False, True) if search.model.may_be_random else (False,):
        try:
            probes[bridge] = _probe(search, rows, torch.zeros_like(search.attempt[rows]), bridge)
        except Exception as error:  # A function written for NumPy fails on tensors in any way.
            reason = reason or f" (it raises {type(error.__cause__ or error).__name__} if asked)"
    if len(probes) == 2 and _alike(probes[False].gradient, probes[True].gradient):
        del probes[True]

    routes, draws = [], _DRAWS if search.judge.draws > 1 else 1
    for bridge, probe in sorted(probes.items(), key=lambda item: -item[1].alive):
        moved = _probe(search, rows, _typical_move(search, rows, probe), bridge)
        shifts = _shifts(probe, moved)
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


def recalibrated(search: Search, routes: list[Route]) -> list[Route]:
    """The same routes, with shifts measured at the region's present radius."""
    rows = _probe_rows(search)

    def measured(route: Route) -> Route:
        probe = _probe(search, rows, torch.zeros_like(search.attempt[rows]), route.bridge)
        moved = _probe(search, rows, _typical_move(search, rows, probe), route.bridge)
        return replace(route, shifts=_shifts(probe, moved))

    return [measured(route) if route.shifts and len(rows) else route for route in routes]


def _probe_rows(search: Search) -> Tensor:
    rows = search.open_rows()[: min(_PROBES, search.model.batch_size)]
    return rows[search.budget.allows(rows, 5)]


def _shifts(probe: _Probe, moved: _Probe) -> tuple[float, ...]:
    """The root mean square change in each activation's input."""
    return tuple(
        float((after - before).float().square().nanmean().sqrt())
        if after.shape == before.shape
        else 0.0
        for before, after in zip(probe.activations, moved.activations, strict=False)
    )


def _probe(search: Search, rows: Tensor, delta: Tensor, bridge: bool) -> _Probe:
    record, goal = RecordActivations(), search.goal[rows]
    modes: Modes = [lambda: record, BPDA] if bridge else [lambda: record]
    # The same draws each time, so that a random model's probes can be compared.
    with seeded(0):
        _, _, gradient = search.differentiate(
            rows, search.region.origin[rows] + delta, lambda z, at: goal[at].margin(z), modes
        )
    return _Probe(gradient, record.inputs)


def _alike(a: Tensor, b: Tensor) -> bool:
    return bool(((a - b).abs().amax(1) <= 0.01 * b.abs().amax(1)).all())


def _typical_move(search: Search, rows: Tensor, probe: _Probe) -> Tensor:
    """A perturbation of the size that the attack will make, along the gradient if there is one."""
    region = search.region[rows]
    blind = region.ball.sample(probe.gradient, region.eps, search.generator)
    direction = torch.where(probe.gradient.any(1, keepdim=True), -probe.gradient, blind)
    if region.ball.p < 2:
        # Few features move, but any might, and each by much.
        reach = region.eps.clamp(max=region.width) if region.ball.p else region.width
        return region.clip(direction.sign() * reach / 2)
    return region.project(2 * region.eps * region.ball.unit(direction))
