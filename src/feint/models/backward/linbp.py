"""A backward pass that takes late activations for the identity. The forward pass is unchanged."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from feint.models.backward.autograd_graph import Graph
from feint.models.backward.smoothing import Elementwise, OnActivations

Gradients = Sequence[Any]  # a tensor or None for each of a node's inputs or outputs


class LinearActivations(OnActivations):
    """LinBP (Guo, Li and Chen, 2020), worked out from the autograd graph of one forward pass.

    The activations from `start`, a share of their number, on pass gradients straight through.
    One that follows a residual sum or that gates a product is kept. What comes out of a residual
    branch is scaled, per sample, to the L2 norm that it would ordinarily have.
    """

    def __init__(self, start: float) -> None:
        super().__init__()
        self._start = start
        self._activations: list[Any] = []
        self._ordinary = False
        self._norms: dict[tuple[int, int], Tensor] = {}

    def activate(self, name: str, z: Tensor, function: Elementwise) -> Tensor:
        # Autograd hides the node of an operation that overwrites a view.
        source = z if z._base is None else z.clone()
        output = function(source)
        self._activations.append(output.grad_fn)
        return z.copy_(output) if output is source and source is not z else output

    def revisit_relu(self, z: Tensor, node: Node) -> None:
        self._activations.append(node)

    def conclude(self, logits: Tensor) -> None:
        # The hooks refer to this object, so it must not hold on to their nodes.
        activations, self._activations = self._activations, []
        graph = Graph(logits)
        activations = [node for node in activations if node in graph.inputs]
        sums = graph.joins("AddBackward")
        gates = {node for join in graph.joins("MulBackward") for node in graph.inputs[join]}
        late = {
            node
            for node in activations[int(self._start * len(activations)) :]
            if node not in gates and graph.inputs[node][0] not in sums
        }
        for node in late:
            node.register_hook(self._pass_through)
        self.acted = bool(late)
        watched: set[tuple[Node, int]] = set()
        for join in sums if late else ():
            for side in (0, 1):
                if not late.isdisjoint(branch := graph.branch(join, side)):
                    self._balance(graph, join, side, branch, watched, len(logits))

    def _balance(
        self,
        graph: Graph,
        join: Node,
        side: int,
        branch: set[Node],
        watched: set[tuple[Node, int]],
        samples: int,
    ) -> None:
        fork, ends = graph.fork[join], {}
        for node in branch:
            for place, (source, output) in enumerate(node.next_functions):
                if source is fork:
                    ends[output] = GradientEdge(fork, output)
                    if (node, place) not in watched:
                        watched.add((node, place))
                        node.register_hook(partial(self._rescale, (id(node), place), samples))
        top = GradientEdge(*join.next_functions[side])  # type: ignore[arg-type]
        join.register_hook(partial(self._measure, top, list(ends.values()), side))

    def _pass_through(self, outgoing: Gradients, incoming: Gradients) -> Gradients | None:
        if self._ordinary or incoming[0] is None:
            return None
        return (incoming[0], *outgoing[1:])

    def _measure(
        self, top: GradientEdge, ends: list[GradientEdge], side: int, outgoing: Gradients, _: Any
    ) -> None:
        """Sends the sum's gradient down a branch in the ordinary way, for `_rescale` to see."""
        if not self._ordinary and outgoing[side] is not None:
            self._ordinary = True
            torch.autograd.grad([top], ends, [outgoing[side]], retain_graph=True, allow_unused=True)
            self._ordinary = False

    def _rescale(
        self, edge: tuple[int, int], samples: int, outgoing: Gradients, _: Any
    ) -> Gradients | None:
        place = edge[1]
        if (gradient := outgoing[place]) is None:
            return None
        # Recurrent and attention layers may put the samples on the second axis.
        own = gradient.shape.index(samples) if samples in gradient.shape else None
        axes = [axis for axis in range(gradient.ndim) if axis != own]
        norm = torch.linalg.vector_norm(gradient, 2, axes, keepdim=True) if axes else gradient.abs()
        if self._ordinary:
            self._norms[edge] = norm
            return None
        scale = (self._norms.get(edge, norm) / norm).nan_to_num_(0, 0)
        return (*outgoing[:place], gradient * scale, *outgoing[place + 1 :])
