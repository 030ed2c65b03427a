"""How one photo of an object stands for many: distance, angle, light and blur."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from feint.core import checks
from feint.core.arrays import Data
from feint.errors import InputError
from feint.physical.geometry import at_most, read_size, resize, size_of, warp
from feint.physical.photos import Photos, stack

_CAMERA_DISTANCE = 6.0  # in half-widths of the photo, which sets how strong perspective is
_FOCAL_LENGTH = 1400  # in pixels: a camera 1,920 wide, with a field of 70 degrees
_RISE = 1.0  # metres from the camera's height up to the object's
_LONGEST_SIDE = 256


@dataclass(frozen=True)
class CameraParams:
    """The camera's settings for N views, with one row each.

    Attributes:
        distance: (N,), relative to the photo's own.
        angles: (N, 3), in degrees about the upright, the level and the line of sight.
        shift: (N, 2), in shares of the width and height.
        gain: (N, channels), the factor on each channel.
        haze: (N,), added to every channel.
        blur: (N,), a Gaussian's standard deviation in pixels.
        noise: Added last, in the shape of the images.
    """

    distance: Tensor
    angles: Tensor
    shift: Tensor
    gain: Tensor
    haze: Tensor
    blur: Tensor
    noise: Tensor

    def take(self, images: Tensor) -> Tensor:
        """The views of images (N, C, H, W) in [0, 1]. They can be differentiated."""
        height, width = size = size_of(images)
        gain, haze, blur = (part.to(images.device) for part in (self.gain, self.haze, self.blur))
        images = warp(images, self._homographies(height / width), size, "border")
        images = _gaussian(blur, height) @ images @ _gaussian(blur, width).mT
        images = images * gain[:, :, None, None] + haze[:, None, None, None]
        return (images + self.noise.to(images.device)).clamp(0, 1)

    def _homographies(self, aspect: float) -> Tensor:
        """From view to photo, for a pinhole camera that looks at the photo as a flat object."""
        yaw, pitch, roll = self.angles.deg2rad().unbind(1)
        turn = _rotation(roll, 0, 1) @ _rotation(pitch, 1, 2) @ _rotation(yaw, 0, 2)
        # Units are half of the longer side, so that angles are true in a photo of any shape.
        units = torch.tensor([min(1, 1 / aspect), min(1, aspect), 1])
        camera = turn * units / units[:, None]
        camera[:, 2] /= _CAMERA_DISTANCE
        camera[:, :, 2] = torch.cat([2 * self.shift, torch.ones_like(yaw)[:, None]], 1)
        camera[:, :, 2] *= self.distance[:, None]
        return torch.linalg.inv(camera)


def _rotation(angle: Tensor, first: int, second: int) -> Tensor:
    matrix = torch.eye(3).repeat(len(angle), 1, 1)
    matrix[:, first, first] = matrix[:, second, second] = angle.cos()
    matrix[:, first, second], matrix[:, second, first] = -angle.sin(), angle.sin()
    return matrix


def _gaussian(deviation: Tensor, side: int) -> Tensor:
    """Matrices (N, 1, side, side) that blur along one axis, several times faster than a filter."""
    places = torch.arange(side, device=deviation.device)
    distance = (places[:, None] - places) / deviation.clamp(min=1e-3)[:, None, None, None]
    # The tails are cut before they reach subnormal numbers, on which a CPU is very slow.
    weights = (-distance.square().clamp(max=16) / 2).exp() * (distance.abs() < 4)
    return weights / weights.sum(-1, keepdim=True)


@dataclass(frozen=True)
class Views:
    """The conditions that stickers must work under. Each view draws uniformly from every range.

    Attributes:
        distance: The nearest and farthest, relative to the photo's own.
        yaw, pitch, roll: The most degrees to either side, up or down, and about the line of sight.
        shift: The most that the object is off centre, as a share of the photo.
        light: The least and greatest factor on brightness.
        tint: The most that one channel's factor differs from that.
        haze: The most that is added to or taken from all channels, which changes contrast.
        blur: The largest standard deviation of a Gaussian blur, in pixels of the model's input.
        noise: The largest standard deviation of sensor noise, where white is 1.

    >>> Views(yaw=60, light=(0.3, 1.0)).light
    (0.3, 1.0)
    """

    distance: tuple[float, float] = (0.85, 1.25)
    yaw: float = 30.0
    pitch: float = 15.0
    roll: float = 12.0
    shift: float = 0.06
    light: tuple[float, float] = (0.6, 1.4)
    tint: float = 0.08
    haze: float = 0.04
    blur: float = 1.0
    noise: float = 0.015

    def __post_init__(self) -> None:
        for name, value in vars(self).copy().items():
            ranged = name in ("distance", "light")
            object.__setattr__(self, name, (_range if ranged else _amount)(name, value))
        if max(self.yaw, self.pitch) > 75:
            raise InputError("yaw and pitch are at most 75 degrees: beyond that, little is seen.")

    def draw(self, shape: tuple[int, ...], generator: torch.Generator) -> CameraParams:
        """Random settings for images of that shape, (N, C, H, W)."""

        def between(low: float, high: float, *columns: int) -> Tensor:
            return low + (high - low) * torch.rand(shape[0], *columns, generator=generator)

        return CameraParams(
            distance=between(*self.distance),
            angles=between(-1, 1, 3) * torch.tensor([self.yaw, self.pitch, self.roll]),
            shift=between(-self.shift, self.shift, 2),
            gain=between(*self.light, 1) * between(1 - self.tint, 1 + self.tint, shape[1]),
            haze=between(-self.haze, self.haze),
            blur=between(0, self.blur),
            noise=between(0, self.noise, 1, 1, 1) * torch.randn(shape, generator=generator),
        )


def _amount(name: str, value: Any) -> float:
    checks.positive(name, value, or_zero=True)
    return float(value)


def _range(name: str, value: Any) -> tuple[float, float]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise InputError(f"{name} must be a pair, (least, greatest), not {value!r}.")
    for end in value:
        checks.positive(name, end)
    return float(min(value)), float(max(value))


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
    image = album[0].image[None]
    shape = at_most(size_of(image), _LONGEST_SIDE) if size is None else read_size(size)
    image = resize(image, shape)
    generator = torch.Generator().manual_seed(seed)

    def jitter(spread: float, *shape: int) -> Tensor:
        return spread * torch.randn(shape, generator=generator)

    phase = 2 * torch.pi * torch.rand(1, generator=generator)
    film = []
    for time in torch.linspace(0, 1, frames).split(1):
        ahead = far + (near - far) * time
        angles = torch.stack([(offset / ahead).atan(), (_RISE / ahead).atan(), 0 * ahead], 1)
        camera = CameraParams(
            distance=1 + jitter(0.03, 1),
            angles=angles.rad2deg() + jitter(1.5, 1, 3),
            shift=jitter(0.015, 1, 2),
            gain=(1 + 0.2 * (phase + 9 * time).sin()).expand(1, album.channels),
            haze=0.04 * ahead / 76,
            blur=torch.zeros(1),
            noise=jitter(0.01, *image.shape),
        )
        across = _FOCAL_LENGTH * width / float((ahead**2 + offset**2).sqrt())
        sensor = resize(camera.take(image), at_most(shape, across * max(shape) / shape[1]))
        film.append(album.convert(resize(sensor, shape)[0].clamp(0, 1)))
    return stack(film)
