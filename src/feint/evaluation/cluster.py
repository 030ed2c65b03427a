"""Connects to Ray, or starts a local one that keeps to this machine."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from feint.errors import InputError

_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
_LOCAL_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """The `ray` module, connected. A Ray that already runs in this process is used as it is."""
    if not address.strip():  # Ray would take that for a local cluster, with its own defaults.
        raise InputError('ray is empty. Pass the address of a cluster, or "local".')
    try:
        import ray
    except ImportError:
        raise InputError('ray needs Ray. In a clone of Feint: pip install ".[ray]"') from None
    if ray.is_initialized():
        yield ray
        return
    try:
        # Ray writes to the environment too. Its processes take theirs when they start.
        with mock.patch.dict(os.environ):
            if address == "local":
                _start_local(ray)
            else:
                ray.init(address, **_QUIET)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"Cannot reach Ray at {address}: {error}") from error
    try:
        yield ray
    finally:
        ray.shutdown()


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
