"""Operators with weights or windows, as the ordinary layers that Feint knows how to speed up."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from feint.files.models.onnx.nodes import Node, Translation, holding


def _window(node: Node, kernel: Sequence[int]) -> tuple[Any, Any, list[int], list[int]]:
    """Strides, dilations, and the padding before and after each spatial axis."""
    rank, mode = len(kernel), node.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    node.choice("kernel_shape", list(kernel))
    strides, dilations = (tuple(node.get(name, [1] * rank)) for name in ("strides", "dilations"))
    pads = node.get("pads", [0] * 2 * rank)
    node.require(mode == "NOTSET" or not any(pads), "both pads and auto_pad")
    if not mode.startswith("SAME"):
        return strides, dilations, pads[:rank], pads[rank:]
    totals = [
        max(0, (math.ceil(size / stride) - 1) * stride + (width - 1) * dilation + 1 - size)
        for size, width, stride, dilation in zip(
            node.x.shape[2:], kernel, strides, dilations, strict=True
        )
    ]
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    before, after = (less, more) if mode == "SAME_UPPER" else (more, less)
    return strides, dilations, before, after


def torch_pads(before: Sequence[int], after: Sequence[int]) -> list[int]:
    return [pad for pair in zip(before[::-1], after[::-1], strict=True) for pad in pair]


def _convolution(node: Node) -> nn.Module:
    weight, groups = node.take(1), node.get("group", 1)
    kernel = tuple(weight.shape[2:])
    strides, dilations, before, after = _window(node, kernel)
    even = before == after
    layer = getattr(nn, f"Conv{len(kernel)}d")(
        *(weight.shape[1] * groups, len(weight), kernel, strides),
        *(tuple(before) if even else 0, dilations, groups),
        device="meta",
    )
    layer = holding(layer, weight=weight, bias=node.take(2))
    if even:
        return layer
    return nn.Sequential(getattr(nn, f"ZeroPad{len(kernel)}d")(torch_pads(before, after)), layer)


def _transposed_convolution(node: Node) -> Callable[..., Tensor]:
    kernel = node.inputs[1].shape[2:]
    explicit = node.get("auto_pad", "NOTSET") in ("NOTSET", "VALID")
    node.require(explicit and not node.get("output_shape"), "an implied padding")
    strides, dilations, before, after = _window(node, kernel)
    spread = getattr(functional, f"conv_transpose{len(kernel)}d")
    settings = (strides, 0, node.get("output_padding", 0), node.get("group", 1), dilations)
    crop = [-pad for pad in torch_pads(before, after)]
    return lambda x, weight, bias=None: functional.pad(spread(x, weight, bias, *settings), crop)


def _pool(node: Node) -> Callable[[Tensor], Tensor]:
    kernel, ceil = node.get("kernel_shape"), bool(node.get("ceil_mode"))
    strides, dilations, before, after = _window(node, kernel)
    if node.get("auto_pad", "").startswith("SAME"):  # ONNX Runtime departs from the standard.
        skips = any(stride > width + 1 for stride, width in zip(strides, kernel, strict=True))
        node.require(set(dilations) == {1} and not skips, "an implied padding around gaps")
    native = before == after and all(2 * p <= k for p, k in zip(before, kernel, strict=True))
    inner, pads = tuple(before) if native else 0, torch_pads(before, after)
    # Rounding up must not add a window that starts in the padding.
    starts = zip(node.x.shape[2:], before, strides, strict=True)
    kept = (..., *(slice(math.ceil((size + pad) / stride)) for size, pad, stride in starts))
    if node.kind == "MaxPool":
        node.ignore("storage_order")  # Of the indices, which a copy does not give
        most = getattr(nn, f"MaxPool{len(kernel)}d")(kernel, strides, inner, dilations, False, ceil)
        return most if native else lambda x: most(functional.pad(x, pads, value=-math.inf))[kept]
    node.require(set(dilations) == {1}, "dilations")
    counted = bool(node.get("count_include_pad"))
    mean = getattr(nn, f"AvgPool{len(kernel)}d")(kernel, strides, inner, ceil, counted)
    if native:
        return mean

    def padded(x: Tensor) -> Tensor:
        return mean(functional.pad(x, pads))[kept]

    return padded if counted else lambda x: padded(x) / padded(torch.ones_like(x[:1, :1]))


def _linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    return holding(nn.Linear(weight.shape[1], len(weight), device="meta"), weight=weight, bias=bias)


def _matmul(node: Node) -> Callable[..., Tensor]:
    dense = node.fixed[1] and node.inputs[1].ndim == 2
    return _linear(node.take(1).T, None) if dense else torch.matmul


def _gemm(node: Node) -> Callable[..., Tensor]:
    alpha, beta = node.get("alpha", 1.0), node.get("beta", 1.0)
    flip_a, flip_b = node.get("transA"), node.get("transB")
    bias = node.inputs[2] if len(node.inputs) > 2 else None
    per_column = bias is None or (node.fixed[2] and math.prod(bias.shape[:-1]) == 1)
    if node.fixed[1] and per_column and not flip_a:
        weight, bias = alpha * (node.take(1) if flip_b else node.take(1).T), node.take(2)
        return _linear(weight, None if bias is None else beta * bias.flatten().expand(len(weight)))
    return lambda a, b, c=0: alpha * (a.T if flip_a else a) @ (b.T if flip_b else b) + beta * c


def _batch_norm(node: Node) -> nn.Module:
    # Before opset 14, it is the further outputs that turn training mode on.
    node.require(not node.get("training_mode") and node.outputs == 1, "training mode on")
    node.choice("spatial", 1)
    node.ignore("momentum")
    weight, bias, mean, variance = map(node.take, (1, 2, 3, 4))
    kind = getattr(nn, f"BatchNorm{max(1, node.x.ndim - 2)}d")
    layer = kind(len(weight), node.get("epsilon", 1e-5))
    layer.running_mean, layer.running_var = mean, variance
    return holding(layer, weight=weight, bias=bias).eval()


def _layer_norm(node: Node) -> Callable[..., Tensor]:
    shape, eps = node.x.shape[node.get("axis", -1) :], node.get("epsilon", 1e-5)
    node.ignore("stash_type")  # A copy computes in one precision.
    if node.kind == "RMSNormalization":
        return lambda x, scale: functional.rms_norm(x, shape, scale.expand(shape), eps)
    return lambda x, scale, bias=None: functional.layer_norm(
        x, shape, scale.expand(shape), None if bias is None else bias.expand(shape), eps
    )


def _group_norm(node: Node) -> Callable[..., Tensor]:
    groups, eps = node.get("num_groups", node.x.shape[1]), node.get("epsilon", 1e-5)
    node.ignore("stash_type")
    repeats = node.x.shape[1] // len(node.inputs[1])  # Opset 18 has one scale per group.
    return lambda x, scale, bias: functional.group_norm(
        x, groups, scale.repeat_interleave(repeats), bias.repeat_interleave(repeats), eps
    )


def _local_response_norm(node: Node) -> nn.Module:
    node.require(node.get("size") % 2, "an even size")  # PyTorch centres that otherwise.
    return nn.LocalResponseNorm(
        node.get("size"), node.get("alpha", 1e-4), node.get("beta", 0.75), node.get("bias", 1.0)
    )


def _attention(node: Node) -> Callable[..., Tensor]:
    query, key, _, *optional = node.inputs
    mask, *cache = optional or [None]
    node.require(query.ndim == 4 and all(part is None for part in cache), "merged heads or a cache")
    node.require(mask is None or mask.shape[-1] == key.shape[2], "a mask shorter than its keys")
    node.choice("q_num_heads", query.shape[1])
    node.choice("kv_num_heads", key.shape[1])
    node.choice("softcap", 0)
    node.choice("left_window_size", -1)
    node.choice("right_window_size", -1)
    node.ignore("softmax_precision", "qk_matmul_output_mode")
    causal, scale = bool(node.get("is_causal")), node.get("scale")
    return partial(functional.scaled_dot_product_attention, is_causal=causal, scale=scale)


class _Recurrent(nn.Module):
    def __init__(self, node: Node) -> None:
        super().__init__()
        is_lstm = node.kind == "LSTM"
        gates = [0, 2, 3, 1] if is_lstm else [1, 0, 2]  # From ONNX's order to PyTorch's
        inner, outer, bias, lengths, *starts = map(node.take, range(1, 8))
        node.require(lengths is None or (lengths == len(node.x)).all(), "sequences cut short")
        has_state = any(start is not None and start.any() for start in starts)
        node.require(not has_state, "an initial state or peepholes")
        node.require(is_lstm or node.get("linear_before_reset"), "its reset before its weights")
        activations = ["Sigmoid", "Tanh", "Tanh"] if is_lstm else ["Sigmoid", "Tanh"]
        node.choice("activations", activations * len(inner))
        node.choice("direction", "forward", "bidirectional")
        node.choice("hidden_size", outer.shape[2])
        node.choice("input_forget", 0)
        node.choice("layout", 0)
        bias = inner.new_zeros(len(inner), 2 * inner.shape[1]) if bias is None else bias
        names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        weights = {
            f"{name}_l0{suffix}": part[way].unflatten(0, (len(gates), -1))[gates].flatten(0, 1)
            for name, part in zip(names, (inner, outer, *bias.chunk(2, 1)), strict=True)
            for way, suffix in enumerate(("", "_reverse")[: len(inner)])
        }
        kind = nn.LSTM if is_lstm else nn.GRU
        self.cells = holding(
            kind(inner.shape[2], outer.shape[2], bidirectional=len(inner) == 2), **weights
        )

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        steps, state = self.cells(x)
        steps = steps.unflatten(2, (-1, self.cells.hidden_size)).transpose(1, 2)
        return (steps, *state) if isinstance(state, tuple) else (steps, state)


LAYERS: dict[str, Translation] = {
    "Conv": _convolution,
    "ConvTranspose": _transposed_convolution,
    "MaxPool": _pool,
    "AveragePool": _pool,
    "GlobalAveragePool": lambda _: lambda x: x.mean(tuple(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda _: lambda x: x.amax(tuple(range(2, x.ndim)), keepdim=True),
    "MatMul": _matmul,
    "Gemm": _gemm,
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    "RMSNormalization": _layer_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _group_norm,
    "LRN": _local_response_norm,
    "Attention": _attention,
    "LSTM": _Recurrent,
    "GRU": _Recurrent,
}
