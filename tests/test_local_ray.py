"""A local Ray sends nothing off the machine."""

import os
import subprocess
import sys

import pytest

import feint

# Every Python process of the cluster loads this. It stands in for the network: a call that would
# leave the machine is written down, and fails before it is made.
MOCK_NETWORK = """
import os, socket, sys

def note(line):
    with open(os.environ["NETWORK_LOG"], "a") as log:
        print(line, file=log)

def watch(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if host not in (None, "", "localhost", "::1", socket.gethostname()):
        if not str(host).startswith("127."):
            note(f"asked {host}")
            raise OSError("The network is a mock.")

note("watching")
sys.addaudithook(watch)
"""
PROGRAM = """
import faulthandler, os, signal, ray, torch, feint
from ray._private import node, ray_constants

def state():
    switches = ray_constants.ENABLE_RAY_CLUSTER, node.Node.start_api_server
    return dict(os.environ), switches, signal.getsignal(signal.SIGTERM), faulthandler.is_enabled()

def model(batch):
    assert ray.util.get_node_ip_address() == "127.0.0.1"
    return batch

arguments = (torch.tensor([[0.9, 0.1], [0.55, 0.45]]), [0, 0], feint.Linf(0.1))
feint.evaluate(torch.nn.Identity(), *arguments)
before = state()
assert feint.evaluate(model, *arguments, ray="local").robust_accuracy == 0.5
assert state() == before and not ray.is_initialized()
"""


def test_a_local_ray_asks_no_other_host_and_leaves_the_environment_as_found(tmp_path):
    pytest.importorskip("ray")
    (tmp_path / "sitecustomize.py").write_text(MOCK_NETWORK)
    log = tmp_path / "network.log"
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    # A proxy on this machine would hide where a request is going.
    plain = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    settings = {"PYTHONPATH": path, "NETWORK_LOG": str(log), "RAY_USAGE_STATS_ENABLED": "1"}
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], env=plain | settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    lines = log.read_text().splitlines()
    assert set(lines) == {"watching"}
    assert len(lines) >= 3  # The driver, a worker and Ray's own services were all watched.


def test_an_empty_address_does_not_start_a_ray():
    with pytest.raises(feint.InputError, match="ray is empty"):
        feint.evaluate(lambda batch: batch, [[0.9, 0.1]], [0], feint.Linf(0.1), ray="")
