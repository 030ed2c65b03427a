"""Random changes of view that gradients pass through.

A transform maps pictures shaped (samples, channels, height, width), and a generator, to
pictures of the same shape.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Generator, Tensor
from torch.nn import functional

from feint.core import checks
from feint.threats.balls import noise

Transform = Callable[[Tensor, Generator], Tensor]

_MOST_FOR_PRODUCTS = 64


class DrawsOnHost:
    """A transform whose draws decide shapes. It is given a generator on the CPU."""


def uniform(like: Tensor, generator: Generator, *shape: int) -> Tensor:
    """Draws from -1 to 1, with the dtype and device of `like`."""
    return noise(like.new_empty(shape), generator).mul_(2).sub_(1)


def _draws(like: Tensor, generator: Generator, *shape: int) -> Tensor:
    """Draws from 0 to 1, on the generator's own device."""
    return torch.rand(shape, generator=generator, dtype=like.dtype, device=generator.device)


@dataclass(frozen=True)
class ResizePad(DrawsOnHost):
    """Input diversity (Xie and others, 2019): shrinks pictures, and pads them at random with 0.

    The paper enlarges 299 pixels to under 330 and pads them to 330. Here the frame keeps its
    size and the picture shrinks in the same proportion, so that any model takes it. As there,
    a batch shares one draw.

    Args:
        least: The smallest size, as a share of the frame's.
    """

    least: float = 299 / 330

    def __post_init__(self) -> None:
        checks.share("least", self.least)

    def __call__(self, pictures: Tensor, generator: Generator) -> Tensor:
        scale, *places = _draws(pictures, generator, 3).tolist()
        scale = self.least + (1 - self.least) * scale
        size, padding = list[int](), list[int]()
        for side, place in zip(pictures.shape[2:], places, strict=True):
            size.append(max(1, int(side * scale)))
            before = int(place * (side - size[-1] + 1))
            padding[:0] = [before, side - size[-1] - before]
        return resized_and_padded(pictures, size, padding)


def resized_and_padded(pictures: Tensor, size: list[int], padding: list[int]) -> Tensor:
    """Bilinear resizing, then `pad`. For small pictures, two matrix products do it faster."""
    if max(pictures.shape[2:]) > _MOST_FOR_PRODUCTS:
        return functional.pad(functional.interpolate(pictures, size, mode="bilinear"), padding)

    def along(side: int, new: int, ends: list[int]) -> Tensor:
        identity = torch.eye(side, dtype=pictures.dtype, device=pictures.device)
        return functional.pad(functional.interpolate(identity[None], new, mode="linear")[0], ends)

    down, across = map(along, pictures.shape[2:], size, (padding[2:], padding[:2]))
    return down.T @ (pictures @ across)


@dataclass(frozen=True)
class Warp:
    """Zooms, turns, shifts and mirrors each picture by a draw of its own.

    Args:
        zoom: The scale is between exp(-zoom) and exp(zoom).
        degrees: The largest turn.
        shift: The largest shift as a share of the side, on top of the room that zooming makes.
        mirror: Whether half of the pictures swap left and right.
        padding: What lies outside a picture: `"zeros"`, `"border"` or `"reflection"`.
    """

    zoom: float = 0.2
    degrees: float = 10.0
    shift: float = 0.03
    mirror: bool = False
    padding: str = "zeros"

    def __post_init__(self) -> None:
        for name in ("zoom", "degrees", "shift"):
            checks.positive(name, getattr(self, name), or_zero=True)
        checks.one_of("padding", self.padding, ("zeros", "border", "reflection"))

    def __call__(self, pictures: Tensor, generator: Generator) -> Tensor:
        return self.with_draws(pictures, uniform(pictures, generator, 5, len(pictures)))

    def with_draws(self, pictures: Tensor, draws: Tensor) -> Tensor:
        """`draws` has five rows of values from -1 to 1, and a column per picture."""
        zoom, turn, side, across, down = draws
        scale, angle = (self.zoom * zoom).exp(), math.radians(self.degrees) * turn
        flip = torch.ones_like(side).copysign(side) if self.mirror else 1
        cos, sin = scale * angle.cos(), scale * angle.sin()
        room = (scale - 1).abs() + 2 * self.shift
        # Coordinates run from -1 to 1 along both sides, however long those are.
        aspect = pictures.shape[2] / pictures.shape[3]
        rows = (flip * cos, -sin * aspect, across * room, flip * sin / aspect, cos, down * room)
        grid = _grid(torch.stack(rows, 1).view(-1, 2, 3), *pictures.shape[2:])
        return functional.grid_sample(
            pictures, grid, padding_mode=self.padding, align_corners=False
        )


def _grid(maps: Tensor, height: int, width: int) -> Tensor:
    """What `affine_grid` gives, without its slow product of many thin matrices."""
    down, across = (
        (2 * torch.arange(n, dtype=maps.dtype, device=maps.device) + 1) / n - 1
        for n in (height, width)
    )
    by_column = (across[:, None] * maps[:, None, :, 0] + maps[:, None, :, 2]).flatten(1)
    by_row = (down[:, None] * maps[:, None, :, 1]).repeat(1, 1, width)
    return by_row.add_(by_column[:, None]).view(-1, height, width, 2)


@dataclass(frozen=True)
class ShuffleBlocks(DrawsOnHost):
    """BSR's transform (Wang and others, 2024). A batch shares its cuts and their order.

    Pictures are cut into strips of random widths, which are shuffled. Each strip is turned by
    up to `degrees`, then cut the other way and shuffled again.
    """

    blocks: int = 3
    degrees: float = 24.0

    def __post_init__(self) -> None:
        checks.integer("blocks", self.blocks)
        checks.positive("degrees", self.degrees, or_zero=True)

    def __call__(self, pictures: Tensor, generator: Generator) -> Tensor:
        first, second = (2, 3) if _draws(pictures, generator, 1) < 0.5 else (3, 2)
        warp, strips = Warp(zoom=0, degrees=self.degrees, shift=0), []
        for strip in self._shuffled(pictures, first, generator):
            draws = 2 * _draws(strip, generator, 5, len(strip)) - 1
            turned = warp.with_draws(strip, draws.to(strip.device, non_blocking=True))
            strips.append(torch.cat(self._shuffled(turned, second, generator), second))
        return torch.cat(strips, first)

    def _shuffled(self, pictures: Tensor, axis: int, generator: Generator) -> list[Tensor]:
        widths, order = 2 * _draws(pictures, generator, 2, self.blocks) - 1
        ends = (3 + widths).cumsum(0)
        cuts = (ends[:-1] / ends[-1] * pictures.shape[axis]).round().long()
        pieces = pictures.tensor_split(cuts.tolist(), axis)
        return [pieces[k] for k in order.argsort().tolist() if pieces[k].numel()]


def blurred(pictures: Tensor, sigma: float) -> Tensor:
    """Convolves with a Gaussian of `sigma` pixels, with zeros outside the picture."""
    reach = math.ceil(2.5 * sigma)
    weights = [math.exp(-((k / sigma) ** 2) / 2) for k in range(reach + 1)]
    total = 2 * sum(weights) - 1
    # Adding shifted copies is several times faster than a convolution over so few channels.
    for axis in (2, 3):
        source, pictures, side = pictures, pictures / total, pictures.shape[axis]
        for k in range(1, min(reach + 1, side)):
            for to, start in ((0, k), (k, 0)):
                moved = source.narrow(axis, start, side - k)
                pictures.narrow(axis, to, side - k).add_(moved, alpha=weights[k] / total)
    return pictures
