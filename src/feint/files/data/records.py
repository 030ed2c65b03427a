"""What is asked of a data file, and what comes of it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from feint.files.data.layout import Layout
from feint.threats.tabular.space import Encoder


@dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of `open_data`, and the findings so far."""

    label: str | int | None = None
    drop: tuple[str | int, ...] = ()
    limit: int | None = None
    seed: int = 0
    shape: tuple[int | None, ...] | None = None
    channel_axis: int | None = None
    resizing: Mapping[str, Any] | None = None
    columns: list[Any] | None = None
    classes: list[Any] | None = None
    class_names: list[str] | None = None
    encoded: Encoder | None = None
    flat: bool = False
    header: bool | None = None
    decimal: str | None = None
    encoding: str | None = None
    labelled: bool = True
    findings: list[str] = field(default_factory=list)

    @property
    def features(self) -> int | None:
        """How many values the model takes in a sample, if that is known."""
        if self.columns is not None:
            return len(self.columns)
        if self.shape is None or None in self.shape:
            return None
        return math.prod(filter(None, self.shape))

    @property
    def for_estimator(self) -> bool:
        return self.flat or self.columns is not None

    def sample(self, total: int) -> np.ndarray:
        """The places of the samples to take, in file order."""
        if self.limit is None or self.limit >= total:
            return np.arange(total)
        return np.sort(np.random.default_rng(self.seed).choice(total, self.limit, replace=False))

    def layout(self, height: int, width: int, channels: int) -> Layout:
        """How the model takes images that have this shape of their own."""
        shape = self.shape if self.columns is None else (len(self.columns),)
        own = (height, width, channels)
        return Layout.of(own, shape, self.channel_axis, self.resizing, self.for_estimator)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Data:
    """Samples from a file, as the model takes them.

    Attributes:
        x: uint8 for 8-bit images, a float array, or a data frame. A large array is a mapped file.
        y: The model's own label for each sample, or `None`.
        kind: `"images"`, `"array"` or `"table"`.
        rows: Each sample's place among the `total` in the file, from 0.
        names: Each image's path within its folder.
        targets: The `target` column of a labels file, or that array of an npz file.
        class_names: What to call each class, in the order of the model's outputs.
        reference: The features of all rows, taken or not, of a table or an estimator's matrix.
        reference_file: The file that `reference` is from, if that is another.
        all_labels: The labels that occur in a column of labels, taken or not.
        layout: For images. `layout.pictures(x)` gives them as (samples, height, width, channels).
        label_name, label_first: A table's label column, and whether it precedes the features.
        named_by_model: Whether the model has names for a table's columns.
    """

    x: Any
    y: np.ndarray | None
    kind: str
    rows: np.ndarray
    total: int
    findings: list[str]
    names: list[str] | None = None
    targets: np.ndarray | None = None
    class_names: list[str] | None = None
    reference: Any = None
    reference_file: Path | None = None
    all_labels: np.ndarray | None = None
    layout: Layout | None = None
    label_name: str | None = None
    label_first: bool = False
    named_by_model: bool = False

    @property
    def channel_axis(self) -> int | None:
        """The axis of `x` that holds the channels: 1, -1, or `None` if none does."""
        return None if self.layout is None else self.layout.channel_axis

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"Data({self.kind}, shape {tuple(self.x.shape)}, of {self.total:,} samples)"
