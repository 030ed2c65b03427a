"""The PyTorch module that a graph becomes, and the rewrites that make it as fast as its source."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from feint.files.models.onnx.arithmetic import ELEMENTWISE
from feint.files.models.onnx.nodes import holding

_WEIGHTED = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)
_FRESH = ("Conv", "Gemm", "MatMul", "BatchNormalization", "Add")  # Backward needs no result.
_ACTIVATIONS: tuple[Callable[[Tensor], Tensor], ...] = (
    *(functional.gelu, partial(functional.gelu, approximate="tanh")),
    *(functional.silu, functional.hardswish, functional.mish),
)


@dataclass
class Step:
    kind: str
    call: Callable[..., Any]
    inputs: list[str]
    outputs: list[str]
    rank: int  # of its first result


class _Call(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)


class ConvertedGraph(nn.Module):
    """Runs steps in order, and gives one flat row per sample."""

    def __init__(
        self, steps: list[Step], constants: dict[str, Tensor], ends: tuple[str, str]
    ) -> None:
        super().__init__()
        self.source, self.result = ends
        steps = _needed(_with_whole_activations(steps, constants), self.result)
        steps = _with_fewer_passes(steps, constants, self.result)
        last_use = {name: at for at, step in enumerate(steps) for name in step.inputs}
        self.names = [name for name in last_use if name in constants]
        self.constants = nn.ParameterList(
            nn.Parameter(constants[name], requires_grad=False) for name in self.names
        )
        self.layers = nn.ModuleList(
            step.call if isinstance(step.call, nn.Module) else _Call(step.call) for step in steps
        )
        self.wiring = [
            (step.inputs, step.outputs, {name for name in step.inputs if last_use[name] == at})
            for at, step in enumerate(steps)
        ]

    def forward(self, x: Tensor) -> Tensor:
        values: dict[str, Tensor] = dict(zip(self.names, self.constants.parameters(), strict=True))
        values[self.source] = x
        for layer, (inputs, outputs, spent) in zip(self.layers, self.wiring, strict=True):
            made = layer(*[values[name] for name in inputs])
            values.update(zip(outputs, made if isinstance(made, tuple) else [made], strict=False))
            for name in spent:
                del values[name]
        return values[self.result].reshape(len(x), -1)


def _needed(steps: list[Step], result: str) -> list[Step]:
    wanted, kept = {result}, []
    for step in reversed(steps):
        if wanted.intersection(step.outputs):
            wanted.update(step.inputs)
            kept.append(step)
    return kept[::-1]


def _with_whole_activations(steps: list[Step], constants: dict[str, Tensor]) -> list[Step]:
    """Finds GELU and its kin where exporters spell them out, by the curve that the steps draw."""
    far = torch.tensor([-1e3, -50, 50, 1e3])
    grid = torch.cat([torch.linspace(-8, 8, 129), far])
    known = [(activation, activation(grid)) for activation in _ACTIVATIONS]
    curves: dict[str, tuple[str, Tensor]] = {}  # A value's one source, and its curve in that
    ranks = {step.outputs[0]: step.rank for step in steps}
    for step in steps:
        fixed = {name: constants[name] for name in step.inputs if name in constants}
        live = {name: curves.get(name, (name, grid)) for name in step.inputs if name not in fixed}
        sources = {source for source, _ in live.values()}
        scalars = all(value.numel() == 1 and value.is_floating_point() for value in fixed.values())
        if step.kind not in ELEMENTWISE or step.kind == "Where" or len(sources) > 1 or not scalars:
            continue
        source = sources.pop()
        curve = step.call(*(live[n][1] if n in live else fixed[n].flatten() for n in step.inputs))
        if not curve.is_floating_point() or ranks.get(source, step.rank) != step.rank:
            continue
        for activation, expected in known:
            if torch.allclose(curve.to(grid), expected, rtol=1e-6, atol=2e-6):
                step.kind, step.call, step.inputs = "Activation", activation, [source]
                break
        else:
            curves[step.outputs[0]] = (source, curve)
    return steps


def join_layer_norms(
    steps: list[Step], constants: dict[str, Tensor], traced: dict[str, Tensor]
) -> None:
    """Finds (x - mean) / sqrt(variance + eps), which opsets before 17 spell out."""
    makers = {step.outputs[0]: step for step in steps}
    for step in steps:
        chain = [step]
        for kind in ("Sqrt", "Add", "ReduceMean", "Pow", "Sub"):
            maker = makers.get(chain[-1].inputs[-1 if kind == "Sqrt" else 0])
            if step.kind != "Div" or maker is None or maker.kind != kind:
                break
            chain.append(maker)
        else:
            eps, source = constants.get(chain[2].inputs[1]), chain[-1].inputs[0]
            if eps is None or eps.numel() > 1 or source not in traced:
                continue
            norm = nn.LayerNorm(traced[source].shape[-1], eps.item(), elementwise_affine=False)
            ours, theirs = norm(traced[source]), traced[step.outputs[0]]
            if ours.shape == theirs.shape and torch.allclose(ours, theirs, atol=1e-4):
                step.kind, step.call, step.inputs = "LayerNormalization", norm, [source]


def _with_fewer_passes(steps: list[Step], constants: dict[str, Tensor], result: str) -> list[Step]:
    """Moves biases into their layers, and lets a ReLU overwrite what nothing else needs."""
    uses = Counter([result, *(name for step in steps for name in step.inputs)])
    makers: dict[str, Step] = {}
    kept = []
    for step in steps:
        live = [name for name in step.inputs if name not in constants]
        maker = makers.get(live[0]) if len(live) == 1 and uses[live[0]] == 1 else None
        if maker and step.kind == "Relu" and maker.kind in _FRESH:
            step.call = nn.ReLU(inplace=True)
        elif maker and step.kind == "Add":
            (added,) = (constants[name] for name in step.inputs if name in constants)
            if _absorb(maker, added):
                maker.outputs = step.outputs
                makers[step.outputs[0]] = maker
                continue
        makers[step.outputs[0]] = step
        kept.append(step)
    return kept


def _absorb(step: Step, added: Tensor) -> bool:
    layer = step.call[-1] if isinstance(step.call, nn.Sequential) else step.call
    if not isinstance(layer, _WEIGHTED) or added.ndim > step.rank:
        return False
    shape = (1,) * (step.rank - added.ndim) + added.shape
    if not added.numel() == shape[-1 if isinstance(layer, nn.Linear) else 1] == len(layer.weight):
        return False
    holding(layer, bias=added.flatten() + (0 if layer.bias is None else layer.bias))
    return True
