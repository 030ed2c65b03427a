"""Gradients from any framework, given as two NumPy functions."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from feint.errors import InputError
from feint.models.outputs import as_scores

Predict = Callable[[np.ndarray], Any]
Vjp = Callable[[np.ndarray, np.ndarray], Any]


def differentiable(predict: Predict, vjp: Vjp) -> nn.Module:
    """A model with gradients, from a framework other than PyTorch.

    Args:
        predict: From a NumPy batch to its scores, shaped (samples, classes), (samples, 1) or
            (samples,). Logits serve best, since probabilities lose their gradients at 0 and 1.
        vjp: From a batch and a cotangent shaped as its scores, to the gradient of
            `(predict(batch) * cotangent).sum()`, shaped as the batch.

    >>> weights = np.array([[1.0, -1.0], [2.0, 0.0]])
    >>> model = differentiable(lambda x: x @ weights, lambda x, cotangent: cotangent @ weights.T)
    >>> x = torch.ones(1, 2, requires_grad=True)
    >>> torch.autograd.grad(model(x)[0, 0], x)
    (tensor([[1., 2.]]),)
    """
    for name, function in (("predict", predict), ("vjp", vjp)):
        if not callable(function):
            raise InputError(f"{name} must be a function, not a {type(function).__name__}.")
    return Differentiable(predict, vjp)


class Differentiable(nn.Module):
    def __init__(self, predict: Predict, vjp: Vjp) -> None:
        super().__init__()
        # Closures keep deep copies of this module from copying the other framework's model.
        self.scores_of = lambda batch: predict(batch)
        self.gradient_of = lambda batch, cotangent: vjp(batch, cotangent)

    def forward(self, x: Tensor) -> Tensor:
        # The trip through NumPy is no cut that a search should bridge.
        with torch._C.DisableTorchFunction():
            return _Call.apply(x, self)


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, model: Differentiable) -> Tensor:
        scores = np.array(model.scores_of(_copied(x)))
        ctx.save_for_backward(x)
        ctx.model, ctx.shape = model, scores.shape
        return as_scores(scores, len(x)).to(x.device, copy=True)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        gradient = np.array(
            ctx.model.gradient_of(_copied(x), _copied(cotangent).reshape(ctx.shape))
        )
        if gradient.shape != x.shape:
            raise InputError(
                f"vjp returned shape {gradient.shape} for a batch shaped {tuple(x.shape)}. It must "
                "return one gradient, shaped as the batch."
            )
        return torch.from_numpy(gradient).to(x), None


def _copied(values: Tensor) -> np.ndarray:
    return values.detach().cpu().numpy().copy()
