"""The user's photos, in whatever form they come, with the object's place and light in each."""

import os
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from feint.core.arrays import Data, as_array, as_tensor, like, samples, tensor_dtype
from feint.core.findings import Finding
from feint.core.images import ImageLayout, channel_ends
from feint.errors import InputError
from feint.files.data.image_files import decode
from feint.files.data.image_folders import ImageTree
from feint.physical import geometry
from feint.physical.geometry import Size, size_of

SUBFOLDERS = Finding(
    "subfolders_left_out",
    "Of {name}, {count:,} images in subfolders were left out, since the folder has its own. To use "
    "them too, pass a list of files.",
)

_CHANNELS = (1, 3)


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

    def framed(self, size: Size, margin: float | None) -> "Scene":
        """The photo at that size: all of it, or the object's box with a margin on every side."""
        image, corners = self.image, self.corners
        if corners is not None and margin is not None:
            sides = torch.tensor(size_of(image)[::-1])
            pixels = (corners + 1) / 2 * sides
            low, high = pixels.aminmax(dim=0)
            border = margin * (high - low)
            low, high = (low - border).round(), (high + border).round()
            high = high.maximum(low + 1)
            for axis, start, stop, side in zip((2, 1), low, high, sides, strict=True):
                places = torch.arange(int(start), int(stop)).clamp(0, side - 1)
                image = image.index_select(axis, places)
            corners = 2 * (pixels - low) / (high - low) - 1
        return Scene(geometry.resize(image[None], size)[0].clamp(0, 1), corners)

    def with_stickers(self, layer: Tensor, exposure: float = 1.0) -> tuple["Scene", Tensor]:
        """The scene with a layer stuck on, and where that changed it, (1, H, W)."""
        placed = geometry.fit(layer[None], self.object_size)
        if self.corners is not None:
            homography = geometry.onto_square(self.corners[None])
            placed = geometry.warp(placed, homography, size_of(self.image), "zeros")
        touched = placed[0, -1:] > 1e-3
        stuck = geometry.stick(self.image[None], placed, exposure)[0].clamp(0, 1)
        image = torch.where(touched, geometry.eight_bit(stuck), self.image)
        return Scene(image, self.corners), touched


def exposure_of(whiteness: float, white: float) -> float:
    """How bright white paper looks in a photo, if it is 1 where the whiteness is `white`."""
    return min(1.0, whiteness / white) if white else 1.0


class Photos:
    """One photo or many: arrays, tensors, Pillow images, files or a folder, of any sizes.

    Files are read when they are needed, so a large folder takes the memory of one photo.

    Attributes:
        corners: The object's, in pixels, shaped (N, 4, 2). `None` for aligned crops.
        axis: Where a photo has its channels: 0, -1, or `None` if it has no such axis.
        template: The first photo as an array or tensor, in the user's layout and dtype.
    """

    def __init__(
        self,
        given: Any,
        name: str,
        corners: Any = None,
        *,
        channel_axis: int | None = None,
        every: int = 1,
    ) -> None:
        self.name, self._every = name, every
        self.findings: list[Finding] = []
        if isinstance(given, str | os.PathLike) and Path(given).is_dir():
            folder = ImageTree(Path(given))
            folder.check_readable()
            # Beside photos, a subfolder may hold masks, thumbnails or another film.
            files = [file for file in folder.images if "/" not in file] or folder.images
            if left_out := len(folder.images) - len(files):
                self.findings.append(SUBFOLDERS.format(name=name, count=left_out))
            given = [folder.path / file for file in files]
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
        self.corners = None if corners is None else self._read_corners(corners)

    def __len__(self) -> int:
        return len(self._items)

    def spaced(self, count: int) -> np.ndarray:
        """The rows of at most so many photos, evenly spaced."""
        return np.unique(np.linspace(0, len(self) - 1, count).round().astype(int))

    def raw(self, index: int) -> Data:
        """A photo as an array or tensor, in its own layout and dtype."""
        item = self._items[index]
        if isinstance(item, str | os.PathLike):
            item = open_image(item)
        if isinstance(item, Image.Image):
            item = np.asarray(item.convert("L" if item.mode in ("1", "L", "LA") else "RGB"))
        return samples(item, self.name)

    def __getitem__(self, index: int) -> Scene:
        """A photo in float32, on the CPU."""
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
                "or floats in [0, 1].",
                cure="Divide 0-255 images by 255, and move standardisation into the model with "
                "`feint.normalized(model, mean, std)`.",
            )
        image = image.clamp(0, 1)
        return Scene(image) if self.corners is None else locate(image, self.corners[index])

    def convert(self, image: Tensor) -> Data:
        """An image (C, H, W) in [0, 1], in the photos' type, layout and dtype."""
        return like(self.template, from_planes(image, self.axis, self.dtype))

    @property
    def dtype(self) -> torch.dtype:
        return tensor_dtype(self.template)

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
        layout = ImageLayout.of(shape, given, _CHANNELS)
        if len(shape) == 3 and layout.channels in _CHANNELS and layout.channel_axis != 1:
            return -1 if layout.batch_axis == -1 else 0
        raise InputError(
            f"Each of {self.name} has shape {shape}, but an image is (channels, height, width), "
            "(height, width, channels) or (height, width), with 1 or 3 channels."
        )

    def _read_corners(self, given: Any) -> np.ndarray:
        try:
            corners = np.array([as_array(row) for row in given], dtype=np.float64)
        except (TypeError, ValueError):
            corners = np.empty(0)
        shared = corners.shape == (4, 2)
        corners = np.tile(corners, (len(self), 1, 1)) if shared else corners[:: self._every]
        if corners.shape != (len(self), 4, 2) or not np.isfinite(corners).all():
            raise InputError(
                f"The corners of {self.name} must be four finite (x, y) pairs for each photo, "
                "shaped (photos, 4, 2), or (4, 2) if they are the same in all."
            )
        edges = np.roll(corners, -1, 1) - corners
        following = np.roll(edges, -1, 1)
        turns = edges[..., 0] * following[..., 1] - edges[..., 1] * following[..., 0]
        if not (clockwise := (turns > 0).all(1)).all():
            raise InputError(
                f"The corners of {self.name}[{clockwise.argmin() * self._every}] do not go "
                "clockwise round a convex shape. The order is top left, top right, bottom right, "
                "bottom left, each as (x, y) with y down."
            )
        return corners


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
        return given.ndim < 3 or (given.ndim == 3 and bool(channel_ends(given.shape, _CHANNELS)))
    return isinstance(given, str | os.PathLike | Image.Image)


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
