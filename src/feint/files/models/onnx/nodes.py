"""What an operator's translation sees of its node."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn


class Unsupported(Exception):
    """Why a graph cannot be converted, as the end of "cannot be differentiated, because ..."."""


@dataclass
class Node:
    """One node, traced on a batch. Inputs that a translation does not take go to its result.

    A translation must read every attribute of its node, or the graph is not converted.

    Attributes:
        inputs: The traced values, with `None` for one that is left out.
        fixed: Whether each input is a constant.
        outputs: How many results it has, without those that are left out.
        floats: The precision that the copy computes in.
    """

    kind: str
    opset: int
    settings: dict[str, Any]
    inputs: list[Any]
    fixed: list[bool]
    outputs: int
    floats: torch.dtype
    taken: set[int] = field(default_factory=set)
    read: set[str] = field(default_factory=set)

    @property
    def x(self) -> Tensor:
        return self.inputs[0]

    def get(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        return self.settings.get(name, default)

    def choice(self, name: str, *modelled: Any) -> Any:
        """An attribute that must have one of these values. The first is its default."""
        value = self.get(name, modelled[0])
        self.require(value in modelled, f"{name}={value!r}")
        return value

    def ignore(self, *names: str) -> None:
        """Accepts attributes that cannot change what the translation computes."""
        self.read.update(names)

    def take(self, place: int) -> Any:
        """A constant input, or `None` if it is left out."""
        self.taken.add(place)
        if place >= len(self.inputs) or self.inputs[place] is None:
            return None
        self.require(self.fixed[place], "weights or settings that depend on the input")
        return self.inputs[place]

    def numbers(self, name: str, place: int, default: Any = None) -> Any:
        """A setting that is an attribute in early opsets, and an input in later ones."""
        value = self.take(place)
        return self.get(name, default) if value is None or not value.numel() else value.tolist()

    def check_all_read(self) -> None:
        for name, value in self.settings.items():
            self.require(name in self.read, f"{name}={value!r:.60}")

    def passed(self) -> list[int]:
        """The places of the inputs that the translation's result is called with."""
        left = [place for place in range(len(self.inputs)) if place not in self.taken]
        places = [place for place in left if self.inputs[place] is not None]
        # One that is left out would shift those after it into other parameters.
        self.require(places == left[: len(places)], "optional inputs that Feint does not model")
        return places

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
