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
            if largest <= self._most_pixels and self._places((self._least,) * 2).any():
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
        while not (places := self._places((side, side))).any():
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

    @staticmethod
    def at_equal_area(boxes: Tensor, slope: Tensor) -> Tensor:
        """The part of a gradient that leaves the boxes' total area as it is."""
        sides = (boxes[:, 2:] - boxes[:, :2]).flip(1)
        growth = torch.cat([-sides, sides], 1)
        return slope - growth * (slope * growth).sum() / growth.square().sum()

    def balanced(self, boxes: Tensor) -> Tensor:
        """The boxes, with all sides changed alike so that their areas add up to the budget."""
        middles, sides = self._split(boxes)
        sides = (sides + (self.budget - sides.prod(1).sum()) / sides.sum()).clamp(min=self._least)
        return torch.cat([middles - sides / 2, middles + sides / 2], 1)

    def cut(self, boxes: Tensor) -> Tensor:
        """The largest mask of whole cells near the boxes that keeps every limit, in pixels."""
        middles, sides = self._split(boxes)
        for growth in torch.arange(1, -float(sides.max()), -0.05):
            mask = torch.zeros_like(self.allowed)
            complete = True
            for middle, size in zip(middles, (sides + growth).round(), strict=True):
                larger = mask | self._whole_box(middle, size)
                fits = int(self._pixels[larger].sum()) <= self._most_pixels
                mask, complete = larger if fits else mask, complete and fits
            if complete:
                break
        return mask.flatten()[self._cell_of]

    def _whole_box(self, middle: Tensor, size: Tensor) -> Tensor:
        """The nearest box on the object, shortened if it fits nowhere."""
        sides = size.clamp(min=self._least).minimum(torch.tensor(self.allowed.shape)).int().tolist()
        while not (places := self._places((sides[0], sides[1]))).any():
            sides[sides.index(max(sides))] -= 1
        starts = places.nonzero()
        top, left = starts[
            (starts + torch.tensor(sides) / 2 - middle).norm(dim=1).argmin()
        ].tolist()
        box = torch.zeros_like(self.allowed)
        box[top : top + sides[0], left : left + sides[1]] = True
        return box

    def _places(self, size: tuple[int, ...]) -> Tensor:
        """The top left cells from which a box of that size stays on the object."""
        if min(side - wanted for side, wanted in zip(self.allowed.shape, size, strict=True)) < 0:
            return torch.zeros(0, dtype=torch.bool)
        return functional.avg_pool2d((~self.allowed)[None].float(), size, 1)[0] == 0

    def _split(self, boxes: Tensor) -> tuple[Tensor, Tensor]:
        sides = (boxes[:, 2:] - boxes[:, :2]).clamp(min=self._least)
        return (boxes[:, 2:] + boxes[:, :2]) / 2, sides
