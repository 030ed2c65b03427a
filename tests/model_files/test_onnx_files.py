"""ONNX files, from opening to a verdict."""

import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper
from onnx_graphs import build, noise, whole, write

import feint
from feint import attacks
from feint.files.models import open_model
from feint.files.models.onnx import tracing

WEIGHTS = noise(12, 3)
X = np.random.default_rng(0).uniform(0.3, 0.7, (24, 12)).astype(np.float32)
Y = (X @ WEIGHTS).argmax(1)
EPS = 0.04
LINEAR = ("MatMul", ..., WEIGHTS)
ML = {"domain": "ai.onnx.ml"}


def truly_robust(eps=EPS):
    """The linear model's closed form."""
    gaps = WEIGHTS.T[Y][:, :, None] - WEIGHTS
    margins = np.einsum("nd,ndc->nc", X, gaps) - eps * np.abs(gaps).sum(1)
    robust = (margins >= 0).all(1)
    assert 0 < robust.mean() < 1
    return robust


def survivors(model, x=X, y=Y, eps=EPS):
    report = feint.evaluate(model, x, y, feint.Linf(eps), effort="quick")
    return report.result.status == "survived", report


@pytest.mark.parametrize(
    ("shape", "steps"),
    [
        (["n", 12], [LINEAR]),
        ([1, 12], [("Reshape", ..., whole(1, 12)), LINEAR]),
        ([5, 12], [("Reshape", ..., whole(5, 12)), LINEAR]),
        (["n", 12], [("Reshape", ..., whole(1, 12)), LINEAR]),
        (["n", "features"], [LINEAR]),
        (None, [LINEAR]),
        ([12], [LINEAR]),
        (["n", 12], [LINEAR, ("Transpose", ...)]),
        (["n", 12], [("MatMul", ..., 1e4 * WEIGHTS), ("Softmax", ...), ("Identity", ...)]),
    ],
    ids=[
        *("free", "one", "five", "falsely free", "free axes", "no shape", "no batch"),
        *("a column per sample", "saturated"),
    ],
)
def test_a_linear_graph_gets_its_closed_form_from_gradients(tmp_path, shape, steps):
    survived, report = survivors(feint.load_model(write(tmp_path, shape, *steps)))
    assert (survived == truly_robust()).all() and report.result.cost.gradients
    assert not any("black" in finding for finding in report.findings)


def test_onnx_runtime_is_the_judge(tmp_path):
    path = write(tmp_path, [1, 12], LINEAR, ("Softmax", ...))
    model = feint.load_model(path)
    (converted,) = model.converted.values()
    converted.layers[0].weight.mul_(1.01)
    result = feint.attack(model, X, Y, feint.Linf(EPS))
    session = onnxruntime.InferenceSession(path)
    scores = [session.run(None, {"x": row[None]})[0][0] for row in result.adversarial]
    assert result.success.any() and np.array_equal(result.scores, scores)


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: feint.normalized(m, 0, 1)])
def test_an_unknown_operator_makes_a_black_box(tmp_path, wrap):
    steps = [
        ("CumSum", ..., np.int64(1)),
        ("MatMul", ..., -np.diff(WEIGHTS, axis=0, append=np.float32(0))),
    ]
    opened = open_model(write(tmp_path, [1, 12], *steps))
    survived, report = survivors(wrap(opened.model))
    assert (survived == truly_robust()).all() and report.result.cost.gradients == 0
    assert "CumSum" in opened.findings[0] and opened.findings[0] in report.findings
    with pytest.raises(feint.InputError, match=r"needs gradients.*CumSum"):
        feint.attack(opened.model, X, Y, feint.Linf(EPS), attacks.PGD())


def test_a_wrong_translation_is_noticed_behind_a_saturated_softmax(tmp_path, monkeypatch):
    monkeypatch.setitem(tracing.OPERATORS, "Identity", lambda _: lambda x: 1.1 * x)
    steps = [("Identity", ...), ("MatMul", ..., 1e4 * WEIGHTS), ("Softmax", ...)]
    opened = open_model(write(tmp_path, [1, 12], *steps))
    assert "does not reproduce" in opened.findings[0] and not opened.model.has_gradients


