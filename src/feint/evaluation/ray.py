"""Hands blocks to Ray's workers, on a cluster or on a local one that keeps to this machine."""

import copy
import faulthandler
import logging
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import nn

from feint.core.progress import Progress
from feint.errors import InputError
from feint.evaluation.worker import Worker
from feint.search.judge import Disagreement
from feint.search.result import Result
from feint.threats.block import Block

_RETRIES = 5
_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
_LOCAL_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextmanager
def on_ray(worker: Worker, indices: list[int], progress: Progress) -> Iterator[Iterator[Result]]:
    """The blocks' results, in order. Ray runs a block again if its worker dies."""
    pending = deque[Any]()
    with _connected(str(worker.options.ray)) as ray:
        try:
            yield _results(ray, worker, indices, progress, pending)
        finally:
            for task in pending:
                ray.cancel(task, force=True)


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    """The `ray` module, connected. A Ray that already runs in this process is used as it is."""
    if not address.strip():  # Ray would take that for a local cluster, with its own defaults.
        raise InputError('ray is empty. Pass the address of a cluster, or "local".')
    try:
        import ray
    except ImportError:
        raise InputError('ray needs Ray. In a clone of Feint: pip install ".[ray]"') from None
    with ExitStack() as undo:
        if not ray.is_initialized():
            # Ray takes over SIGTERM and crashes, and its shutdown gives neither back.
            on_sigterm = signal.getsignal(signal.SIGTERM)
            if on_sigterm is not None and threading.current_thread() is threading.main_thread():
                undo.callback(signal.signal, signal.SIGTERM, on_sigterm)
            if not faulthandler.is_enabled():
                undo.callback(faulthandler.disable)
            _start(ray, address)
            undo.callback(ray.shutdown)
        yield ray


def _start(ray: Any, address: str) -> None:
    """Ray writes to the environment too. Its processes take theirs when they start."""
    before = dict(os.environ)
    try:
        if address == "local":
            _start_local(ray)
        else:
            ray.init(address, **_QUIET)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"Cannot reach Ray at {address}: {error}") from error
    finally:
        # Only what has changed is undone, so that no other thread sees an empty environment.
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before.items() - os.environ.items())


def _start_local(ray: Any) -> None:
    """Ray has no public switch for these. If it renames one, this raises before Ray starts."""
    from ray._private import node, ray_constants

    os.environ.update(_LOCAL_ENVIRONMENT)
    with (
        # Ray runs whatever it is sent, so it gets the loopback address, also on Linux.
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Without a dashboard, the API server holds only the usage module, which asks the clouds'
        # metadata addresses where it runs even when statistics are off.
        mock.patch.object(node.Node, "start_api_server"),
    ):
        # On finding a TPU, Ray would ask the metadata server about it.
        ray.init("local", include_dashboard=False, resources={"TPU": 0}, **_QUIET)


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
        return worker.attack(index, Progress(len(worker.space), False), block)
