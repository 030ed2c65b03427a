"""The modes change the backward pass as their formulas say, and leave the values alone."""

import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from feint.models.backward.bpda import BPDA
from feint.models.backward.linbp import LinearActivations
from feint.models.backward.smoothing import (
    OnActivations,
    RecordActivations,
    SmoothActivations,
    SmoothEverywhere,
    SmoothInProportion,
)

WIDTHS = pytest.mark.parametrize("kind", [float, torch.tensor])


def gradient(model, x, mode):
    x = x.clone().requires_grad_()
    with mode:
        output = model(x)
    if isinstance(mode, OnActivations):
        mode.conclude(output)
    return torch.autograd.grad(output.sum(), x)[0]


@WIDTHS
@pytest.mark.parametrize(
    "relu", [nn.ReLU(), nn.ReLU(True), functional.relu, torch.relu, torch.Tensor.relu_]
)
def test_smoothing_keeps_the_values_and_gives_softpluss_slope(relu, kind):
    z = torch.linspace(-2, 2, 9, requires_grad=True)
    with SmoothActivations([kind(0.5)]):
        output = relu(z * 1)
    assert torch.equal(output, z.relu())
    assert torch.allclose(torch.autograd.grad(output.sum(), z)[0], torch.sigmoid(z / 0.5))


@WIDTHS
@pytest.mark.parametrize("width", [1e-35, 1e-3, 1e30])
def test_a_smoothed_slope_has_a_floor_at_any_width(width, kind):
    z = torch.tensor([-1e4, -30, -3, 0, 3, 30, 1e4]) * width
    slope = gradient(torch.relu, z, SmoothActivations([kind(width)]))
    assert torch.allclose(slope, (z / width).clamp(min=-20).sigmoid(), atol=0)


@WIDTHS
def test_other_activations_get_their_secant(kind):
    z = torch.linspace(-2, 2, 9)
    secant = (functional.gelu(z + 1) - functional.gelu(z - 1)) / 2
    assert torch.allclose(gradient(functional.gelu, z, SmoothActivations([kind(0.5)])), secant)


def test_a_width_of_zero_leaves_its_activation_alone():
    z = torch.linspace(-2, 2, 9)
    slope = gradient(lambda z: z.relu() + (-z).relu(), z, SmoothActivations([0.0, 0.5]))
    assert torch.allclose(slope, (z > 0).float() - torch.sigmoid(-z / 0.5))


@pytest.mark.parametrize("mode", [SmoothActivations, SmoothInProportion])
def test_no_value_is_read_on_the_host(mode):
    """The meta device has no values, so that reading one raises."""
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(True), nn.Linear(4, 4), nn.GELU()).to("meta")
    x, widths = torch.ones(3, 4, device="meta"), torch.ones(2, device="meta")
    assert gradient(model, x, mode(widths)).shape == x.shape


class Residual(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step
        self.body = nn.Sequential(nn.Linear(6, 6), nn.ReLU(True), nn.Linear(6, 6), nn.GELU())

    def forward(self, x):
        return x + self.body(self.step(x)).sin()


@pytest.mark.parametrize(
    ("mode", "step"),
    [
        (lambda: SmoothActivations([0.5, 0.2, 0.0, 0.9]), torch.sin),
        (lambda: SmoothEverywhere(0.5), torch.sin),
        (lambda: SmoothInProportion([0.3] * 4), torch.sin),
        (lambda: LinearActivations(0), torch.sin),
        (RecordActivations, torch.sin),
        (BPDA, torch.round),
        (BPDA, torch.Tensor.detach),
    ],
)
def test_a_checkpoint_changes_no_gradient(mode, step):
    torch.manual_seed(0)
    first, second, x = Residual(step), Residual(step), torch.randn(5, 6)

    def checkpointed(x):
        return checkpoint(second, checkpoint(first, x, use_reentrant=False), use_reentrant=False)

    expected = gradient(nn.Sequential(first, second), x, mode())
    assert torch.allclose(gradient(checkpointed, x, mode()), expected)


@pytest.mark.parametrize(
    ("mode", "step"),
    [(lambda: SmoothEverywhere(0.5), torch.relu), (BPDA, torch.round), (BPDA, torch.Tensor.detach)],
)
def test_a_reentrant_checkpoint_is_changed_if_the_mode_stays_on(mode, step):
    torch.manual_seed(0)
    block, x = Residual(step), torch.randn(5, 6, requires_grad=True)
    with mode():
        total = checkpoint(block, x, use_reentrant=True).sum()
        # Given a tensor, `backward` would be handed to the mode, and so run outside it.
        torch.autograd.backward([get_gradient_edge(total)], [torch.ones_like(total)])
    assert torch.allclose(x.grad, gradient(block, x.detach(), mode()))
