"""Where stickers go: masks and outlines that the user gives, and masks made of rectangles."""

import math
import os
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from feint.core.arrays import as_array, samples
from feint.core.images import FILE_DEPTHS, ImageLayout
from feint.errors import InputError
from feint.physical.geometry import Size, at_most, disc, enlarge, size_of
from feint.physical.photos import open_image

_SHARE_OF_CROP = 0.75  # Crops for classifiers usually keep a border round the object.
_GRID = 32


def read_mask(given: Any, name: str) -> Tensor:
    """A boolean (H, W), true where an image or array is bright, or opaque if it has holes."""
    if isinstance(given, str | os.PathLike):
        given = open_image(given)
    if isinstance(given, Image.Image):
        given = np.asarray(given.convert("RGBA"))
    values = as_array(samples(given, name)).astype(np.float32)
    while values.ndim > 2 and len(values) == 1:
        values = values[0]
    # A first axis of 4 is likelier one mask for each photo than colour with alpha.
    layout = ImageLayout.of(values.shape, depths=FILE_DEPTHS if values.shape[-1] == 4 else (1, 3))
    if values.ndim == 3 and layout.basis != "absent":
        (planes,) = layout.images(values[None])
        values = planes[3] if len(planes) == 4 and np.ptp(planes[3]) > 0 else planes[:3].max(0)
    if values.ndim != 2 or not np.isfinite(values).all():
        raise InputError(
            f"{name} must be one finite image, shaped (height, width), for all photos. It has "
            f"shape {values.shape}."
        )
    marked = values > (127 if values.max() > 1 else 0.5)
    if not marked.any():
        raise InputError(f"{name} is empty. Mark where stickers may go with True, 1 or 255.")
    return torch.from_numpy(np.ascontiguousarray(marked))


def resized(mask: Tensor, size: Size, name: str) -> Tensor:
    """The pixels of another grid that are at least half inside the mask."""
    result = functional.adaptive_avg_pool2d(mask[None].float(), size)[0] >= 0.5
    if not result.any():
        raise InputError(
            f"Nothing is left of {name} at the photos' size, {size[1]} by {size[0]} pixels. Use "
            "wider pieces or larger photos."
        )
    return result


def read_outline(given: Any, size: Size, *, cornered: bool) -> Tensor:
    """Where the object is. By default, a disc that stays on round, octagonal and square ones."""
    if given is None:
        return disc(size, 1.0 if cornered else _SHARE_OF_CROP)
    if isinstance(given, str) and given == "full":
        return torch.ones(size, dtype=torch.bool)
    return resized(read_mask(given, "outline"), size, "outline")


class MaskBuilder:
    """Makes a mask of a few rectangles that are on the object, solid, and within the area.

    A box is (top, left, bottom, right), in the cells of a coarse grid over the object.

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
        for least in range(3 if min(grid) >= 24 else 2, 0, -1):
            largest = least**2 * int(self._pixels.max())
            if largest <= self._most_pixels and _places(self.allowed, least).any():
                break
        else:
            raise InputError(
                f"No sticker fits on {area:.1%} of this object at the model's resolution. Raise "
                "area, widen the outline, or pass a mask."
            )
        self._least = least  # the shortest side of a piece, in cells
        self._count = max(1, min(pieces, int(self.budget / (1.5 * least**2))))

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

    def at_equal_area(self, boxes: Tensor, gradient: Tensor) -> Tensor:
        """The part of a gradient that leaves the covered area as it is."""
        with torch.enable_grad():
            (growth,) = torch.autograd.grad(self.cover(boxes).sum(), boxes)
        return gradient - growth * (gradient * growth).sum() / growth.square().sum().clamp(min=1e-6)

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
