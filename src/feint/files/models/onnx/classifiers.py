"""An ONNX graph as a network, or as an estimator. ONNX Runtime gives every verdict."""

import hashlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import GraphProto, ModelProto, TensorProto
from torch import Tensor, nn

from feint.core.eval_mode import seeded
from feint.core.findings import Finding
from feint.errors import InputError
from feint.files.models.batches import EIGHT_BIT, InChunks, Rebuilt, agree, fit, in_levels, probes
from feint.files.models.onnx.loading import load_graph
from feint.files.models.onnx.nodes import Unsupported
from feint.files.models.onnx.prediction import GraphOutputs, Prediction
from feint.files.models.onnx.runtime import Runtime
from feint.files.models.onnx.tracing import convert
from feint.files.models.readers import described, reading
from feint.files.spec import ModelSpec
from feint.models.external import External, ExternalModule

_SQUASHES: dict[str, Callable[[Tensor], Tensor]] = {
    "Softmax": partial(torch.softmax, dim=1),
    "LogSoftmax": partial(torch.log_softmax, dim=1),
    "Sigmoid": torch.sigmoid,
    "Tanh": torch.tanh,
}
_STAIRS = {"QuantizeLinear", "Round", "Floor", "Ceil"}
_MOST_SHAPES = 4

_BLACK_BOX = Finding(
    "onnx_black_box",
    "The ONNX graph cannot be differentiated, because {reason}. It is attacked as a black box.",
)
_SLOW = Finding(
    "onnx_fixed_batch",
    "The ONNX graph's gradients can be taken only {size} at a time, which is slow.",
)


def open_graph(path: Path) -> ModelSpec:
    with reading(path, "an ONNX model"):
        model = load_graph(path)
        outputs = GraphOutputs(model.graph)
        prediction = outputs.prediction()
        if prediction.classes is not None:
            return described(OnnxClassifier(model, prediction))
        assert prediction.scores is not None
        names, last = [prediction.scores], outputs.last_step(prediction.scores)
        squash = last.op_type if last.op_type in _SQUASHES else None
        if squash:
            names.append(last.input[0])
        return described(OnnxNetwork(Runtime(model, names), squash, prediction.notes))


class OnnxNetwork(Rebuilt, ExternalModule):
    """Runs in ONNX Runtime, unless its input requires a gradient.

    Then a checked PyTorch copy answers. That stops short of a final softmax, which would hide its
    errors. It holds for one shape of sample, so a graph with free axes gets it at its first call.
    """

    like: Tensor
    libraries = ("onnxruntime",)
    has_stand_in = True
    _standing_in = False

    def __init__(self, runtime: Runtime, squash: str | None, remarks: tuple[Finding, ...]) -> None:
        super().__init__()
        self.recipe = (runtime, squash, remarks)
        self.runtime, self._squash, self.sample_shape = runtime, squash, runtime.shape
        self._eight_bit = runtime.dtype == np.uint8
        self.notes = self._remarks = (*remarks, EIGHT_BIT) if self._eight_bit else remarks
        self.rounding = float(np.finfo(runtime.dtype).eps) if runtime.dtype.kind == "f" else 0.0
        self.converted = nn.ModuleDict()
        # For each shape that has been tried: the notes on its copy, and its widest activation.
        self._tried: dict[str, tuple[tuple[Finding, ...], int]] = {}
        with torch.inference_mode(False):
            dtype = torch.float64 if runtime.dtype.itemsize == 8 else torch.float32
            self.register_buffer("like", torch.empty(0, dtype=dtype))
        if runtime.shape is not None and None not in runtime.shape:
            self._converted_for(tuple(size or 1 for size in runtime.shape))
        self.register_state_dict_post_hook(_identify)

    def use_stand_in(self) -> None:
        self._standing_in = True

    def forward(self, x: Tensor) -> Tensor:
        x = fit(x, self.sample_shape)
        converted = self._converted_for(tuple(x.shape[1:]))
        if converted is not None and (self._standing_in or x.requires_grad):
            if self._eight_bit and x.is_floating_point():
                x = 255 * x
            logits = converted(x.to(self.like.dtype))
            return _SQUASHES[self._squash](logits) if self._squash else logits
        x = in_levels(x) if self._eight_bit else x
        scores, *before = (values.to(x.device) for values in self._ask(x))
        if self._squash is None:
            return scores
        # Feint picks up logits where it sees them squashed. The values stay ONNX Runtime's.
        squashed = _SQUASHES[self._squash](before[0])
        squashed.data.copy_(scores)
        return squashed

    def _ask(self, x: Tensor) -> list[Tensor]:
        outputs = self.runtime(x)
        if outputs[0].dtype.kind not in "fiub":
            raise InputError("The graph gives text. Export it with its scores as an output.")
        return [torch.from_numpy(v.astype("f4") if v.dtype == "f2" else v) for v in outputs]

    def _converted_for(self, shape: tuple[int, ...]) -> nn.Module | None:
        key = str(shape)
        if key not in self._tried:
            if len(self._tried) >= _MOST_SHAPES:
                self._tried.clear()
                self.converted.clear()
            try:
                with torch._C.DisableTorchFunction(), torch.inference_mode(False), torch.no_grad():
                    copy, widest = self._checked_copy(shape)
                    self.converted[key] = copy.to(self.like).eval()
                slow = (_SLOW.format(size=copy.size),) if isinstance(copy, InChunks) else ()
                self._tried[key] = slow, widest
            except Unsupported as reason:
                self._tried[key] = (_BLACK_BOX.format(reason=reason),), 0
        notes, self.widest = self._tried[key]
        self.notes, self.has_gradients = self._remarks + notes, key in self.converted
        return self.converted[key] if self.has_gradients else None

    def _checked_copy(self, shape: tuple[int, ...]) -> tuple[nn.Module, int]:
        """A copy that agrees with ONNX Runtime, and the values in its widest activation."""
        x = probes(shape).to(torch.promote_types(self.like.dtype, torch.float32))
        if self._eight_bit:
            x = (x * 255).abs().remainder(255).round()
        elif self.runtime.dtype.kind != "f":
            raise Unsupported("it takes whole numbers")
        values = self._ask(x)
        expected, size = values[-1], self.runtime.batch or 1
        if self._squash and not _is_squashed(values[0], _SQUASHES[self._squash](expected)):
            raise Unsupported(f"its last {self._squash} does not act on whole rows of scores")
        model = onnx.load_model_from_string(self.runtime.content)
        with seeded(0):
            copy, widest = convert(model, self.runtime.outputs[-1], x, size)
        if any(tensor.data_type == TensorProto.FLOAT16 for tensor in model.graph.initializer):
            self.rounding = torch.finfo(torch.float16).eps
        operators = {node.op_type for node in model.graph.node}
        if "QuantizeLinear" in operators:
            # Fused 8-bit kernels overflow on some CPUs, most of all on inputs like these.
            literal = Runtime(model, self.runtime.outputs, optimised=False)
            expected = torch.from_numpy(literal(x)[-1])
        tolerance = 0.1 if self.rounding > 1e-6 or operators & _STAIRS else 1e-3
        cause = "does not reproduce ONNX Runtime's scores"
        for candidate in (copy, InChunks(copy, size)):
            try:
                if agree(candidate(x), expected, tolerance):
                    return candidate, widest
            except (RuntimeError, ValueError, IndexError) as error:
                cause = f"does not reproduce ONNX Runtime's scores ({type(error).__name__})"
        raise Unsupported(f"Feint's PyTorch copy of it {cause}")


