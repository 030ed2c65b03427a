"""Finds out which gradients a model has, on a few of the samples."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from feint.attacks.gradients import Averaged, Backprop, Smoothing
from feint.attacks.objectives import Margin
from feint.core.eval_mode import seeded
from feint.evaluation import findings
from feint.models.backward.choose import STRAIGHT_THROUGH, try_gradients
from feint.models.backward.smoothing import RecordActivations
from feint.search.iterate import Gradient
from feint.search.oracle import Backward, Query
from feint.search.search import Search

_PROBES = 8
_DRAWS = 8

Widths = tuple[float, float, float] | None  # as in `Smoothing`; `None` for no smoothing


@dataclass(frozen=True)
class GradientSource:
    """A way to a gradient that works on this model.

    Attributes:
        shifts: How far an attack moves each activation's input. Empty if none was found.
        draws: Over how many draws of the model gradients are averaged.
    """

    straight_through: bool
    shifts: tuple[float, ...]
    draws: int

    def gradient(self, widths: Widths) -> Gradient:
        smoothing = Smoothing(self.shifts, *widths) if widths and self.shifts else None
        gradient = Backprop(self.straight_through, smoothing)
        return Averaged(gradient, self.draws) if self.draws > 1 else gradient


@dataclass(frozen=True)
class _Probe:
    gradient: Tensor
    activations: list[Tensor]


def describe_outputs(search: Search) -> None:
    logits, model = search.judge.clean_logits, search.model
    if model.classes is not None:  # An estimator's scores are read from its parts.
        return
    if model.output_format.probabilities:
        source = "the logits behind them" if model.output_format.unsquashed else "their logarithms"
        search.findings.append(findings.PROBABILITIES.format(source=source))
    elif (
        search.goal.margin(logits).abs().nanmedian() > 80 or logits.amax(1).abs().nanmedian() > 1e3
    ):
        search.findings.append(findings.SATURATED)


def find_sources(search: Search) -> list[GradientSource]:
    """The ways to a gradient, most promising first. There may be none."""
    if "gradients" not in search.model.offers:
        search.findings.append(findings.NO_GRADIENT.format(reason=""))
        return []
    rows = _probe_rows(search)
    if not len(rows):
        return []
    probes: dict[bool, _Probe] = {}

    def at_inputs(modes: object) -> Tensor:
        probes[bool(modes)] = _probe(search, rows, 0.0, straight_through=bool(modes))
        return probes[bool(modes)].gradient

    trials, error = try_gradients(at_inputs, may_be_cut=search.model.may_be_cut, compare=True)
    sources, draws = [], _DRAWS if search.judge.is_random else 1
    for trial in trials:
        through, probe = trial.straight_through, probes[trial.straight_through]
        moved = _probe(search, rows, _typical_move(search, rows, probe), through)
        shifts = _shifts(probe, moved)
        # Smoothing can find a gradient where an activation is flat.
        if trial.alive or moved.gradient.any() or (not through and any(shifts)):
            sources.append(GradientSource(through, shifts, draws))
    if not sources:
        reason = f" (it raises {type(error.__cause__ or error).__name__} if asked)" if error else ""
        search.findings.append(findings.NO_GRADIENT.format(reason=reason))
    elif sources[0].straight_through:
        search.findings.append(STRAIGHT_THROUGH)
    if sources and draws > 1:
        search.findings.append(findings.AVERAGED.format(draws=draws))
    return sources


def recalibrated(search: Search, sources: list[GradientSource]) -> list[GradientSource]:
    """The same sources, with shifts measured at the region's present radius."""
    rows = _probe_rows(search)

    def measured(source: GradientSource) -> GradientSource:
        probe = _probe(search, rows, 0.0, source.straight_through)
        moved = _probe(search, rows, _typical_move(search, rows, probe), source.straight_through)
        return replace(source, shifts=_shifts(probe, moved))

    return [measured(source) if source.shifts and len(rows) else source for source in sources]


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


def _probe(search: Search, rows: Tensor, delta: Tensor | float, straight_through: bool) -> _Probe:
    record = RecordActivations()
    backward = Backward(straight_through=straight_through, inner=[lambda: record])
    query = Query(rows, search.region.origin[rows] + delta)
    # The same draws each time, so that a random model's probes can be compared.
    with seeded(0):
        estimate = search.oracle.gradient(query, Margin(), search.goal[rows], backward)
    return _Probe(estimate.gradient, record.inputs)


def _typical_move(search: Search, rows: Tensor, probe: _Probe) -> Tensor:
    """A perturbation of the size that the attack will make, along the gradient if there is one."""
    region = search.region[rows]
    blind = region.ball.sample(probe.gradient, region.eps, search.generator)
    direction = torch.where(probe.gradient.any(1, keepdim=True), -probe.gradient, blind)
    if region.ball.is_sparse:
        # Few features move, but any might, and each by much.
        reach = region.width if region.ball.counts else region.eps.clamp(max=region.width)
        return region.clip(direction.sign() * reach / 2)
    return region.project(2 * region.eps * region.ball.unit(direction))
