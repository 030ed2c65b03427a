"""PyTorch's saved programs: `torch.export` and TorchScript."""

import io
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn

from feint.core.eval_mode import seeded
from feint.errors import InputError
from feint.files.models.batches import (
    EIGHT_BIT,
    InChunks,
    Rebuilt,
    agree,
    fit,
    free_batch,
    in_levels,
    probes,
)
from feint.files.models.readers import RUNS_CODE, reading, require_trust
from feint.models.external import ExternalModule
from feint.models.outputs import unwrap
from feint.models.watch import operation

_TRAINING = (
    "The program was exported in training mode, so its dropout or batch norm is not as at "
    "inference. Call the model's eval() and export it again."
)
_FIXED = (
    "The program runs only on batches of {size}, which is slow. Export it with "
    'dynamic_shapes=({{0: torch.export.Dim("batch")}},).'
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
                chunks = InChunks(self.program, size)
                freed = _for_any_batch(program, chunks, example)
                self.program = freed or chunks
                notes += [] if freed else [_FIXED.format(size=size)]
        self.notes = tuple(notes)

    def forward(self, x: Tensor) -> Tensor:
        x = in_levels(x) if self._eight_bit else x
        # A program's views assume the memory layout that it was traced with.
        return self.program(fit(x, self.sample_shape).contiguous())


class _Scores(nn.Module):
    def __init__(self, program: Any) -> None:
        super().__init__()
        self.graph_module = program.module(check_guards=False)
        self.graph_module._forward_pre_hooks.clear()  # They insist on the saved batch size.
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


def _for_any_batch(program: Any, chunks: InChunks, example: Tensor) -> nn.Module | None:
    """The same operations without the batch size in their shapes, if that changes no score."""
    with suppress(Exception), torch.no_grad():
        x, freed = probes([int(size) for size in example.shape[1:]]), _Scores(program)
        x = x.to(example.device, example.dtype)
        _Freeing(freed.graph_module, chunks.size).run(x[: 3 if chunks.size == 2 else 2].clone())
        freed.graph_module.recompile()
        both = torch.stack([freed(x.clone()).reshape(3, -1), chunks(x)]).double()
        # Probabilities near 0 would agree whatever had gone wrong before them.
        scores, expected = both.clamp(min=1e-37).log() if (both >= 0).all() else both
        if agree(scores, expected, 1e-4):
            return freed
    return None


class _Freeing(fx.Interpreter):
    """Rewrites each fixed shape just before it runs on a batch of another size."""

    def __init__(self, module: fx.GraphModule, size: int) -> None:
        super().__init__(module, garbage_collect_values=False)
        self._size = size
        self._leads: dict[fx.Node, int] = {}
        (source,) = module.graph.find_nodes(op="placeholder")
        with module.graph.inserting_after(source):
            self._count = module.graph.call_method("size", (source, 0))

    def run_node(self, node: fx.Node) -> Any:
        name = operation(node.target) if callable(node.target) else ""
        lead = max((self._leads[source] for source in node.all_input_nodes), default=1)
        if name in ("view", "reshape", "unsafe_view", "expand"):
            source: Any = node.args[0]
            before, after = source.meta["val"].shape, list(node.meta["val"].shape)
            other = self.env[source].shape  # type: ignore[attr-defined]
            if name == "expand" and after[0] == self._size:
                node.update_arg(1, [self._count, *after[1:]])
            elif name != "expand" and before != other:
                shape, lead = free_batch(before, other, after, lead)
                node.target, node.args = torch.ops.aten.reshape.default, (source, shape)
        self._leads[node] = lead
        return super().run_node(node)