def test_a_graph_that_pools_over_its_batch_of_one_keeps_its_gradients(tmp_path):
    opened = open_model(write(tmp_path, [1, 12], ("ReduceMean", ..., whole(0)), LINEAR))
    assert opened.findings[0].code == "onnx_fixed_batch" and "1 at a time" in opened.findings[0]
    assert (survivors(opened.model)[0] == truly_robust()).all()


def test_a_graph_as_keras_exports_it(tmp_path):
    kernels, head = noise(4, 3, 3, 3), noise(64, 3)
    path = write(
        tmp_path,
        ["unk__1", 8, 8, 3],
        ("Transpose", ..., {"perm": [0, 3, 1, 2]}),
        ("Conv", ..., kernels, {"strides": [2, 2], "pads": [0, 0, 1, 1]}),
        ("Relu", ...),
        ("Transpose", ..., {"perm": [0, 2, 3, 1]}),
        ("Shape", ...),
        ("Gather", ..., whole(0)),
        ("Concat", ..., whole(64), {"axis": 0}),
        ("Reshape", "v3", ...),
        ("MatMul", ..., head),
        ("Softmax", ...),
    )
    opened = open_model(path, mean=[0.4, 0.5, 0.6], std=0.5)
    assert (opened.shape, opened.channel_axis, opened.findings) == ((8, 8, 3), -1, [])

    def network(x):
        x = ((x - torch.tensor([0.4, 0.5, 0.6])) / 0.5).permute(0, 3, 1, 2)
        x = torch.conv2d(torch.nn.functional.pad(x, (0, 1, 0, 1)), torch.tensor(kernels), stride=2)
        return x.relu().permute(0, 2, 3, 1).flatten(1) @ torch.tensor(head)

    x, threat = torch.rand(6, 8, 8, 3, generator=torch.Generator().manual_seed(0)), feint.Linf(0.01)
    ours, theirs = (
        feint.attack(m, x, None, threat, attacks.FGSM()) for m in (opened.model, network)
    )
    assert torch.equal(ours.attempt, theirs.attempt) and not torch.equal(ours.attempt, x)
    assert torch.equal(opened.model(x), opened.model(x.permute(0, 3, 1, 2)))


def test_the_erfc_in_a_keras_gelu_is_understood(tmp_path):
    model = feint.load_model(write(tmp_path, [1, 12], ("Erfc", ...), LINEAR))
    x = torch.tensor(X)
    torch.testing.assert_close(model(x), x.erfc() @ torch.tensor(WEIGHTS))
    assert model.has_gradients


def test_keras_itself(tmp_path):
    tensorflow, keras, _ = map(pytest.importorskip, ("tensorflow", "keras", "tf2onnx"))
    layers = keras.layers
    keras.utils.set_random_seed(0)
    stem = [keras.Input((8, 8, 3)), layers.Conv2D(4, 3, 2, "same", activation="relu")]
    network = keras.Sequential([*stem, layers.Flatten(), layers.Dense(3, "softmax")])
    x = tensorflow.constant(noise(4, 8, 8, 3))
    with tensorflow.GradientTape() as tape:
        tape.watch(x)
        total = tensorflow.reduce_sum(network(x)[:, 0])
    network.export(str(tmp_path / "model.onnx"), format="onnx")
    leaf = torch.tensor(x.numpy(), requires_grad=True)
    feint.load_model(tmp_path / "model.onnx")(leaf)[:, 0].sum().backward()
    np.testing.assert_allclose(leaf.grad, tape.gradient(total, x), atol=1e-5)


