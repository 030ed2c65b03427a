"""Translates a graph to PyTorch by running it.

Whatever does not depend on the input's values, such as arithmetic on shapes, is worked out once
by ONNX's reference implementation. The rest runs on two batch sizes, which shows the axis that
holds the batch in each value. So the twin takes any batch size, even if the graph takes one.
"""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper
from torch import Tensor

from feint.files.models.batches import free_batch
from feint.files.models.graphs.arithmetic import ARITHMETIC
from feint.files.models.graphs.layers import LAYERS
from feint.files.models.graphs.loading import attributes, only_input
from feint.files.models.graphs.movement import MOVEMENT
from feint.files.models.graphs.nodes import Node, Unsupported
from feint.files.models.graphs.twin import Step, Twin, join_layer_norms

OPERATORS = LAYERS | ARITHMETIC | MOVEMENT
_NEVER_CONSTANT = ("Random", "Bernoulli", "Multinomial", "Loop", "Scan")


def convert(model: ModelProto, result: str, samples: Tensor, batch: int) -> tuple[Twin, int]:
    """The twin up to the value `result`, and the values per sample in its widest activation."""
    source = only_input(model.graph).name
    trace = _Trace(model, samples.dtype)
    trace.live[source] = samples[:1].expand(batch, *samples.shape[1:]).clone()
    trace.other[source] = samples[: 3 if batch == 2 else 2]
    trace.enter(model.graph, [result])
    while trace.waiting:
        node = trace.waiting.popleft()
        try:
            trace.add(node)
        except (Unsupported, MemoryError):
            raise
        except Exception as error:
            raise Unsupported(f"Feint cannot translate its use of {node.op_type}") from error
    if result not in trace.live:
        raise Unsupported("its output does not depend on its input")
    try:
        join_layer_norms(trace.steps, trace.tensors, trace.live)
        return Twin(trace.steps, trace.tensors, (source, result)), trace.widest // batch
    except (RuntimeError, ValueError, IndexError) as error:
        raise Unsupported("Feint cannot join its operators") from error


