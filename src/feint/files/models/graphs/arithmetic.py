"""Operators that work value by value, or reduce along axes."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from onnx import TensorProto, helper
from torch import Tensor, nn
from torch.nn import functional

from feint.files.models.graphs.nodes import Node, Translation

_SAME_NAME = (
    "Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Greater Less Log Mul Neg "
    "Reciprocal Round Sigmoid Sign Sin Sinh Sqrt Sub Tan Tanh Where"
)
_PLAIN: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name.lower()) for name in _SAME_NAME.split()},
    **{name: getattr(torch, f"logical_{name.lower()}") for name in ("And", "Or", "Xor", "Not")},
    **{name: getattr(functional, name.lower()) for name in ("Softplus", "Softsign", "Mish")},
    "HardSwish": functional.hardswish,
    "Equal": torch.eq,
    "GreaterOrEqual": torch.ge,
    "LessOrEqual": torch.le,
    "IsNaN": torch.isnan,
    "Div": lambda a, b: a / b if a.is_floating_point() else a.div(b, rounding_mode="trunc"),
    "Sum": lambda *terms: reduce(torch.add, terms),
    "Mean": lambda *terms: reduce(torch.add, terms) / len(terms),
}


def _is_number(node: Node, place: int) -> bool:
    return node.fixed[place] and node.inputs[place].numel() == 1


def _clip(node: Node) -> Callable[[Tensor], Tensor]:
    low, high = node.numbers("min", 1), node.numbers("max", 2)
    low, high = (end[0] if isinstance(end, list) else end for end in (low, high))
    if low is None and high is None:
        return nn.Identity()
    return nn.ReLU6() if (low, high) == (0, 6) else partial(torch.clamp, min=low, max=high)


def _extreme(node: Node) -> Callable[..., Tensor]:
    # As a clamp, TensorFlow's max(x, 0) is an activation that a search can smooth.
    if len(node.inputs) == 2 and _is_number(node, 1) and node.inputs[1].ndim <= node.x.ndim:
        return partial(torch.clamp, **{"min" if node.kind == "Max" else "max": node.take(1).item()})
    pick = torch.maximum if node.kind == "Max" else torch.minimum
    return lambda *terms: reduce(pick, terms)


def _power(node: Node) -> Callable[..., Tensor]:
    return partial(torch.pow, exponent=node.take(1).item()) if _is_number(node, 1) else torch.pow


def _prelu(node: Node) -> Callable[..., Tensor]:
    slope = node.inputs[1]
    shape = (1,) * (node.x.ndim - slope.ndim) + slope.shape
    if slope.numel() in (1, *shape[1:2]):
        return lambda x, slope: functional.prelu(x, slope.flatten())
    return lambda x, slope: torch.lerp(functional.relu(x), x, slope)


def _hard_sigmoid(node: Node) -> Callable[[Tensor], Tensor]:
    alpha, beta = node.get("alpha", 0.2), node.get("beta", 0.5)
    return lambda x: (alpha * x + beta).clamp(0, 1)


def _selu(node: Node) -> Callable[[Tensor], Tensor]:
    alpha, gamma = node.get("alpha", 1.6732632423543772), node.get("gamma", 1.0507009873554805)
    return lambda x: gamma * functional.elu(x, alpha)


def _softmax(node: Node) -> Callable[[Tensor], Tensor]:
    squash = torch.softmax if node.kind == "Softmax" else torch.log_softmax
    if node.opset >= 13:
        return partial(squash, dim=node.get("axis", -1))
    axis = node.get("axis", 1)  # Earlier opsets merge all the axes from this one on.
    return lambda x: squash(x.flatten(axis), -1).reshape(x.shape)


def _cast(node: Node) -> Callable[[Tensor], Tensor]:
    like = node.kind == "CastLike" and node.take(1)
    to = node.get("to")
    if like is not False:
        dtype = like.dtype
    elif to == TensorProto.BOOL:
        dtype = torch.bool
    else:
        dtype = torch.int64 if helper.tensor_dtype_to_np_dtype(to).kind in "iu" else node.floats
    if dtype.is_floating_point and node.x.is_floating_point():
        return nn.Identity()  # A twin computes in one precision.
    return lambda x: x.to(dtype)


def _quantisation(node: Node) -> Callable[..., Tensor]:
    """Levels are held as floats, so that a search can pass its gradient straight through."""
    node.require(not node.get("block_size"), "blocks")
    along = [1] * node.x.ndim
    along[node.get("axis", 1) if node.inputs[1].numel() > 1 else 0] = -1
    if node.kind == "DequantizeLinear":
        return lambda x, scale, zero=None: (
            (x if zero is None else x - zero.view(along)) * scale.view(along)
        )
    kind = node.inputs[2].dtype if len(node.inputs) > 2 else torch.uint8
    least, most = torch.iinfo(kind).min, torch.iinfo(kind).max

    def quantise(x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
        levels = (x / scale.view(along)).round()
        return (levels if zero is None else levels + zero.view(along)).clamp(least, most)

    return quantise


_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "Mean": torch.mean,
    "Sum": torch.sum,
    "Max": torch.amax,
    "Min": torch.amin,
    "LogSumExp": torch.logsumexp,
    "L1": lambda x, *along: x.abs().sum(*along),
    "L2": lambda x, *along: torch.linalg.vector_norm(x, 2, *along),
    "SumSquare": lambda x, *along: x.square().sum(*along),
    "LogSum": lambda x, *along: x.sum(*along).log(),
}


def _reduction(node: Node) -> Callable[[Tensor], Tensor]:
    axes, keep = node.numbers("axes", 1), bool(node.get("keepdims", 1))
    if not axes and node.get("noop_with_empty_axes"):
        return nn.Identity()
    axes, function = axes or list(range(node.x.ndim)), _REDUCTIONS[node.kind[len("Reduce") :]]
    return lambda x: function(x, axes, keep)


def _einsum(node: Node) -> Callable[..., Tensor]:
    return partial(torch.einsum, node.get("equation"))


ELEMENTWISE: dict[str, Translation] = {
    **dict.fromkeys(_PLAIN, lambda node: _PLAIN[node.kind]),
    "Relu": lambda _: nn.ReLU(),
    "LeakyRelu": lambda node: nn.LeakyReLU(node.get("alpha", 0.01)),
    "Elu": lambda node: nn.ELU(node.get("alpha", 1.0)),
    "Celu": lambda node: nn.CELU(node.get("alpha", 1.0)),
    "Gelu": lambda node: nn.GELU(node.get("approximate", "none")),
    "ThresholdedRelu": lambda node: nn.Threshold(node.get("alpha", 1.0), 0.0),
    "Selu": _selu,
    "HardSigmoid": _hard_sigmoid,
    "Clip": _clip,
    "Max": _extreme,
    "Min": _extreme,
    "Pow": _power,
}
ARITHMETIC: dict[str, Translation] = {
    **ELEMENTWISE,
    **{f"Reduce{name}": _reduction for name in _REDUCTIONS},
    "PRelu": _prelu,
    "Softmax": _softmax,
    "LogSoftmax": _softmax,
    "Cast": _cast,
    "CastLike": _cast,
    "QuantizeLinear": _quantisation,
    "DequantizeLinear": _quantisation,
    "Einsum": _einsum,
    "ArgMax": lambda node: partial(
        torch.argmax, dim=node.get("axis", 0), keepdim=bool(node.get("keepdims", 1))
    ),
    "LpNormalization": lambda node: partial(
        functional.normalize, p=node.get("p", 2), dim=node.get("axis", -1)
    ),
}
