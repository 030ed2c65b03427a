"""What a model's file says about the data that the model takes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from PIL import Image

from feint.core.findings import Finding
from feint.errors import InputError

Shape = tuple[int | None, ...]
Resize = Callable[[Image.Image], Image.Image]


@dataclass(frozen=True)
class ModelSpec:
    """A model, and what is known of its inputs and its classes.

    Attributes:
        model: Ready for `feint.evaluate`.
        shape: One sample's shape, with `None` for a free axis.
        channel_axis: 1 if the model takes channels first, -1 if last.
        size: The height and width to bring images to. One that has them already is left as it is.
        resize: A hub model's own way to that size. Otherwise resizing is bilinear.
        flat: Whether the model is an estimator, for which images become rows.
        columns: The names of the features that it was fitted on.
        categories: Given a table's column names, the model's categories by position. Text then
            takes the model's spelling.
        classes, class_names: Its own labels (by default 0, 1, 2...), and what to call them.
        findings: What Feint noticed while opening it.
    """

    model: Any = None
    shape: Shape | None = None
    channel_axis: int | None = None
    size: tuple[int, int] | None = None
    resize: Resize | None = None
    flat: bool = False
    columns: list[Any] | None = None
    categories: Callable[[list[Any]], dict[int, Any]] | None = None
    classes: list[Any] | None = None
    class_names: list[str] | None = None
    findings: list[Finding] = field(default_factory=list)

    @property
    def features(self) -> int | None:
        """How many values the model takes in a sample, if that is known."""
        if self.columns is not None:
            return len(self.columns)
        if self.shape is None or None in self.shape:
            return None
        return math.prod(filter(None, self.shape))

    @property
    def takes_table(self) -> bool:
        return self.flat or self.columns is not None


def is_row(shape: Sequence[int | None] | None) -> bool:
    """Whether samples of this shape are flat, as (784,), (784, 1) and (1, 1, 784) are."""
    if not shape:
        return False
    return len(shape) == 1 or (None not in shape and sum(size != 1 for size in shape) == 1)


def fits(shape: Sequence[int], wanted: Shape) -> bool:
    pairs = zip(shape, wanted, strict=False)
    return len(shape) == len(wanted) and all(size in (None, own) for own, size in pairs)


def unknown_order(count: int) -> InputError:
    return InputError(
        f"The network takes rows of {count:,} values, and does not say whether a colour image goes "
        "into them channels first or last. Give it an array of rows, flattened in the order that "
        "it was trained on."
    )
