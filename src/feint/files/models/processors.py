"""A hub model's own resizing, from picture to picture. Its library does the work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from feint.errors import InputError

Resize = Callable[[Image.Image], Image.Image]


@dataclass(frozen=True)
class Preprocessing:
    """What a hub's library does to a picture.

    Attributes:
        shape: Channels, height and width. The last two are `None` if it keeps a picture's size.
        mean, std: Of values in [0, 1], for each channel as the network takes them.
        resize: All that comes before the normalisation.
    """

    shape: tuple[int | None, ...]
    mean: Any
    std: Any
    resize: Resize | None
    bgr: bool = False


def of_timm(timm: Any, config: dict[str, Any]) -> Preprocessing:
    transform = timm.data.create_transform(**config, normalize=False)

    def resize(image: Image.Image) -> Image.Image:
        return _picture(transform(image).numpy())

    return Preprocessing(tuple(config["input_size"]), config["mean"], config["std"], resize)


def of_transformers(processor: Any, channels: int) -> Preprocessing:
    """Processors spell their settings in many ways, so these are read off plain pictures."""

    def process(images: Sequence[Image.Image]) -> np.ndarray:
        return np.asarray(processor(images, return_tensors="pt")["pixel_values"], dtype=float)

    mode = "L" if channels == 1 else "RGB"
    batch = process([Image.new(mode, (64, 64), colour) for colour in ("black", "white", "red")])
    _, channels, height, width = batch.shape
    black, white, red = batch[:, :, height // 2, width // 2]
    std = 1 / (white - black)
    mean, bgr = -black * std, bool(red[-1] > black[-1] and channels == 3)
    name = type(processor).__name__

    def resize(image: Image.Image) -> Image.Image:
        levels = np.round(255 * (process([image])[0].T * std + mean)).T
        if levels.min() < 0 or levels.max() > 255:
            raise InputError(f"{name} pads images with values that no pixel has. Crop them first.")
        return _picture(levels[::-1] if bgr else levels)

    other = process([Image.new(mode, (47, 47))]).shape[2:]
    if other == (height, width):
        return Preprocessing((channels, height, width), mean, std, resize, bgr)
    if (other, height, width) == ((47, 47), 64, 64):
        return Preprocessing((channels, None, None), mean, std, None, bgr)
    raise InputError(
        f"{name} gives each image a size that depends on its own. Load the model in a function "
        "of your own, and pass file.py:function."
    )


def _picture(planes: np.ndarray) -> Image.Image:
    pixels = np.moveaxis(planes, 0, -1).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if len(planes) == 1 else pixels)
