"""Operators that work value by value, or reduce along axes."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor, nn
from torch.nn import functional

from feint.files.models.onnx.loading import FLOATS
from feint.files.models.onnx.nodes import Node, Translation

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
_WHOLE = {
    getattr(TensorProto, name.upper()): getattr(torch, name)
    for name in ("bool", "uint8", "int8", "uint16", "int16", "int32", "int64")
}


def _is_number(node: Node, place: int) -> bool:
    """Whether an input is one constant value, which adds no axis to the result."""
    value = node.inputs[place]
    return node.fixed[place] and value.numel() == 1 and value.ndim <= node.x.ndim


def _clip(node: Node) -> Callable[[Tensor], Tensor]:
    low, high = node.numbers("min", 1), node.numbers("max", 2)
    low, high = (end[0] if isinstance(end, list) else end for end in (low, high))
    if low is None and high is None:
        return nn.Identity()
    return nn.ReLU6() if (low, high) == (0, 6) else partial(torch.clamp, min=low, max=high)


def _extreme(node: Node) -> Callable[..., Tensor]:
    # As a clamp, TensorFlow's max(x, 0) is an activation that a search can smooth.
    if len(node.inputs) == 2 and _is_number(node, 1):
        return partial(torch.clamp, **{"min" if node.kind == "Max" else "max": node.take(1).item()})
    pick = torch.maximum if node.kind == "Max" else torch.minimum
    return lambda *terms: reduce(pick, terms)


def _power(node: Node) -> Callable[..., Tensor]:
    node.require(node.x.is_floating_point(), "a base of whole numbers")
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
    node.ignore("saturate", "round_mode")  # Of 8-bit floats only
    to = node.choice("to", *FLOATS, *_WHOLE)
    dtype = _WHOLE.get(to, node.floats)
    if dtype.is_floating_point and node.x.is_floating_point():
        return nn.Identity()  # A copy computes in one precision.
    return lambda x: x.to(dtype)


def _quantisation(node: Node) -> Callable[..., Tensor]:
    """Levels are held as floats, and gradients pass straight through their rounding."""
    node.choice("block_size", 0)
    axis, along = node.get("axis", 1), [1] * node.x.ndim
    along[axis if node.inputs[1].numel() > 1 else 0] = -1
    if node.kind == "DequantizeLinear":
        node.choice("output_dtype", 0, *FLOATS)
        return lambda x, scale, zero=None: (
            (x if zero is None else x - zero.view(along).to(scale)) * scale.view(along)
        )
    node.choice("precision", 0, *FLOATS)
    node.ignore("saturate")
    kind = _WHOLE.get(node.choice("output_dtype", 0, *_WHOLE), torch.uint8)
    if len(node.inputs) > 2 and node.inputs[2] is not None:
        kind = node.inputs[2].dtype
    least, most = torch.iinfo(kind).min, torch.iinfo(kind).max

    def quantise(x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
        unrounded = x / scale.view(along)
        levels = unrounded.detach().round() + (unrounded - unrounded.detach())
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
    function, is_noop = _REDUCTIONS[node.kind[len("Reduce") :]], node.get("noop_with_empty_axes")
    if not axes and is_noop:  # Each value is reduced alone, so ReduceL1 still drops its sign.
        return lambda x: function(x[..., None], [-1], False)
    axes = axes or list(range(node.x.ndim))
    return lambda x: function(x, axes, keep)


def _arg_max(node: Node) -> Callable[[Tensor], Tensor]:
    node.choice("select_last_index", 0)
    return partial(torch.argmax, dim=node.get("axis", 0), keepdim=bool(node.get("keepdims", 1)))


ELEMENTWISE: dict[str, Translation] = {
    **dict.fromkeys(_PLAIN, lambda node: _PLAIN[node.kind]),
    "Relu": lambda _: nn.ReLU(),
    "LeakyRelu": lambda node: nn.LeakyReLU(node.get("alpha", 0.01)),
    "Elu": lambda node: nn.ELU(node.get("alpha", 1.0)),
    "Celu": lambda node: nn.CELU(node.get("alpha", 1.0)),
    "Gelu": lambda node: nn.GELU(node.choice("approximate", "none", "tanh")),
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
    "QuantizeLinear": _quantisation,
    "DequantizeLinear": _quantisation,
    "Einsum": lambda node: partial(torch.einsum, node.get("equation")),
    "ArgMax": _arg_max,
    "LpNormalization": lambda node: partial(
        functional.normalize, p=node.choice("p", 2, 1), dim=node.get("axis", -1)
    ),
}
