"""Refuses a network or function that would be taken for something else, and so look safe."""

from torch import Tensor

from feint.core.eval_mode import seeded
from feint.models.misreads import batch_mixing, input_scale, multi_label
from feint.models.misreads.probe import Probe
from feint.models.network import Network

__all__ = ["Probe", "check"]


def check(probe: Probe, labels: Tensor | None, *, eight_bit: bool) -> bool:
    """Says whether the model now answers one sample at a time, so that `probe.clean` is stale.

    Args:
        labels: The samples' class indices, if the user gave labels.
        eight_bit: Whether the user's samples are uint8.
    """
    if not isinstance(probe.model, Network):
        return False
    # A random model's later draws stay what they would be without these passes.
    with seeded(0):
        alone = batch_mixing.check(probe, probe.model)
        multi_label.check(probe, probe.model)
        input_scale.check(probe, probe.model, labels, eight_bit=eight_bit)
    return alone
