"""The pretend device refuses what a real one does. With a GPU, these tests prove it."""

import copy

import pytest
import torch
from pretend import pretend
from torch import nn

REFUSED = {
    "add": lambda there, here: there + here,
    "scalar": lambda there, here: here * there[0],
    "stack": lambda there, here: torch.stack([there[0], here[0]]),
    "numpy": lambda there, here: there.numpy(),
    "index": lambda there, here: here[there > 0],
    "write": lambda there, here: there.__setitem__([0, 1, 2], here),
    "generator": lambda there, here: there.normal_(generator=torch.Generator()),
    "own generator": lambda there, here: here.normal_(generator=torch.Generator(there.device)),
    "layer": lambda there, here: nn.Linear(3, 1)(there),
}
# Each with the number of times that the host has to wait.
ALLOWED = {
    "scalar": (lambda there, here: there * here[0], 0),
    "view": (lambda there, here: there[1:].view(2, 1).T, 0),
    "like": (lambda there, here: torch.rand_like(there) + there.new_zeros(3), 0),
    "where": (lambda there, here: there.where(there > 0, 0.0), 0),
    "gather": (lambda there, here: there[there.argsort()], 0),
    "copy": (lambda there, here: copy.deepcopy(there), 0),
    "mask": (lambda there, here: there[there > 0], 1),
    "list": (lambda there, here: there[[0, 1]], 1),
    "if": (lambda there, here: there if there.any() else None, 1),
    "constant": (lambda there, here: torch.tensor([1.0], device=there.device), 1),
    "there and back": (lambda there, here: there.cpu().to(there), 2),
}


@pytest.mark.parametrize("name", REFUSED)
def test_devices_do_not_mix(device, name):
    with pytest.raises((RuntimeError, TypeError)):
        REFUSED[name](torch.ones(3, device=device), torch.ones(3))


def test_results_and_gradients_stay_on_the_device(device):
    there, here = torch.ones(3, device=device, requires_grad=True), torch.ones(3)
    assert all(call(there, here).device == device for call, _ in ALLOWED.values())
    layer = nn.Linear(3, 1).to(device)
    layer(there).backward()
    [gradient] = torch.autograd.grad(there.sum(), there)
    assert {layer.weight.grad.device, gradient.device} == {device} and here.is_cpu


@pytest.mark.parametrize("name", ALLOWED)
def test_synchronisations_are_counted(name):
    call, count = ALLOWED[name]
    with pretend("cuda") as gpu:
        call(torch.ones(3, device="cuda"), torch.ones(3))
    assert len(gpu.syncs) == count and all("test_device_rules.py" in one for one in gpu.syncs)


def test_mps_has_no_float64_and_pretending_leaves_no_trace():
    before = torch.Generator, torch.cuda.is_available
    with pytest.raises(TypeError, match="float64"), pretend("mps"):
        torch.ones(3, device="mps").double()
    assert (torch.Generator, torch.cuda.is_available) == before
    assert not torch.overrides.has_torch_function([torch.ones(1)])
