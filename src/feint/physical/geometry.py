"""Resizing, perspective and pasting, on float images shaped (N, C, H, W).

Points are (x, y), and run from -1 to 1 between an image's outer edges.
"""

from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from feint.core import checks
from feint.errors import InputError

Size = tuple[int, int]  # (height, width)

SQUARE = torch.tensor([[-1.0, -1.0], [1.0, -1.0], [1.0, 1.0], [-1.0, 1.0]], dtype=torch.float64)


def size_of(images: Tensor) -> Size:
    return images.shape[-2], images.shape[-1]


def read_size(size: Any) -> Size:
    pair = (size, size) if isinstance(size, Integral) else size
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise InputError(f"size must be a number of pixels or (height, width), not {size!r}.")
    for side in pair:
        checks.integer("size", side)
    return int(pair[0]), int(pair[1])


def at_most(size: Size, longest: float) -> Size:
    """The size, shrunk in proportion until its longer side fits."""
    factor = min(1, longest / max(size))
    return max(1, round(size[0] * factor)), max(1, round(size[1] * factor))


def resize(images: Tensor, size: Size) -> Tensor:
    """Bilinear with antialiasing, as Pillow and torchvision resize."""
    if size_of(images) == size:
        return images
    return functional.interpolate(images, size, mode="bilinear", antialias=True)


def enlarge(images: Tensor, size: Size) -> Tensor:
    """Repeats pixels, so that no new colours appear."""
    if size_of(images) == size:
        return images
    return functional.interpolate(images, size, mode="nearest-exact")


def fit(images: Tensor, size: Size) -> Tensor:
    """A print at another size: sharp where it grows, and averaged where it shrinks."""
    grows = size[0] >= images.shape[-2] and size[1] >= images.shape[-1]
    return enlarge(images, size) if grows else resize(images, size)


def centres(count: int, device: torch.device | None = None) -> Tensor:
    """Where the pixels of a row or column lie."""
    return (2 * torch.arange(count, device=device, dtype=torch.float32) + 1) / count - 1


def disc(size: Size, radius: float) -> Tensor:
    """True inside the centred ellipse that spans that share of the height and width."""
    return centres(size[0])[:, None] ** 2 + centres(size[1]) ** 2 <= radius**2


def onto_square(corners: Tensor) -> Tensor:
    """The homographies (N, 3, 3) that take each four corners (N, 4, 2) to `SQUARE`'s.

    They are scaled so that points on the corners' side of the horizon have a positive depth.
    """

    def from_basis(points: Tensor) -> Tensor:
        columns = functional.pad(points.double(), (0, 1), value=1).mT
        return columns[..., :3] * torch.linalg.solve(columns[..., :3], columns[..., 3:]).mT

    return (from_basis(SQUARE) @ torch.linalg.inv(from_basis(corners))).float()


def extent(corners: Tensor, size: Size) -> Size:
    """The size of the typical quadrilateral (N, 4, 2), in the pixels of an image of that size."""
    pixels = corners * corners.new_tensor(size[::-1]) / 2
    top, right, bottom, left = (pixels.roll(-1, 1) - pixels).norm(dim=2).unbind(1)
    return typical(torch.stack([left + right, top + bottom], 1) / 2)


def typical(sizes: Tensor | list[Size]) -> Size:
    height, width = torch.as_tensor(sizes).float().median(0).values.round().clamp(min=1).tolist()
    return int(height), int(width)


def warp(images: Tensor, homographies: Tensor, size: Size, outside: str) -> Tensor:
    """New images of that size, whose point p shows the old image's point H p."""
    y, x = torch.meshgrid(*(centres(side, images.device) for side in size), indexing="ij")
    points = torch.stack([x, y, torch.ones_like(x)]).flatten(1)
    mapped = homographies.to(images.device) @ points
    # Whatever is beyond the horizon lands far outside the image.
    grid = (mapped[:, :2] / mapped[:, 2:].clamp(min=1e-6)).clamp(-8, 8).mT.reshape(-1, *size, 2)
    return functional.grid_sample(images, grid, padding_mode=outside, align_corners=False)


def eight_bit(images: Tensor) -> Tensor:
    return (images * 255).round() / 255


def as_bytes(images: Tensor) -> np.ndarray:
    """One image or many, as uint8 with the channels last."""
    return (images * 255).round().byte().movedim(-3, -1).contiguous().numpy()


def as_layer(colours: Tensor, mask: Tensor) -> Tensor:
    """Colours (C, H, W) times their opacity (H, W), with that as a last channel.

    In this form a layer can be resized and warped without colours bleeding out of the mask.
    """
    return torch.cat([colours * mask, mask[None].to(colours)])


def stick(images: Tensor, layers: Tensor, exposure: Tensor | float) -> Tensor:
    """Images (N, C, H, W) under layers that are already in place."""
    return images * (1 - layers[:, -1:]) + exposure * layers[:, :-1]
