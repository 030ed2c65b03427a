"""Translates a graph to PyTorch by running it.

Whatever does not depend on the input's values, such as arithmetic on shapes, is worked out once
by ONNX's reference implementation. The rest runs on two batch sizes, which shows the axis that
holds the batch in each value. So the copy takes any batch size, even if the graph takes one.
"""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, defs, helper, numpy_helper
from torch import Tensor

from feint.files.models.onnx.arithmetic import ARITHMETIC
from feint.files.models.onnx.converted import ConvertedGraph, Step, join_layer_norms
from feint.files.models.onnx.layers import LAYERS
from feint.files.models.onnx.loading import attributes, only_input
from feint.files.models.onnx.movement import MOVEMENT
from feint.files.models.onnx.nodes import Node, Unsupported
from feint.models.exported import free_batch

OPERATORS = LAYERS | ARITHMETIC | MOVEMENT
_NEVER_CONSTANT = ("Random", "Bernoulli", "Multinomial", "Loop", "Scan")
# A later version of an operator may mean something else by the same attributes.
_NEWEST_OPSET = 29
# A copy holds 8-bit levels as floats. These operators neither wrap nor truncate them.
_KEEP_LEVELS = {*MOVEMENT, "MaxPool", "Clip", "Relu", "Max", "Min"}
_READ_LEVELS = {"Cast", "DequantizeLinear"}


def convert(
    model: ModelProto, result: str, samples: Tensor, batch: int
) -> tuple[ConvertedGraph, int]:
    """The copy up to the value `result`, and the values per sample in its widest activation."""
    declared = only_input(model.graph)
    source, trace = declared.name, _Trace(model, torch.promote_types(samples.dtype, torch.float32))
    if declared.type.tensor_type.elem_type == TensorProto.UINT8 and samples.is_floating_point():
        trace.levels.add(source)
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
        return ConvertedGraph(trace.steps, trace.tensors, (source, result)), trace.widest // batch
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
        self.used: set[str] = set()  # The values that lead to the result
        self.steps: list[Step] = []
        self.constants: dict[str, Any] = {}
        self.tensors: dict[str, Tensor] = {}  # The constants that steps use
        self.live: dict[str, Tensor] = {}
        self.other: dict[str, Tensor] = {}  # The same on another batch size, as far as that ran
        self.leads: dict[str, int] = {}
        self.levels: set[str] = set()  # Whole numbers in the graph, and floats here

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
        self.used.update(results, (name for at in order for name in _reads(nodes[at]) if name))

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
        elif kind == "CastLike" and node.domain in ("", "ai.onnx"):
            self.waiting.appendleft(self._as_cast(node))
        elif kind in OPERATORS and node.domain in ("", "ai.onnx"):
            self._translate(node)
        else:
            raise Unsupported(f"it uses the operator {kind}")

    def _as_cast(self, node: NodeProto) -> NodeProto:
        """Only the type of CastLike's second input counts."""
        source, like = node.input
        if like in self.levels:
            raise Unsupported("its CastLike operator casts to 8-bit levels")
        values = self.constants[like] if like in self.constants else self.live[like].numpy()
        to = helper.np_dtype_to_tensor_dtype(values.dtype)
        return helper.make_node("Cast", [source], node.output, to=to, **attributes(node))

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
        values = [self._tensor(name) if name else None for name in names]
        fixed = [name not in self.live for name in names]
        settings, opset = attributes(proto), self.opsets[""]
        results = len([name for name in outputs if name])
        node = Node(proto.op_type, opset, settings, values, fixed, results, self.floats)
        version = defs.get_schema(node.kind, opset).since_version
        node.require(version <= _NEWEST_OPSET, f"version {version}, which Feint does not know")
        call = OPERATORS[node.kind](node)
        node.check_all_read()
        inputs = [names[place] for place in node.passed()]
        self._follow_levels(node, inputs, outputs)
        made = _as_tuple(call(*map(self._tensor, inputs)))
        node.require(not self.used.intersection(outputs[len(made) :]), "further outputs")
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

    def _follow_levels(self, node: Node, inputs: list[str], outputs: list[str]) -> None:
        if node.kind == "QuantizeLinear":
            self.levels.update(outputs)
        elif self.levels.intersection(inputs) and node.kind not in _READ_LEVELS:
            node.require(node.kind in _KEEP_LEVELS, "8-bit arithmetic")
            self.levels.update(outputs)


def _reads(node: NodeProto) -> list[str]:
    """The values that a node needs, with those that its branches capture."""
    branches = [entry.g for entry in node.attribute if entry.HasField("g")]
    inner = [name for branch in branches for part in branch.node for name in _reads(part)]
    return [*node.input, *inner, *(value.name for branch in branches for value in branch.output)]


def _as_tuple(made: Any) -> tuple[Tensor, ...]:
    return made if isinstance(made, tuple) else (made,)
