"""Makes faster copies of a network, and keeps those that give its logits."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor, nn

from feint.core.eval_mode import seeded
from feint.models import fast
from feint.models.caller import Caller, modules_in
from feint.models.exported import fixed_batch, free_batches

Change = Callable[[nn.Module], object]

# Shares of the logits' spread
_FULL_TOLERANCE, _HALF_TOLERANCE = 1e-3, 0.1


@dataclass(frozen=True)
class Copy:
    name: str
    caller: Caller


@dataclass
class Copies:
    """The copies that searches use.

    Attributes:
        refused: Why each other copy is not used, by its name.
    """

    full: Copy | None = None
    half: Copy | None = None
    refused: dict[str, str] = field(default_factory=dict)

    def fastest_first(self, half: bool) -> list[Copy]:
        return [copy for copy in (self.half if half else None, self.full) if copy is not None]

    def drop(self, copy: Copy, error: Exception) -> None:
        self.refused[copy.name] = _reason(error)
        if copy is self.half:
            self.half = None
        else:
            self.full = None

    def add_plain(self, own: Caller) -> None:
        """A copy without changes, which needs no check."""
        self.full = self._checked("plain", own, [], lambda _: 0, 0)

    def tune(
        self,
        own: Caller,
        error_of: Callable[[Caller], float],
        fold: Change,
        half_dtype: torch.dtype | None,
    ) -> None:
        """Takes the first of several copies that is faithful, and casts it to `half_dtype` too.

        Args:
            error_of: How far a copy's logits are from the model's, as a share of their spread.
            fold: Merges a copy's batch norms into the layers before them.
        """
        layout, kernels = fast.use_channels_last, fast.use_faster_kernels
        chains = (fast.activate_in_place, fast.flatten_channels_last)
        recipes: dict[str, list[Change]] = {
            "folded and channels-last": [fold, *chains, layout, kernels],
            "folded": [fold, kernels],
            "channels-last": [layout, kernels],
            "plain": [],
        }
        full = None
        if own.batch is not None and fixed_batch(modules_in(own.model)):
            freed = replace(own, batch=None)
            full = self._checked("any batch", freed, [free_batches], error_of, _FULL_TOLERANCE)
        for name, changes in recipes.items():
            full = full or self._checked(name, own, changes, error_of, _FULL_TOLERANCE)
        self.full = full or self.full
        if full is not None and half_dtype is not None:
            halved = replace(full.caller, dtype=half_dtype)
            cast = partial(nn.Module.to, dtype=half_dtype)
            self.half = self._checked("half", halved, [cast], error_of, _HALF_TOLERANCE)

    def _checked(
        self,
        name: str,
        source: Caller,
        changes: list[Change],
        error_of: Callable[[Caller], float],
        tolerance: float,
    ) -> Copy | None:
        assert isinstance(source.model, nn.Module)
        try:
            with seeded(0):
                model = fast.frozen_copy(source.model)
                for change in changes:
                    change(model)
                caller = replace(source, model=model)
                error = error_of(caller)
        except Exception as failure:  # A model may resist copying in any way.
            self.refused[name] = _reason(failure)
            return None
        if not error <= tolerance:
            self.refused[name] = f"its logits are off by {error:.2g} of their spread"
            return None
        return Copy(name, caller)


def _reason(error: Exception) -> str:
    """The error's own words go to the log alone, since they may quote the user's data."""
    logging.getLogger("feint").debug("A copy of the model was refused.", exc_info=error)
    return f"it raises {type(error).__name__}"


def has_batch_norms(model: nn.Module) -> bool:
    return any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in model.modules())


def error_share(logits: Tensor, expected: Tensor, rounding: float) -> float:
    """The largest difference beyond rounding, as a share of the widest spread within a row."""
    excess = (logits - expected).abs().max() - 4 * rounding * expected.abs().max()
    spread = (expected.amax(1) - expected.amin(1)).max()
    return float(torch.where(excess <= 0, 0, excess / spread))
