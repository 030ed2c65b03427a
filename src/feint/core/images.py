"""Where a sample keeps its height, width and channels."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np
from torch import Tensor

from feint.core.arrays import as_array
from feint.errors import InputError

Values = TypeVar("Values", Tensor, np.ndarray)

# Grey, colour, and colour with alpha
FILE_DEPTHS = (1, 3, 4)

_LEAST_SIDE = 8


def channel_ends(
    shape: Sequence[int | None], depths: Collection[int] | None = None
) -> tuple[int, ...]:
    """The ends of a sample that may hold its channels: 1 for the first, and -1 for the last.

    The shorter end does. Two ends of one length are both given, unless that length is 1, where
    it makes no difference.

    Args:
        shape: `None` is a size that a model leaves free, which is never that of the channels.
        depths: The only numbers of channels that are possible.

    >>> channel_ends((3, None, None)), channel_ends((3, 9, 3)), channel_ends((2, 9, 3), (1, 3))
    ((1,), (1, -1), (-1,))
    """
    sizes = {
        end: size
        for end, size in ((1, shape[0]), (-1, shape[-1]))
        if size is not None and (depths is None or size in depths)
    }
    ends = tuple(end for end, size in sizes.items() if size == min(sizes.values()))
    return ends[:1] if 1 in sizes.values() else ends


@dataclass(frozen=True)
class ImageLayout:
    """Turns samples of one shape into (N, C, H, W) images, and back. Make one with `of`.

    Any sample can be turned: a signal is an image of one row, and further axes, such as a
    video's frames, count as channels. `is_image` says whether height and width mean anything.

    Attributes:
        shape: That of one sample.
        channel_axis: The axis of `shape` that holds the channels, if that is known.
        basis: How it is known. Where it is `"ambiguous"`, as in (3, H, 3), channels are taken
            to come first; a caller to whom that matters asks the user instead.

    >>> layout = ImageLayout.of((4, 5, 3))
    >>> layout.channel_axis, layout.basis, layout.images(np.zeros((2, 60))).shape
    (2, 'inferred', (2, 3, 4, 5))
    """

    shape: tuple[int, ...]
    channel_axis: int | None
    basis: Literal["stated", "inferred", "ambiguous", "absent"]

    @classmethod
    def of(
        cls,
        shape: Sequence[int],
        channel_axis: int | None = None,
        depths: Collection[int] | None = None,
    ) -> "ImageLayout":
        """The layout of samples with this shape.

        Args:
            channel_axis: As users state it: an axis of x, where 0 runs over the samples.
            depths: The only numbers of channels that may be inferred.
        """
        shape = tuple(shape)
        if channel_axis is not None:
            if not isinstance(channel_axis, int) or not 0 < abs(channel_axis) <= len(shape):
                raise InputError(
                    f"channel_axis={channel_axis!r} is no axis of a sample shaped {shape}. "
                    "Use 1 for channels first, or -1 for channels last."
                )
            return cls(shape, _in_sample(channel_axis, shape), "stated")
        ends = channel_ends(shape, depths) if len(shape) >= 3 else ()
        if len(ends) == 1:
            return cls(shape, _in_sample(ends[0], shape), "inferred")
        return cls(shape, None, "ambiguous" if ends else "absent")

    @property
    def batch_axis(self) -> int | None:
        """The channel axis as users state it: 1 for channels first, and -1 for last."""
        if self.channel_axis is None:
            return None
        return -1 if 0 < self.channel_axis == len(self.shape) - 1 else self.channel_axis + 1

    @property
    def is_image(self) -> bool:
        """Whether a sample has a height and a width."""
        return len(self._other_axes) >= 2

    @property
    def size(self) -> tuple[int, int]:
        """The height and the width."""
        height, width = (1, 1, *self._other_axes)[-2:]
        return height, width

    @property
    def channels(self) -> int:
        return math.prod(self.shape) // math.prod(self.size)

    @property
    def _other_axes(self) -> tuple[int, ...]:
        return tuple(size for axis, size in enumerate(self.shape) if axis != self.channel_axis)

    def images(self, samples: Values) -> Values:
        """Samples, flat or in their shape, as (N, C, H, W).

        This is a view of contiguous samples that have up to three axes.
        """
        samples = samples.reshape(len(samples), *self.shape)
        if self.channel_axis:
            samples = _move_axis(samples, self.channel_axis + 1, 1)
        return samples.reshape(len(samples), self.channels, *self.size)

    def samples(self, images: Values) -> Values:
        """The inverse of `images`: (N, *shape)."""
        if not self.channel_axis:
            return images.reshape(len(images), *self.shape)
        images = images.reshape(len(images), self.shape[self.channel_axis], *self._other_axes)
        return _move_axis(images, 1, self.channel_axis + 1)

    def rows(self, images: Values) -> Values:
        """The inverse of `images`, with each sample flat."""
        return self.samples(images).reshape(len(images), math.prod(self.shape))

    def pictures(self, samples: Any) -> np.ndarray:
        """Samples for display: (N, H, W, 1 or 3), on one scale from 0 to 1.

        Other numbers of channels are averaged. Black and white stay 0 and 1, or 255 in uint8,
        unless some value lies beyond them.
        """
        samples = as_array(samples)
        white = 255 if samples.dtype == np.uint8 else 1
        pictures = np.moveaxis(self.images(samples.astype(float)), 1, -1)
        low, high = pictures.min(initial=0), pictures.max(initial=white)
        if self.channels != 3:
            pictures = pictures.mean(-1, keepdims=True)
        return (pictures - low) / (high - low)

    def holds_pictures(self, samples: Tensor) -> bool:
        """Whether the samples have a picture's shape, and neighbouring values are alike.

        >>> import torch
        >>> ramp, layout = torch.arange(12.0), ImageLayout.of((12, 12))
        >>> layout.holds_pictures((ramp + ramp[:, None])[None])
        True
        >>> layout.holds_pictures(ramp.remainder(2).repeat(1, 12))
        False
        """
        if not self.is_image or len(self.shape) > 3 or min(self.size) < _LEAST_SIDE:
            return False
        images = self.images(samples[:32])
        for axis in (2, 3):
            near = images.diff(dim=axis).abs().mean()
            far = (images - images.roll(images.shape[axis] // 2, axis)).abs().mean()
            if not near < 0.85 * far:
                return False
        return True


def _in_sample(batch_axis: int, shape: tuple[int, ...]) -> int:
    return batch_axis - 1 if batch_axis > 0 else len(shape) + batch_axis


def _move_axis(values: Values, source: int, goal: int) -> Values:
    if isinstance(values, Tensor):
        return values.movedim(source, goal)
    return np.moveaxis(values, source, goal)