@pytest.mark.parametrize("kind", [TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.UINT8])
def test_inputs_of_other_types(tmp_path, kind):
    cast = ("Cast", ..., {"to": TensorProto.FLOAT})
    model = feint.load_model(write(tmp_path, [1, 12], cast, LINEAR, kind=kind))
    x = (255 * X).round().astype(np.uint8)
    result = feint.attack(model, x, None, feint.Linf(10 / 255))
    broken = result.status == "broken"
    assert broken.any() and result.cost.gradients
    assert ((result.adversarial @ WEIGHTS).argmax(1) != result.label)[broken].all()


def test_scores_are_found_among_outputs_and_behind_a_label(tmp_path):
    both = [value("v0", "FLOAT", 1, 12), value("v2", "FLOAT", 1, 3)]
    path = write(tmp_path, [1, 12], ("Relu", ...), LINEAR, ("Softmax", ...), outputs=both)
    survived, report = survivors(feint.load_model(path))
    assert (survived == truly_robust()).all() and "'v2'" in report.findings[0]

    label = [value("v1", "INT64", 1, 1)]
    path = write(tmp_path, [1, 12], LINEAR, ("ArgMax", ..., {"axis": 1}), outputs=label)
    assert feint.load_model(path)(torch.tensor(X)).shape == (24, 3)


def value(name, kind, *shape):
    return helper.make_tensor_value_info(name, getattr(TensorProto, kind), shape)


TOP = ("ArgMax", "v0", {"axis": 1, "keepdims": 0})
SIGMOID = [("Gather", "v0", whole(0), {"axis": 1}), ("Sub", ..., np.median(X @ WEIGHTS[:, 0]))]
SIGMOID += [("Sigmoid", ...)]


@pytest.mark.parametrize(
    ("steps", "scores", "kind", "has_gradients"),
    [
        ([("Softmax", ...), TOP], "v1", "INT64", True),
        ([("Neg", ...), ("Softmax", ...), TOP], "v2", "INT64", True),
        ([("Sub", np.float32(0), ...), ("ArgMin", ..., {"axis": 1})], "v1", "INT64", True),
        ([("TopK", ..., whole(1), {"more": ["i"]}), ("Identity", "i")], "v1", "INT64", True),
        ([TOP, ("Gather", whole(0, 1, 2), ...)], "v0", "INT64", True),
        ([TOP, ("Gather", whole(7, 0, 3), ...)], "v0", "INT64", False),
        ([TOP, ("Gather", whole(1, 0, 1), ...)], "v0", "INT64", False),
        ([TOP, ("Gather", np.array(["c", "a", "b"]), ...)], "v0", "STRING", False),
        ([TOP, ("Add", ..., whole(1))], "v0", "INT64", False),
        ([*SIGMOID, ("Greater", ..., np.float32(0.5))], "v3", "BOOL", True),
        ([*SIGMOID, ("Greater", ..., np.float32(0.45))], "v3", "BOOL", False),
        ([*SIGMOID, ("Less", ..., np.float32(0.5))], "v3", "BOOL", False),
    ],
)
def test_a_graphs_own_label_is_its_prediction(tmp_path, steps, scores, kind, has_gradients):
    outputs = [value(scores, "FLOAT", "n", "c"), value(f"v{len(steps)}", kind, "n")]
    path = write(tmp_path, ["n", 12], LINEAR, *steps, outputs=outputs)
    session = onnxruntime.InferenceSession(path)

    def predict(x):
        return session.run(None, {"x": x})[1].ravel()

    model = feint.load_model(path)
    result = feint.evaluate(model, X[:8], None, feint.Linf(0.3), effort="quick").result
    assert result.label.tolist() == predict(X[:8]).tolist()
    assert (predict(result.adversarial) != predict(X[:8])).all()
    assert bool(result.cost.gradients) == has_gradients


def test_a_softmax_over_parts_of_a_row_is_not_converted(tmp_path):
    steps = [("Reshape", ..., whole(-1, 2, 6)), ("Softmax", ...), ("Flatten", ...)]
    with pytest.raises(feint.InputError, match="one row of scores"):
        feint.load_model(write(tmp_path, [1, 12], *steps))
    opened = open_model(write(tmp_path, [1, 12], LINEAR, ("Softmax", ..., {"axis": 0})))
    assert "whole rows" in opened.findings[0] and not opened.model.has_gradients


