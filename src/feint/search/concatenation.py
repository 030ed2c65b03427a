"""Joins the results of blocks."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from feint.core.arrays import is_sparse
from feint.core.findings import Finding
from feint.core.memmaps import empty_or_memmap, release
from feint.core.outcome import Cost
from feint.search.result import PER_SAMPLE, Result
from feint.threats.tabular.frames import is_frame


def concatenate(blocks: Iterable[Result], count: int) -> Result:
    """The results of consecutive blocks, of `count` samples in all, as one."""
    columns: dict[Any, _Column] = defaultdict(lambda: _Column(count))
    cost, findings, classes, white_box = Cost(), dict[Finding, None](), dict[Any, None](), False
    for block in blocks:
        for name in PER_SAMPLE:
            columns[name].add(getattr(block, name))
        for name, values in block.details.items():
            columns["details", name].add(values)
        cost += block.cost
        findings |= dict.fromkeys(block.findings)
        # A model that gives only labels may show other ones in each block.
        classes |= dict.fromkeys(block.classes.tolist())
        white_box |= block.settings.get("knowledge") == "white box"
        release()
    return replace(
        block,
        **{name: columns[name].whole() for name in PER_SAMPLE},
        details={name: columns["details", name].whole() for name in block.details},
        classes=block.classes
        if list(classes) == block.classes.tolist()
        else np.array(list(classes)),
        cost=cost,
        findings=list(findings),
        settings=block.settings | {"knowledge": "white box"} if white_box else block.settings,
    )


class _Column:
    """One field of all blocks. Numbers go straight into an array that may live on disk."""

    def __init__(self, count: int) -> None:
        self._count, self._filled = count, 0
        self._parts: list[Any] = []
        self._array: Any = None

    def add(self, part: Any) -> None:
        is_tensor = isinstance(part, torch.Tensor) and part.is_cpu and part.dtype != torch.bfloat16
        values = part.numpy() if is_tensor else part
        large = isinstance(values, np.ndarray) and values.ndim > 1 and values.dtype.kind in "fiub"
        if not large or len(values) == self._count:
            self._parts.append(part)
            return
        if self._array is None:
            self._array = empty_or_memmap((self._count, *values.shape[1:]), values.dtype)
            self._parts = [torch.from_numpy(self._array) if is_tensor else self._array]
        self._array[self._filled : self._filled + len(part)] = values
        self._filled += len(part)

    def whole(self) -> Any:
        parts = self._parts
        if self._array is not None:
            return parts[0][: self._filled]
        if parts[0] is None or len(parts) == 1:
            return parts[0]
        if is_sparse(parts[0]):
            from scipy import sparse

            return sparse.vstack(parts, "csr")
        if is_frame(parts[0]):
            import pandas as pd

            return pd.concat(parts)
        return torch.cat(parts) if isinstance(parts[0], torch.Tensor) else np.concatenate(parts)
