"""Stickers as a file to print."""

import hashlib
import re
from pathlib import Path

from PIL import Image, PngImagePlugin
from torch import Tensor

from feint.core import checks
from feint.errors import InputError
from feint.files.drafts import replacing

_INCHES = {"mm": 1 / 25.4, "cm": 1 / 2.54, "m": 1 / 0.0254, "in": 1.0}
_MOST_PIXELS = 80_000_000  # Pillow warns of larger files when they are opened.
_SEAL = "Feint SHA-256"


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
    picture = Image.fromarray((layer * 255).round().byte().movedim(0, 2).contiguous().numpy())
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
