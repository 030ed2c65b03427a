"""Small ONNX files, written node by node."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def whole(*values):
    return np.array(values, np.int64)


def build(shape, *steps, opset=18, kind=TensorProto.FLOAT, outputs=None):
    """Each step is (operator, inputs..., attributes). Step k makes "vk".

    An input is a constant array, a value's name, or `...` for the step before.
    """
    nodes, weights, last = [], [], "x"
    for place, (operator, *inputs) in enumerate(steps):
        settings = dict(inputs.pop()) if inputs and isinstance(inputs[-1], dict) else {}
        names = []
        for value in inputs:
            if value is ... or isinstance(value, str):
                names.append(last if value is ... else value)
            else:
                names.append(f"w{len(weights)}")
                weights.append(numpy_helper.from_array(np.asarray(value), names[-1]))
        last = f"v{place}"
        made = [last, *settings.pop("more", ())]
        nodes.append(helper.make_node(operator, names, made, **settings))
    source = helper.make_tensor_value_info("x", kind, shape)
    outputs = outputs or [helper.make_tensor_value_info(last, TensorProto.FLOAT, None)]
    graph = helper.make_graph(nodes, "test", [source], outputs, weights)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("ai.onnx.ml", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9)


def write(folder, *arguments, **options):
    onnx.save(build(*arguments, **options), folder / "model.onnx")
    return folder / "model.onnx"
