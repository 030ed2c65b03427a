"""The converted graph against the node tests that the onnx package generates: equal, or refused."""

import warnings

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

from feint.files.models.onnx.nodes import Unsupported
from feint.files.models.onnx.tracing import OPERATORS, convert

# What a graph's input can be, and so what can depend on it
INPUT_TYPES = (np.float32, np.float64, np.uint8, np.int8, np.int32, np.int64, np.bool_)


@pytest.fixture(scope="module")
def cases():
    state = np.random.get_state()
    with warnings.catch_warnings(action="ignore"):
        from onnx.backend.test.case.node import collect_testcases

        found = collect_testcases(None)
    np.random.set_state(state)
    return [case for case in found if is_about_a_translation(case)]


def is_about_a_translation(case):
    first, *others = case.model.graph.node
    if others or first.op_type not in {*OPERATORS, "CastLike"}:
        return False
    x = as_array(case.data_sets[0][0][0])
    return isinstance(x, np.ndarray) and x.dtype in INPUT_TYPES and x.size > 0


def as_array(value):
    if isinstance(value, TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def translated(case, result):
    """One converted result, with the first input as a single sample and the rest as weights."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    graph = model.graph
    x, *weights = map(as_array, case.data_sets[0][0])
    for value, array in zip(graph.input[1:], weights, strict=True):
        graph.initializer.append(numpy_helper.from_array(array, value.name))
    graph.initializer.append(numpy_helper.from_array(np.array(0), "first"))
    graph.node.insert(0, helper.make_node("Gather", ["batch", "first"], [graph.input[0].name]))
    graph.input[0].name = "batch"
    batch = torch.tensor(x)[None]
    converted, _ = convert(model, result, batch, 1)
    made = []
    converted.layers[-1].register_forward_hook(lambda _, __, output: made.append(output))
    converted(batch)
    place = list(graph.node[-1].output).index(result)
    return (made[0][place] if isinstance(made[0], tuple) else made[0]).double().numpy()


def test_every_node_test_is_matched_or_refused(cases):
    matched, wrong = [], []
    for case in cases:
        for output, expected in zip(case.model.graph.output, case.data_sets[0][1], strict=True):
            try:
                ours = translated(case, output.name)
            except Unsupported:
                continue
            expected = as_array(expected).astype(float)
            if ours.shape == expected.shape and np.allclose(ours, expected, 1e-3, 1e-4, True):
                matched.append(case.model.graph.node[0].op_type)
            else:
                wrong.append(case.name)
    assert wrong == []
    assert len(matched) >= 500 and matched.count("Resize") >= 30
    assert set(matched) >= set(OPERATORS) - {"GRU"}  # Its tests all reset before the weights.
