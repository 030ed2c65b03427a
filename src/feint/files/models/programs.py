"""PyTorch's saved programs: `torch.export` and TorchScript."""

import io
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn

from feint.core.eval_mode import seeded
from feint.core.findings import Finding
from feint.errors import InputError
from feint.files.models.batches import (
    EIGHT_BIT,
    InChunks,
    Rebuilt,
    agree,
    fit,
    in_levels,
    probes,
)
from feint.files.models.readers import RUNS_CODE, reading, require_trust
from feint.models.exported import drop_guards, free_batches, move_graphs
from feint.models.external import ExternalModule
from feint.models.outputs import unwrap

_TRAINING = Finding(
    "exported_in_training",
    "The program was exported in training mode, so its dropout or batch norm is not as at "
    "inference. Call the model's eval() and export it again.",
)
_FIXED = Finding(
    "fixed_batch",
    "The program runs only on batches of {size}, which is slow (on others: {reason}). Export it "
    "with "
    'dynamic_shapes=({{0: torch.export.Dim("batch")}},).',
)


def open_exported(path: Path, trust: bool) -> nn.Module:
    require_trust(path, trust, f"is a torch.export file, {RUNS_CODE}")
    with reading(path, "a torch.export program"):
        return Exported(path.read_bytes())


def open_script(path: Path, trust: bool) -> nn.Module:
    require_trust(path, trust, f"is a TorchScript file, {RUNS_CODE}")
    with reading(path, "TorchScript"):
        return Scripted(path.read_bytes())


class Scripted(Rebuilt):
    def __init__(self, content: bytes) -> None:
        super().__init__()
        self.recipe = (content,)
        with warnings.catch_warnings(action="ignore"), torch.inference_mode(False):
            self.program = torch.jit.load(io.BytesIO(content), map_location="cpu").eval()

    def forward(self, x: Tensor) -> Any:
        return self.program(x)


class Exported(Rebuilt, ExternalModule):
    """An exported program that takes any batch size, whatever it was exported with."""

    def __init__(self, content: bytes) -> None:
        super().__init__()
        self.recipe = (content,)
        with warnings.catch_warnings(action="ignore"), torch.inference_mode(False), seeded(0):
            program = torch.export.load(io.BytesIO(content))
            example = _only_input(program)
            size, *shape = (size if isinstance(size, int) else None for size in example.shape)
            self.sample_shape = tuple(shape)
            self.program: nn.Module = _Scores(program)
            notes = [_TRAINING] if any(map(_is_training, program.graph.nodes)) else []
            self._eight_bit = example.dtype == torch.uint8
            notes += [EIGHT_BIT] if self._eight_bit else []
            if size is not None:
                self.program = chunks = InChunks(self.program, size)
                try:
                    with torch.no_grad():
                        self.program = _for_any_batch(program, chunks, example)
                except Exception as error:  # A wrong guess at a shape may fail in any way.
                    notes.append(_FIXED.format(size=size, reason=str(error).partition("\n")[0]))
        self._device = example.device
        self.notes = tuple(notes)

    def forward(self, x: Tensor) -> Tensor:
        x = in_levels(x) if self._eight_bit else x
        # A program's views assume the memory layout that it was traced with.
        return self.program(fit(x, self.sample_shape).contiguous())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Makes `to` move the graph too."""
        device = fn(torch.empty(0, device=self._device)).device
        if device != self._device:
            move_graphs(self, device)
            self._device = device
        return super()._apply(fn, recurse)


class _Scores(nn.Module):
    def __init__(self, program: Any) -> None:
        super().__init__()
        self.graph_module = program.module(check_guards=False)
        drop_guards(self.graph_module)
        self.keywords = program.call_spec.in_spec.child(1).context

    def forward(self, x: Tensor) -> Tensor:
        call = self.graph_module
        return unwrap(call(**dict.fromkeys(self.keywords, x)) if self.keywords else call(x))


def _only_input(program: Any) -> Tensor:
    names = program.graph_signature.user_inputs
    if len(names) != 1:
        raise InputError(f"The program has {len(names)} inputs, and Feint attacks models with one.")
    return next(node.meta["val"] for node in program.graph.nodes if node.name == names[0])


def _is_training(node: fx.Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    names = [argument.name for argument in schema.arguments] if schema else []
    given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    return bool((given.get("train") or given.get("training")) and given.get("p") != 0)


def _for_any_batch(program: Any, chunks: InChunks, example: Tensor) -> nn.Module:
    """The same operations without the batch size in their shapes. It raises if a score changes."""
    x, freed = probes([int(size) for size in example.shape[1:]]), _Scores(program)
    x = x.to(example.device, example.dtype)
    free_batches(freed)
    both = torch.stack([freed(x.clone()).reshape(3, -1), chunks(x)]).double()
    # Probabilities near 0 would agree whatever had gone wrong before them.
    scores, expected = both.clamp(min=1e-37).log() if (both >= 0).all() else both
    if not agree(scores, expected, 1e-4):
        raise ValueError("the scores change")
    return freed
