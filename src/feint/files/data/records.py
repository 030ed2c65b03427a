"""What is asked of a data file, and what comes of it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from feint.core.findings import Finding
from feint.core.images import ImageLayout
from feint.files.spec import ModelSpec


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
        layout: That of an image, also where `x` holds each as a flat row.
        label_name, label_first: A table's label column, and whether it precedes the features.
        named_by_model: Whether the model has names for a table's columns.
    """

    x: Any
    kind: str
    rows: np.ndarray
    total: int
    findings: list[Finding]
    y: np.ndarray | None = None
    names: list[str] | None = None
    targets: np.ndarray | None = None
    class_names: list[str] | None = None
    reference: Any = None
    reference_file: Path | None = None
    all_labels: np.ndarray | None = None
    layout: ImageLayout | None = None
    label_name: str | None = None
    label_first: bool = False
    named_by_model: bool = False

    @property
    def channel_axis(self) -> int | None:
        """The axis of `x` that holds the channels: 1, -1, or `None` if none does."""
        return self.layout.batch_axis if self.layout and self.x.ndim > 3 else None

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"Data({self.kind}, shape {tuple(self.x.shape)}, of {self.total:,} samples)"


@dataclass(frozen=True)
class Request:
    """The arguments of `open_data`, and the findings so far."""

    spec: ModelSpec
    label: str | int | None
    drop: tuple[str | int, ...]
    labelled: bool
    limit: int | None
    seed: int
    header: bool | None
    decimal: str | None
    encoding: str | None
    findings: list[Finding] = field(default_factory=list)

    def note(self, code: str, text: str) -> None:
        self.findings.append(Finding(code, text))

    def sample(self, total: int) -> np.ndarray:
        """The places of the samples to take, in file order."""
        if self.limit is None or self.limit >= total:
            return np.arange(total)
        return np.sort(np.random.default_rng(self.seed).choice(total, self.limit, replace=False))

    def data(self, x: Any, kind: str, rows: np.ndarray, total: int, **fields: Any) -> Data:
        fields.setdefault("class_names", self.spec.class_names)
        return Data(x=x, kind=kind, rows=rows, total=total, findings=self.findings, **fields)
