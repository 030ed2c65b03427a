"""Brings an array of samples into the shape and type that the model takes."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from feint.core import memmaps
from feint.errors import InputError
from feint.files.data.layout import MODES, Layout, is_row
from feint.files.data.npz import spans
from feint.files.data.records import Request

# Images of 0 to 255 pass this somewhere. Counts, spectrograms and 4-bit digits mostly do not.
_LEAST_BRIGHTEST = 64


def shaped(
    x: np.ndarray, name: str, request: Request, written_axis: int | None = None
) -> tuple[np.ndarray, Layout | None]:
    """The samples, and their layout if they are images.

    Args:
        written_axis: The channel axis of Feint's own examples, or 0 if they have none. Their
            values are never rescaled.
    """
    x = x[:, None] if x.ndim == 1 else x
    if x.ndim == 2 and request.shape and len(request.shape) > 1 and not request.flat:
        x = _reshaped(x, name, request)
    axis = written_axis or _channel_axis(x, request)
    if axis is not None and written_axis is None and not request.flat:
        x = _in_levels(x, request.findings)
    if x.dtype.kind != "f" and x.dtype != np.uint8:
        exact = request.flat or _extremes(x, np.abs)[1] > 2**24
        x = _each(x, x.shape[1:], np.float64 if exact else np.float32, lambda rows: rows)
    if axis is None:
        return _reshaped(x, name, request), None

    pictures = x[..., None] if x.ndim == 3 else np.moveaxis(x, axis, -1)
    height, width, channels = pictures.shape[1:]
    # Channels come first only in arrays that were saved for such a model, so they stay first.
    as_planes = axis == 1 and channels > 1 and (request.for_estimator or is_row(request.shape))
    asked = replace(request, flat=True) if as_planes else request
    layout = asked.layout(height, width, channels)
    request.findings.extend(layout.changes({(height, width, channels)}))
    if as_planes and layout.channels > 1:
        planes = _arranged(pictures, replace(layout, order="first"))
        return _reshaped(planes, name, request), None
    return _arranged(pictures, layout), layout


def _arranged(pictures: np.ndarray, layout: Layout) -> np.ndarray:
    fits = pictures.shape[1:] == (layout.height, layout.width, layout.channels)
    if fits and (arranged := layout.arrange(pictures)).flags.c_contiguous:
        return arranged

    def convert(rows: np.ndarray) -> np.ndarray:
        return layout.arrange(rows if fits else np.stack([layout.fit_array(row) for row in rows]))

    return _each(pictures, layout.shape, pictures.dtype, convert)


def _channel_axis(x: np.ndarray, request: Request) -> int | None:
    """Where the array's own channels are, if it holds images: -1 also if they have no axis."""
    own, wanted = x.shape[1:], request.shape
    if is_row(wanted) and not is_row(own):
        wanted = (request.features,)
    if len(own) == 2:
        as_it_is = wanted is not None and len(wanted) == 2 and _fits(own, wanted)
        asked = request.resizing is not None or (wanted is not None and len(wanted) == 3)
        square = own[0] == own[1] and (wanted is None or len(wanted) != 2 or as_it_is)
        return -1 if x.dtype == np.uint8 or asked or square else None
    if len(own) != 3 or (wanted and len(wanted) == 3 and _takes_no_images(wanted)):
        return None
    axes = [axis for axis, size in ((-1, own[-1]), (1, own[0])) if size in MODES]
    if len(axes) == 2 and wanted and all(wanted) and own == wanted:
        return request.channel_axis or 1
    return min(axes, key=lambda axis: x.shape[axis], default=None)


def _takes_no_images(shape: tuple[int | None, ...]) -> bool:
    return not {shape[0], shape[-1]} & {None, *MODES}


def _fits(own: tuple[int, ...], wanted: tuple[int | None, ...]) -> bool:
    pairs = zip(own, wanted, strict=False)
    return len(own) == len(wanted) and all(size in (None, has) for has, size in pairs)


def _reshaped(x: np.ndarray, name: str, request: Request) -> np.ndarray:
    """Only where values keep their order: to or from rows, or by axes of length 1."""
    own, wanted = x.shape[1:], request.shape
    if request.for_estimator:
        wanted = (request.features or math.prod(own),)
    if wanted is None or _fits(own, wanted):
        return x
    long = [[size for size in shape if size != 1] for shape in (own, wanted)]
    if math.prod(own) == (request.features or wanted[0]) and None not in wanted:
        if long[0] == long[1] or is_row(wanted):
            return x.reshape(len(x), *wanted)  # type: ignore[arg-type]
        if len(own) == 1:
            request.findings.append(f"Rows of {own[0]:,} values were reshaped to {wanted}.")
            return x.reshape(len(x), *wanted)  # type: ignore[arg-type]
    raise InputError(
        f"The samples of {name} are shaped {own}, but the model takes {wanted}. Save them in that "
        "shape, with one sample for each place on the first axis."
    )


def _in_levels(x: np.ndarray, findings: list[str]) -> np.ndarray:
    """Images of 0 to 255 as uint8, whatever type they were saved in."""
    if x.dtype == np.uint8:
        return x
    low, high = _extremes(x, np.asarray)
    if not (low >= 0 and _LEAST_BRIGHTEST <= high <= 255):
        return x
    findings.append(
        f"The images are {x.dtype} from {low:g} to {high:g}, so they were taken as 8-bit images, "
        "rounded to whole levels."
    )
    return _each(x, x.shape[1:], np.uint8, np.round)


def _extremes(x: np.ndarray, of: Callable[[np.ndarray], np.ndarray]) -> tuple[float, float]:
    ends = np.array([(part.min(), part.max()) for part in (of(x[at]) for at in spans(x))], float)
    return ends[:, 0].min(), ends[:, 1].max()


def _each(
    x: np.ndarray, shape: tuple[int, ...], dtype: Any, convert: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    converted = memmaps.empty_or_memmap((len(x), *shape), dtype)
    for span in spans(converted, x):
        converted[span] = convert(x[span])
    return converted