class _Trace:
    def __init__(self, model: ModelProto, floats: torch.dtype) -> None:
        self.opsets = {
            "" if entry.domain == "ai.onnx" else entry.domain: entry.version
            for entry in model.opset_import
        }
        self.floats, self.widest = floats, 0
        self.waiting: deque[NodeProto] = deque()
        self.steps: list[Step] = []
        self.constants: dict[str, Any] = {}
        self.tensors: dict[str, Tensor] = {}  # The constants that steps use
        self.live: dict[str, Tensor] = {}
        self.other: dict[str, Tensor] = {}  # The same on another batch size, as far as that ran
        self.leads: dict[str, int] = {}

    def enter(self, graph: GraphProto, results: Sequence[str]) -> None:
        """Puts the nodes that lead to `results` first in line, each after those that feed it."""
        self.constants |= {w.name: numpy_helper.to_array(w) for w in graph.initializer}
        nodes = list(graph.node)
        makers = {name: at for at, node in enumerate(nodes) for name in node.output if name}
        order: dict[int, None] = {}
        stack = [makers[name] for name in results if name in makers]
        while stack:
            feeders = (makers[name] for name in _reads(nodes[stack[-1]]) if name in makers)
            unmet = next((at for at in feeders if at not in order), None)
            if unmet is None:
                order[stack.pop()] = None
            else:
                stack.append(unmet)
        self.waiting.extendleft(nodes[at] for at in reversed(order))

    def add(self, node: NodeProto) -> None:
        kind, reads = node.op_type, [name for name in node.input if name]
        if kind == "If" and reads[0] in self.constants:
            branch = attributes(node)["then_branch" if self.constants[reads[0]] else "else_branch"]
            results = [value.name for value in branch.output]
            for inner, outer in zip(results, node.output, strict=True):
                self.waiting.appendleft(helper.make_node("Identity", [inner], [outer]))
            self.enter(branch, results)
        elif kind.startswith(_NEVER_CONSTANT):
            raise Unsupported(f"it uses the operator {kind}")
        elif all(name in self.constants for name in reads) or kind in ("Shape", "Size"):
            self.constants.update(zip(node.output, self._fold(node, reads), strict=False))
        elif kind in OPERATORS and node.domain in ("", "ai.onnx"):
            self._translate(node)
        else:
            raise Unsupported(f"it uses the operator {kind}")

    def _fold(self, node: NodeProto, reads: list[str]) -> list[Any]:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            return [numpy_helper.to_array(node.attribute[0].t)]
        values = {
            name: self.constants[name] if name in self.constants else self.live[name].numpy()
            for name in reads
        }
        from onnx.reference import ReferenceEvaluator

        inputs, outputs = (
            [helper.make_empty_tensor_value_info(name) for name in names]
            for names in (values, node.output)
        )
        graph = helper.make_graph([node], "constant", inputs, outputs)
        opsets = dict(self.opsets)
        if node.op_type.endswith("uantizeLinear"):  # The reference lacks the earlier versions.
            opsets[""] = max(opsets[""], 19)
        return list(ReferenceEvaluator(graph, opsets=opsets).run(None, values))

    def _tensor(self, name: str) -> Tensor:
        if name in self.live:
            return self.live[name]
        if name not in self.tensors:
            array = np.asarray(self.constants[name])
            whole = array.dtype.kind in "iub"
            tensor = torch.tensor(array if whole or array.itemsize > 2 else array.astype("f4"))
            self.tensors[name] = tensor if whole else tensor.to(self.floats)
        return self.tensors[name]

    def _translate(self, proto: NodeProto) -> None:
        names, outputs = list(proto.input), list(proto.output)
        if proto.op_type == "CastLike" and names[1] in self.live:  # Only its type counts.
            self.constants[like := f"{names[1]}/type"] = self.live[names[1]].numpy().flat[:0]
            names[1] = like
            if names[0] in self.constants:
                self.waiting.appendleft(helper.make_node("CastLike", names, outputs))
                return
        values = [self._tensor(name) if name else None for name in names]
        fixed = [name not in self.live for name in names]
        settings, opset = attributes(proto), self.opsets[""]
        node = Node(proto.op_type, opset, settings, values, fixed, len(outputs), self.floats)
        call = OPERATORS[node.kind](node)
        inputs = [name for at, name in enumerate(names) if name and at not in node.taken]
        made = _as_tuple(call(*map(self._tensor, inputs)))
        self.live.update(zip(outputs, made, strict=False))
        self.live.pop("", None)
        if node.kind in ("Conv", "MatMul", "Gemm"):
            self.widest = max(self.widest, made[0].numel())

        lead = max(self.leads.get(name, 1) for name in inputs)
        if node.kind == "Reshape" and (other := self.other.get(inputs[0])) is not None:
            shape, lead = free_batch(node.x.shape, other.shape, made[0].shape, lead)
            call = partial(torch.reshape, shape=shape if made[0].ndim else [-1])
        self.leads |= dict.fromkeys(outputs, lead)
        with suppress(KeyError, RuntimeError, IndexError, ValueError):
            others = [self.other[n] if n in self.live else self.tensors[n] for n in inputs]
            self.other.update(zip(outputs, _as_tuple(call(*others)), strict=False))
        self.steps.append(Step(node.kind, call, inputs, outputs, made[0].ndim))


def _reads(node: NodeProto) -> list[str]:
    """The values that a node needs, with those that its branches capture."""
    branches = [entry.g for entry in node.attribute if entry.HasField("g")]
    inner = [name for branch in branches for part in branch.node for name in _reads(part)]
    return [*node.input, *inner, *(value.name for branch in branches for value in branch.output)]


def _as_tuple(made: Any) -> tuple[Tensor, ...]:
    return made if isinstance(made, tuple) else (made,)
