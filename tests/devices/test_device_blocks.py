"""A block gives the same answers on any device, and a search's step never waits for one."""

import numpy as np
import pytest
import torch
from pretend import pretend

import feint
from feint.threats.space import space_for

BUDGETS = [(feint.Linf, 0.3), (feint.L2, 1.2), (feint.L1, 2.5), (feint.L0, 2)]


def table():
    random = np.random.default_rng(0)
    parts = random.random((30, 2)), random.integers(0, 5, (30, 2)), np.eye(3)[np.arange(30) % 3]
    x = torch.tensor(np.hstack(parts), dtype=torch.float32)
    return x, feint.Columns.of(x, categorical=[3], one_hot=[4, 5, 6])


def pixels():
    return torch.arange(210, dtype=torch.uint8).view(30, 7), feint.Pixels()


def floats():
    return torch.linspace(0, 1, 210).view(30, 7), (0, 1)


@pytest.mark.parametrize("case", [table, pixels, floats])
@pytest.mark.parametrize(("norm", "eps"), BUDGETS)
def test_a_block_gives_the_same_examples_as_on_the_cpu(device, case, norm, eps):
    x, domain = case()

    def answers(device):
        space = space_for(x.to(device), norm(eps, domain=domain, mask=np.arange(7) > 0))
        block, rows = space.block(slice(0, 30), eps), torch.arange(30, device=device)
        region = block.region(device, torch.float32)
        delta = torch.randn(region.low.shape, generator=torch.Generator().manual_seed(0))
        delta = region.clip(delta.to(device))
        examples = block.realize(rows, delta)
        assert block.admits(rows, examples).all() and block.distance(rows, examples).max() <= eps
        assert block.mend(rows, examples)[1].all()
        restored = space.restore(examples, slice(0, 30))
        gradient = block.pull_back(rows, x.float().to(device))
        assert restored.device == gradient.device == device
        points = block.points(rows, region.origin + delta)
        return restored.cpu(), points.cpu().float(), gradient.cpu().float()

    torch.testing.assert_close(answers(device), answers(torch.device("cpu")))


@pytest.mark.parametrize("case", [table, pixels, floats])
@pytest.mark.parametrize(("norm", "eps"), BUDGETS)
def test_a_step_passes_through_a_block_without_waiting(case, norm, eps):
    x, domain = case()
    with pretend("cuda") as gpu:
        x, rows = x.cuda(), torch.arange(30, device="cuda")
        block = space_for(x, norm(eps, domain=domain)).block(slice(0, 30), None)
        region = block.region(gpu.device, torch.float32)
        gpu.syncs.clear()
        points = block.at(eps).points(rows, region.origin + region.high / 2)
        assert points.is_cuda and block.at(eps).pull_back(rows, points).is_cuda
    assert gpu.syncs == []


@pytest.mark.parametrize("case", [pixels, floats])
def test_an_array_is_judged_without_waiting(case):
    x, domain = case()
    with pretend("cuda") as gpu:
        block = space_for(x, feint.Linf(0.1, domain=domain)).block(slice(0, 30), 0.1, gpu.device)
        rows, delta = torch.arange(30, device="cuda"), torch.ones(30, 7, device="cuda")
        gpu.syncs.clear()
        examples = block.realize(rows, delta)
        assert block.admits(rows, examples).is_cuda and block.distance(rows, examples).is_cuda
    assert gpu.syncs == []
