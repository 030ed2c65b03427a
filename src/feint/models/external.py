"""Models that run a saved graph, in PyTorch or outside it."""

from torch import nn

from feint.core.findings import Finding


class External:
    """A model that Feint read from a file, with what the file says of it.

    Attributes:
        notes: What a report should say about it.
        sample_shape: One sample's shape, with `None` for a free axis. `None` if unknown.
    """

    notes: tuple[Finding, ...] = ()
    sample_shape: tuple[int | None, ...] | None = None


class ExternalModule(External, nn.Module):
    """Says what cannot be learnt by watching its calls. It may sit inside any other model.

    Attributes:
        libraries: The packages that run it.
        widest: The values per sample in its widest activation, or 0 if unknown.
        rounding: The relative rounding error of its arithmetic, or 0 if unknown.
        has_stand_in: Whether it also holds a PyTorch imitation of itself.
    """

    libraries: tuple[str, ...] = ()
    has_gradients = True
    widest = 0
    rounding = 0.0
    has_stand_in = False

    def use_stand_in(self) -> None:
        """Answers with the imitation from now on. It is for copies that the judge never sees."""
