"""The structure of a network, read off the autograd graph of one forward pass."""

from collections import defaultdict
from collections.abc import Container
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import Node


class Graph:
    """The autograd nodes that lie between a model's input and its logits.

    Attributes:
        inputs: The nodes that feed each node. A node is listed after all of those.
        fork: For each node, the last one before it that every path from the input goes through.
    """

    def __init__(self, logits: Tensor) -> None:
        self.inputs: dict[Node, list[Node]] = {}
        self.fork: dict[Node, Node] = {}
        self._depth: dict[Node, int] = defaultdict(int)
        seen, stack = set(), [(logits.grad_fn, False)]
        while stack:
            node, ready = stack.pop()
            if node is None or (node in seen and not ready):
                continue
            sources = [source for source, _ in node.next_functions]
            if not ready:
                seen.add(node)
                stack += [(node, True), *((source, False) for source in sources)]
            elif live := [source for source in sources if source in self.inputs]:
                self._add(node, live)
            elif not self.inputs and _is_batch(getattr(node, "variable", None), len(logits)):
                self.inputs[node] = []

    def _add(self, node: Node, inputs: list[Node]) -> None:
        heads = set(inputs)
        while len(heads) > 1:
            deepest = max(heads, key=self._depth.__getitem__)
            heads = heads - {deepest} | {self.fork[deepest]}
        self.inputs[node], self.fork[node] = inputs, heads.pop()
        self._depth[node] = self._depth[self.fork[node]] + 1

    def joins(self, kind: str) -> list[Node]:
        """The operations of a kind whose operands both depend on the input."""
        return [n for n, fed in self.inputs.items() if len(fed) == 2 and n.name().startswith(kind)]

    def branch(self, join: Node, side: int, stops: Container[Node] = ()) -> set[Node]:
        """The nodes between one operand of `join` and the fork, but none behind `stops`."""
        nodes, stack = set(), [self.inputs[join][side]]
        while stack:
            if (node := stack.pop()) is not self.fork[join] and node not in nodes:
                nodes.add(node)
                stack += [] if node in stops else self.inputs[node]
        return nodes


def _is_batch(leaf: Tensor | None, samples: int) -> bool:
    return leaf is not None and not isinstance(leaf, nn.Parameter) and leaf.shape[:1] == (samples,)


def favour_skips(logits: Tensor, factor: float) -> None:
    """Multiplies the gradient that will enter each residual branch by `factor`."""

    def damp(side: int, outgoing: Any, _: Any) -> Any:
        return tuple(
            g * factor if k == side and g is not None else g for k, g in enumerate(outgoing)
        )

    graph = Graph(logits)
    sums = set(graph.joins("AddBackward"))
    for join in sums:
        sides = [graph.branch(join, side, sums) for side in (0, 1)]
        lengths = [len(nodes) for nodes in sides]
        # A shortcut may hold a projection, but it is by far the shorter way. A side that holds
        # other sums is no single branch: it may be all the past of a recurrent layer.
        if max(lengths) > max(2, 2 * min(lengths)) and all(map(sums.isdisjoint, sides)):
            join.register_hook(partial(damp, lengths.index(max(lengths))))
