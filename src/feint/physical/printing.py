"""The colours that a printer can make, and stickers as a file to print."""

import hashlib
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageColor, PngImagePlugin
from torch import Tensor

from feint.core import checks
from feint.core.arrays import as_array
from feint.errors import InputError
from feint.files.drafts import replacing
from feint.physical.geometry import as_bytes

_DEFAULT_LEVELS = (12, 89, 166, 243)  # Ink is never quite black, nor paper quite white.
_MOST_COLOURS = 1024
_LUMA = (0.299, 0.587, 0.114)
_INCHES = {"mm": 1 / 25.4, "cm": 1 / 2.54, "m": 1 / 0.0254, "in": 1.0}
_MOST_PIXELS = 80_000_000  # Pillow warns of larger files when they are opened.
_SEAL = "Feint SHA-256"


def read_palette(given: Any, channels: int) -> Tensor:
    """Colours (K, channels) in [0, 1], on 256 levels."""
    if given is None:
        levels = torch.tensor(_DEFAULT_LEVELS) / 255
        return torch.cartesian_prod(*[levels] * channels).reshape(-1, channels)
    try:
        colours = np.array([_colour(one) for one in given], dtype=np.float64)
        colours = colours.reshape(len(colours), -1)
    except (TypeError, ValueError) as error:
        raise InputError(f"palette must list colours, such as '#c81e1e': {error}") from None
    if colours.shape[1] not in (1, 3) or not ((colours >= 0) & (colours <= 255)).all():
        raise InputError(
            "palette must list colours as names, or as (red, green, blue) from 0 to 1 or from 0 "
            f"to 255. It has shape {colours.shape}, and ranges from {colours.min():g} to "
            f"{colours.max():g}."
        )
    named = np.array([isinstance(one, str) for one in given])
    if colours[~named].max(initial=0) <= 1:
        colours[~named] *= 255
    if colours.shape[1] > channels:
        colours = colours @ np.array(_LUMA)[:, None]
    colours = np.unique(colours.round(), axis=0)
    if len(colours) > _MOST_COLOURS:
        raise InputError(f"palette has {len(colours)} colours. Keep at most {_MOST_COLOURS}.")
    return (torch.from_numpy(colours).float() / 255).expand(-1, channels)


def _colour(given: Any) -> Any:
    return ImageColor.getrgb(given)[:3] if isinstance(given, str) else as_array(given)


def nearest(colours: Tensor, palette: Tensor) -> Tensor:
    """The palette's nearest colour to each pixel of (C, H, W).

    >>> nearest(torch.tensor([[[0.2, 0.7]]]), torch.tensor([[0.0], [1.0]]))
    tensor([[[0., 1.]]])
    """
    distances = torch.addmm(palette.square().sum(1), colours.flatten(1).T, palette.T, alpha=-2)
    return palette[distances.argmin(1)].T.reshape(colours.shape)


def export(layer: Tensor, path: Path, width: str, dpi: int, overwrite: bool) -> Path:
    """Writes a layer (4, H, W) as a PNG whose resolution makes it print at that width."""
    checks.integer("dpi", dpi)
    across = round(inches(width) * dpi)
    down = round(across * layer.shape[1] / layer.shape[2])
    if across < layer.shape[2] or across * down > _MOST_PIXELS:
        cure = "Raise" if across < layer.shape[2] else "Lower"
        raise InputError(f"{width} at {dpi} dpi is {across:,} by {down:,} pixels. {cure} dpi.")
    if path.suffix.lower() != ".png":
        raise InputError(f"Stickers are written as PNG, so end {path.name!r} in .png.")
    picture = Image.fromarray(as_bytes(layer))
    picture = picture.resize((across, down), Image.Resampling.NEAREST)
    notes = PngImagePlugin.PngInfo()
    notes.add_text(_SEAL, _digest(picture))
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, _is_export if overwrite else None) as file:
        picture.save(file, "PNG", dpi=(dpi, dpi), pnginfo=notes)
    return path


def _is_export(path: Path) -> bool:
    """Whether Feint wrote the file, and nobody has drawn on it."""
    try:
        with Image.open(path) as picture:
            return _SEAL in picture.info and picture.info[_SEAL] == _digest(picture)
    except (OSError, Image.DecompressionBombError):
        return False


def _digest(picture: Image.Image) -> str:
    return hashlib.sha256(picture.tobytes()).hexdigest()


def inches(width: str) -> float:
    """
    >>> round(inches("76.2 cm"), 6)
    30.0
    """
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(mm|cm|m|in)\s*", str(width))
    if match is None:
        raise InputError(f'width needs a unit, as in "90 cm" or "30 in", but is {width!r}.')
    return float(match[1]) * _INCHES[match[2]]