def test_a_column_without_a_batch_axis_is_one_sample(tmp_path):
    outputs = [value("v0", "FLOAT", 3, 1)]
    path = write(tmp_path, [12, 1], ("MatMul", WEIGHTS.T, ...), outputs=outputs)
    assert (survivors(feint.load_model(path))[0] == truly_robust()).all()


def classical(tmp_path, zipped, labelled):
    names = {"classlabels_strings": ["c", "a", "b"]}
    settings = {"coefficients": WEIGHTS.T.flatten().tolist(), "intercepts": [0.0] * 3}
    steps = [
        (
            "LinearClassifier",
            ...,
            ML | names | settings | {"more": ["p"], "post_transform": "SOFTMAX"},
        )
    ]
    scores = helper.make_tensor_value_info("p", TensorProto.FLOAT, ["n", 3])
    if zipped:
        steps.append(("ZipMap", "p", ML | names))
        share = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
        row = helper.make_map_type_proto(TensorProto.STRING, share)
        scores = helper.make_value_info("v1", helper.make_sequence_type_proto(row))
    label = helper.make_tensor_value_info("v0", TensorProto.STRING, ["n"])
    return write(tmp_path, ["n", 12], *steps, outputs=[label, scores] if labelled else [scores])


@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize("zipped", [False, True])
def test_a_classical_graph_keeps_its_own_labels(tmp_path, zipped, labelled):
    opened = open_model(classical(tmp_path, zipped, labelled))
    assert opened.flat and opened.class_names == ["c", "a", "b"] and opened.shape == (12,)
    model = pickle.loads(pickle.dumps(opened.model))
    survived, report = survivors(model, y=np.array(["c", "a", "b"])[Y])
    assert report.clean_accuracy == 1 and (survived == truly_robust()).all()
    assert "black box" in report.findings[0]


def test_a_second_opening_and_a_pickle_give_the_same_result(tmp_path):
    path = write(tmp_path, [1, 12], ("MatMul", ..., noise(12, 12)), ("Relu", ...), LINEAR)
    state = torch.get_rng_state()
    with torch.inference_mode():
        models = [feint.load_model(path), feint.load_model(str(path))]
    assert torch.equal(state, torch.get_rng_state())
    models.append(pickle.loads(pickle.dumps(models[0])))
    first, *rest = (
        feint.attack(m, X, None, feint.Linf(EPS), attacks.PGD()) for m in [*models, models[0]]
    )
    assert first.cost.gradients and all(np.array_equal(first.attempt, r.attempt) for r in rest)


def test_the_state_tells_graphs_apart_and_does_not_change_with_use(tmp_path):
    def state(model):
        return {key: value.tolist() for key, value in model.state_dict().items()}

    models = [
        feint.normalized(feint.load_model(write(tmp_path, ["n", "d"], ("MatMul", ..., w))), 0, 1)
        for w in (WEIGHTS, -WEIGHTS)
    ]
    before = state(models[0])
    models[0](torch.tensor(X))
    assert before == state(models[0]) != state(models[1])


def test_a_quantised_graph_is_attacked_with_gradients(tmp_path):
    def rounded(scale, zero):
        return [
            (f"{way}Linear", ..., np.float32(scale), zero) for way in ("Quantize", "Dequantize")
        ]

    step = np.abs(WEIGHTS).max() / 127
    weights = ("DequantizeLinear", (WEIGHTS / step).round().astype(np.int8), step, np.int8(0))
    steps = [*rounded(1 / 255, np.uint8(0)), weights, ("MatMul", "v1", ...)]
    model = feint.load_model(write(tmp_path, ["n", 12], *steps, *rounded(0.05, np.uint8(128))))
    survived, report = survivors(model, y=None, eps=0.25)
    assert report.result.cost.gradients and not survived.any()
    x = torch.tensor(X[:1], requires_grad=True)
    model(x)[0, 0].backward()
    np.testing.assert_allclose(x.grad[0], WEIGHTS[:, 0], atol=step)


