"""The record of one run of a function."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from feint.autodiff.rules import OPERATIONS, Operation
from feint.errors import InputError

Number = TypeVar("Number")


class Node(NamedTuple):
    """One variable: its value, and the operation and arguments that gave it.

    `sources` holds each argument's place on the tape, or None for a constant.
    """

    value: float
    operation: Operation
    arguments: tuple[float, ...]
    sources: tuple[int | None, ...]

    @classmethod
    def given(cls, value: float) -> "Node":
        """Return a node that depends on no other: an input or a constant output."""
        return cls(value, OPERATIONS["positive"], (value,), (None,))

    @property
    def parents(self) -> list[int]:
        """The places of the variables that this one was computed from."""
        return [source for source in self.sources if source is not None]

    def slopes(self) -> list[tuple[int, float]]:
        """Pair each parent with this node's partial derivative in it."""
        return [
            (source, self.operation.slope(position, self.arguments))
            for position, source in enumerate(self.sources)
            if source is not None
        ]


class Tape:
    """Nodes in the order in which they were computed, inputs first.

    Every node comes after its parents, so each pass over the graph is a plain loop.
    """

    def __init__(self, point: Sequence[float]) -> None:
        self.nodes = [Node.given(value) for value in point]
        self.inputs = range(len(point))
        self.outputs: list[int] = []
        self.compared = False

    def append(self, node: Node) -> int:
        """Add a node and return its place."""
        self.nodes.append(node)
        return len(self.nodes) - 1

    def replay(
        self,
        inputs: Sequence[Number],
        constant: Callable[[float], Number],
        step: Callable[[Node, list[Number]], Number],
    ) -> list[Number]:
        """Repeat the computation in another kind of number, and return every node's result."""
        results = list(inputs)
        for node in self.nodes[len(inputs) :]:
            operands = [
                constant(argument) if source is None else results[source]
                for argument, source in zip(node.arguments, node.sources, strict=True)
            ]
            results.append(step(node, operands))
        return results

    def depths(self) -> list[int]:
        """Return the length of the longest chain of operations that leads to each node."""
        return self.replay([0] * len(self.inputs), lambda _: 0, lambda _, below: 1 + max(below))

    def is_piecewise(self) -> bool:
        """Say whether the function compared a variable or used a step such as abs."""
        return self.compared or any(node.operation.symbolic is None for node in self.nodes)

    def require_derivatives(self) -> None:
        """Raise if an output depends on a step that has no derivative at this point."""
        needed = set(self.outputs)
        for place in reversed(range(len(self.nodes))):
            if place not in needed:
                continue
            node = self.nodes[place]
            for parent, slope in node.slopes():
                if not math.isfinite(slope):
                    raise _no_derivative(node)
                needed.add(parent)


def _no_derivative(node: Node) -> InputError:
    cure = "Choose a point inside the function's domain, away from its edge."
    if node.operation.name == "power" and node.arguments[0] < 0:
        cure = "Under a negative base, make the exponent a constant."
    return InputError(f"{node.operation.write(node.arguments)} has no finite derivative. {cure}")
