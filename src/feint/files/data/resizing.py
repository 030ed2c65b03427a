"""Brings images to the size, channels and order of axes in which a model takes them."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from feint.core.findings import Finding
from feint.core.images import FILE_DEPTHS, ImageLayout, channel_ends
from feint.errors import InputError
from feint.files.data import limits
from feint.files.spec import ModelSpec, Resize, is_row, unknown_order

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_LUMA = (0.299, 0.587, 0.114)  # ITU-R 601, as in Pillow
_MOST_UNEVEN = 16  # The ratio of sides past which a model's input is no picture


@dataclass(frozen=True)
class Resizer:
    """Turns any image into a sample.

    Attributes:
        flat: Whether a sample is the layout's values in one row.
        resize: A hub model's own resizing, in place of a bilinear one.
    """

    layout: ImageLayout
    flat: bool
    resize: Resize | None

    @classmethod
    def of(cls, spec: ModelSpec, height: int, width: int, channels: int) -> "Resizer":
        """What the model leaves free is taken from the images' own height, width and channels."""
        size = spec.size or (height, width)
        cure = "Give a smaller `size=(height, width)`."
        limits.check("The size", math.prod(size), limits.IMAGE_PIXELS, "pixels", cure)
        if spec.takes_table or is_row(spec.shape):
            return cls(_row_layout(spec, *size, channels), True, spec.resize)
        return cls(_layout(spec, size, (height, width, channels)), False, spec.resize)

    @property
    def shape(self) -> tuple[int, ...]:
        """One sample's."""
        return (math.prod(self.layout.shape),) if self.flat else self.layout.shape

    def arrange(self, pictures: np.ndarray) -> np.ndarray:
        """From (samples, height, width, channels) to what the model takes."""
        images = np.moveaxis(pictures, -1, 1)
        return self.layout.rows(images) if self.flat else self.layout.samples(images)

    def fit(self, image: Image.Image) -> np.ndarray:
        """An 8-bit image as (height, width, channels)."""
        mode = _MODES[self.layout.channels]
        return np.atleast_3d(self._resized(image if image.mode == mode else image.convert(mode)))

    def fit_array(self, pixels: np.ndarray) -> np.ndarray:
        """Like `fit`, for an array of uint8 or floats with its channels last."""
        if pixels.dtype == np.uint8:
            return self.fit(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))
        low, high, has_size = pixels.min(), pixels.max(), pixels.shape[:2] == self.layout.size
        if self.resize is not None and not has_size:
            if low < 0 or high > 1:
                raise InputError(
                    f"The model resizes images in [0, 1], and one ranges from {low:g} to {high:g}. "
                    "Save them without normalisation."
                )
            return self.fit_array(np.round(255 * pixels).astype(np.uint8)) / np.float32(255)
        if pixels.shape[2] != self.layout.channels:
            colour = pixels.repeat(3, 2) if pixels.shape[2] == 1 else pixels[..., :3]
            opaque = np.dstack([colour, np.ones_like(colour[..., 0])])
            pixels = {1: (colour @ _LUMA)[..., None], 3: colour, 4: opaque}[self.layout.channels]
        if not has_size:
            planes = np.moveaxis(pixels, 2, 0).astype(np.float32)
            pixels = np.dstack([self._resized(Image.fromarray(plane)) for plane in planes])
        # Rounding must not carry white past 1.
        return pixels.clip(min(low, 0), max(high, 1))

    def _resized(self, image: Image.Image) -> np.ndarray:
        """An image that has the size already is left alone, so examples read back unchanged."""
        height, width = self.layout.size
        if image.size == (width, height):
            return np.asarray(image)
        if self.resize is None:
            return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
        stretched = max(height, width) ** 2 * max(image.size) // min(image.size)
        cure = "Crop it to a more even shape."
        limits.check("A resized image", stretched, limits.IMAGE_PIXELS, "pixels", cure)
        if (resized := self.resize(image)).size != (width, height):
            raise InputError(
                f"The model's own resizing takes an image of {image.height} by {image.width} "
                f"pixels to {resized.height} by {resized.width}, and a square one to "
                f"{height} by {width}. Feint needs one size, so crop them square."
            )
        return np.asarray(resized)

    def changes(self, own: set[tuple[int, int, int]]) -> list[Finding]:
        """What was done to images of these heights, widths and channels."""
        size, found = "{} by {} pixels".format(*self.layout.size), []
        sizes, channels = {shape[:2] for shape in own}, self.layout.channels
        if sizes != {self.layout.size}:
            how = "the model's own preprocessing" if self.resize else "bilinear interpolation"
            found.append(Finding("images_resized", f"Images were resized to {size} by {how}."))
        if self.layout.size in sizes and self._crops():
            text = f"Images that had {size} already were not cropped."
            found.append(Finding("images_not_cropped", text))
        if any(shape[2] != channels for shape in own):
            mode = "greyscale" if channels == 1 else _MODES[channels]
            found.append(Finding("images_converted", f"Images were converted to {mode}."))
        return found

    def _crops(self) -> bool:
        """Whether the model's resizing would change even an image that has the size already."""
        if self.resize is None:
            return False
        ramp = Image.radial_gradient("L").resize(self.layout.size[::-1])
        ramp = ramp.convert(_MODES[self.layout.channels])
        return self.resize(ramp).tobytes() != ramp.tobytes()


