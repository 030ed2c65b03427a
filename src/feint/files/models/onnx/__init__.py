"""ONNX graphs. ONNX Runtime is the judge, and a PyTorch twin serves searches."""

from pathlib import Path

from feint.files.models.onnx.classifier import OnnxClassifier
from feint.files.models.onnx.loading import load_graph
from feint.files.models.onnx.network import SQUASHES, OnnxNetwork
from feint.files.models.onnx.outputs import Outputs
from feint.files.models.onnx.runtime import Runtime
from feint.files.models.readers import described, reading
from feint.files.spec import ModelSpec


def open_graph(path: Path) -> ModelSpec:
    with reading(path, "an ONNX model"):
        model = load_graph(path)
        outputs = Outputs(model.graph)
        prediction = outputs.prediction()
        if prediction.classes is not None:
            return described(OnnxClassifier(model, prediction))
        assert prediction.scores is not None
        names, last = [prediction.scores], outputs.last_step(prediction.scores)
        squash = last.op_type if last.op_type in SQUASHES else None
        if squash:
            names.append(last.input[0])
        return described(OnnxNetwork(Runtime(model, names), squash, prediction.notes))
