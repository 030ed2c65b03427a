"""The gallery: for images the original, the perturbation and the example; else what changed."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image

from feint.core.arrays import as_array, rows_of
from feint.core.gallery import perturbation, pictures
from feint.core.images import ImageLayout
from feint.search.result import Result
from feint.threats.tabular.columns import FREE, Columns
from feint.threats.tabular.frames import is_frame

_MOST_CELLS = 12
_LONGEST_SIDE = 320


def figure_uri(figure: Any) -> str:
    """Pictures are data URIs, so that a page needs no other file."""
    figure.savefig(png := io.BytesIO(), format="png", dpi=130)
    return _uri(png)


def _image_uri(values: np.ndarray) -> str:
    """`values` are in [0, 1], shaped (height, width, 1 or 3)."""
    levels = (values.clip(0, 1) * 255).round().astype(np.uint8)
    image = Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE), Image.Resampling.NEAREST)
    image.save(png := io.BytesIO(), "png")
    return _uri(png)


def _uri(png: io.BytesIO) -> str:
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()


def examples_of(result: Result) -> list[dict[str, Any]]:
    if result.originals is None:
        return []
    entries, settings = [], result.settings
    for place, row in enumerate(result.originals["rows"].tolist()):
        original, example = (
            data.iloc[[at]] if is_frame(data) else as_array(rows_of(data, [at]))[0]
            for data, at in ((result.originals["inputs"], place), (result.adversarial, row))
        )
        images, distance = _images(result, original, example), result.distance[row]
        entries.append(
            {
                "name": settings.get("sample_names", {}).get(str(row), f"sample {row}"),
                "before": result.class_name(result.clean_prediction[row]),
                "after": result.class_name(result.prediction[row]),
                "distance": f"{result.threat.name} {distance if distance > FREE else 0:.4g}",
                "images": images,
                "cells": None if images else _cells(result, row, original, example),
            }
        )
    return entries


def _images(result: Result, original: Any, example: Any) -> list[str] | None:
    shape = result.settings.get("image_shape") or original.shape
    if is_frame(original) or len(shape) not in (2, 3):
        return None
    layout = ImageLayout.of(shape, result.settings.get("channel_axis") if len(shape) == 3 else None)
    if layout.channels not in (1, 3):
        return None
    (before,), (after,) = pictures(layout, original[None], example[None])
    return [_image_uri(picture) for picture in (before, perturbation(before, after), after)]


def _cells(result: Result, row: int, original: Any, example: Any) -> dict[str, Any]:
    if is_frame(original):
        names, changed = list(original.columns), (original.ne(example) & original.notna()).iloc[0]
        before, after = (frame.astype(object).iloc[0].tolist() for frame in (original, example))
        places = np.flatnonzero(changed.to_numpy(bool, na_value=False))
    else:
        domain, before, after = result.threat.domain, original.reshape(-1), example.reshape(-1)
        named = isinstance(domain, Columns)
        names = [column.name for column in domain.columns] if named else list(range(len(before)))
        moves = np.nan_to_num(np.abs(after.astype(float) - before))
        places = np.argsort(-moves, kind="stable")[: np.count_nonzero(moves)]
    if "reliance" in result.details:
        places = places[np.argsort(-result.details["reliance"][row, places], kind="stable")]
    return {
        "rows": [(names[at], *_apart(before[at], after[at])) for at in places[:_MOST_CELLS]],
        "more": max(0, len(places) - _MOST_CELLS),
    }


def _apart(before: Any, after: Any) -> tuple[str, str]:
    """Two values, with enough digits to tell them apart."""
    if not isinstance(before, float | np.floating):
        return str(before), str(after)
    digits = next((n for n in range(4, 17) if f"{before:.{n}g}" != f"{after:.{n}g}"), 17)
    return f"{before:.{digits}g}", f"{after:.{digits}g}"
