"""Each operator's translation, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
import torch
from onnx import TensorProto, defs, helper
from onnx_graphs import build, noise, whole

from feint.files.models.onnx import tracing
from feint.files.models.onnx.nodes import Unsupported
from feint.files.models.onnx.tracing import OPERATORS, convert

F = np.float32
SHAPE = (4, 7, 6)
KERNELS, SCALES = noise(5, 4, 3, 2), noise(4, seed=1)
FLOAT = ("Cast", ..., {"to": TensorProto.FLOAT})
SEQUENCE = [("Reshape", ..., whole(0, 7, 24)), ("Transpose", ..., {"perm": [1, 0, 2]})]
POSITIVE = [("Abs", ...), ("Add", ..., F(1))]
SMALL = [("Mul", ..., F(0.1))]


def branch(operator):
    result = helper.make_tensor_value_info(operator, TensorProto.FLOAT, None)
    return helper.make_graph(
        [helper.make_node(operator, ["x"], [operator])], operator, [], [result]
    )


def recurrent(operator, gates, ways, **settings):
    weights = (noise(ways, 3 * gates, 24) / 3, noise(ways, 3 * gates, 3), noise(ways, 6 * gates))
    settings |= {"hidden_size": 3, "direction": "bidirectional" if ways == 2 else "forward"}
    return [
        *SEQUENCE,
        (operator, ..., *weights, settings),
        ("Transpose", ..., {"perm": [2, 0, 1, 3]}),
    ]


UNARY = (
    "Abs Asinh Atan Ceil Celu Cos Cosh Dropout Elu Erf Exp Floor GlobalAveragePool GlobalMaxPool "
    "HardSigmoid HardSwish Identity LeakyRelu LogSoftmax LpNormalization Mish Neg Relu Round Selu "
    "Sigmoid Sign Sin Sinh Softmax Softplus Softsign Tanh ThresholdedRelu Flatten"
)
BINARY = "Add Sub Mul Div Sum Mean Max Min PRelu"
COMPARISONS = "Greater Less Equal GreaterOrEqual LessOrEqual"
REDUCTIONS = "Mean Sum Max Min LogSumExp L1 L2 SumSquare LogSum"
POOL = {"kernel_shape": [3, 2], "strides": [2, 2]}
CEIL = {"ceil_mode": 1}
WINDOWS = [
    {},
    {"pads": [1, 1, 1, 1]},
    {"pads": [0, 1, 2, 0]},
    {"auto_pad": "SAME_UPPER"},
    {"auto_pad": "SAME_LOWER"},
    {"auto_pad": "VALID"},
]
GRID = "coordinate_transformation_mode"
RESIZINGS = [
    *({GRID: grid} for grid in ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")),
    *({"nearest_mode": way} for way in ("round_prefer_ceil", "floor", "ceil")),
    *({"mode": "linear", GRID: grid} for grid in ("half_pixel", "align_corners", "asymmetric")),
    {"mode": "linear", "antialias": 1},
    {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1},
]
# Steps, after the opset if it matters.
CASES = [
    *([(name, ...)] for name in UNARY.split()),
    *([*POSITIVE, (name, ...)] for name in ("Log", "Sqrt", "Reciprocal", "Acosh")),
    *([*SMALL, (name, ...)] for name in ("Acos", "Asin", "Atanh", "Tan")),
    *([(name, ..., noise(4, 1, 1))] for name in BINARY.split()),
    *([("Sin", ...), (name, "x", ...)] for name in BINARY.split()),
    *([("Round", ...), (name, ..., F(0)), FLOAT] for name in COMPARISONS.split()),
    *([("Less", ..., F(0)), (name, ..., noise(6) > 0), FLOAT] for name in ("And", "Or", "Xor")),
    *([*POSITIVE, (f"Reduce{name}", ..., whole(1, -1))] for name in REDUCTIONS.split()),
    *([("Conv", ..., KERNELS, noise(5), POOL | window)] for window in WINDOWS),
    *([(name, ..., POOL | window)] for name in ("MaxPool", "AveragePool") for window in WINDOWS),
    *([("AveragePool", ..., POOL | window | {"count_include_pad": 1})] for window in WINDOWS[1:3]),
    *([(name, ..., POOL | CEIL | {"kernel_shape": [2, 3]})] for name in ("MaxPool", "AveragePool")),
    *(
        [("Pad", ..., whole(0, 0, 1, 2, 0, 0, 3, 0), {"mode": m})]
        for m in ("constant", "reflect", "edge")
    ),
    *([("Resize", ..., "", F([1, 1, 2, 2]), {"mode": m})] for m in ("nearest", "linear", "cubic")),
    *([("Resize", ..., "", "", whole(1, 4, 10, 3), settings)] for settings in RESIZINGS),
    [("Resize", ..., "", F([1, 1, 0.6, 1.4]), {"mode": "linear"})],
    [("Resize", ..., "", F([1, 2, 2, 1]), {"mode": "linear"})],
    [("MaxPool", ..., {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [0, 0, 1, 1]} | CEIL)],
    [("ReduceL1", ..., {"noop_with_empty_axes": 1})],
    *([("DepthToSpace", ..., {"blocksize": 2, "mode": m})] for m in ("DCR", "CRD")),
    [("Tile", ..., whole(1, 3, 1, 2)), ("DepthToSpace", ..., {"blocksize": 2})],
    [("Tile", ..., whole(1, 1, 2, 1)), ("SpaceToDepth", ..., {"blocksize": 2})],
    [("Pad", ..., whole(0, 1, 2, 0, 0, 1, 2, 0), {"mode": "reflect"})],
    [("Pad", ..., whole(1, 2), F(3), whole(-1))],
    [("Conv", ..., noise(6, 2, 2, 2), {"group": 2, "dilations": [2, 1]})],
    [("Conv", ..., KERNELS), ("Add", ..., noise(5, 1, 1)), ("Relu", ...)],
    [("Conv", ..., KERNELS), ("Add", ..., noise(5)), ("Relu", ...), ("Add", ..., "v1")],
    [("Reshape", ..., whole(0, 4, -1)), ("Conv", ..., noise(3, 4, 2), {"auto_pad": "SAME_UPPER"})],
    [("ConvTranspose", ..., noise(4, 3, 3, 3), {"strides": [2, 2], "pads": [1, 0, 1, 1]})],
    [("MatMul", ..., noise(6, 3)), ("Add", noise(3), ...)],
    [("Transpose", ..., {"perm": [0, 1, 3, 2]}), ("MatMul", "x", ...)],
    [
        ("Flatten", ...),
        ("Gemm", ..., noise(3, 168), noise(3), {"transB": 1, "alpha": 2.0, "beta": 0.5}),
    ],
    [("Flatten", ...), ("Transpose", ...), ("Gemm", ..., noise(168, 3), {"transA": 1})],
    [("BatchNormalization", ..., SCALES, noise(4), noise(4, seed=2), SCALES**2)],
    [("InstanceNormalization", ..., SCALES, noise(4))],
    [("LayerNormalization", ..., noise(7, 6), noise(7, 6, seed=1), {"axis": -2})],
    [("LRN", ..., {"size": 3, "alpha": 0.5})],
    [("Clip", ..., F(0), F(6))],
    [("Clip", ..., "", F(0.5))],
    [("Max", ..., F(0))],
    [("Pow", ..., F(3))],
    [*POSITIVE, ("Pow", ..., "x")],
    [("PRelu", ..., noise(6))],
    [("IsNaN", ...), ("Not", ...), ("CastLike", ..., "x")],
    [("CastLike", np.float64(2), "x"), ("Mul", "x", ...)],
    [("Less", ..., F(0)), ("Where", ..., F(2), "x")],
    [("ArgMax", ..., {"axis": 1}), FLOAT],
    [("Einsum", ..., noise(6, 2), {"equation": "bchw,wk->bkc"})],
    [("QuantizeLinear", ..., F(0.01), np.int8(3)), ("DequantizeLinear", ..., F(0.01), np.int8(3))],
    [("DequantizeLinear", np.int8([1, 2, 3, 4, 5, 6]), F(0.5)), ("Mul", "x", ...)],
    [("Unsqueeze", ..., whole(-1, 1)), ("Squeeze", ..., whole(1))],
    [("Concat", ..., "x", {"axis": -1})],
    [("Split", ..., whole(3, 4), {"axis": 2, "more": ["rest"]}), ("Neg", "rest")],
    [("Split", ..., {"axis": 2, "num_outputs": 2, "more": ["rest"]})],
    [("Slice", ..., whole(1, -2), whole(99, -99), whole(1, 3), whole(2, -2))],
    [("Gather", ..., np.int64(-1), {"axis": 2})],
    [("Gather", ..., whole(2, -1, 0), {"axis": 1})],
    [("ReduceMax", ..., whole(1)), ("Expand", ..., whole(1, 3, 1, 1))],
    [
        ("Shape", ...),
        ("Slice", ..., whole(0), whole(2)),
        ("Concat", ..., whole(-1), {"axis": 0}),
        ("Reshape", "x", ...),
    ],
    [("If", np.array(False), {"then_branch": branch("Sin"), "else_branch": branch("Cos")})],
    recurrent("LSTM", 4, 1),
    recurrent("LSTM", 4, 2),
    recurrent("GRU", 3, 2, linear_before_reset=1),
    [9, ("Softmax", ..., {"axis": 2})],
    [9, ("Clip", ..., {"min": -0.5})],
    [9, ("Slice", ..., {"starts": [1], "ends": [3], "axes": [2]})],
    [9, ("Pad", ..., {"pads": [0, 0, 1, 0, 0, 0, 0, 2], "value": 2.0})],
    [9, ("ReduceMean", ..., {"axes": [2], "keepdims": 0}), ("Unsqueeze", ..., {"axes": [2]})],
    [9, ("Upsample", ..., F([1, 1, 2, 3]))],
    [10, ("Resize", ..., F([1, 1, 0.6, 1.5]))],
    [20, ("Gelu", ..., {"approximate": "tanh"})],
    [21, ("GroupNormalization", ..., SCALES, noise(4), {"num_groups": 2})],
    [23, ("RMSNormalization", ..., noise(6))],
    [23, ("Attention", "x", "x", "x")],
]


def split(case):
    return (case[0], case[1:]) if isinstance(case[0], int) else (18, case)


def compare(model, batch):
    """Holds the converted graph, on five samples at once, to ONNX Runtime on each."""
    x = noise(5, *SHAPE, seed=3)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    expected = [
        session.run(None, {"x": np.stack([row] * batch)})[0].reshape(batch, -1)[0] for row in x
    ]
    converted, _ = convert(model, model.graph.output[0].name, torch.tensor(noise(3, *SHAPE)), batch)
    np.testing.assert_allclose(converted(torch.tensor(x)), expected, rtol=1e-4, atol=1e-5)
    return converted


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(s[0] for s in split(case)[1]))
def test_an_operator_gives_what_onnx_runtime_does(case):
    opset, steps = split(case)
    model = build([1, *SHAPE], *steps, opset=opset)
    compare(model, 1)
    for node in model.graph.node:  # Many exporters write the defaults out.
        given = {entry.name for entry in node.attribute}
        for name, entry in defs.get_schema(node.op_type, opset).attributes.items():
            if name not in given and entry.default_value.name:
                node.attribute.append(entry.default_value)
    compare(model, 1)


LSTM = recurrent("LSTM", 4, 1)[-2]


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ([("Relu", ..., {"ceiling": 6.0})], "Relu operator has ceiling=6.0"),
        (
            [("Resize", ..., F([0, 1] * 4), F([1, 1, 2, 2]), {GRID: "tf_crop_and_resize"})],
            "tf_crop",
        ),
        ([("ArgMax", ..., {"select_last_index": 1})], "select_last_index=1"),
        ([("LRN", ..., {"size": 2})], "even size"),
        ([("Cast", ..., {"to": TensorProto.BFLOAT16})], "to=16"),
        ([("QuantizeLinear", ..., F(0.1)), ("Div", ..., np.uint8(2))], "8-bit arithmetic"),
        ([("MaxPool", ..., POOL | {"dilations": [2, 1], "auto_pad": "SAME_UPPER"})], "padding"),
        (recurrent("LSTM", 4, 1, clip=0.5), "clip=0.5"),
        (recurrent("LSTM", 4, 1, input_forget=1), "input_forget=1"),
        (recurrent("LSTM", 4, 1, activations=["Sigmoid", "Relu", "Tanh"]), "Relu"),
        ([*SEQUENCE, (*LSTM[:-1], np.int32([3]), LSTM[-1])], "cut short"),
        ([("Sum", ..., "", "x")], "optional inputs"),
    ],
)
def test_what_a_translation_does_not_model_is_refused_by_name(steps, cause):
    model = build([1, *SHAPE], *steps)
    with pytest.raises(Unsupported, match=cause):
        convert(model, model.graph.output[0].name, torch.tensor(noise(3, *SHAPE)), 1)


def test_a_later_version_of_an_operator_is_refused(monkeypatch):
    monkeypatch.setattr(tracing, "_NEWEST_OPSET", 13)
    compare(build([1, *SHAPE], ("Tanh", ...)), 1)
    with pytest.raises(Unsupported, match="Relu operator has version 14"):
        compare(build([1, *SHAPE], ("Relu", ...)), 1)


def test_every_operator_is_tested():
    assert set(OPERATORS) <= {step[0] for case in CASES for step in split(case)[1]}


@pytest.mark.parametrize("batch", [1, 2, 4])
def test_a_transformer_with_a_fixed_batch_takes_any(batch):
    steps = [
        ("Reshape", ..., whole(batch, 28, 6)),
        ("Concat", noise(1, 1, 6).repeat(batch, 0), ..., {"axis": 1}),
        ("Transpose", ..., {"perm": [1, 0, 2]}),
        ("Reshape", ..., whole(29, batch * 2, 3)),
        ("Softmax", ...),
        ("Reshape", ..., whole(29 * batch, 6)),
        ("Gemm", ..., noise(6, 6)),
        ("Reshape", ..., whole(29, batch, 6)),
        ("Transpose", ..., {"perm": [1, 0, 2]}),
    ]
    compare(build([batch, *SHAPE], *steps), batch)


@pytest.mark.parametrize(("half", "whole_activation"), [(0.5, True), (0.499, False)])
def test_a_gelu_that_is_spelt_out_becomes_one_step(half, whole_activation):
    steps = [("Div", ..., F(2**0.5)), ("Erf", ...), ("Add", ..., F(1)), ("Mul", "x", ...)]
    converted = compare(build([1, *SHAPE], *steps, ("Mul", ..., F(half))), 1)
    assert (len(converted.layers) == 1) == whole_activation


@pytest.mark.parametrize("axis", [-1, 1])
def test_a_layer_norm_that_is_spelt_out_becomes_one_step(axis):
    mean = ("ReduceMean", ..., whole(axis))
    variance = [mean, ("Sub", "x", ...), ("Pow", ..., F(2)), mean, ("Add", ..., F(0.01))]
    converted = compare(build([1, *SHAPE], *variance, ("Sqrt", ...), ("Div", "v1", ...)), 1)
    assert (len(converted.layers) == 1) == (axis == -1)
