"""Where the object is in a photo, how brightly it is lit, and how stickers look on it."""

import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.core.arrays import as_array
from feint.errors import InputError
from feint.physical import geometry
from feint.physical.geometry import Size, size_of
from feint.physical.photos import Photos


@dataclass(frozen=True)
class Scene:
    """One photo of the object.

    Attributes:
        image: (C, H, W), in [0, 1].
        corners: (4, 2), from -1 to 1 across the photo. `None` means that it is an aligned crop.
    """

    image: Tensor
    corners: Tensor | None = None

    @property
    def object_size(self) -> Size:
        size = size_of(self.image)
        return size if self.corners is None else geometry.extent(self.corners[None], size)

    @cached_property
    def whiteness(self) -> float:
        """The level of the object's brightest parts, which stands for the light on it."""
        middle = self.framed((32, 32), 0.0).image.amax(0)[geometry.disc((32, 32), 0.75)]
        return float(middle.quantile(0.95))

    @property
    def fingerprint(self) -> int:
        return zlib.crc32((self.image * 255).round().byte().numpy().tobytes())

    def exposure(self, white: float) -> float:
        return exposure_of(self.whiteness, white)

    def framed(self, size: Size, margin: float | None) -> "Scene":
        """The photo at that size: all of it, or the object's box with a margin on every side."""
        image, corners = self.image, self.corners
        if corners is not None and margin is not None:
            sides = torch.tensor(size_of(image)[::-1])
            pixels = (corners + 1) / 2 * sides
            low, high = pixels.aminmax(dim=0)
            low, high = (
                (low - margin * (high - low)).round(),
                (high + margin * (high - low)).round(),
            )
            high = high.maximum(low + 1)
            for axis, start, stop, side in zip((2, 1), low, high, sides, strict=True):
                image = image.index_select(
                    axis, torch.arange(int(start), int(stop)).clamp(0, side - 1)
                )
            corners = 2 * (pixels - low) / (high - low) - 1
        return Scene(geometry.resize(image[None], size)[0].clamp(0, 1), corners)

    def with_stickers(self, layer: Tensor, exposure: float = 1.0) -> tuple["Scene", Tensor]:
        """The scene with a layer stuck on, and where that changed it, (1, H, W)."""
        placed = geometry.fit(layer[None], self.object_size)
        if self.corners is not None:
            homography = geometry.onto_square(self.corners[None])
            placed = geometry.warp(placed, homography, size_of(self.image), "zeros")
        touched = placed[0, -1:] > 1e-3
        stuck = geometry.eight_bit(stick(self.image[None], placed, exposure)[0].clamp(0, 1))
        return Scene(torch.where(touched, stuck, self.image), self.corners), touched


def exposure_of(whiteness: float, white: float) -> float:
    """How bright white paper looks in a photo, if it is 1 where the whiteness is `white`."""
    return min(1.0, whiteness / white) if white else 1.0


def as_layer(colours: Tensor, mask: Tensor) -> Tensor:
    """Colours (C, H, W) times their opacity (H, W), with that as a last channel.

    In this form a layer can be resized and warped without colours bleeding out of the mask.
    """
    return torch.cat([colours * mask, mask[None].to(colours)])


def stick(images: Tensor, layers: Tensor, exposure: Tensor | float) -> Tensor:
    """Images (N, C, H, W) under layers that are already in place."""
    return images * (1 - layers[:, -1:]) + exposure * layers[:, :-1]


class Scenes:
    """Photos together with their corners, which are in pixels: (N, 4, 2), or `None`."""

    def __init__(self, photos: Photos, corners: np.ndarray | None) -> None:
        self.photos, self.corners = photos, corners

    def __len__(self) -> int:
        return len(self.photos)

    def __getitem__(self, index: int) -> Scene:
        image = self.photos[index]
        return Scene(image) if self.corners is None else locate(image, self.corners[index])


def locate(image: Tensor, pixels: np.ndarray) -> Scene:
    """The scene of a photo whose object has those corners, (4, 2)."""
    corners = 2 * torch.tensor(pixels).float() / torch.tensor(size_of(image)[::-1]) - 1
    low, high = corners.aminmax(dim=0)
    tiny = (np.ptp(pixels, axis=0) < 2).any()
    if tiny or (low > 1).any() or (high < -1).any() or corners.abs().max() > 5:
        raise InputError(
            f"The corners {pixels.round(2).tolist()} do not frame an object in a photo "
            f"{image.shape[2]} wide and {image.shape[1]} high. Give them in pixels, as (x, y)."
        )
    return Scene(image, corners)


def shared_corners(corners: np.ndarray | None) -> np.ndarray | None:
    """The corners of a fixed camera, which hold for its other photos too."""
    fixed = corners is not None and len(corners) > 1 and (corners == corners[0]).all()
    return corners[0] if corners is not None and fixed else None


def read_corners(given: Any, count: int, name: str, every: int = 1) -> np.ndarray | None:
    """Checked corners (count, 4, 2), of every k-th photo."""
    if given is None:
        return None
    try:
        rows = [as_array(row) for row in given]
        corners = np.array(rows, dtype=np.float64)
    except (TypeError, ValueError):
        corners = np.empty(0)
    corners = np.tile(corners, (count, 1, 1)) if corners.shape == (4, 2) else corners[::every]
    if corners.shape != (count, 4, 2) or not np.isfinite(corners).all():
        raise InputError(
            f"{name} must hold four finite (x, y) pairs for each photo, shaped (photos, 4, 2), or "
            "(4, 2) if they are the same in all."
        )
    edges = np.roll(corners, -1, 1) - corners
    following = np.roll(edges, -1, 1)
    turns = edges[..., 0] * following[..., 1] - edges[..., 1] * following[..., 0]
    if not (clockwise := (turns > 0).all(1)).all():
        raise InputError(
            f"{name}[{clockwise.argmin() * every}] does not go clockwise round a convex shape. The "
            "order is top left, top right, bottom right, bottom left, each as (x, y) with y down."
        )
    return corners
