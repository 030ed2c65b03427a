"""Graphs of classical models, as skl2onnx and onnxmltools write them: a label and its scores."""

from typing import Any

import numpy as np
import torch
from onnx import GraphProto, ModelProto, TensorProto, numpy_helper

from feint.errors import InputError
from feint.files.models.batches import fit, probes
from feint.files.models.graphs.loading import attributes
from feint.files.models.graphs.runtime import Runtime

_BLACK_BOX = (
    "The ONNX graph holds a classical model, which Feint cannot differentiate or solve in that "
    "form, so it is attacked as a black box. Pass the estimator itself for a stronger search."
)
_LABEL_TYPES = (TensorProto.INT64, TensorProto.INT32, TensorProto.STRING, TensorProto.BOOL)


def listed_classes(graph: GraphProto) -> np.ndarray | None:
    """The labels that the graph's classical operators name, if it gives a label."""
    if _label_output(graph) is None:
        if any(node.op_type.endswith("Regressor") for node in graph.node):
            raise InputError("The graph holds a regressor, and Feint attacks classifiers only.")
        return None
    weights = {tensor.name: tensor for tensor in graph.initializer}
    for node in reversed(graph.node):
        if node.op_type == "ArrayFeatureExtractor" and node.input[0] in weights:
            return np.array(numpy_helper.to_array(weights[node.input[0]]).reshape(-1).tolist())
        if node.domain == "ai.onnx.ml":
            for key, labels in attributes(node).items():
                if key.startswith("classlabels") and labels:
                    return np.array([x.decode() if isinstance(x, bytes) else x for x in labels])
    return None


def _label_output(graph: GraphProto) -> str | None:
    kinds = ((value.name, value.type.tensor_type.elem_type) for value in graph.output)
    return next((name for name, kind in kinds if kind in _LABEL_TYPES), None)


class OnnxClassifier:
    """An estimator whose `predict` is the graph's own label, which need not be its top score."""

    feint_notes = (_BLACK_BOX,)

    def __init__(self, model: ModelProto, classes: np.ndarray) -> None:
        graph, self.classes_ = model.graph, classes
        label = _label_output(graph)
        assert label is not None
        # ZipMap turns each row into a dictionary, which costs more than most models do.
        zipped = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "ZipMap"}
        scores = [
            zipped.get(value.name, value.name)
            for value in graph.output
            if value.name in zipped
            or value.type.tensor_type.elem_type in (TensorProto.FLOAT, TensorProto.DOUBLE)
        ]
        for node in [node for node in graph.node if node.op_type == "ZipMap"]:
            graph.node.remove(node)
        for value in [value for value in graph.output if value.name in zipped]:
            graph.output.remove(value)
        self._runtime = Runtime(model, [label, *scores[:1]])
        self.sample_shape = shape = self._runtime.shape
        if scores and shape and None not in shape:
            self._offer(self._runtime(probes([size or 1 for size in shape]))[1])

    def _offer(self, scores: np.ndarray) -> None:
        if scores.shape[1] == 1 and len(self.classes_) == 2:
            self.decision_function = self._scores
        elif scores.shape[1] == len(self.classes_):
            shares = (scores >= -1e-6).all() and np.allclose(scores.sum(1), 1, atol=1e-3)
            setattr(self, "predict_proba" if shares else "decision_function", self._scores)

    def predict(self, x: Any) -> np.ndarray:
        return self._run(x)[0][:, 0]

    def _scores(self, x: Any) -> np.ndarray:
        return self._run(x)[1]

    def _run(self, x: Any) -> list[np.ndarray]:
        return self._runtime(fit(torch.tensor(np.ascontiguousarray(x, float)), self.sample_shape))