@pytest.fixture
def apart(tmp_path):
    """A model in its own folder, with its weights in a second file."""
    (tmp_path / "inner").mkdir()
    path, options = tmp_path / "inner" / "m.onnx", {"location": "m.data", "size_threshold": 0}
    onnx.save(build([1, 12], LINEAR), path, save_as_external_data=True, **options)
    return path


def test_external_weights_load_from_the_models_folder(apart):
    np.testing.assert_allclose(feint.load_model(apart)(torch.tensor(X)), X @ WEIGHTS, atol=1e-5)
    apart.with_suffix(".data").write_bytes(b"short")
    with pytest.raises(feint.InputError, match="shorter"):
        feint.load_model(apart)
    apart.with_suffix(".data").unlink()
    with pytest.raises(feint.InputError, match="beside it"):
        feint.load_model(apart)


@pytest.mark.parametrize("route", ["parent", "absolute", "link", "attribute"])
def test_external_weights_never_load_from_elsewhere(apart, tmp_path, route):
    outside = apart.with_suffix(".data").rename(tmp_path / "m.data")
    model = onnx.load(apart, load_external_data=False)
    (weights,) = model.graph.initializer
    if route == "link":
        apart.with_suffix(".data").symlink_to(outside)
    else:
        weights.external_data[0].value = str(outside) if route == "absolute" else "../m.data"
    if route == "attribute":
        model.graph.node.insert(0, helper.make_node("Constant", [], ["w0"], value=weights))
        del model.graph.initializer[:]
    apart.write_bytes(model.SerializeToString())
    with pytest.raises(feint.InputError, match="outside its own folder"):
        feint.load_model(apart)


def test_graphs_and_samples_that_do_not_fit_are_refused(tmp_path):
    with pytest.raises(feint.InputError, match=r"shaped \(12,\), and these are shaped \(11,\)"):
        survivors(feint.load_model(write(tmp_path, [1, 12], LINEAR)), x=X[:, :11])
    with pytest.raises(feint.InputError, match="one row of scores"):
        feint.load_model(write(tmp_path, [1, 3, 4, 4], ("Relu", ...)))
    model = build([1, 12], ("Add", ..., "mask"))
    model.graph.input.append(helper.make_tensor_value_info("mask", TensorProto.FLOAT, [1, 12]))
    onnx.save(model, tmp_path / "two.onnx")
    with pytest.raises(feint.InputError, match=r"2 inputs.*mask"):
        feint.load_model(tmp_path / "two.onnx")
    (tmp_path / "cut.onnx").write_bytes(build([1, 12], LINEAR).SerializeToString()[:100])
    with pytest.raises(feint.InputError, match=r"cut\.onnx cannot be loaded as an ONNX model"):
        feint.load_model(tmp_path / "cut.onnx")


def test_a_graphs_own_functions_have_gradients(tmp_path):
    model = build(["n", 12], ("Dense", ..., WEIGHTS, {"domain": "own"}))
    body = [helper.make_node("MatMul", ["a", "b"], ["c"])]
    opsets = model.opset_import
    model.functions.append(helper.make_function("own", "Dense", ["a", "b"], ["c"], body, opsets))
    opsets.append(helper.make_opsetid("own", 1))
    onnx.save(model, tmp_path / "model.onnx")
    x = torch.tensor(X, requires_grad=True)
    feint.load_model(tmp_path / "model.onnx")(x)[:, 0].sum().backward()
    assert np.allclose(x.grad, WEIGHTS[:, 0])


def test_a_graph_with_free_axes_keeps_few_copies_and_can_remake_each(tmp_path):
    model = feint.load_model(write(tmp_path, ["n", "width"], ("Relu", ...)))
    for width in (*range(2, 9), 2):
        assert model(torch.ones(3, width, requires_grad=True)).requires_grad
    assert len(model.converted) <= 4
