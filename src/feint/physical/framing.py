"""The ways in which a model might take a photo, the likeliest first."""

from dataclasses import dataclass
from itertools import product
from numbers import Integral
from typing import Any

from torch import nn

from feint.core import checks
from feint.errors import InputError
from feint.physical.geometry import Size, size_of
from feint.physical.scene import Scene

_USUAL_SIDES = (224, 32, 64, 28, 48, 96, 128, 256, 299, 384, 112, 40, 24, 16)
_LONGEST_GUESS = 640  # Larger photos reach the model unshrunk only if `size` says so.
_MARGINS = (0.0, 0.15)


@dataclass(frozen=True)
class Framing:
    """How a photo becomes the model's input.

    Attributes:
        margin: Around the object's box, as a share of it. `None` keeps the whole photo.
        axis: Where the model takes the channels: 0, -1, or `None` for no such axis.
        flat: Whether it takes each image as one row, as scikit-learn's estimators do.
    """

    size: Size
    margin: float | None
    axis: int | None
    flat: bool


def framings(
    model: Any, scene: Scene, axis: int | None, native: Size, size: Any, crop: Any
) -> list[Framing]:
    """Every framing that the user's `size` and `crop` leave open."""
    sizes = _likely_sizes(model, native) if size is None else [read_size(size)]
    axes = dict.fromkeys([axis, 0, -1])
    margins = _likely_margins(scene) if crop is None else [_read_margin(crop, scene)]
    choices = product(sizes, (False, True), axes, margins)
    return [Framing(size, margin, axis, flat) for size, flat, axis, margin in choices]


def read_size(size: Any) -> Size:
    pair = (size, size) if isinstance(size, Integral) else size
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise InputError(f"size must be a number of pixels or (height, width), not {size!r}.")
    for side in pair:
        checks.integer("size", side)
    return int(pair[0]), int(pair[1])


def _likely_sizes(model: Any, native: Size) -> list[Size]:
    sizes = [(side, side) for side in _USUAL_SIDES]
    sizes.sort(key=lambda size: size[0] > max(native))
    if max(native) <= _LONGEST_GUESS:
        sizes.insert(0, native)
    if (declared := _declared_size(model)) is not None:
        sizes.insert(0 if max(declared) < max(native) else 1, declared)
    return list(dict.fromkeys(sizes))


def _declared_size(model: Any) -> Size | None:
    """The input size that a timm or Hugging Face model states."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        stated = getattr(module, "pretrained_cfg", None)
        if isinstance(stated, dict) and "input_size" in stated:
            return read_size(stated["input_size"][-2:])
        if stated := getattr(getattr(module, "config", None), "image_size", None):
            return read_size(stated)
    return None


def _likely_margins(scene: Scene) -> list[float | None]:
    if scene.corners is None:
        return [None]
    small = max(scene.object_size) < 0.4 * max(size_of(scene.image))
    return [*_MARGINS, None] if small else [None, *_MARGINS]


def _read_margin(crop: Any, scene: Scene) -> float | None:
    if crop is False:
        return None
    if scene.corners is None:
        raise InputError("crop cuts out the box round the object's corners, so pass corners too.")
    margin = 0.0 if crop is True else crop
    checks.positive("crop", margin, or_zero=True)
    if margin > 2:
        raise InputError(f"crop is a margin as a share of the object, such as 0.1, not {crop}.")
    return float(margin)
