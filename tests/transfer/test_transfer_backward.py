"""Changed backward passes, against gradients worked by hand."""

import pytest
import torch
from helpers import Wrapped, linear_case
from torch import nn
from torch.nn import functional

import feint
from feint import attacks


def observed(model, x, part):
    """The logits that a gradient part sees at x, and its gradient of logit 0 less logit 1."""
    seen = {}

    def objective(logits, goal):
        seen["logits"] = logits.detach()
        return logits[:, 0] - logits[:, 1]

    def step(walk, gradient):
        seen["gradient"] = gradient.view(x.shape)
        return walk.delta

    method = attacks.Descent(objective, part, step, steps=1)
    feint.transfer.craft(model, x, None, feint.Linf(0.1, domain=None), method)
    assert torch.equal(seen["logits"], model(x.clone()))
    return seen["gradient"]


def weights(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(count, 5, 5, generator=generator, dtype=torch.float64)


class Perceptron(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.w, self.activation = nn.Parameter(weights(3)), activation

    def forward(self, x):
        return self.activation(self.activation(x @ self.w[0]) @ self.w[1]) @ self.w[2]


def as_statement_on_a_view(z):
    z.view(len(z), 1, -1).relu_()
    return z


RELUS = [nn.ReLU(), nn.ReLU(True), functional.relu, torch.relu_, as_statement_on_a_view]
SIGMOIDS = [nn.Sigmoid(), torch.sigmoid, torch.Tensor.sigmoid_]
X = weights(1, seed=1)[0, :4]


def by_hand(model, function, first_slope, second_slope):
    w = model.w.detach()
    first = X @ w[0]
    second = function(first) @ w[1]
    return ((w[2][:, 0] - w[2][:, 1]) * second_slope(second) @ w[1].T * first_slope(first)) @ w[0].T


@pytest.mark.parametrize("relu", RELUS)
@pytest.mark.parametrize("beta", [1, 4])
def test_smooth_backprop_gives_relus_the_slope_of_softplus(relu, beta):
    model = Perceptron(relu)
    expected = by_hand(model, torch.relu, *[lambda z: (beta * z).sigmoid()] * 2)
    assert torch.allclose(observed(model, X, attacks.SmoothBackprop(beta=beta)), expected)


@pytest.mark.parametrize("sigmoid", SIGMOIDS)
def test_smooth_backprop_gives_sigmoids_their_mean_slope(sigmoid):
    model = Perceptron(sigmoid)
    slopes = [lambda z: ((z + 2).sigmoid() - (z - 2).sigmoid()) / 4] * 2
    expected = by_hand(model, torch.sigmoid, *slopes)
    assert torch.allclose(observed(model, X, attacks.SmoothBackprop()), expected)


@pytest.mark.parametrize("activation", RELUS + SIGMOIDS)
def test_linbp_skips_the_late_activation_only(activation):
    model, is_relu = Perceptron(activation), activation in RELUS
    slope = (lambda z: z > 0) if is_relu else (lambda z: z.sigmoid() * (-z).sigmoid())
    expected = by_hand(model, torch.relu if is_relu else torch.sigmoid, slope, torch.ones_like)
    assert torch.allclose(observed(model, X, attacks.LinBP()), expected)


@pytest.mark.parametrize(
    "part",
    [
        attacks.LinBP(gradient=attacks.SmoothBackprop()),
        attacks.SmoothBackprop(gradient=attacks.LinBP()),
    ],
)
def test_the_two_combine_in_either_order(part):
    model = Perceptron(nn.ReLU(True))
    expected = by_hand(model, torch.relu, torch.sigmoid, torch.ones_like)
    assert torch.allclose(observed(model, X, part), expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("part", [attacks.LinBP(), attacks.SmoothBackprop()])
def test_both_reach_into_torchscript(part):
    model = Perceptron(nn.ReLU())
    assert torch.allclose(observed(torch.jit.trace(model, X), X, part), observed(model, X, part))


def test_softened_widths_follow_each_samples_spread():
    model = Perceptron(nn.ReLU())
    slopes = [lambda z: (z / (0.5 * z.std(1, correction=0, keepdim=True))).sigmoid()] * 2
    part = attacks.Softened(attacks.Backprop(), 0.5)
    assert torch.allclose(observed(model, X, part), by_hand(model, torch.relu, *slopes))


class Residual(nn.Module):
    """Two blocks. The second has a projection on its shortcut."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(weights(6))

    def forward(self, x):
        h = ((x @ self.w[0]).relu() @ self.w[1] + x).relu()
        out = (h @ self.w[2]).relu_() @ self.w[3]
        out += h @ self.w[4]
        return out.relu_() @ self.w[5]


def residual_by_hand(w, first_branch, second_branch):
    """Each `branch(gradient, inner matrix, mask, outer matrix)` goes back through one."""
    h = ((X @ w[0]).relu() @ w[1] + X).relu()
    g = (w[5][:, 0] - w[5][:, 1]) * ((h @ w[2]).relu() @ w[3] + h @ w[4] > 0)
    g = (g @ w[4].T + second_branch(g, w[2], h @ w[2] > 0, w[3])) * (h > 0)
    return g + first_branch(g, w[0], X @ w[0] > 0, w[1])


def ordinary(g, inner, mask, outer):
    return (g @ outer.T * mask) @ inner.T


def rescaled(g, inner, mask, outer):
    linear = g @ outer.T @ inner.T
    scale = ordinary(g, inner, mask, outer).norm(dim=1) / linear.norm(dim=1)
    return linear * scale.nan_to_num(0)[:, None]


@pytest.mark.parametrize(("start", "first"), [(0, rescaled), (0.5, ordinary)])
def test_linbp_rescales_branches_and_keeps_the_relu_after_a_sum(start, first):
    model = Residual()
    expected = residual_by_hand(model.w.detach(), first, rescaled)
    assert expected.any() and torch.allclose(
        observed(model, X, attacks.LinBP(start=start)), expected
    )


def test_skipping_damps_branches_and_not_shortcuts():
    model = Residual()
    model.w = nn.Parameter(model.w.detach(), requires_grad=False)
    expected = residual_by_hand(model.w, *[lambda *parts: 0.5 * ordinary(*parts)] * 2)
    assert torch.allclose(observed(model, X, attacks.Skipping(attacks.Backprop(), 0.5)), expected)


def test_skipping_leaves_a_recurrent_layers_past_alone():
    w = weights(2)

    def recurrent(x):
        state = torch.ones(5).double()
        for step in x.unbind(1):
            state = (step[:, None] * w[1, 0] + (state @ w[0]).tanh() / 2 * 3).sin()
        return state

    part = attacks.Skipping(attacks.Backprop(), 0.5)
    ratio = observed(recurrent, X, part) / observed(recurrent, X, attacks.Backprop())
    # The first step has no past, and cannot be told from a residual block.
    assert torch.allclose(ratio[:, 1:], torch.ones_like(ratio[:, 1:]))


@pytest.mark.parametrize("method", [attacks.LinBP(2), attacks.SmoothBackprop(2)], ids=repr)
@pytest.mark.parametrize("after", [None, torch.sigmoid])
def test_they_say_when_there_is_nothing_to_act_on(method, after):
    model, x, y = linear_case(classes=1)
    with pytest.warns(feint.FeintWarning, match="found no activations"):
        result = feint.attack(Wrapped(model, after=after), x, y, feint.Linf(0.1), method)
    assert "found no activations" in result.findings[0] and result.counts["broken"]


@pytest.mark.filterwarnings("ignore:.*converged")
def test_they_find_the_activations_of_an_estimator():
    from sklearn.neural_network import MLPClassifier

    _, x, y = linear_case()
    model = MLPClassifier(8, "logistic", max_iter=5, random_state=0).fit(x.numpy(), y.numpy())
    plain, linear = (
        feint.transfer.craft(model, x.numpy(), None, feint.L2(0.1), method).adversarial
        for method in (attacks.BIM(1), attacks.LinBP(1))
    )
    assert (plain != linear).any()
