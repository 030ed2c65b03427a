"""Reads an ONNX file, with the weights that it keeps in other files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, helper, numpy_helper

from feint.errors import InputError

_MOST_BYTES = 2**31 - 2**20  # What one protobuf message can hold
FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16)


def load_graph(path: Path) -> ModelProto:
    """The model in one piece, with one input, whose first axis is the batch."""
    size = _within_limit(path, path.stat().st_size)
    model = onnx.load_model_from_string(path.read_bytes())
    outside = [(tensor, *_extent(path, tensor)) for tensor in _external_tensors(model)]
    _within_limit(path, size + sum(length for *_, length in outside))
    for tensor, source, offset, length in outside:
        with source.open("rb") as file:
            file.seek(offset)
            tensor.raw_data = file.read(length)
        tensor.data_location = TensorProto.DEFAULT
        del tensor.external_data[:]
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    if not model.graph.output:
        raise InputError(f"{path} holds no ONNX graph with an output. Export the model again.")
    _add_batch_axis(model.graph)
    _spell_out_erfc(model.graph)
    return model


def only_input(graph: GraphProto) -> ValueInfoProto:
    weights = {tensor.name for tensor in graph.initializer}  # Old files list these as inputs too.
    inputs = [value for value in graph.input if value.name not in weights]
    if len(inputs) != 1:
        raise InputError(
            f"The graph has {len(inputs)} inputs {[value.name for value in inputs][:10]}, and "
            "Feint attacks models with one. Export it with a single tensor as its input."
        )
    return inputs[0]


def sizes(value: ValueInfoProto) -> list[int | None]:
    """A value's shape, with `None` for a free axis. Empty if the graph does not say."""
    return [
        axis.dim_value if axis.dim_value > 0 else None for axis in value.type.tensor_type.shape.dim
    ]


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {entry.name: _decoded(helper.get_attribute_value(entry)) for entry in node.attribute}


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return [_decoded(part) for part in value]
    return value.decode() if isinstance(value, bytes) else value


def _within_limit(path: Path, size: int) -> int:
    if size > _MOST_BYTES:
        raise InputError(
            f"{path} takes {size / 2**30:.1f} GiB, and Feint opens ONNX models of under 2 GiB. "
            "Pass the network that it was exported from, as file.py:function."
        )
    return size


def _external_tensors(message: Any) -> Iterator[TensorProto]:
    """Looks in every field, or ONNX Runtime would be left to resolve a path itself."""
    if isinstance(message, TensorProto):
        if message.data_location == TensorProto.EXTERNAL:
            yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from _external_tensors(part)


def _extent(path: Path, tensor: TensorProto) -> tuple[Path, int, int]:
    """The file, offset and length of a tensor's bytes."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, folder = entries.get("location", ""), path.parent.resolve()
    source = (folder / location).resolve()
    if not source.is_relative_to(folder):
        raise InputError(
            f"{path} keeps weights in {location!r}, which leads outside its own folder. Feint "
            "reads nothing there. Copy the model and its data, not links, into one folder."
        )
    if not source.is_file():
        raise InputError(f"{path} keeps weights in {location!r}. Put that file beside it.")
    offset, size = int(entries.get("offset", 0)), source.stat().st_size
    length = int(entries.get("length", 0)) or size - offset
    if min(offset, length) < 0 or offset + length > size:
        raise InputError(f"{source} is shorter than {path.name} says. Copy it again.")
    return source, offset, length


def _add_batch_axis(graph: GraphProto) -> None:
    source = only_input(graph)
    shape = sizes(source)
    if not shape or None in shape:
        return
    # A batch's size shows in the outputs. A column's or an image's first axis does not.
    results = [sizes(value) for value in graph.output]
    is_lost = all(result and not {None, shape[0]} & set(result) for result in results)
    if len(shape) > 1 and (shape[0] == 1 or not is_lost):
        return
    name, kind = source.name, source.type.tensor_type.elem_type
    flat = numpy_helper.from_array(np.array(shape, np.int64))
    graph.node.insert(0, helper.make_node("Reshape", [f"{name}/batch", f"{name}/shape"], [name]))
    graph.node.insert(0, helper.make_node("Constant", [], [f"{name}/shape"], value=flat))
    source.CopyFrom(helper.make_tensor_value_info(f"{name}/batch", kind, [1, *shape]))


def _spell_out_erfc(graph: GraphProto) -> None:
    """Keras exports GELU with an Erfc operator, which ONNX does not have. It is 1 - Erf."""
    for place in reversed(range(len(graph.node))):
        node = graph.node[place]
        if node.op_type == "Erfc" and not node.domain:
            result = node.output[0]
            erf, one = f"{result}/erf", f"{result}/one"
            node.op_type, node.output[0] = "Erf", erf
            value = numpy_helper.from_array(np.array(1, np.float32))
            graph.node.insert(place + 1, helper.make_node("Sub", [one, erf], [result]))
            graph.node.insert(place, helper.make_node("Constant", [], [one], value=value))
