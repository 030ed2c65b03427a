"""What arrays and tables share: samples that are rows of numbers, each between two bounds."""

from abc import abstractmethod
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from feint.core.arrays import Data, Precision, as_array, as_tensor, exact_device
from feint.core.memmaps import release
from feint.errors import InputError
from feint.threats.block import LatticeBlock
from feint.threats.space import Space


class NumericSpace(Space):
    """A space that says which values each feature can take, as proofs about a model need."""

    @abstractmethod
    def block(
        self, span: slice, eps: float | None, device: torch.device | None = None
    ) -> LatticeBlock: ...

    @property
    @abstractmethod
    def precision(self) -> list[Precision]:
        """The exact values that each feature can take."""

    def rows(self, data: Data, span: slice) -> Tensor:
        rows = as_tensor(data[span]).reshape(span.stop - span.start, -1)
        release(data)
        return rows.to(exact_device(rows.device))

    def first_rows(self) -> Tensor:
        """A few samples, as the model takes them."""
        block = self.block(slice(0, min(2, len(self))), None)
        return block.for_model(block.inputs)

    @cached_property
    def float_types(self) -> set[np.dtype]:
        """The precisions in which a model outside PyTorch may work on the samples."""
        data = self.present(self.first_rows())
        stored = set(data.dtypes) if hasattr(data, "dtypes") else {data.dtype}
        kinds = (getattr(kind, "numpy_dtype", kind) for kind in stored)
        return {np.dtype(float), *(kind for kind in kinds if kind.kind == "f")}

    @cached_property
    def extent(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each feature's least and greatest exact value, and whether it is ever missing."""
        parts = []
        for span in self.spans:
            block = self.block(span, None)
            low, high = np.fmin.reduce(as_array(block.low)), np.fmax.reduce(as_array(block.high))
            parts.append((low, high, as_array(block.inputs.isnan().any(0))))
        low, high, gaps = map(np.stack, zip(*parts, strict=True))
        low, high, gaps = np.fmin.reduce(low), np.fmax.reduce(high), np.logical_or.reduce(gaps)
        return np.where(np.isnan(low), 0, low), np.where(np.isnan(high), 0, high), gaps

    def _check_shape(self, data: Data, name: str) -> None:
        if tuple(data.shape) != tuple(self.x.shape):
            raise InputError(
                f"{name} has shape {tuple(data.shape)}, but x has {tuple(self.x.shape)}."
            )
