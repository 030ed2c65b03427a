"""Each named attack against its formula, written out by hand."""

from itertools import pairwise

import pytest
import torch
from helpers import Wrapped, linear_case
from torch.nn.functional import cross_entropy

import feint
from feint import attacks
from feint.search.goal import Goal


@pytest.fixture
def exact(case):
    model, x, y = case
    model, x = model.double(), x.double()
    right = model(x).argmax(1) == y
    return model, x[right][:12], y[right][:12]


def loss_and_gradient(model, x, y):
    x = x.clone().requires_grad_()
    loss = cross_entropy(model(x), y, reduction="none")
    return loss.detach(), torch.autograd.grad(loss.sum(), x)[0]


def into_ball(z, x, eps):
    return z.clamp(x - eps, x + eps).clamp(0, 1)


def test_fgsm(exact):
    model, x, y = exact
    expected = (x + 0.1 * loss_and_gradient(model, x, y)[1].sign()).clamp(0, 1)
    assert torch.allclose(
        feint.attack(model, x, y, feint.Linf(0.1), attacks.FGSM()).attempt, expected
    )


def test_targeted_fgsm_descends_the_targets_loss(exact):
    model, x, y = exact
    target = (y + 1) % 10
    expected = (x - 0.1 * loss_and_gradient(model, x, target)[1].sign()).clamp(0, 1)
    result = feint.attack(model, x, y, feint.Linf(0.1), attacks.FGSM(), target=target)
    assert torch.allclose(result.attempt, expected)


@pytest.mark.parametrize("decay", [0, 0.7, 1])
def test_bim_and_momentum(exact, decay):
    model, x, y = exact
    z, velocity = x, 0
    for _ in range(6):
        g = loss_and_gradient(model, z, y)[1]
        velocity = decay * velocity + g / g.abs().sum((1, 2, 3), keepdim=True)
        z = into_ball(z + 0.02 * velocity.sign(), x, 0.08)
    method = (
        attacks.MIFGSM(6, 0.02, decay=decay, early_stop=False)
        if decay
        else attacks.BIM(6, 0.02, early_stop=False)
    )
    assert torch.allclose(feint.attack(model, x, y, feint.Linf(0.08), method).attempt, z)


def test_pgd_under_l2(exact):
    model, x, y = exact

    def length(v):
        return v.flatten(1).norm(dim=1)[:, None, None, None]

    z = x
    for _ in range(6):
        g = loss_and_gradient(model, z, y)[1]
        z = z + 0.1 * g / length(g)
        z = x + (z - x) * (0.3 / length(z - x)).clamp(max=1)
    method = attacks.PGD(6, 0.1, random_start=False, early_stop=False)
    assert torch.allclose(feint.attack(model, x, y, feint.L2(0.3, domain=None), method).attempt, z)


def test_apgd_step_rule(exact):
    model, inputs, labels = exact
    eps, checks = 0.04, [0, 22, 41, 57, 70, 80, 87, 93, 99]
    method = attacks.Descent(
        attacks.LogOdds(), attacks.Backprop(), attacks.Adaptive(), steps=100, early_stop=False
    )
    result = feint.attack(model, inputs[:3], labels[:3], feint.Linf(eps), method)
    for x, y, attempt in zip(inputs[:3, None], labels[:3, None], result.attempt, strict=True):
        z, before, size, halved, history = x, x, 2 * eps, False, []
        for k in range(100):
            loss, g = loss_and_gradient(model, z, y)
            history.append((loss.item(), z, g))
            if k and k in checks:
                last, losses = checks[checks.index(k) - 1], [entry[0] for entry in history]
                rises = sum(losses[i + 1] > losses[i] for i in range(last, k))
                stuck = not halved and max(losses) == max(losses[: last + 1])
                if halved := rises <= 0.75 * (k - last) or stuck:
                    size, (_, z, g) = size / 2, max(history, key=lambda entry: entry[0])
            plain = into_ball(z + size * g.sign(), x, eps)
            before, z = (
                z,
                into_ball(z + 0.75 * (plain - z) + 0.25 * (z - before), x, eps) if k else plain,
            )
        assert torch.allclose(attempt, z[0])


def test_objectives_match_their_formulas():
    logits, label = torch.tensor([[4.0, 1.0, 3.0, 0.0, -2.0]]), torch.tensor([0])
    assert attacks.Margin()(logits, Goal(label)) == 1
    assert attacks.Margin()(logits, Goal(label, target=torch.tensor([3]))) == 4
    assert attacks.DLR()(logits, Goal(label)) == pytest.approx(1 / 3)
    assert attacks.DLR()(logits, Goal(label, rival=torch.tensor([1]))) == pytest.approx(3 / 3.5)
    assert attacks.CrossEntropy()(logits, Goal(label)).item() == pytest.approx(
        -cross_entropy(logits, label).item()
    )


@pytest.mark.parametrize("method", [attacks.FGSM(), attacks.PGD(), attacks.MIFGSM()], ids=repr)
def test_a_saturated_softmax_does_not_stall_a_named_attack(method):
    model, x, y = linear_case(classes=2)
    plain = feint.attack(model, x, y, feint.Linf(0.1), method)
    loud = feint.attack(Wrapped(model, after=lambda z: 1e4 * z), x, y, feint.Linf(0.1), method)
    assert (loud.status == plain.status).all() and plain.counts["broken"]


@pytest.mark.parametrize("before", [torch.round, torch.Tensor.detach])
def test_a_named_attack_warns_of_useless_gradients_and_claims_no_survivors(case, before):
    model, x, y = case
    with pytest.warns(feint.FeintWarning, match="no usable gradient"):
        result = feint.attack(Wrapped(model, before), x, y, feint.Linf(0.1), attacks.BIM())
    assert set(result.status) == {"undecided", "misclassified"}


def test_a_gradient_attack_on_a_numpy_function_says_what_to_use():
    with pytest.raises(feint.InputError, match="Square"):
        feint.attack(
            lambda x: x.astype(float),
            torch.rand(4, 2).numpy(),
            None,
            feint.Linf(0.1),
            attacks.PGD(),
        )


def test_early_stopping_saves_passes_and_its_absence_loses_no_example(case):
    model, x, y = case
    early, full = (
        feint.attack(model, x, y, feint.Linf(0.2), attacks.BIM(20, early_stop=flag))
        for flag in (True, False)
    )
    assert (early.status == full.status).all()
    assert early.cost.gradients < full.cost.gradients == 20 * (full.status != "misclassified").sum()


@pytest.mark.parametrize("shape", [(3, 6, 6), (6, 6, 3)])
def test_square_starts_from_stripes_and_changes_one_square_per_query(shape):
    seen = []

    def flat(batch):
        seen.append(batch[0].movedim(shape.index(3), 0) - 0.5)
        return torch.tensor([[1.0, 0.0]])

    feint.attack(flat, torch.full((1, *shape), 0.5), [0], feint.Linf(0.25), attacks.Square(40))
    queries = [delta for delta in seen if delta.any()][:40]
    assert (queries[0] == queries[0][:, :1]).all()
    for before, after in pairwise(queries):
        rows, columns = (before != after).any(0).nonzero().T
        assert (after.abs() == 0.25).all() and len(rows)
        assert rows.max() - rows.min() < 5 and columns.max() - columns.min() < 5


def test_a_printed_result_says_what_survival_means(case):
    assert "only that this method failed" in str(
        feint.attack(*case, feint.Linf(0.01), attacks.FGSM())
    )
    assert "this method" not in str(feint.attack(*case, feint.Linf(0.01)))
