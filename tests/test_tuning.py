"""Faster copies change the speed and nothing else."""

import threading
from random import Random

import pytest
import torch
from helpers import Wrapped, assert_honest
from torch import nn

import feint
from feint import attacks
from feint.core.call import Call
from feint.models import fast
from feint.models.connect import connect
from feint.models.kernels import ThinConv2d, WideLinear

THREAT = feint.Linf(0.08)
BEST = "folded and channels-last"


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
    fast.use_faster_kernels(tuned)
    assert isinstance(tuned[1], nn.Identity)
    assert torch.allclose(tuned(x), model(x)) and torch.allclose(
        gradient(tuned, x), gradient(model, x)
    )


def assert_same(layer, model, x):
    torch.testing.assert_close(layer(x), model(x))
    torch.testing.assert_close(gradient(layer, x), gradient(model, x))


@pytest.mark.parametrize("seed", range(4))
def test_a_thin_convolution_has_the_same_gradient_at_any_geometry(seed):
    random = Random(seed)
    torch.manual_seed(seed)

    def pair(least, most):
        return random.randint(least, most), random.randint(least, most)

    for _ in range(25):
        channels = random.choice([1, 2, 3, 16])
        plain = nn.Conv2d(channels, 5, pair(1, 7), pair(1, 4), pair(0, 4), bias=seed > 0).double()
        thin = ThinConv2d(plain.requires_grad_(False))
        for size in (pair(7, 8), pair(9, 20)):
            assert_same(thin, plain, torch.rand(2, channels, *size, dtype=torch.float64))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("shape", [(2,), (130,), (10, 13)])
@pytest.mark.parametrize("bias", [True, False])
def test_a_wide_linear_layer_has_the_same_gradient(shape, bias):
    torch.manual_seed(0)
    plain = nn.Linear(256, 128, bias).requires_grad_(False)
    wide, plain = (nn.Sequential(layer, nn.ReLU(True)) for layer in (WideLinear(plain), plain))
    assert_same(wide, plain, torch.rand(*shape, 256))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_only_layers_that_would_compute_the_same_are_replaced():
    hooked = nn.Conv2d(3, 3, 3)
    hooked.register_forward_hook(lambda layer, inputs, output: 2 * output)
    others = [{"dilation": 2}, {"groups": 3}, {"padding": "same"}, {"padding_mode": "reflect"}]
    model = nn.Sequential(nn.Conv2d(3, 3, 3), hooked, *(nn.Conv2d(3, 3, 3, **o) for o in others))
    fast.use_faster_kernels(model.requires_grad_(False))
    assert [type(layer) for layer in model] == [ThinConv2d] + 5 * [nn.Conv2d]


def test_flattening_channels_last_changes_no_logit():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(24, 3)
    )
    tuned = fast.frozen_copy(model)
    fast.flatten_channels_last(tuned)
    assert not torch.equal(tuned[4].weight, model[4].weight)
    assert_same(tuned, model, torch.rand(3, 1, 6, 8))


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


@pytest.mark.parametrize(
    ("wrap", "used", "refused"),
    [
        (Wrapped, BEST, {}),
        (Uncopyable, None, dict.fromkeys([BEST, "folded", "channels-last", "plain"], "TypeError")),
        (Viewing, "folded", {BEST: "RuntimeError"}),
        (Reusing, "channels-last", dict.fromkeys([BEST, "folded"], "off by")),
        (OnlyFloat32, BEST, {}),
    ],
)
def test_the_first_faithful_copy_is_used_and_the_others_say_why_not(case, wrap, used, refused):
    model, x, _ = case
    with Call() as call:
        network = connect(wrap(model), x[:2], call)
        network.tune(x[:2].flatten(1), network.first_answer.logits, half=False)
    assert network.settings["copy"] == used and network.copies.refused.keys() == refused.keys()
    assert all(why in network.copies.refused[name] for name, why in refused.items())


class FailingLater(Wrapped):
    def forward(self, x):
        return self.model(x) if len(x) < 3 else Viewing.forward(self, x)


def test_a_copy_that_fails_later_gives_way_to_the_model_and_leaves_a_trace(case):
    model, x, _ = case
    with Call() as call:
        network = connect(FailingLater(model), x[:2], call)
        network.tune(x[:2].flatten(1), network.first_answer.logits, half=False)
        assert network.settings["copy"] == BEST
        assert torch.equal(network.logits(x.flatten(1)), model(x))
    assert network.settings["copy"] is None and "RuntimeError" in network.copies.refused[BEST]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    ("wrap", "used"),
    [
        *((Wrapped, BEST), (Uncopyable, None), (Viewing, "folded"), (Reusing, "channels-last")),
        *((OnlyFloat32, BEST), (scripted, None), (exported, None)),
    ],
)
def test_a_model_that_resists_tuning_gets_the_same_answer(case, wrap, used, half):
    model, x, y = case
    model = wrap(model)
    untuned = feint.attack(lambda batch: model(batch), x, y, THREAT)
    result = feint.attack(model, x, y, THREAT, precision="fast")
    assert_honest(result, model, x, y, THREAT)
    assert (result.status == untuned.status).all() and not result.findings
    if half and wrap in (scripted, exported):  # They are copied only to be cast.
        used = BEST
    assert result.settings["copy"] == used and untuned.settings["copy"] is None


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
