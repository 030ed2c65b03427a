"""ONNX graphs. ONNX Runtime is the judge, and a PyTorch twin serves searches."""

from pathlib import Path

from feint.files.models.graphs.classifier import OnnxClassifier, listed_classes
from feint.files.models.graphs.loading import load_graph
from feint.files.models.graphs.network import OnnxNetwork, choose_scores
from feint.files.models.opened import Opened, described, reading


def open_graph(path: Path) -> Opened:
    with reading(path, "an ONNX model"):
        model = load_graph(path)
        if (classes := listed_classes(model.graph)) is not None:
            return described(OnnxClassifier(model, classes))
        return described(OnnxNetwork(*choose_scores(model)))
