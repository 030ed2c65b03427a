"""An ONNX graph as a module: ONNX Runtime gives its scores, and a checked twin its gradients."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np
import onnx
import torch
from onnx import TensorProto
from torch import Tensor, nn

from feint.core.eval_mode import seeded
from feint.errors import InputError
from feint.files.models.batches import EIGHT_BIT, InChunks, Rebuilt, agree, fit, in_levels, probes
from feint.files.models.onnx.nodes import Unsupported
from feint.files.models.onnx.runtime import Runtime
from feint.files.models.onnx.tracing import convert
from feint.models.external import ExternalModule

SQUASHES: dict[str, Callable[[Tensor], Tensor]] = {
    "Softmax": partial(torch.softmax, dim=1),
    "LogSoftmax": partial(torch.log_softmax, dim=1),
    "Sigmoid": torch.sigmoid,
    "Tanh": torch.tanh,
}
_STAIRS = {"QuantizeLinear", "Round", "Floor", "Ceil"}
_MOST_TWINS = 4

BLACK_BOX = (
    "The ONNX graph cannot be differentiated, because {reason}. It is attacked as a black box."
)
_SLOW = "The ONNX graph's gradients can be taken only {size} at a time, which is slow."


class OnnxNetwork(Rebuilt, ExternalModule):
    """Runs in ONNX Runtime, unless its input requires a gradient.

    A twin stops short of a final softmax, which would hide its errors. It holds for one shape
    of sample, so a graph with free axes gets it at its first call.
    """

    like: Tensor
    libraries = ("onnxruntime",)
    has_stand_in = True
    _standing_in = False

    def __init__(self, runtime: Runtime, squash: str | None, remarks: tuple[str, ...]) -> None:
        super().__init__()
        self.recipe = (runtime, squash, remarks)
        self.runtime, self._squash, self.sample_shape = runtime, squash, runtime.shape
        self._eight_bit = runtime.dtype == np.uint8
        self.notes = self._remarks = (*remarks, EIGHT_BIT) if self._eight_bit else remarks
        self.rounding = float(np.finfo(runtime.dtype).eps) if runtime.dtype.kind == "f" else 0.0
        self.twins = nn.ModuleDict()
        self._verdicts: dict[str, tuple[tuple[str, ...], int]] = {}
        with torch.inference_mode(False):
            dtype = torch.float64 if runtime.dtype.itemsize == 8 else torch.float32
            self.register_buffer("like", torch.empty(0, dtype=dtype))
        if runtime.shape is not None and None not in runtime.shape:
            self._twin(tuple(size or 1 for size in runtime.shape))
        self.register_state_dict_post_hook(_identify)

    def use_stand_in(self) -> None:
        self._standing_in = True

    def forward(self, x: Tensor) -> Tensor:
        x = fit(x, self.sample_shape)
        twin = self._twin(tuple(x.shape[1:]))
        if twin is not None and (self._standing_in or x.requires_grad):
            if self._eight_bit and x.is_floating_point():
                x = 255 * x
            logits = twin(x.to(self.like.dtype))
            return SQUASHES[self._squash](logits) if self._squash else logits
        x = in_levels(x) if self._eight_bit else x
        scores, *before = (values.to(x.device) for values in self._ask(x))
        if self._squash is None:
            return scores
        # Feint picks up logits where it sees them squashed. The values stay ONNX Runtime's.
        squashed = SQUASHES[self._squash](before[0])
        squashed.data.copy_(scores)
        return squashed

    def _ask(self, x: Tensor) -> list[Tensor]:
        outputs = self.runtime(x)
        if outputs[0].dtype.kind not in "fiub":
            raise InputError("The graph gives text. Export it with its scores as an output.")
        return [torch.from_numpy(v.astype("f4") if v.dtype == "f2" else v) for v in outputs]

    def _twin(self, shape: tuple[int, ...]) -> nn.Module | None:
        key = str(shape)
        if key not in self._verdicts:
            if len(self._verdicts) >= _MOST_TWINS:
                self._verdicts.clear()
                self.twins.clear()
            with torch._C.DisableTorchFunction(), torch.inference_mode(False), torch.no_grad():
                self._verdicts[key] = self._make_twin(key, shape)
        notes, self.widest = self._verdicts[key]
        self.notes, self.has_gradients = self._remarks + notes, key in self.twins
        return self.twins[key] if self.has_gradients else None

    def _make_twin(self, key: str, shape: tuple[int, ...]) -> tuple[tuple[str, ...], int]:
        """Keeps a twin if it agrees with ONNX Runtime. Returns notes, and its widest activation."""
        x = probes(shape).to(torch.promote_types(self.like.dtype, torch.float32))
        x = x if self.runtime.dtype.kind == "f" else (x * 255).abs().remainder(255).round()
        try:
            if self.runtime.dtype.kind != "f" and not self._eight_bit:
                raise Unsupported("it takes whole numbers")
            values = self._ask(x)
            expected, size = values[-1], self.runtime.batch or 1
            if self._squash and not _is_squashed(values[0], SQUASHES[self._squash](expected)):
                raise Unsupported(f"its last {self._squash} does not act on whole rows of scores")
            model = onnx.load_model_from_string(self.runtime.content)
            with seeded(0):
                twin, widest = convert(model, self.runtime.outputs[-1], x, size)
            kinds = {tensor.data_type for tensor in model.graph.initializer}
            if TensorProto.FLOAT16 in kinds:
                self.rounding = torch.finfo(torch.float16).eps
            coarse = self.rounding > 1e-6 or any(n.op_type in _STAIRS for n in model.graph.node)
            if any(node.op_type == "QuantizeLinear" for node in model.graph.node):
                # Fused 8-bit kernels overflow on some CPUs, most of all on inputs like these.
                expected = torch.from_numpy(self.runtime.literal()(x)[-1])
            for candidate in (twin, InChunks(twin, size)):
                if _reproduces(candidate, x, expected, 0.1 if coarse else 1e-3):
                    self.twins[key] = candidate.to(self.like).eval()
                    return () if candidate is twin else (_SLOW.format(size=size),), widest
            raise Unsupported("Feint's PyTorch copy of it does not reproduce ONNX Runtime's scores")
        except Unsupported as reason:
            return (BLACK_BOX.format(reason=reason),), 0


def _identify(model: OnnxNetwork, state: dict[str, Tensor], prefix: str, _: object) -> None:
    """Twins come and go, so the state that tells models apart is the graph's digest."""
    for key in [key for key in state if key.startswith(f"{prefix}twins.")]:
        del state[key]
    digest = hashlib.sha256(model.runtime.content).digest()
    state[f"{prefix}digest"] = torch.tensor(list(digest), dtype=torch.uint8)


def _is_squashed(scores: Tensor, expected: Tensor) -> bool:
    return torch.allclose(scores.to(expected), expected, rtol=1e-2, atol=1e-2, equal_nan=True)


def _reproduces(twin: nn.Module, x: Tensor, expected: Tensor, tolerance: float) -> bool:
    with suppress(RuntimeError, ValueError, IndexError):
        return agree(twin(x), expected, tolerance)
    return False
