"""Whether a sample's answer depends on the other samples in its batch."""

import torch
from torch import Tensor

from feint.core.findings import Finding
from feint.errors import InputError
from feint.models.misreads.probe import Probe, leads, spread
from feint.models.network import Network
from feint.models.outputs import RULED_OUT

_MIXES = (
    "The model's answer for a sample depends on the other samples in its batch, so no verdict "
    "would hold. Common causes are batch statistics in eval mode, a layer without "
    "batch_first=True, and a softmax or a maximum over axis 0."
)
_ALONE = "Mend the model, or pass `batch_size=1` to judge each sample alone."
_SLIGHT = Finding(
    "batch_dependent",
    "The model's scores depend slightly on the rest of the batch, as after dynamic quantisation. "
    "Feint judged each sample alone.",
)

# Shares of the logits' spread. Dynamic quantisation moves them by about 1%.
_FLOAT_NOISE, _MUCH = 1e-4, 0.05
# Examples must clear this, so more would inflate the smallest perturbations.
_MOST_ROUNDING = 0.005
_MOST_REPEATS = 12
# Per sample: two rounds of four, and some left for judging it again alone
_LEAST_PASSES = 10


def check(probe: Probe, network: Network) -> bool:
    """Whether the samples mix slightly, so that each now gets a call of its own."""
    # A label shows a change only near the boundary, so it takes more samples.
    has_scores = "scores" in network.offers
    if probe.is_victim and not has_scores:
        return False
    rows = probe.rows(2 if has_scores else 8)
    if network.batch_size == 1 or probe.passes_left(rows) < _LEAST_PASSES:
        return False
    # Images often share their maximum. Beside a dimmed one, a batch's maximum shows.
    inputs = probe.inputs(rows)
    points = torch.stack([inputs, probe.dimmed(rows).to(inputs)], 1).flatten(0, 1)
    rows = rows.repeat_interleave(2)

    answer = probe.try_asking(rows, points)
    if answer is None:  # A model that takes no batch mixes none.
        return False
    logits = answer.logits.cpu()
    together, alone = leads(logits), _alone(probe, rows, points)
    scale = max(spread(together).max(), spread(leads(probe.clean_logits)).median())
    size = logits.abs().where(logits.abs() < RULED_OUT, 0).max()
    rounding = 8 * network.rounding * float(size)
    noise, much = (float(share * scale) + rounding for share in (_FLOAT_NOISE, _MUCH))

    drift = (together - alone).abs().amax(1)
    if drift.max() <= noise:
        return False
    if drift.mean() > much and _drift_beyond_chance(probe, rows, points, together, alone) > much:
        raise InputError(_MIXES, cure=_ALONE)
    if probe.is_random or not _follows_others(probe, rows, points, together, drift, noise):
        return False
    network.answer_alone(min(float(drift.max() / size), _MOST_ROUNDING), _SLIGHT)
    return True


def _alone(probe: Probe, rows: Tensor, points: Tensor) -> Tensor:
    pairs = zip(rows.split(1), points.split(1), strict=True)
    return leads(torch.cat([probe.ask(row, point).logits for row, point in pairs]))


def _drift_beyond_chance(
    probe: Probe, rows: Tensor, points: Tensor, together: Tensor, alone: Tensor
) -> float:
    """The mean drift over fresh draws, less five standard errors, in case the model is random."""
    differences = [together - alone]
    for _ in range(min(_MOST_REPEATS, max(1, probe.passes_left(rows) // 16))):
        differences.append(leads(probe.ask(rows, points).logits) - _alone(probe, rows, points))
    draws = torch.stack(differences)
    error = draws.std(0).amax(1) / len(draws) ** 0.5
    return float((draws.mean(0).abs().amax(1) - 5 * error).clamp(min=0).mean())


def _follows_others(
    probe: Probe, rows: Tensor, points: Tensor, together: Tensor, drift: Tensor, noise: float
) -> bool:
    """Whether the point that drifted most also changes in a batch of the same size.

    Kernels round differently for each batch size, but not for other values in other rows.
    """
    if probe.passes_left(rows) < len(rows) + 4:
        return True
    worst = int(drift.argmax())
    again = leads(probe.ask(rows, points).logits)
    if (again - together).abs().max() > noise:
        return False
    copies = probe.ask(rows[worst].expand_as(rows), points[worst].expand_as(points)).logits
    return bool((leads(copies) - together[worst]).abs().max() > noise)
