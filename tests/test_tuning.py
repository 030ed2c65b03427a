"""Faster copies change the speed and nothing else."""

import threading

import pytest
import torch
from helpers import Wrapped, assert_honest
from torch import nn

import feint
from feint import attacks
from feint.models import fast

THREAT = feint.Linf(0.08)


def gradient(model, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(model(x).sin().sum(), x)[0]


@pytest.mark.parametrize(
    "geometry",
    [
        {},
        {"stride": 2, "padding": 1},
        {"stride": (3, 1), "dilation": 2, "padding": (0, 3)},
        {"padding": "same"},
        {"groups": 3},
    ],
)
def test_a_tuned_copy_has_the_same_gradient(geometry):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 6, (3, 5), **geometry), nn.BatchNorm2d(6), nn.ReLU(True)
    ).double()
    x = torch.rand(4, 3, 11, 14, dtype=torch.float64)
    model(x)
    tuned = fast.frozen_copy(model.eval())
    fast.fold_batch_norms(tuned, x)
    fast.activate_in_place(tuned)
    fast.use_channels_last(tuned)
    fast.speed_up_first_layers(tuned)
    assert isinstance(tuned[1], nn.Identity)
    assert torch.allclose(tuned(x), model(x)) and torch.allclose(
        gradient(tuned, x), gradient(model, x)
    )


class Uncopyable(Wrapped):
    def __init__(self, model):
        super().__init__(model)
        self.lock = threading.Lock()


class Viewing(Wrapped):
    """Branches on values, and flattens with a view that channels-last memory cannot give."""

    def forward(self, x):
        features = self.model[:3](x if x.max() < 2 else x / 255)
        return self.model[3:](features.view(len(x), -1))


class Reusing(Wrapped):
    """Uses the convolution's output again, so that folding its batch norm would be wrong."""

    def forward(self, x):
        features = self.model[0](x)
        return self.model[2:](self.model[1](features) + 0.3 * features)


class OnlyFloat32(Wrapped):
    def forward(self, x):
        return self.model(x.float())


def scripted(model):
    return torch.jit.script(model)


def exported(model):
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    return torch.export.export(model, (torch.rand(4, 1, 8, 8),), dynamic_shapes=shapes).module()


@pytest.fixture(params=[None, torch.bfloat16], ids=["float32", "bfloat16"])
def half(request, monkeypatch):
    monkeypatch.setattr(fast, "half_dtype", lambda device: request.param)
    return request.param


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    "wrap", [Wrapped, Uncopyable, Viewing, Reusing, OnlyFloat32, scripted, exported]
)
def test_a_model_that_resists_tuning_gets_the_same_answer(case, wrap, half):
    model, x, y = case
    model = wrap(model)
    untuned = feint.attack(lambda batch: model(batch), x, y, THREAT)
    result = feint.attack(model, x, y, THREAT, precision="fast")
    assert_honest(result, model, x, y, THREAT)
    assert (result.status == untuned.status).all() and not result.findings


def test_half_precision_is_used_only_when_asked_and_faithful(case, half):
    model, x, y = case

    def used(model, precision):
        return feint.attack(model, x, y, THREAT, attacks.PGD(), precision=precision).settings[
            "precision"
        ]

    assert used(model, "auto") == used(model, "full") == "full"
    assert used(model, "fast") == ("fast" if half else "full")
    assert used(Wrapped(model, after=lambda z: z + 10_000), "fast") == "full"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_model_is_judged_at_its_own_precision(case, dtype):
    model, x, y = case
    expected = feint.attack(model, x, y, THREAT).counts["survived"]
    model, x = model.to(dtype), x.to(dtype)
    result = feint.attack(model, x, y, THREAT)
    assert_honest(result, model, x, y, THREAT)
    assert abs(result.counts["survived"] - expected) <= 2


@pytest.mark.parametrize("shape", [(2, 3, 4, 4), (2, 4, 4, 3)])
def test_normalized_finds_the_channels(shape):
    x, mean = torch.rand(shape), torch.tensor([0.1, 0.2, 0.3])
    output = feint.normalized(nn.Identity(), mean, (2, 2, 2))(x)
    assert torch.allclose(
        output.movedim(shape.index(3), -1), (x.movedim(shape.index(3), -1) - mean) / 2
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("precision", ["full", "fast"])
def test_a_gpu_gives_the_same_answer_and_hands_everything_back(case, precision):
    model, x, y = case
    result = feint.attack(model, x, y, THREAT, device="cuda", precision=precision)
    assert next(model.parameters()).is_cpu and result.adversarial.is_cpu
    assert (
        abs(result.counts["survived"] - feint.attack(model, x, y, THREAT).counts["survived"]) <= 1
    )
