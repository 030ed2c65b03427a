"""Replays a pass as one CUDA graph, where launching its kernels takes longer than running them."""

import logging
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import cache

import torch
from torch import Tensor

# Gives tensors with a row each, from such tensors and from a tensor of shared values.
Work = Callable[[Sequence[Tensor], Tensor], Sequence[Tensor]]

# Capturing costs about as much as this many ordinary passes, so a pass earns it first.
_PASSES_BEFORE_CAPTURE = 2
_LARGEST = 1024


class _Refused(Exception):
    """Says why a pass cannot be replayed."""


class Graphs:
    """Runs passes on batches that are padded to a few sizes, and captures those that recur.

    Args:
        batch_size: The most rows in one pass of the model.

    Attributes:
        least: The size below which a pass takes no less time.
        refused: Why no more graphs are captured, once that is so.
    """

    def __init__(self, batch_size: int) -> None:
        self._most = min(batch_size, _LARGEST)
        self.least = min(self._most, max(16, 2 ** (batch_size // 64).bit_length() // 2))
        self.refused: str | None = None
        self._graphs: dict[Hashable, _Graph] = {}
        self._passes: Counter[Hashable] = Counter()
        self._pool = torch.cuda.graph_pool_handle()

    def __len__(self) -> int:
        return len(self._graphs)

    def run(
        self, kind: Hashable, work: Work, rows: Sequence[Tensor], shared: Sequence[float] = ()
    ) -> Sequence[Tensor] | None:
        """The work's results, or `None` if it should be done the ordinary way.

        Args:
            kind: The same for two calls only if their work launches the same kernels.
        """
        size = min(self._most, padded_size(max(len(rows[0]), self.least)))
        if self.refused or len(rows[0]) > size:
            return None
        key = (kind, size)
        if key not in self._graphs:
            self._passes[key] += 1
            if self._passes[key] <= _PASSES_BEFORE_CAPTURE:
                return None
            try:
                with torch.cuda.device(rows[0].device):
                    self._graphs[key] = _Graph(work, rows, shared, size, self._pool)
            except (_Refused, RuntimeError) as error:
                logging.getLogger("feint").debug("A CUDA graph was refused.", exc_info=error)
                is_own = isinstance(error, _Refused)
                self.refused = str(error) if is_own else f"it raises {type(error).__name__}"
                return None
        return self._graphs[key].replay(rows, shared)


def padded_size(count: int) -> int:
    """The next power of 2, or three quarters of it. cuDNN plans anew for every size that it meets.

    >>> [padded_size(count) for count in (1, 16, 17, 24, 25, 1000)]
    [1, 16, 24, 24, 32, 1024]
    """
    power = 2 ** (count - 1).bit_length()
    return power * 3 // 4 if count <= power * 3 // 4 else power


class _Graph:
    """One pass, with the tensors that it reads and writes. Spare rows hold earlier inputs."""

    def __init__(
        self, work: Work, rows: Sequence[Tensor], shared: Sequence[float], size: int, pool: object
    ) -> None:
        device = rows[0].device
        repeated = torch.arange(size, device=device) % len(rows[0])
        self._inputs = [tensor[repeated] for tensor in rows]
        self._sources = list(rows)
        self._shared = torch.tensor(shared, dtype=torch.float32).to(device)
        self._graph, stream = torch.cuda.CUDAGraph(), _side_stream(device)
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):
                expected = _without_waiting(lambda: work(self._inputs, self._shared))
                self._graph.capture_begin(pool, capture_error_mode="thread_local")  # type: ignore[arg-type]
                try:
                    self._outputs = work(self._inputs, self._shared)
                finally:
                    self._graph.capture_end()
        finally:
            torch.cuda.current_stream().wait_stream(stream)
        self._graph.replay()
        if not torch.stack(list(map(_agrees, self._outputs, expected))).all():
            raise _Refused("a replay gives other values than the pass itself")

    def replay(self, rows: Sequence[Tensor], shared: Sequence[float]) -> list[Tensor]:
        count = len(rows[0])
        for place, tensor in enumerate(rows):
            # All but the first, such as the labels, stay the same from step to step.
            if not place or tensor is not self._sources[place]:
                self._inputs[place][:count] = self._sources[place] = tensor
        if shared:
            self._shared.copy_(torch.tensor(shared, dtype=torch.float32), non_blocking=True)
        self._graph.replay()
        # Graphs share their memory, so the next replay of any may overwrite these.
        return [output[:count].clone() for output in self._outputs]


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Graphs cannot be captured on the default stream, and cuBLAS keeps memory for every other."""
    return torch.cuda.Stream(device)


def _without_waiting(work: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
    """A trial run. A pass that reads a value on the host would break a capture halfway."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        caught.clear()
        try:
            results = work()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    if any("synchronizing" in str(warning.message) for warning in caught):
        raise _Refused("the model waits for the device")
    return results


def _agrees(replayed: Tensor, expected: Tensor) -> Tensor:
    """Atomic sums differ in their last digits from one pass to the next."""
    replayed, expected = replayed.nan_to_num(0), expected.nan_to_num(0)
    return (replayed - expected).abs().max() <= 0.02 * expected.abs().max()
