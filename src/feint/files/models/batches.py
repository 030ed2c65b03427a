"""Feeds models whose input shape was fixed when they were saved."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from feint.core.findings import Finding
from feint.core.images import channel_ends
from feint.errors import InputError
from feint.files.spec import Shape, fits, unknown_order
from feint.models.caller import filled

EIGHT_BIT = Finding(
    "eight_bit_input",
    "The model takes 8-bit values. Feint gives it 255 times its inputs in [0, 1], rounded.",
)


def fit(x: Tensor, shape: Shape | None) -> Tensor:
    """The batch as the model takes it, where only one layout can be meant.

    >>> fit(torch.zeros(5, 8, 8, 3), (3, None, None)).shape, fit(torch.zeros(5, 8, 8), (64,)).shape
    (torch.Size([5, 3, 8, 8]), torch.Size([5, 64]))
    """
    if shape is None or fits(x.shape[1:], shape):
        return x
    if x.ndim == 4 and len(shape) == 3:
        for end in channel_ends(x.shape[1:], range(1, 5)):
            moved = x.movedim(end, -end)
            if fits(moved.shape[1:], shape):
                return moved
    for grey in (x.unsqueeze(1), x.unsqueeze(-1)):
        if fits(grey.shape[1:], shape):
            return grey
    given, wanted = ([size or 0 for size in sizes if size != 1] for sizes in (x.shape[1:], shape))
    flattened = {len(given), len(wanted)} == {1, 2} and math.prod(given) == math.prod(wanted)
    is_colour_for_row = len(given) == 3 and wanted == [math.prod(given)]
    if given == wanted or flattened or (is_colour_for_row and given[0] <= 4 < given[-1]):
        return x.reshape(len(x), *(size or -1 for size in shape))
    if is_colour_for_row:
        raise unknown_order(wanted[0])
    raise InputError(
        f"The model takes samples shaped {str(shape).replace('None', 'any')}, and these are shaped "
        f"{tuple(x.shape[1:])}. Resize or reshape them to that."
    )


def in_levels(x: Tensor) -> Tensor:
    """Values in [0, 1] as uint8. Whole numbers are levels already."""
    levels = (255 * x).round() if x.is_floating_point() else x
    if len(x) and (levels.min() < 0 or levels.max() > 255):
        raise InputError(f"{EIGHT_BIT} Pass uint8 images, or divide these by 255.")
    return levels.to(torch.uint8)


class InChunks(nn.Module):
    """Runs a model on the one batch size that it takes."""

    def __init__(self, model: Callable[[Tensor], Tensor], size: int) -> None:
        super().__init__()
        self.model, self.size = model, size

    def forward(self, x: Tensor) -> Tensor:
        chunks = filled(x, self.size).split(self.size)
        return torch.cat([self.model(chunk).reshape(self.size, -1) for chunk in chunks])[: len(x)]


def probes(shape: Sequence[int]) -> Tensor:
    """Three fixed random samples: in [0, 1], standardised, and in [0, 255]."""
    generator = torch.Generator().manual_seed(0)
    unit, wide = torch.rand(2, *shape, generator=generator, dtype=torch.float32)
    normal = torch.randn(*shape, generator=generator, dtype=torch.float32)
    return torch.stack([unit, normal, 255 * wide])


def agree(scores: Tensor, expected: Tensor, tolerance: float = 1e-3) -> bool:
    """Whether two models' scores on the `probes` are the same, as a share of their range."""
    scores, expected = (values.reshape(3, -1).double().cpu() for values in (scores, expected))
    if scores.shape != expected.shape:
        return False
    size = expected.abs().amax(1)
    spread = expected.amax(1) - expected.amin(1) if expected.shape[1] > 1 else size.clamp(min=1)
    # Far outside its usual range, a deep model magnifies rounding.
    allowed = torch.tensor([tolerance, tolerance, max(tolerance, 0.03)]) * spread + 1e-5 * size
    finite = size.isfinite()
    return bool(finite.any() and ((scores - expected).abs().amax(1) <= allowed)[finite].all())


class Rebuilt(nn.Module):
    """Pickles as the arguments that made it, since what it builds from them does not pickle."""

    recipe: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.recipe

    def __deepcopy__(self, memo: dict[int, Any]) -> "Rebuilt":
        clone = memo[id(self)] = object.__new__(type(self))
        vars(clone).update(copy.deepcopy(vars(self), memo))
        return clone

    def train(self, mode: bool = True) -> Any:
        """The mode was fixed when the model was saved."""
        self.training = mode
        return self
