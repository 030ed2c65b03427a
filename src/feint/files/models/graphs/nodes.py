"""What an operator's translation sees of its node."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn


class Unsupported(Exception):
    """Says why a graph has no twin, as the end of "cannot be differentiated, because ..."."""


@dataclass
class Node:
    """One node, traced on a batch. Inputs that a translation does not take go to its result.

    Attributes:
        inputs: The traced values, with `None` for one that is left out.
        fixed: Whether each input is a constant.
        outputs: How many results it has.
        floats: The precision that the twin computes in.
    """

    kind: str
    opset: int
    settings: dict[str, Any]
    inputs: list[Any]
    fixed: list[bool]
    outputs: int
    floats: torch.dtype
    taken: set[int] = field(default_factory=set)

    @property
    def x(self) -> Tensor:
        return self.inputs[0]

    def get(self, name: str, default: Any = None) -> Any:
        return self.settings.get(name, default)

    def take(self, place: int) -> Any:
        """A constant input, or `None` if it is left out."""
        if place >= len(self.inputs) or self.inputs[place] is None:
            return None
        self.require(self.fixed[place], "weights or settings that depend on the input")
        self.taken.add(place)
        return self.inputs[place]

    def numbers(self, name: str, place: int, default: Any = None) -> Any:
        """A setting that is an attribute in early opsets, and an input in later ones."""
        value = self.take(place)
        return self.get(name, default) if value is None or not value.numel() else value.tolist()

    def require(self, condition: Any, otherwise: str) -> None:
        if not condition:
            raise Unsupported(f"its {self.kind} operator has {otherwise}")


Translation = Callable[[Node], Callable[..., Any]]


def holding(layer: nn.Module, **weights: Tensor | None) -> Any:
    """The layer with these frozen weights. Make it on the meta device, which costs nothing."""
    for name, values in weights.items():
        weight = None if values is None else nn.Parameter(values.contiguous(), requires_grad=False)
        setattr(layer, name, weight)
    return layer
