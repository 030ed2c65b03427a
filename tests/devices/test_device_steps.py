"""A descent's step never waits for the device."""

import pytest
import torch
from pretend import pretend
from torch import nn

import feint
from feint import attacks
from feint.attacks.descent import Descent


def case(device, count=12):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 4))
    with torch.no_grad():
        model[3].weight *= 10
    return model.eval().to(device), torch.rand(count, 1, 8, 8).to(device)


NAMED = [
    *(attacks.PGD(6), attacks.MIFGSM(6), attacks.APGD(6), attacks.APGD(6, rivals=2)),
    *(attacks.Square(6), attacks.MDIFGSM(6), attacks.BSR(3, draws=2), attacks.LinBP(3)),
    *(attacks.SmoothBackprop(3), attacks.PGN(3, draws=2), attacks.MEF(3, draws=2)),
    *(attacks.Transfer(3), attacks.DDN(6), attacks.FMN(6), attacks.PDPGD(6), attacks.SigmaZero(6)),
    *(attacks.CarliniWagner(4, rounds=2, c=1e6), attacks.PenaltyDescent(6, keep_path=True)),
]
EPS = {"Linf": 0.01, "L2": 0.05, "L1": 0.1, "L0": 1}
CASES = [(method, norm, EPS[norm]) for method in NAMED for norm in method.norms]
CASES += [(None, norm, eps) for norm in EPS for eps in (EPS[norm], None)]


@pytest.mark.parametrize(
    ("method", "norm", "eps"), CASES, ids=lambda value: getattr(value, "name", None)
)
def test_a_step_keeps_its_shape_and_does_not_wait(method, norm, eps, monkeypatch):
    advance, steps = Descent.advance, []

    def watched(self, at):
        gpu.syncs.clear()
        shape, gradient = at.delta.shape, advance(self, at)
        steps.append((list(gpu.syncs), at.delta.shape == shape))
        return gradient

    monkeypatch.setattr(Descent, "advance", watched)
    with pretend("cuda") as gpu:
        model, x = case(gpu.device, 4)
        if method is None:
            feint.evaluate(model, x, None, getattr(feint, norm)(eps), effort="quick")
        else:
            feint.attack(model, x, None, getattr(feint, norm)(eps), method)
    assert steps and {sync for syncs, _ in steps for sync in syncs} == set()
    assert all(same for _, same in steps)


def test_the_device_is_asked_once_in_many_steps():
    def syncs(steps):
        with pretend("cuda") as gpu:
            model, x = case(gpu.device)
            gpu.syncs.clear()
            feint.attack(model, x, None, feint.Linf(1e-5), attacks.PGD(steps))
            return len(gpu.syncs)

    assert syncs(176) - syncs(16) == 10


def test_an_example_that_one_step_of_a_stretch_passes_through_is_kept(device):
    def needle(batch):
        return torch.stack([(batch[:, 0] - 0.56).abs() - 0.001, 0 * batch[:, 1]], 1)

    def onwards(walk, gradient):
        return walk.region.project(walk.delta + 0.01)

    x, method = torch.full((3, 2), 0.5).to(device), attacks.Descent(step=onwards, steps=20)
    assert feint.attack(needle, x, None, feint.Linf(0.3), method).success.all()
