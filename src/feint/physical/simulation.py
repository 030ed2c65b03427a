"""A simulated film of driving up to an object."""

from typing import Any

import torch

from feint.core import checks
from feint.core.arrays import Data
from feint.errors import InputError
from feint.physical.framing import read_size
from feint.physical.geometry import at_most, resize, size_of
from feint.physical.photos import Photos, stack
from feint.physical.views import Shots

_FOCAL_LENGTH = 1400  # in pixels: a camera 1,920 wide, with a field of 70 degrees
_RISE = 1.0  # metres from the camera's height up to the object's
_LONGEST_SIDE = 256


def approach(
    photo: Any,
    *,
    frames: int = 200,
    far: float = 76.0,
    near: float = 5.0,
    offset: float = 3.0,
    width: float = 0.9,
    size: int | tuple[int, int] | None = None,
    seed: int = 0,
) -> Data:
    """The crops of an object that a camera in a passing car would give its classifier.

    From afar the object takes few pixels, and from nearby it is seen at an angle. The light
    drifts, and the crop shakes. This is a flat photo behind an ideal camera: rates measured on it
    are not field results.

    Args:
        photo: One aligned crop, with or without stickers. The same seed films both alike.
        far, near: The metres along the road at the first and last frame. 76 m is 250 ft.
        offset: The metres from the camera's path to the object.
        width: The metres across what the photo shows.
        size: Of the frames. By default the photo's, up to 256 pixels.

    Returns:
        The frames, rounded to 8 bits, in the photo's type, layout and dtype.

    >>> approach(torch.rand(3, 32, 32), frames=5).shape
    torch.Size([5, 3, 32, 32])
    """
    checks.integer("frames", frames)
    checks.integer("seed", seed, least=0)
    checks.positive("offset", offset, or_zero=True)
    for name, metres in (("far", far), ("near", near), ("width", width)):
        checks.positive(name, metres)
    if near > far:
        raise InputError(f"near ({near} m) is beyond far ({far} m). Swap them.")
    album = Photos(photo, "photo")
    if len(album) > 1:
        raise InputError(f"An approach films one photo, not {len(album)}. Pass photos[0].")
    image = album[0][None]
    shape = at_most(size_of(image), _LONGEST_SIDE) if size is None else read_size(size)
    image = resize(image, shape)
    generator = torch.Generator().manual_seed(seed)

    def jitter(spread: float, *shape: int) -> torch.Tensor:
        return spread * torch.randn(shape, generator=generator)

    phase = 2 * torch.pi * torch.rand(1, generator=generator)
    film = []
    for time in torch.linspace(0, 1, frames).split(1):
        ahead = far + (near - far) * time
        angles = torch.stack([(offset / ahead).atan(), (_RISE / ahead).atan(), 0 * ahead], 1)
        shot = Shots(
            distance=1 + jitter(0.03, 1),
            angles=angles.rad2deg() + jitter(1.5, 1, 3),
            shift=jitter(0.015, 1, 2),
            gain=(1 + 0.2 * (phase + 9 * time).sin()).expand(1, album.channels),
            haze=0.04 * ahead / 76,
            blur=torch.zeros(1),
            noise=jitter(0.01, *image.shape),
        )
        across = _FOCAL_LENGTH * width / float((ahead**2 + offset**2).sqrt())
        sensor = resize(shot.take(image), at_most(shape, across * max(shape) / shape[1]))
        film.append(album.convert(resize(sensor, shape)[0].clamp(0, 1)))
    return stack(film)
