"""The colours that a printer can make."""

from typing import Any

import numpy as np
import torch
from PIL import ImageColor
from torch import Tensor

from feint.core.arrays import as_array
from feint.errors import InputError

_DEFAULT_LEVELS = (12, 89, 166, 243)  # Ink is never quite black, nor paper quite white.
_MOST_COLOURS = 1024
_LUMA = (0.299, 0.587, 0.114)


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
