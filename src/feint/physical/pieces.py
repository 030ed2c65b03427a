"""Masks made of a few rectangles, which one can cut out.

A box is (top, left, bottom, right), in the cells of a coarse grid over the object.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from feint.errors import InputError
from feint.physical.geometry import Size, at_most, enlarge, size_of

_GRID = 32


class Cutter:
    """Keeps boxes on the object, solid, and within the area.

    Attributes:
        allowed: The cells that lie wholly on the object.
        budget: The area that stickers may take, in cells.
    """

    def __init__(self, outline: Tensor, finest: Size, area: float, pieces: int) -> None:
        grid = at_most(finest, _GRID)
        cells = torch.arange(math.prod(grid)).float().reshape(1, 1, *grid)
        self._cell_of = enlarge(cells, size_of(outline))[0, 0].long()
        self._most_pixels = area * int(outline.sum())
        self.allowed = torch.ones(math.prod(grid), dtype=torch.bool)
        self.allowed[self._cell_of[~outline]] = False
        self.allowed = self.allowed.reshape(grid)
        self._pixels = torch.bincount(self._cell_of.flatten()).reshape(grid)
        self.budget = self._most_pixels / float(self._pixels.float().mean())
        for self._least in range(3 if min(grid) >= 24 else 2, 0, -1):
            largest = self._least**2 * int(self._pixels.max())
            if largest <= self._most_pixels and _places(self.allowed, self._least).any():
                break
        else:
            raise InputError(
                f"No sticker fits on {area:.1%} of this object at the model's resolution. Raise "
                "area, widen the outline, or pass a mask."
            )
        self._count = max(1, min(pieces, int(self.budget / (1.5 * self._least**2))))

    def thinned(self, opacity: Tensor) -> Tensor:
        """The nearest opacities in [0, 1] whose L1 norm is within the budget."""
        values = opacity[self.allowed]
        thresholds = torch.linspace(0, max(0, float(values.max())), 256)
        over = (values - thresholds[:, None]).clamp(0, 1).sum(1) > self.budget
        return (opacity - thresholds[over.sum()]).clamp(0, 1) * self.allowed

    def strongest(self, opacity: Tensor) -> Tensor:
        """Squares over the regions where the opacity is greatest, one after the other."""
        side = max(self._least, min(int(math.sqrt(self.budget / self._count)), *opacity.shape))
        while not (places := _places(self.allowed, side)).any():
            side -= 1
        left_over, boxes = opacity.clone(), []
        for _ in range(self._count):
            sums = functional.avg_pool2d(left_over[None], side, 1)[0]
            top, left = divmod(int(sums.masked_fill(~places, -math.inf).argmax()), sums.shape[1])
            boxes.append([top, left, top + side, left + side])
            left_over[top : top + side, left : left + side] = -opacity.mean()
        # An edge that lies exactly between two cells has no derivative.
        return self.balanced(torch.tensor(boxes) + 0.01)

    def cover(self, boxes: Tensor) -> Tensor:
        """The share of each cell under the boxes, which can be differentiated by their edges."""
        rows, columns = (
            (boxes[:, axis + 2, None] - torch.arange(side)).clamp(0, 1)
            - (boxes[:, axis, None] - torch.arange(side)).clamp(0, 1)
            for axis, side in enumerate(self.allowed.shape)
        )
        return (rows.T @ columns).clamp(max=1) * self.allowed

    def at_equal_area(self, boxes: Tensor, slope: Tensor) -> Tensor:
        """The part of a gradient that leaves the covered area as it is."""
        with torch.enable_grad():
            (growth,) = torch.autograd.grad(self.cover(boxes).sum(), boxes)
        return slope - growth * (slope * growth).sum() / growth.square().sum().clamp(min=1e-6)

    def balanced(self, boxes: Tensor) -> Tensor:
        """The boxes, with all sides changed alike so that they cover about the budget."""
        half_perimeter = (boxes[:, 2:] - boxes[:, :2]).sum().clamp(min=1)
        return self._grown(boxes, float((self.budget - self.cover(boxes).sum()) / half_perimeter))

    def _whole(self, boxes: Tensor) -> Tensor:
        """The cells under the rounded boxes, trimmed to the object and rid of slivers."""
        side = self._least
        starts = _places(self.cover((boxes + 0.5).floor()) > 0, side)
        padded = functional.pad(starts[None].float(), [side - 1] * 4)
        return functional.max_pool2d(padded, side, 1)[0] > 0

    def cut(self, boxes: Tensor) -> Tensor:
        """The largest mask of whole cells near the boxes that keeps every limit, in pixels."""
        for count in range(len(boxes), 0, -1):
            low, high, best = -float(_GRID), 1.0, torch.zeros_like(self.allowed)
            while high - low > 0.01:
                growth = (low + high) / 2
                mask = self._whole(self._grown(boxes[:count], growth))
                if int(self._pixels[mask].sum()) <= self._most_pixels:
                    low, best = growth, mask
                else:
                    high = growth
            if best.any():
                return best.flatten()[self._cell_of]
        start = _places(self.allowed, self._least).nonzero()[:1]
        return self._whole(torch.cat([start, start + self._least], 1)).flatten()[self._cell_of]

    def _grown(self, boxes: Tensor, growth: float) -> Tensor:
        middles = (boxes[:, 2:] + boxes[:, :2]) / 2
        sides = (boxes[:, 2:] - boxes[:, :2] + growth).clamp(min=self._least)
        return torch.cat([middles - sides / 2, middles + sides / 2], 1)


def _places(region: Tensor, side: int) -> Tensor:
    """The top left cells from which a square of that side stays in the region."""
    if side > min(region.shape):
        return torch.zeros(0, dtype=torch.bool)
    return functional.max_pool2d((~region)[None].float(), side, 1)[0] == 0