def _row_layout(spec: ModelSpec, height: int, width: int, own_channels: int) -> ImageLayout:
    count = spec.features
    channels, rest = divmod(count, height * width) if count else (own_channels, 0)
    # Four times the values are far more often twice the side than an alpha channel.
    gains_alpha = channels == 4 and own_channels != 4 and not spec.size
    if rest or channels not in FILE_DEPTHS or gains_alpha:
        raise InputError(
            f"The model takes {count:,} features, which images of {height} by {width} pixels do "
            "not give.",
            cure="Name the size that it was fitted on with `size=(height, width)`.",
        )
    if channels > 1 and not spec.takes_table:
        raise unknown_order(height * width * channels)
    return ImageLayout.of((height, width, channels), -1)


def _layout(spec: ModelSpec, size: tuple[int, int], own: tuple[int, int, int]) -> ImageLayout:
    """The model's shape, with `size` and the images' own channels where it leaves them free."""
    shape = spec.shape or (None, None, None)
    axis, free = None, [*size]
    if len(shape) == 3:
        axis = spec.channel_axis or (*channel_ends(shape, FILE_DEPTHS), 1)[0]
        free = [*size, own[2]] if axis == -1 else [own[2], *size]
    layout = ImageLayout.of([a or b for a, b in zip(shape, free, strict=False)], axis)
    if len(shape) > 3 or layout.channels not in FILE_DEPTHS:
        raise InputError(
            f"The model takes samples shaped {shape}, which are not images of 1, 3 or 4 "
            "channels. Give it an .npz file of arrays in that shape."
        )
    if spec.size and layout.size != size:
        raise InputError(
            "The model takes images of {} by {} pixels, not {} by {}.".format(*layout.size, *size),
            cure="Leave the option `size=` out.",
        )
    if layout.size != size and _may_be_rearranged(own, layout):
        raise InputError(
            f"The model takes samples shaped {shape}, which may be images of {size[0]} by "
            f"{size[1]} pixels with their values rearranged.",
            cure="Give it an .npz file of arrays in that shape, or have the images resized with "
            f"`size={layout.size}`.",
        )
    return layout


def _may_be_rearranged(own: tuple[int, int, int], taken: ImageLayout) -> bool:
    """Whether a model may take planes as rows, or patches, which resizing would scramble."""
    short, long = sorted(taken.size)
    is_strip = short == 1 or long > _MOST_UNEVEN * short
    return is_strip or (short != long and math.prod(own) == math.prod(taken.shape))
