"""Pictures as data URIs, so that a page needs no other file."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image

_LONGEST_SIDE = 320


def figure_uri(figure: Any) -> str:
    return _uri(lambda buffer: figure.savefig(buffer, format="png", dpi=130))


def image_uri(values: np.ndarray) -> str:
    """`values` are in [0, 1], shaped (height, width, 1 or 3)."""
    levels = (values.clip(0, 1) * 255).round().astype(np.uint8)
    image = Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE), Image.Resampling.NEAREST)
    return _uri(lambda buffer: image.save(buffer, "png"))


def _uri(write: Any) -> str:
    buffer = io.BytesIO()
    write(buffer)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
