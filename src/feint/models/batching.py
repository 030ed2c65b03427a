"""Runs work in batches that fit in memory."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory", re.IGNORECASE)


@dataclass
class Batches:
    """Calls `work(batch, its place)` on even batches of at most `size`, and joins the results.

    When memory runs out, `size` halves for good.
    """

    size: int

    def __call__(
        self, points: Tensor, work: Callable[[Tensor, slice], Sequence[Tensor]]
    ) -> list[Tensor]:
        parts, start = [], 0
        while start < len(points):
            left = len(points) - start
            place = slice(start, start + math.ceil(left / math.ceil(left / self.size)))
            try:
                parts.append(work(points[place], place))
                start = place.stop
            except (RuntimeError, MemoryError) as error:
                if place.stop - start == 1 or not is_out_of_memory(error):
                    raise
                self.size = (place.stop - start) // 2
        if len(parts) == 1:
            return list(parts[0])
        return [torch.cat(part) for part in zip(*parts, strict=True)]


def is_out_of_memory(error: Exception) -> bool:
    kinds = (MemoryError, torch.OutOfMemoryError)
    return isinstance(error, kinds) or bool(_OUT_OF_MEMORY.search(str(error)))
