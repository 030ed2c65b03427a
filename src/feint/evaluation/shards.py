"""Hands blocks to Ray's workers, on this machine or a cluster."""

import copy
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from feint.core.progress import Progress
from feint.errors import InputError
from feint.evaluation.cluster import connected
from feint.evaluation.worker import Worker
from feint.search.judge import Disagreement
from feint.search.result import Result
from feint.threats.block import Block

_RETRIES = 5


@contextmanager
def on_ray(worker: Worker, indices: list[int], progress: Progress) -> Iterator[Iterator[Result]]:
    """The blocks' results, in order. Ray runs a block again if its worker dies."""
    pending = deque[Any]()
    with connected(str(worker.options.ray)) as ray:
        try:
            yield _results(ray, worker, indices, progress, pending)
        finally:
            for task in pending:
                ray.cancel(task, force=True)


def _results(
    ray: Any, worker: Worker, indices: list[int], progress: Progress, pending: deque[Any]
) -> Iterator[Result]:
    light = copy.copy(worker)
    light.space = worker.space.without_later_blocks()
    try:
        shared = ray.put(light)
    except TypeError as error:
        raise InputError(f"The model or method cannot be sent to Ray's workers: {error}") from error
    # Sums depend on how many threads share them, so a worker gets as many as this process has.
    threads, gpu = torch.get_num_threads(), _wants_gpu(worker)
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if gpu and not any(node.get("GPU") for node in nodes):
        raise InputError('The model is on a GPU, and the Ray cluster has none. Pass device="cpu".')
    cpus = 1 if gpu else max(1, min(threads, max(node.get("CPU", 0) for node in nodes)))
    task = ray.remote(num_cpus=cpus, num_gpus=int(gpu), max_retries=_RETRIES)(_attack)
    at_once = 2 * max(
        1, sum(node.get("GPU", 0) if gpu else node.get("CPU", 0) // cpus for node in nodes)
    )
    waiting = deque(indices)
    for index in indices:
        while waiting and len(pending) < at_once:
            ahead = waiting.popleft()
            pending.append(task.remote(shared, ahead, worker.block(ahead), threads))
        progress.block(worker.space.spans[index], 0, 1)
        progress.stage("Blocks on Ray", 1)
        try:
            result = ray.get(pending[0])
        except ray.exceptions.RayTaskError as error:
            is_own = isinstance(error.cause, InputError | Disagreement)
            raise error.cause if is_own else error from None
        pending.popleft()
        progress.advance(1)
        yield result


def _wants_gpu(worker: Worker) -> bool:
    device, model = worker.options.device, worker.model
    if device is None and isinstance(model, nn.Module):
        device = next((weight.device for weight in model.parameters()), None)
    return "cuda" in str(device or getattr(worker.space.x, "device", ""))


def _attack(worker: Worker, index: int, block: Block, threads: int) -> Result:
    torch.set_num_threads(threads)
    # Ray hands out arrays that cannot be written to, and some libraries insist.
    worker = copy.deepcopy(worker)
    with worker.at_work(time.monotonic()):
        return worker.attack(index, block, Progress(len(worker.space), False))
