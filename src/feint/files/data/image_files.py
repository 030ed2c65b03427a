"""Decoding image files."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from feint.core import memmaps
from feint.core.findings import Finding
from feint.core.images import ImageLayout
from feint.errors import InputError
from feint.files.data import limits
from feint.files.data.records import Request
from feint.files.data.resizing import Resizer

SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".webp"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm"),
)
# Pillow goes by content, and hands some other formats to outside programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "WEBP", "TIFF")
_OTHER_SUFFIXES = (
    *(".avif", ".heic", ".heif", ".hif", ".jxl", ".jp2", ".j2k", ".jpx", ".tga", ".pcx", ".psd"),
    *(".svg", ".exr", ".hdr", ".dcm", ".dicom", ".nii", ".nii.gz", ".fits", ".pam", ".pfm"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2", ".raw"),
)
_TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".xml", ".md", ".html")
_GREY = ("1", "L", "LA", "I", "F")
_BATCH_BYTES = 2**25
_THREADED_PIXELS = 128 * 128
_DEEP = Finding("images_16_bit", "16-bit images were rounded to 8 bits, with 65,535 as white.")
_FRAMES = Finding(
    "images_first_frame",
    "Some image files hold several frames or pages. The first of each was taken.",
)
_SEE_THROUGH = Finding(
    "images_alpha_dropped", "Some images are partly transparent. Their alpha channel was left out."
)


def may_be_image(path: Path) -> bool:
    """Whether a file with none of the `SUFFIXES` is an image even so, by its name or content."""
    name = path.name.lower()
    if name.endswith(_OTHER_SUFFIXES):
        return True
    if name.endswith(_TEXT_SUFFIXES) or not path.is_file():
        return False
    with limits.reading(path, "a file"), path.open("rb") as file:
        try:
            Image.open(file)  # This reads the header alone.
        except Exception as error:
            return isinstance(error, Image.DecompressionBombError)
    return True


def read_pictures(paths: list[Path], request: Request) -> tuple[np.ndarray, ImageLayout]:
    """The images in uint8, as the model takes them."""
    height, width, channels = _own_shape(decode(paths[0], set()))
    resizer = Resizer.of(request.spec, height, width, channels)
    if channels == 1:
        in_colour = Resizer.of(request.spec, height, width, 3)
        if in_colour != resizer and any(map(_coloured, paths)):
            resizer = in_colour
    x = memmaps.empty_or_memmap((len(paths), *resizer.shape), np.uint8)
    notes: set[Finding] = set()
    shapes = {(height, width, channels)}

    def read(place: int) -> None:
        image = decode(paths[place], notes)
        if (own := _own_shape(image)) not in shapes:
            if Resizer.of(request.spec, *own[:2], resizer.layout.channels) != resizer:
                raise InputError(
                    f"{paths[place]} has {own[0]} by {own[1]} pixels, but {paths[0].name} has "
                    f"{height} by {width}.",
                    cure="Name one size for all with `size=(height, width)`.",
                )
            shapes.add(own)
        x[place] = resizer.arrange(resizer.fit(image)[None])[0]

    step = max(1, min(256, _BATCH_BYTES // x[0].size))
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        # Small images spend their time in Python, where threads only wait for each other.
        each = pool.map if height * width >= _THREADED_PIXELS else map
        for start in range(0, len(paths), step):
            list(each(read, range(len(paths))[start : start + step]))
            memmaps.release(x)
    if resizer.layout.channels == 4:
        notes.discard(_SEE_THROUGH)
    request.findings.extend([*sorted(notes), *resizer.changes(shapes)])
    return x, resizer.layout


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    cure = "Make it smaller."
    with limits.reading(path, "an image"), path.open("rb") as file:
        try:
            image = Image.open(file, formats=_FORMATS)
        except Image.DecompressionBombError:
            raise InputError(
                f"{path} has more pixels than the limit of {limits.IMAGE_PIXELS:,}. {cure}"
            ) from None
        except Image.UnidentifiedImageError:
            raise ValueError(f"it is none of {', '.join(_FORMATS)}") from None
        limits.check(path, image.width * image.height, limits.IMAGE_PIXELS, "pixels", cure)
        yield image


def decode(path: Path, notes: set[Finding]) -> Image.Image:
    """An upright image of 8 bits a channel."""
    with _opened(path) as image:
        if image.format != "MPO" and getattr(image, "is_animated", False):  # MPO holds previews.
            notes.add(_FRAMES)
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode == "F" or image.mode.startswith("I"):
            # Pillow's own conversion clips these at 255.
            values = np.asarray(image)
            if image.mode == "F" or values.min() < 0 or values.max() > 65535:
                raise InputError(
                    f"{path} holds 32-bit values, which have no fixed range. Scale them to "
                    "[0, 1], and save them in an .npz file."
                )
            notes.add(_DEEP)
            return Image.fromarray(((values.astype(np.uint32) + 128) // 257).astype(np.uint8))
        if image.has_transparency_data:
            image = image.convert("LA" if image.mode in _GREY else "RGBA")
            if np.asarray(image.getchannel("A")).min() < 255:
                notes.add(_SEE_THROUGH)
        return image


def _own_shape(image: Image.Image) -> tuple[int, int, int]:
    return image.height, image.width, 1 if image.mode.partition(";")[0] in _GREY else 3


def _coloured(path: Path) -> bool:
    with _opened(path) as image:
        return _own_shape(image)[2] == 3
