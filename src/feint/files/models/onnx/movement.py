"""Operators that move values about. Each leaves the batch's size open where it can."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from feint.files.models.onnx.layers import torch_pads
from feint.files.models.onnx.nodes import Node, Translation
from feint.files.models.onnx.resize import resize


def _identity(node: Node) -> nn.Module:
    node.take(1)
    node.ignore("ratio", "seed")  # Dropout drops only in training mode.
    node.require(not node.take(2), "training mode on")
    return nn.Identity()


def _reshape(node: Node) -> Callable[[Tensor], Tensor]:
    sizes = node.numbers("shape", 1, [])
    node.require(not node.get("allowzero") or 0 not in sizes, "an empty result")
    return partial(torch.reshape, shape=[size or node.x.shape[at] for at, size in enumerate(sizes)])


def _flatten(node: Node) -> Callable[[Tensor], Tensor]:
    axis = node.get("axis", 1)
    return lambda x: x.reshape(math.prod(x.shape[:axis]), -1)


def _squeeze(node: Node) -> Callable[[Tensor], Tensor]:
    ones = [axis for axis, size in enumerate(node.x.shape) if size == 1]
    return partial(torch.squeeze, dim=node.numbers("axes", 1, ones))


def _unsqueeze(node: Node) -> Callable[[Tensor], Tensor]:
    axes = node.numbers("axes", 1)
    axes = axes if isinstance(axes, list) else [axes]
    rank = node.x.ndim + len(axes)
    new = {axis % rank for axis in axes}
    index = tuple(None if axis in new else slice(None) for axis in range(rank))
    return lambda x: x[index]


def _concat(node: Node) -> Callable[..., Tensor]:
    axis, fixed = node.get("axis") % node.x.ndim, node.fixed

    def join(*parts: Tensor) -> Tensor:
        """A constant, such as a class token, is repeated for each sample."""
        like = parts[fixed.index(False)].shape

        def spread(part: Tensor) -> Tensor:
            sizes = [part.shape[at] if at == axis else size for at, size in enumerate(like)]
            index = (slice(None if a == b else 1) for a, b in zip(part.shape, sizes, strict=True))
            return part[tuple(index)].expand(sizes)

        return torch.cat([spread(p) if f else p for p, f in zip(parts, fixed, strict=True)], axis)

    return join


def _split(node: Node) -> Callable[[Tensor], Any]:
    axis = node.get("axis", 0)
    parts = node.get("num_outputs", node.outputs)
    sizes = node.numbers("split", 1, math.ceil(node.x.shape[axis] / parts))
    return lambda x: x.split(sizes, axis)


def _slice(node: Node) -> Callable[[Tensor], Tensor]:
    starts, ends = node.numbers("starts", 1), node.numbers("ends", 2)
    axes, steps = node.numbers("axes", 3, range(len(starts))), node.numbers("", 4, [1] * len(ends))
    index, flipped = [slice(None)] * node.x.ndim, []
    for axis, first, last, stride in zip(axes, starts, ends, steps, strict=True):
        size = node.x.shape[axis]
        start, end, step = slice(max(first, -size), last, stride).indices(size)
        if step < 0:
            # The standard gives nothing here, and ONNX Runtime all the rest.
            node.require(last < 2**31 - 1, "a backward step to the largest index")
            flipped.append(axis)
            start, end, step = size - 1 - start, size - 1 - end, -step
        if (start, end, step) != (0, size, 1):  # All of the traced batch means all of any.
            index[axis] = slice(start, end, step)
    return lambda x: (x.flip(flipped) if flipped else x)[tuple(index)]


def _gather(node: Node) -> Callable[..., Tensor]:
    axis = node.get("axis", 0) % node.x.ndim
    if node.fixed[1] and node.inputs[1].ndim == 0:
        return partial(torch.select, dim=axis, index=node.take(1).item())
    return lambda x, indices: x[(*[slice(None)] * axis, indices.long())]


def _expand(node: Node) -> Callable[[Tensor], Tensor]:
    shape = torch.broadcast_shapes(node.x.shape, tuple(node.take(1).tolist()))
    own = [None] * (len(shape) - node.x.ndim) + list(node.x.shape)
    sizes = [-1 if size == before else size for size, before in zip(shape, own, strict=True)]
    return lambda x: x.expand(sizes)


def _pad(node: Node) -> Callable[[Tensor], Tensor]:
    pads, value = node.numbers("pads", 1), node.numbers("value", 2, 0.0)
    before, after = [0] * node.x.ndim, [0] * node.x.ndim
    for at, axis in enumerate(node.numbers("", 3, range(node.x.ndim))):
        before[axis], after[axis] = pads[at], pads[at + len(pads) // 2]
    mode = node.choice("mode", "constant", "reflect", "edge", "wrap")
    if mode == "constant":
        value = value[0] if isinstance(value, list) else value
        return partial(functional.pad, pad=torch_pads(before, after), value=value)
    node.require(min(pads) >= 0, f"negative pads with mode={mode!r}")
    kind = {"edge": "replicate", "wrap": "circular"}.get(mode, mode)
    # PyTorch pads in these modes on the last axes only, so they go there.
    padded = [axis for axis in range(node.x.ndim) if before[axis] or after[axis]]
    spare = [axis for axis in reversed(range(node.x.ndim)) if axis not in padded]
    last = list(range(2 - node.x.ndim, 0))
    axes = spare[: len(last) - len(padded)] + padded
    pads = torch_pads([before[axis] for axis in axes], [after[axis] for axis in axes])
    return lambda x: functional.pad(x.movedim(axes, last), pads, kind).movedim(last, axes)


def _space_to_depth(node: Node) -> Callable[[Tensor], Tensor]:
    side = node.get("blocksize")
    groups = node.x.shape[1] if node.choice("mode", "DCR", "CRD") == "DCR" else 1
    return lambda x: functional.channel_shuffle(functional.pixel_unshuffle(x, side), groups)


def _depth_to_space(node: Node) -> Callable[[Tensor], Tensor]:
    side = node.get("blocksize")
    groups = side**2 if node.choice("mode", "DCR", "CRD") == "DCR" else 1
    return lambda x: functional.pixel_shuffle(functional.channel_shuffle(x, groups), side)


MOVEMENT: dict[str, Translation] = {
    "Identity": _identity,
    "Dropout": _identity,
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": lambda node: partial(
        torch.permute, dims=node.get("perm", list(range(node.x.ndim))[::-1])
    ),
    "Concat": _concat,
    "Split": _split,
    "Slice": _slice,
    "Gather": _gather,
    "Expand": _expand,
    "Tile": lambda node: partial(torch.tile, dims=node.take(1).tolist()),
    "Pad": _pad,
    "Resize": resize,
    "Upsample": resize,
    "SpaceToDepth": _space_to_depth,
    "DepthToSpace": _depth_to_space,
}
