"""The size, channels and order of axes in which a model takes images."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from feint.errors import InputError
from feint.files.data import limits

MODES = {1: "L", 3: "RGB", 4: "RGBA"}
FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
_LUMA = (0.299, 0.587, 0.114)  # ITU-R 601, as in Pillow
_MOST_UNEVEN = 16  # The ratio of sides past which a model's input is no picture


def is_row(shape: Sequence[int | None] | None) -> bool:
    """Whether samples of this shape are flat, as (784,), (784, 1) and (1, 1, 784) are."""
    if not shape:
        return False
    return len(shape) == 1 or (None not in shape and sum(size != 1 for size in shape) == 1)


def unknown_order(count: int) -> InputError:
    return InputError(
        f"The network takes rows of {count:,} values, and does not say whether a colour image goes "
        "into them channels first or last. Give it an array of rows, flattened in the order that "
        "it was trained on."
    )


@dataclass(frozen=True)
class Layout:
    """Images of one size, and the resizing that brings others to it.

    Attributes:
        order: Channels `"first"` or `"last"`, `"plain"` for no channel axis, or `"row"` for
            channels last and flattened.
        resize: A hub model's own resizing, in place of the other fields'.
    """

    height: int
    width: int
    channels: int
    order: str
    crop_share: float = 1.0
    keep_aspect: bool = False
    interpolation: str = "bilinear"
    resize: Callable[[Image.Image], Image.Image] | None = None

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
        if flat or is_row(shape):
            count = math.prod(filter(None, shape)) if shape and all(shape) else None
            channels, rest = divmod(count, height * width) if count else (own[2], 0)
            # Four times the values are far more often twice the side than an alpha channel.
            gains_alpha = channels == 4 and own[2] != 4 and not asked
            if rest or channels not in MODES or gains_alpha:
                raise InputError(
                    f"The model takes {count:,} features, which images of {height} by {width} "
                    "pixels do not give. Name the size that it was fitted on with --size."
                )
            if channels > 1 and not flat:
                raise unknown_order(height * width * channels)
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
        if fixed != (height, width) and _may_be_rearranged(own, (*fixed, depth)):
            raise InputError(
                f"The model takes samples shaped {shape}, which may be images of {height} by "
                f"{width} pixels with their values rearranged. Give it an .npz file of arrays in "
                f"that shape, or have the images resized with --size {fixed[0]}x{fixed[1]}."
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
        if self.resize is not None and pixels.shape[:2] != (self.height, self.width):
            if low < 0 or high > 1:
                raise InputError(
                    f"The model resizes images in [0, 1], and one ranges from {low:g} to {high:g}. "
                    "Save them without normalisation."
                )
            return self.fit_array(np.round(255 * pixels).astype(np.uint8)) / np.float32(255)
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
        cure = "Crop it to a more even shape."
        if self.resize is not None:
            stretched = max(size) ** 2 * max(image.size) // min(image.size)
            limits.check("A resized image", stretched, limits.IMAGE_PIXELS, "pixels", cure)
            if (resized := self.resize(image)).size != size:
                raise InputError(
                    f"The model's own resizing takes an image of {image.height} by {image.width} "
                    f"pixels to {resized.height} by {resized.width}, and a square one to "
                    f"{self.height} by {self.width}. Feint needs one size, so crop them square."
                )
            return resized
        wide, high = (math.floor(side / self.crop_share + 1e-6) for side in size)
        if self.keep_aspect:
            wide, high = (
                max(wide, high * image.width // image.height),
                max(high, wide * image.height // image.width),
            )
        limits.check("A resized image", wide * high, limits.IMAGE_PIXELS, "pixels", cure)
        left, top = round((wide - self.width) / 2), round((high - self.height) / 2)
        image = image.resize((wide, high), FILTERS[self.interpolation])
        return image.crop((left, top, left + self.width, top + self.height))

    def changes(self, own: set[tuple[int, int, int]]) -> list[str]:
        """Findings on what was done to images of these heights, widths and channels."""
        size, found = f"{self.height} by {self.width} pixels", []
        fitting = {shape[:2] == (self.height, self.width) for shape in own}
        if False in fitting and self.resize is not None:
            found.append(f"Images were brought to {size} by the model's own preprocessing.")
        elif False in fitting:
            cropped = " and cropped" if self.crop_share < 1 or self.keep_aspect else ""
            found.append(f"Images were resized ({self.interpolation}){cropped} to {size}.")
        if True in fitting and self._crops():
            found.append(f"Images that had {size} already were not cropped.")
        if any(shape[2] != self.channels for shape in own):
            mode = "greyscale" if self.channels == 1 else MODES[self.channels]
            found.append(f"Images were converted to {mode}.")
        return found

    def _crops(self) -> bool:
        """Whether resizing would change even an image that has the size already."""
        if self.resize is None:
            return self.crop_share < 1
        ramp = Image.radial_gradient("L").resize((self.width, self.height))
        ramp = ramp.convert(MODES[self.channels])
        return self.resize(ramp).tobytes() != ramp.tobytes()


def _may_be_rearranged(own: tuple[int, int, int], taken: tuple[int, int, int]) -> bool:
    """Whether a model may take planes as rows, or patches, which resizing would scramble."""
    short, long = sorted(taken[:2])
    is_strip = short == 1 or long > _MOST_UNEVEN * short
    return is_strip or (short != long and math.prod(own) == math.prod(taken))


def _ends_in_channels(shape: tuple[int | None, ...]) -> bool:
    first, last = (size if size in MODES else math.inf for size in (shape[0], shape[-1]))
    return bool(last and first and last < first)
