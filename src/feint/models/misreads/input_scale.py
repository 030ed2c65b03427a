"""Whether a network answers one class for nearly all images because their scale is wrong.

To a network for values from 0 to 255, all of [0, 1] is nearly black. So its logits hardly move from
black to white, whereas those of a right one do, even if its samples are all of one class.
"""

import torch
from torch import Tensor

from feint.errors import InputError
from feint.models.base import Answer
from feint.models.misreads.probe import Probe, leads, spread
from feint.models.network import Network
from feint.models.normalize import Normalized
from feint.threats.domains import LEVELS

_TAKES_RAW = (
    "The model answers one class for nearly every sample, and seems to take values from 0 to 255, "
    "while it gets them divided by 255."
)
_GIVE_RAW = (
    "Use `feint.normalized(model, 0, 1 / 255)`, or pass the raw values with `domain=(0, 255)` and "
    "eps in levels. If it does take [0, 1], say so with `feint.normalized(model, 0, 1)`."
)
_TAKES_UNIT = (
    "The model answers one class for nearly every sample, and seems to take values in [0, 1], "
    "while it gets uint8 values from 0 to 255."
)
_GIVE_UNIT = (
    "Give the threat `domain=feint.Pixels()`, with eps such as 8/255. If it does take 0 to 255, "
    "pass x as floats."
)

_NEARLY_ALL = 0.9
_ROWS = 16
# In logits. From black to white a trained network moves by several, or by a 255th of that.
_SMALL_MOVE, _HUGE_LOGITS = 0.25, 100


def check(probe: Probe, network: Network, labels: Tensor | None, *, eight_bit: bool) -> None:
    prediction = probe.clean.prediction
    if probe.is_table or prediction.bincount().max() < _NEARLY_ALL * len(prediction):
        return
    rows = probe.rows(_ROWS)
    if labels is not None:
        right = prediction == labels
        rows = torch.cat([probe.rows(_ROWS, right), probe.rows(_ROWS, ~right)])
    if eight_bit and not probe.points.is_floating_point():
        if _takes_unit(probe, rows, labels):
            raise InputError(_TAKES_UNIT, cure=_GIVE_UNIT)
        return
    if _is_stated_unit(network) or not _are_levels(probe.inputs(rows)):
        return
    if _takes_raw(probe, rows, labels, eight_bit):
        raise InputError(_TAKES_RAW, cure=_GIVE_RAW)


def _is_stated_unit(network: Network) -> bool:
    """Whether it is normalised by statistics of [0, 1], as hub models are."""
    wrappers = (module for module in network.modules if isinstance(module, Normalized))
    return any(wrapper.std.max() <= 1 and wrapper.mean.max() <= 1 for wrapper in wrappers)


def _are_levels(inputs: Tensor) -> bool:
    levels = inputs * LEVELS
    return bool(((levels - levels.round().clamp(0, LEVELS)).abs() < 1e-3).all())


def _takes_raw(probe: Probe, rows: Tensor, labels: Tensor | None, eight_bit: bool) -> bool:
    black = torch.zeros_like(probe.inputs(rows[:1]))
    ends = probe.try_asking(rows[[0, -1]], torch.cat([black, black + 1]))
    if ends is None:
        return False
    logits = leads(torch.cat([ends.logits, probe.clean_logits]))
    # How far any logit moves from black to white and over the samples, and their spread at black
    move, lead = float(spread(logits, 0).max()), float(spread(logits[:1]))
    # A right model with a cautious bias also gains from the raw scale, but its logits move.
    if move > _SMALL_MOVE and move > lead / 10:
        return False
    other = _on_other_scale(probe, rows, LEVELS)
    if other is None:
        return False
    if "scores" not in probe.model.offers:
        return _is_better(probe, rows, labels, other.prediction, suspect=False)

    # An untrained network responds little too, so floats, which the user scaled, need more.
    faint = eight_bit and move < _SMALL_MOVE
    wakes = (leads(other.logits) - leads(probe.clean.logits[rows])).abs().max() > 8 * move
    if faint and move < lead / 10 and wakes:  # Even if the samples are all of that one class
        if labels is None or _accuracy(other.prediction, labels[rows]) >= 0.5:
            return True
        return _accuracy(probe.clean.prediction, labels) >= 0.75
    suspect = move < lead / 50 or (faint and move < lead / 3)
    return _is_better(probe, rows, labels, other.prediction, suspect=suspect)


def _takes_unit(probe: Probe, rows: Tensor, labels: Tensor | None) -> bool:
    huge = bool(spread(leads(probe.clean_logits)).median() > _HUGE_LOGITS)
    if not huge and (labels is None or (probe.clean.prediction == labels).all()):
        return False
    other = _on_other_scale(probe, rows, 1 / LEVELS)
    if other is None:
        return False
    moves = bool(spread(leads(other.logits), 0).max() > 1)
    return _is_better(probe, rows, labels, other.prediction, suspect=huge and moves)


def _on_other_scale(probe: Probe, rows: Tensor, factor: float) -> Answer | None:
    answer = probe.try_asking(rows, factor * probe.inputs(rows))
    return None if answer is None or answer.scores.isnan().any() else answer


def _is_better(
    probe: Probe, rows: Tensor, labels: Tensor | None, other: Tensor, *, suspect: bool
) -> bool:
    """Whether the other scale's predictions are. A `suspect` model needs less evidence."""
    before = probe.clean.prediction[rows]
    varied = len(other.unique()) > 1 and not torch.equal(other, before)
    if labels is None:
        return suspect and varied
    accuracy = _accuracy(other, labels[rows])
    gain = accuracy - _accuracy(before, labels[rows])
    if suspect:
        return gain > 0 and accuracy >= 0.6
    return varied and len(rows) >= _ROWS and gain >= 0.2 and accuracy >= 0.75


def _accuracy(prediction: Tensor, labels: Tensor) -> float:
    return float((prediction == labels).float().mean())
