"""Recognises images whose whole levels, such as 0 to 255, are stored as floats."""

from collections.abc import Iterable

import torch
from torch import Tensor

from feint.threats.domains import LEVELS

# The widths of domains of 8, 10, 12 and 16 bits
_WIDTHS = (255, 256, 1023, 4095, 65535)
# Small counts, and a table's few columns, are whole without being levels.
_LEAST_PEAK, _LEAST_PIXELS, _BRIGHT_SHARE = 32, 64, 0.02


def hold_levels(blocks: Iterable[Tensor], low: Tensor, high: Tensor, *, is_flat: bool) -> bool:
    """Whether all values are whole, and the domain or else their range is that of an image.

    Args:
        blocks: The samples, as rows.
        low, high: Each feature's bounds.
        is_flat: Whether a sample has one axis, as a row of a table does.
    """
    width = high - low
    if width.max() < _LEAST_PEAK:
        return False
    stated = any(((width - known).abs() < 1e-3).all() for known in _WIDTHS)
    least, most, bright, count = torch.inf, -torch.inf, 0, 0
    for block in blocks:
        values = block.cpu().double()
        # Subtracting a mean from images and from their bounds leaves levels above the low bound.
        if not (_are_whole(values) or (stated and _are_whole(values - low.cpu()))):
            return False
        least, most = min(least, float(values.min())), max(most, float(values.max()))
        bright, count = bright + int((values > LEVELS / 2).sum()), count + values.numel()
    if stated:
        return True
    if is_flat and (len(width) < _LEAST_PIXELS or bright < _BRIGHT_SHARE * count):
        return False
    return least >= 0 and _LEAST_PEAK <= round(most) <= LEVELS


def _are_whole(values: Tensor) -> bool:
    return bool(((values - values.round()).abs() < 1e-3).all())
