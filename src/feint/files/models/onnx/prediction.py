"""Which of a graph's values are its prediction. A label that it gives outranks its scores."""

from dataclasses import dataclass

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from feint.core.findings import Finding
from feint.errors import InputError
from feint.files.models.onnx.loading import FLOATS, attributes, sizes

_LABELS = (TensorProto.INT64, TensorProto.INT32, TensorProto.STRING, TensorProto.BOOL)
_PASSING = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Cast")
_SOFTMAXES = ("Softmax", "LogSoftmax")
_LOOKUPS = ("Gather", "ArrayFeatureExtractor")
_CUTS = ("Greater", "GreaterOrEqual", "Round")

_CHOSEN = Finding(
    "onnx_output_chosen", "The ONNX graph has several outputs. Feint took {name!r} as its scores."
)
_LABEL = Finding(
    "onnx_own_label",
    "The ONNX graph's label {name!r} is not simply its top score. Feint judges by it.",
)
_CLASSICAL = Finding(
    "onnx_classical",
    "The ONNX graph holds a classical model, which Feint cannot differentiate or solve in that "
    "form, so it is attacked as a black box. Pass the estimator itself for a stronger search.",
)


@dataclass(frozen=True)
class Prediction:
    """The values to read, by name.

    Attributes:
        scores: With `classes`, what a search follows. Without, all that there is to read: scores
            whose top is the prediction, or else labels.
        label: The graph's own label, which is one of `classes`.
    """

    scores: str | None
    label: str | None = None
    classes: np.ndarray | None = None
    notes: tuple[Finding, ...] = ()


class GraphOutputs:
    def __init__(self, graph: GraphProto) -> None:
        self._graph = graph
        self._makers = {name: node for node in graph.node for name in node.output}
        self._weights = {tensor.name: tensor for tensor in graph.initializer}

    def prediction(self) -> Prediction:
        labels = self._of_type(_LABELS)
        if not labels and any(node.op_type.endswith("Regressor") for node in self._graph.node):
            raise InputError("The graph holds a regressor, and Feint attacks classifiers only.")
        if (classes := self._listed_classes()) is not None:
            return self._classical(labels, classes)
        scores = self._scores()
        label = next((value.name for value in labels if self._is_label(value)), None)
        if label is not None:
            behind = self._scores_behind(label)
            if behind is None:
                return self._by_label(label, scores)
            if scores is None or self._unsquashed(scores) != self._unsquashed(behind):
                scores = behind
        scores = scores or self._graph.output[0].name
        has_several = len(self._of_type(FLOATS)) > 1
        return Prediction(scores, notes=(_CHOSEN.format(name=scores),) if has_several else ())

    def last_step(self, name: str) -> NodeProto:
        """The node that makes a value, but for changes of its shape or type."""
        return self._makers.get(self._origin(name), NodeProto())

    def _origin(self, name: str) -> str:
        for _ in self._makers:
            node = self._makers.get(name, NodeProto())
            if node.op_type not in _PASSING:
                break
            name = node.input[0]
        return name

    def _unsquashed(self, name: str) -> str:
        last = self.last_step(name)
        return self._origin(last.input[0] if last.op_type in _SOFTMAXES else name)

    def _constant(self, name: str) -> np.ndarray | None:
        """A value's entries in a flat array, if the file holds them."""
        tensor, last = self._weights.get(name), self._makers.get(name, NodeProto())
        if last.op_type == "Constant":
            tensor = attributes(last).get("value")
        if tensor is None:
            return None
        return np.array(numpy_helper.to_array(tensor).reshape(-1).tolist())

    def _of_type(self, kinds: tuple[int, ...]) -> list[ValueInfoProto]:
        return [value for value in self._graph.output if value.type.tensor_type.elem_type in kinds]

    def _is_label(self, value: ValueInfoProto) -> bool:
        is_single = all(size in (None, 1) for size in sizes(value)[1:])
        is_fixed = self.last_step(value.name).op_type in ("", "Constant", "Shape", "Size")
        return is_single and not is_fixed

    def _scores(self) -> str | None:
        def rank(name: str) -> tuple[bool, bool]:
            named = any(word in name.lower() for word in ("logit", "prob", "score"))
            return self.last_step(name).op_type in _SOFTMAXES, named

        rows = [
            value.name
            for value in self._of_type(FLOATS)
            if sum((size or 1) > 1 for size in sizes(value)[1:]) <= 1
        ]
        return max(rows, key=rank, default=None)

    def _scores_behind(self, label: str) -> str | None:
        """The scores that give this label when they are read as any network's are."""
        last = self.last_step(label)
        kind, settings = last.op_type, attributes(last)
        if kind in ("ArgMax", "ArgMin") and not settings.get("select_last_index"):
            return last.input[0] if kind == "ArgMax" else self._negated(last.input[0])
        if kind == "TopK" and settings.get("largest", 1) and self._origin(label) == last.output[1]:
            return last.input[0]
        if kind in _LOOKUPS and (table := self._constant(last.input[0])) is not None:
            is_numbering = np.array_equal(table, np.arange(len(table)))
            return self._scores_behind(last.input[1]) if is_numbering else None
        if kind in ("Greater", "Round") and self.last_step(last.input[0]).op_type == "Sigmoid":
            cut = [0.5] if kind == "Round" else self._constant(last.input[1])
            return last.input[0] if cut is not None and list(cut) == [0.5] else None
        return None

    def _negated(self, name: str) -> str:
        node = helper.make_node("Neg", [name], [f"{name}/negated"])
        self._graph.node.append(node)
        self._makers[node.output[0]] = node
        return node.output[0]

    def _by_label(self, label: str, scores: str | None) -> Prediction:
        last, notes = self.last_step(label), (_LABEL.format(name=label),)
        if last.op_type in _LOOKUPS and (table := self._constant(last.input[0])) is not None:
            if len(classes := np.unique(table)) < len(table):  # Several scores for a class
                return Prediction(None, label, classes, notes)
            return Prediction(self._scores_behind(last.input[1]), label, table, notes)
        if last.op_type in _CUTS and self.last_step(last.input[0]).op_type == "Sigmoid":
            return Prediction(last.input[0], label, np.arange(2), notes)
        return Prediction(label, notes=notes if scores else ())

    def _listed_classes(self) -> np.ndarray | None:
        """The labels that the graph's classical operators name."""
        for node in reversed(self._graph.node):
            if node.op_type == "ArrayFeatureExtractor" and self._of_type(_LABELS):
                if (table := self._constant(node.input[0])) is not None:
                    return table
            elif node.domain == "ai.onnx.ml":
                for key, labels in attributes(node).items():
                    if key.startswith("classlabels") and labels:
                        return np.array(labels)
        return None

    def _classical(self, labels: list[ValueInfoProto], classes: np.ndarray) -> Prediction:
        floats = {value.name for value in self._of_type(FLOATS)}
        scores = []
        for value in self._graph.output:
            if (last := self.last_step(value.name)).op_type == "ZipMap":
                scores.append(last.input[0])
            elif value.name in floats:
                scores.append(value.name)
        label = labels[0].name if labels else None
        if label is None and scores and (last := self.last_step(scores[0])).output:
            label = last.output[0] if last.op_type.endswith("Classifier") else None
        return Prediction(next(iter(scores), None), label, classes, (_CLASSICAL,))
