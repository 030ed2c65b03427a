"""The size, channels and order of axes in which a model takes images."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from feint.errors import InputError
from feint.files.data import limits

MODES = {1: "L", 3: "RGB", 4: "RGBA"}
FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
_LUMA = (0.299, 0.587, 0.114)  # ITU-R 601, as in Pillow


@dataclass(frozen=True)
class Layout:
    """Images of one size, and the resizing that brings others to it.

    Attributes:
        order: Channels `"first"` or `"last"`, `"plain"` for no channel axis, or `"row"` for
            channels last and flattened.
    """

    height: int
    width: int
    channels: int
    order: str
    crop_share: float = 1.0
    keep_aspect: bool = False
    interpolation: str = "bilinear"

    @classmethod
    def of(
        cls,
        own: tuple[int, int, int],
        shape: tuple[int | None, ...] | None,
        channel_axis: int | None,
        resizing: Mapping[str, Any] | None,
        flat: bool,
    ) -> "Layout":
        """What the model leaves free is taken from the images' `own` height, width and channels."""
        recipe = dict(resizing or {})
        asked = recipe.pop("size", None)
        height, width = asked or own[:2]
        limits.check("The size", height * width, limits.IMAGE_PIXELS, "pixels", "Lower --size.")
        if flat or (shape is not None and len(shape) == 1):
            count = math.prod(filter(None, shape)) if shape and all(shape) else None
            channels, rest = divmod(count, height * width) if count else (own[2], 0)
            if rest or channels not in MODES:
                raise InputError(
                    f"The model takes {count:,} features, which images of {height} by {width} "
                    "pixels do not give. Name the size that it was fitted on with --size."
                )
            return cls(height, width, channels, "row", **recipe)

        shape = shape or (None, None, None)
        size: tuple[int | None, ...]
        if len(shape) == 2:
            order, size, depth = "plain", shape, 1
        elif channel_axis == -1 or (not channel_axis and _ends_in_channels(shape)):
            order, size, depth = "last", shape[:-1], shape[-1] or own[2]
        else:
            order, size, depth = "first", shape[1:], shape[0] or own[2]
        if len(size) != 2 or depth not in MODES:
            raise InputError(
                f"The model takes samples shaped {shape}, which are not images of 1, 3 or 4 "
                "channels. Give it an .npz file of arrays in that shape."
            )
        fixed = (size[0] or height, size[1] or width)
        if asked and fixed != (height, width):
            raise InputError(
                f"The model takes images of {fixed[0]} by {fixed[1]} pixels, not {height} by "
                f"{width}. Leave --size out."
            )
        return cls(*fixed, depth, order, **recipe)

    @property
    def channel_axis(self) -> int | None:
        return {"first": 1, "last": -1}.get(self.order)

    @property
    def shape(self) -> tuple[int, ...]:
        """One sample's."""
        return self.arrange(np.empty((0, self.height, self.width, self.channels))).shape[1:]

    def arrange(self, pictures: np.ndarray) -> np.ndarray:
        """From (samples, height, width, channels) to what the model takes."""
        if self.order == "row":
            return pictures.reshape(len(pictures), self.height * self.width * self.channels)
        if self.order == "plain":
            return pictures[..., 0]
        return np.moveaxis(pictures, -1, 1) if self.order == "first" else pictures

    def pictures(self, x: np.ndarray) -> np.ndarray:
        """The inverse of `arrange`."""
        if self.order == "first":
            return np.moveaxis(x, 1, -1)
        return x.reshape(len(x), self.height, self.width, self.channels)

    def fit(self, image: Image.Image) -> np.ndarray:
        """An 8-bit image as (height, width, channels)."""
        mode = MODES[self.channels]
        image = self._resized(image if image.mode == mode else image.convert(mode))
        return np.asarray(image).reshape(self.height, self.width, self.channels)

    def fit_array(self, pixels: np.ndarray) -> np.ndarray:
        """Like `fit`, for an array of uint8 or floats with its channels last."""
        if pixels.dtype == np.uint8:
            return self.fit(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))
        low, high = pixels.min(), pixels.max()
        if pixels.shape[2] != self.channels:
            colour = pixels.repeat(3, 2) if pixels.shape[2] == 1 else pixels[..., :3]
            opaque = np.dstack([colour, np.ones_like(colour[..., 0])])
            pixels = {1: (colour @ _LUMA)[..., None], 3: colour, 4: opaque}[self.channels]
        if pixels.shape[:2] != (self.height, self.width):
            planes = np.moveaxis(pixels, 2, 0).astype(np.float32)
            pixels = np.dstack([np.asarray(self._resized(Image.fromarray(p))) for p in planes])
        # A bicubic filter overshoots at edges.
        return pixels.clip(min(low, 0), max(high, 1))

    def _resized(self, image: Image.Image) -> Image.Image:
        """Resizes, then crops the centre, with torchvision's roundings.

        An image that has the model's size already is left alone, so examples read back unchanged.
        """
        size = (self.width, self.height)
        if image.size == size:
            return image
        wide, high = (math.floor(side / self.crop_share + 1e-6) for side in size)
        if self.keep_aspect:
            wide, high = (
                max(wide, high * image.width // image.height),
                max(high, wide * image.height // image.width),
            )
        cure = "Crop it to a more even shape."
        limits.check("A resized image", wide * high, limits.IMAGE_PIXELS, "pixels", cure)
        left, top = round((wide - self.width) / 2), round((high - self.height) / 2)
        image = image.resize((wide, high), FILTERS[self.interpolation])
        return image.crop((left, top, left + self.width, top + self.height))

    def changes(self, own: set[tuple[int, int, int]]) -> list[str]:
        """Findings on what was done to images of these heights, widths and channels."""
        size, found = f"{self.height} by {self.width} pixels", []
        fitting = {shape[:2] == (self.height, self.width) for shape in own}
        if False in fitting:
            cropped = " and cropped" * (self.crop_share < 1 or self.keep_aspect)
            found.append(f"Images were resized ({self.interpolation}){cropped} to {size}.")
        if True in fitting and self.crop_share < 1:
            found.append(f"Images that had {size} already were not cropped.")
        if any(shape[2] != self.channels for shape in own):
            mode = "greyscale" if self.channels == 1 else MODES[self.channels]
            found.append(f"Images were converted to {mode}.")
        return found


def _ends_in_channels(shape: tuple[int | None, ...]) -> bool:
    first, last = (size if size in MODES else math.inf for size in (shape[0], shape[-1]))
    return bool(last and first and last < first)
