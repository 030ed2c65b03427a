"""Graphs that give a label of their own, as skl2onnx and onnxmltools write them."""

from typing import Any

import numpy as np
import torch
from onnx import GraphProto, ModelProto

from feint.errors import InputError
from feint.files.models.batches import fit, probes
from feint.files.models.onnx.outputs import Prediction
from feint.files.models.onnx.runtime import Runtime
from feint.models.external import External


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
