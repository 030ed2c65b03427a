"""Models from other frameworks, given as two NumPy functions."""

import numpy as np
import pytest
import torch

import feint

W = np.random.default_rng(0).normal(size=6)
X = np.random.default_rng(1).uniform(0.3, 0.7, (30, 2, 3))


def predict(batch):
    batch -= 0.5  # The batch is its own to overwrite.
    return batch.reshape(len(batch), -1) @ W


def vjp(batch, cotangent):
    assert cotangent.shape == (len(batch),)
    return np.outer(cotangent, W).reshape(batch.shape)


@pytest.mark.parametrize("x", [X, torch.tensor(X).float()], ids=["array", "tensor"])
def test_a_linear_model_gets_its_closed_form(x):
    report = feint.evaluate(feint.differentiable(predict, vjp), x, None, feint.Linf(0.04))
    robust = np.abs(predict(X.copy())) > 0.04 * np.abs(W).sum()
    assert 0 < robust.mean() < 1 and ((report.result.status == "survived") == robust).all()
    assert report.result.cost.gradients and not report.findings


def test_a_gradient_of_the_wrong_shape_is_named():
    model = feint.differentiable(predict, lambda batch, cotangent: W)
    with pytest.raises(feint.InputError, match=r"vjp returned shape \(6,\)"):
        feint.attack(model, X, None, feint.Linf(0.04), feint.attacks.PGD())
    report = feint.evaluate(model, X[:3], None, feint.Linf(0.04), effort="quick")
    assert "vjp returned shape" in report.findings[0]
    with pytest.raises(feint.InputError, match="vjp must be a function"):
        feint.differentiable(predict, None)
