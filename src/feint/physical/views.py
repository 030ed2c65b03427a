"""How one photo of an object stands for many: distance, angle, light and blur."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from feint.core import checks
from feint.errors import InputError
from feint.physical.geometry import size_of, warp

_CAMERA_DISTANCE = 6.0  # in half-widths of the photo, which sets how strong perspective is


@dataclass(frozen=True)
class Shots:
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

    def draw(self, shape: tuple[int, ...], generator: torch.Generator) -> Shots:
        """Random shots for images of that shape, (N, C, H, W)."""

        def between(low: float, high: float, *columns: int) -> Tensor:
            return low + (high - low) * torch.rand(shape[0], *columns, generator=generator)

        return Shots(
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
