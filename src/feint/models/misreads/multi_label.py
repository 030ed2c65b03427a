"""Whether a model scores each tag on its own, so that its top score is not its answer."""

import torch
from torch import Tensor, nn

from feint.errors import InputError
from feint.models.misreads.probe import Probe, spread
from feint.models.network import Network
from feint.models.outputs import PER_TAG, outside_unit
from feint.models.watch import ScriptWatch

_MULTI_LABEL = (
    "The model looks multi-label: {evidence}. Feint judges by the top score, and would miss a tag "
    "that an attack turns on or off. {per_tag}"
)
_TOP_SCORE = (
    'If the top score really is the model\'s answer, pass `outputs="{outputs}"` (for a transfer '
    "victim, in victim_options)."
)

_FAR = 100
_ENOUGH_SAMPLES = 10


def check(probe: Probe, network: Network) -> None:
    stated = network.options.outputs is not None or network.options.threshold is not None
    if stated or network.output_format.columns == 1:
        return
    if any(map(_declares_tags, network.modules)):
        evidence, outputs = "its config says multi_label_classification", "logits"
    elif _scores_each_tag(probe, network):
        evidence = "each output has a probability of its own, as from a sigmoid"
        outputs = "logits" if outside_unit(probe.clean.scores) else "probabilities"
    else:
        return
    raise InputError(
        _MULTI_LABEL.format(evidence=evidence, per_tag=PER_TAG),
        cure=_TOP_SCORE.format(outputs=outputs),
    )


def _declares_tags(module: nn.Module) -> bool:
    """Whether it is a transformers model that calls itself multi-label."""
    config = vars(module).get("config")
    return getattr(config, "problem_type", None) == "multi_label_classification"


def _scores_each_tag(probe: Probe, network: Network) -> bool:
    if network.ending in ("linear", "softmax", "log_softmax"):
        return False
    scores = probe.clean.scores[~probe.clean.scores.isnan().any(1)]
    if not len(scores):
        return False
    if outside_unit(scores):
        # The logarithms of a sigmoid
        return network.ending == "sigmoid" and not _sum_to_one(scores.exp(), network)
    if _last_layer(probe, network) == "sigmoid":
        if not _sum_to_one(scores, network):
            return True
    elif _sum_to_one(scores, network) or not spread(scores).any():
        return False

    # Logits can lie in [0, 1] too, but they leave it far from the data. Radial scores vanish there.
    far = _far_scores(probe)
    if far is None:
        return len(scores) >= _ENOUGH_SAMPLES and _two_at_once(scores)
    bounded = not outside_unit(far) and bool((far > 1e-12).any())
    return bounded and _two_at_once(torch.cat([scores, far]))


def _last_layer(probe: Probe, network: Network) -> str | None:
    if not network.is_scripted:
        return network.last_layer
    row = probe.rows(1)
    # Optimised graphs fuse their last steps.
    with torch.jit.optimized_execution(False), ScriptWatch() as watch:
        probe.try_asking(row, probe.inputs(row))
    return watch.last_layer or network.last_layer


def _sum_to_one(scores: Tensor, network: Network) -> bool:
    return bool(((scores.sum(1) - 1).abs() <= 1e-3 + 2 * network.rounding).all())


def _two_at_once(scores: Tensor) -> bool:
    """No softmax gives this, even if it is rounded or cut down to some of its classes."""
    return bool((scores.topk(2).values.sum(1) > 1.02).any())


def _far_scores(probe: Probe) -> Tensor | None:
    if probe.is_table:
        return None
    rows = probe.rows(2)
    inputs = probe.inputs(rows)
    centred = inputs - inputs.mean(1, keepdim=True)
    answer = probe.try_asking(
        rows.repeat(4), _FAR * torch.cat([inputs, -inputs, centred, -centred])
    )
    return None if answer is None else answer.scores.nan_to_num(0)