def _identify(model: OnnxNetwork, state: dict[str, Tensor], prefix: str, _: object) -> None:
    """Copies come and go, so the state that tells models apart is the graph's digest."""
    for key in [key for key in state if key.startswith(f"{prefix}converted.")]:
        del state[key]
    digest = hashlib.sha256(model.runtime.content).digest()
    state[f"{prefix}digest"] = torch.tensor(list(digest), dtype=torch.uint8)


def _is_squashed(scores: Tensor, expected: Tensor) -> bool:
    return torch.allclose(scores.to(expected), expected, rtol=1e-2, atol=1e-2, equal_nan=True)


class OnnxClassifier(External):
    """An estimator whose `predict` is the graph's own label, which need not be its top score."""

    def __init__(self, model: ModelProto, prediction: Prediction) -> None:
        assert prediction.classes is not None
        self.classes_, self.notes = prediction.classes, prediction.notes
        self._has_label = prediction.label is not None
        _drop_zip_maps(model.graph)
        self._runtime = Runtime(model, [n for n in (prediction.label, prediction.scores) if n])
        self.sample_shape = shape = self._runtime.shape
        if prediction.scores and shape and None not in shape:
            self._offer(self._runtime(probes([size or 1 for size in shape]))[-1])

    def _offer(self, scores: np.ndarray) -> None:
        if scores.shape[1] == 1 and len(self.classes_) == 2:
            self.decision_function = self._scores
        elif scores.shape[1] == len(self.classes_):
            shares = (scores >= -1e-6).all() and np.allclose(scores.sum(1), 1, atol=1e-3)
            setattr(self, "predict_proba" if shares else "decision_function", self._scores)

    def predict(self, x: Any) -> np.ndarray:
        values = self._run(x)[0]
        if values.shape[1] != (1 if self._has_label else len(self.classes_)):
            raise InputError(
                f"The graph's output {self._runtime.outputs[0]!r} has {values.shape[1]} values per "
                "sample, which do not give one label. Feint attacks models that give one."
            )
        return values[:, 0] if self._has_label else self.classes_[values.argmax(1)]

    def _scores(self, x: Any) -> np.ndarray:
        return self._run(x)[-1]

    def _run(self, x: Any) -> list[np.ndarray]:
        return self._runtime(fit(torch.tensor(np.ascontiguousarray(x, float)), self.sample_shape))


def _drop_zip_maps(graph: GraphProto) -> None:
    """ZipMap turns each row into a dictionary, which costs more than most models do."""
    for node in [node for node in graph.node if node.op_type == "ZipMap"]:
        for value in [value for value in graph.output if value.name in node.output]:
            graph.output.remove(value)
            graph.node.remove(node)
