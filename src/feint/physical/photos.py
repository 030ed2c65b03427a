"""The user's photos, in whatever form they come, and the way back to that form."""

import os
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from feint.core.arrays import Data, as_tensor, like, samples
from feint.errors import InputError
from feint.files.data.folders import Folder
from feint.files.data.pictures import decode

_CHANNELS = (1, 3)


class Photos:
    """One photo or many: arrays, tensors, Pillow images, files or a folder, of any sizes.

    Files are read when they are needed, so a large folder takes the memory of one photo.

    Attributes:
        axis: Where a photo has its channels: 0, -1, or `None` if it has no such axis.
        template: The first photo as an array or tensor, in the user's layout and dtype.
    """

    def __init__(
        self, given: Any, name: str, channel_axis: int | None = None, every: int = 1
    ) -> None:
        self.name, self._every = name, every
        if isinstance(given, str | os.PathLike) and Path(given).is_dir():
            folder = Folder(Path(given))
            folder.check_readable()
            given = [folder.path / name for name in folder.images]
        self._stacked = isinstance(given, Tensor | np.ndarray)
        self._single = _is_one(given)
        if not (self._single or isinstance(given, Iterable)):
            raise InputError(f"{name} must be images, files or a folder, not {given!r}.")
        self._items = [given] if self._single else list(islice(given, 0, None, every))
        if not self._items:
            raise InputError(f"{name} is empty: it holds no images.")
        self.template = self.raw(0)
        self.axis = self._find_axis(channel_axis)
        self.channels = 1 if self.axis is None else self.template.shape[self.axis]

    def __len__(self) -> int:
        return len(self._items)

    def raw(self, index: int) -> Data:
        """A photo as an array or tensor, in its own layout and dtype."""
        item = self._items[index]
        if isinstance(item, str | os.PathLike):
            item = open_image(item)
        if isinstance(item, Image.Image):
            item = np.asarray(item.convert("L" if item.mode in ("1", "L", "LA") else "RGB"))
        return samples(item, self.name)

    def __getitem__(self, index: int) -> Tensor:
        """A photo as float32 in [0, 1], shaped (C, H, W), on the CPU."""
        raw, place = as_tensor(self.raw(index)).cpu(), f"{self.name}[{index * self._every}]"
        fits = raw.ndim == self.template.ndim
        if not fits or len(image := to_planes(raw, self.axis)) != self.channels:
            raise InputError(
                f"{place} has shape {tuple(raw.shape)} and the first has "
                f"{tuple(self.template.shape)}. Give them all the same channels, on the same axis."
            )
        if not image.isfinite().all():
            raise InputError(f"{place} holds NaN or infinite values. Leave it out.")
        if not (raw.is_floating_point() or raw.dtype == torch.uint8):
            raise InputError(f"{place} holds {raw.dtype}. Pass uint8, or floats in [0, 1].")
        if image.min() < -1e-4 or image.max() > 1 + 1e-4:
            raise InputError(
                f"{place} ranges from {image.min():.4g} to {image.max():.4g}, but photos are uint8 "
                "or floats in [0, 1]. Divide 0-255 images by 255, and move standardisation into "
                "the model with feint.normalized(model, mean, std)."
            )
        return image.clamp(0, 1)

    def convert(self, image: Tensor) -> Data:
        """An image (C, H, W) in [0, 1], in the photos' type, layout and dtype."""
        return like(self.template, from_planes(image, self.axis, self.dtype))

    @property
    def dtype(self) -> torch.dtype:
        return as_tensor(self.template[:1]).dtype

    @property
    def likely_axis(self) -> int | None:
        """Where a model is likeliest to take channels. Only arrays and tensors say so."""
        return self.axis if isinstance(self._items[0], Tensor | np.ndarray) else 0

    def gather(self, changed: Sequence[Data]) -> Any:
        """Changed photos, held as the given ones were. Files come back as arrays."""
        changed = [
            Image.fromarray(new) if isinstance(old, Image.Image) else new
            for old, new in zip(self._items, changed, strict=True)
        ]
        if self._single:
            return changed[0]
        return stack(changed) if self._stacked else changed

    def _find_axis(self, given: int | None) -> int | None:
        shape = tuple(self.template.shape)
        if len(shape) == 2:
            return None
        if given not in (None, 1, -3, 3, -1):
            raise InputError(f"channel_axis is 1 for channels first or -1 for last, not {given!r}.")
        axes = (0, -1) if given is None else (0,) if given in (1, -3) else (-1,)
        for axis in axes:
            if len(shape) == 3 and shape[axis] in _CHANNELS:
                return axis
        raise InputError(
            f"Each of {self.name} has shape {shape}, but an image is (channels, height, width), "
            "(height, width, channels) or (height, width), with 1 or 3 channels."
        )


def to_planes(raw: Tensor, axis: int | None) -> Tensor:
    """One image as float32 (C, H, W), where white is 1."""
    image = raw[None] if axis is None else raw.movedim(axis, 0)
    return (image / 255 if raw.dtype == torch.uint8 else image.float()).contiguous()


def from_planes(image: Tensor, axis: int | None, dtype: torch.dtype) -> Tensor:
    """The inverse of `to_planes`, rounded to 8 bits."""
    levels = (image * 255).round()
    image = (levels if dtype == torch.uint8 else levels.double() / 255).to(dtype)
    return image[0] if axis is None else image.movedim(0, axis).contiguous()


def stack(images: Sequence[Data]) -> Data:
    return torch.stack(list(images)) if isinstance(images[0], Tensor) else np.stack(images)


def open_image(path: str | os.PathLike[str]) -> Image.Image:
    try:
        return decode(Path(path), set())
    except InputError as error:
        raise InputError(
            f"{error} Split a film into images first, as with `ffmpeg -i film.mp4 frames/%d.png`."
        ) from None


def _is_one(given: Any) -> bool:
    if isinstance(given, Tensor | np.ndarray) and given.dtype != object:
        shape = given.shape
        return len(shape) < 3 or (
            len(shape) == 3 and not {shape[0], shape[2]}.isdisjoint(_CHANNELS)
        )
    return isinstance(given, str | os.PathLike | Image.Image)
