"""Modules that run a saved graph, in PyTorch or outside it."""

from torch import nn


class ExternalModule(nn.Module):
    """Says what cannot be learnt by watching its calls. It may sit inside any other model.

    Attributes:
        notes: What a report should say about it, in sentences.
        libraries: The packages that run it.
        widest: The values per sample in its widest activation, or 0 if unknown.
        rounding: The relative rounding error of its arithmetic, or 0 if unknown.
        has_stand_in: Whether it also holds a PyTorch imitation of itself.
        searching: Set on copies that the judge never sees, which then answer with the stand-in.
    """

    notes: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()
    has_gradients = True
    widest = 0
    rounding = 0.0
    has_stand_in = searching = False
