"""Leaves the user's model and the global random state as they were found."""

import random
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


class EvalMode(ExitStack):
    """Puts modules in inference mode for the length of a `with` block."""

    def __init__(self) -> None:
        super().__init__()
        self.modules: dict[int, nn.Module] = {}

    def borrow(self, model: nn.Module) -> None:
        layers = [layer for layer in model.modules() if id(layer) not in self.modules]
        self.modules |= {id(layer): layer for layer in layers}
        # Frozen TorchScript has no mode, and no buffers.
        layers = [layer for layer in layers if hasattr(layer, "training")]
        for layer in layers:
            self.callback(setattr, layer, "training", layer.training)
            for name, buffer in layer.named_buffers(recurse=False):
                self.callback(_restore_buffer, layer, name, buffer, buffer.clone())
        if not layers:
            return
        if any(layer.training for layer in layers):
            # A module's own `train` may do more than set flags, so it is undone the same way.
            self.callback(_switch, model, getattr(model, "training", False))
            _switch(model, False)
        for layer in layers:
            layer.training = False
        if any(isinstance(layer, nn.RNNBase) for layer in layers):
            # cuDNN differentiates recurrent layers only in training mode.
            self.set(torch.backends.cudnn, "enabled", False)

    def set(self, owner: Any, name: str, value: Any) -> None:
        self.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def move(self, model: nn.Module, home: torch.device, device: torch.device) -> None:
        self.callback(model.to, home)
        model.to(device)

    @contextmanager
    def borrowing_whatever_runs(self, seen: dict[int, nn.Module] | None = None) -> Iterator[None]:
        """Borrows the modules that a plain function calls, before they run.

        Args:
            seen: Gathers those modules and their parts, by id.
        """
        thread, seen = threading.get_ident(), {} if seen is None else seen

        def borrow(module: nn.Module, _: Any) -> None:
            if threading.get_ident() == thread and id(module) not in seen:
                seen.update((id(layer), layer) for layer in module.modules())
                self.borrow(module)

        with nn.modules.module.register_module_forward_pre_hook(borrow), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Using `torch.compile.* global hooks")
            yield


def _switch(model: nn.Module, training: bool) -> None:
    try:
        model.train(training)
    except NotImplementedError:  # torch.export fixes the mode
        return


def _restore_buffer(layer: nn.Module, name: str, buffer: Tensor, saved: Tensor) -> None:
    if getattr(layer, name) is not buffer:
        setattr(layer, name, buffer)
    if buffer.layout != torch.strided:
        return
    writable = buffer.is_contiguous() and not (buffer.is_inference() or buffer.is_quantized)
    if not buffer.is_cpu and writable and buffer.shape == saved.shape:
        buffer.data.copy_(saved)  # Comparing would wait for the device, once for each buffer.
    elif not torch.equal(buffer, saved):
        buffer.data = saved


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds the global generators, which a random model draws from, and restores them."""
    seed, generators = int(seed), [torch.default_generator]
    if torch.cuda.is_initialized():
        generators += torch.cuda.default_generators
    if torch.backends.mps.is_available():
        generators.append(torch.mps._get_default_mps_generator())
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed % 2**32)
        for generator in generators:
            undo.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed % 2**64)
        yield
