"""Gradients through blocks that are checkpointed with `use_reentrant=True`.

Such a block runs again during the backward pass. It refuses `autograd.grad`, and adds to the
`.grad` of every weight that it meets.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge


def has_reentrant_blocks(total: Tensor) -> bool:
    return any("CheckpointFunction" in node.name() for node in _nodes(total))


def gradient_through_blocks(
    total: Tensor, leaf: Tensor, weights: Iterable[Tensor], modes: AbstractContextManager[Any]
) -> Tensor:
    """The gradient at `leaf`. The blocks run under `modes`, and no weight's `.grad` changes."""
    outside = (node.variable for node in _nodes(total) if hasattr(node, "variable"))
    with ExitStack() as thaw:
        for weight in (*weights, *outside):
            if weight.requires_grad and weight.is_leaf and weight is not leaf:
                thaw.callback(weight.requires_grad_(False).requires_grad_, True)
        with modes:
            # Given a tensor and not its edge, PyTorch would leave the modes first.
            torch.autograd.backward([get_gradient_edge(total)], [torch.ones_like(total)])
    return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad


def _nodes(total: Tensor) -> Iterator[Any]:
    seen, stack = set(), [total.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [source for source, _ in node.next_functions]
            yield node
