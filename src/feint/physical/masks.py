"""Where stickers may go: masks and outlines that the user gives, and the default outline."""

import os
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from feint.core.arrays import as_array, samples
from feint.errors import InputError
from feint.physical.geometry import Size, disc
from feint.physical.photos import open_image

_SHARE_OF_CROP = 0.75  # Crops for classifiers usually keep a border round the object.


def read_mask(given: Any, name: str) -> Tensor:
    """A boolean (H, W), true where an image or array is bright, or opaque if it has holes."""
    if isinstance(given, str | os.PathLike):
        given = open_image(given)
    if isinstance(given, Image.Image):
        given = np.asarray(given.convert("RGBA"))
    values = as_array(samples(given, name)).astype(np.float32)
    while values.ndim > 2 and len(values) == 1:
        values = values[0]
    if values.ndim == 3 and len(values) == 3:
        values = values.max(0)
    elif values.ndim == 3 and values.shape[2] in (1, 3, 4):
        holed = values.shape[2] == 4 and np.ptp(values[..., 3]) > 0
        values = values[..., 3] if holed else values[..., :3].max(2)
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


def count_pieces(mask: np.ndarray) -> int:
    from scipy import ndimage

    return int(ndimage.label(mask)[1])
