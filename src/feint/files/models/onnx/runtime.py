"""Runs a graph in ONNX Runtime, on any number of samples."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnx import ModelProto, ValueInfoProto, helper
from torch import Tensor

from feint.errors import InputError
from feint.files.models.onnx.loading import only_input, sizes
from feint.models.caller import filled


class Runtime:
    """A session that gives the named values of a graph. Copies share it, and pickles reopen it.

    Attributes:
        batch: The one batch size that the graph takes, if it is fixed.
        shape: One sample's shape, with `None` for a free axis. `None` if the graph does not say.
        optimised: Whether operators may be fused, and not run one by one as they are written.
    """

    def __init__(self, model: ModelProto, outputs: Sequence[str], optimised: bool = True) -> None:
        source = only_input(model.graph)
        self.dtype = helper.tensor_dtype_to_np_dtype(source.type.tensor_type.elem_type)
        if self.dtype.kind not in "fiub":
            raise InputError(f"The graph's input {source.name!r} must take numbers.")
        self.input, self.outputs, self.optimised = source.name, list(outputs), optimised
        self.batch, *shape = sizes(source) or [None]
        self.shape, self._is_free = tuple(shape) or None, False
        declared = {value.name for value in model.graph.output}
        model.graph.output.extend(ValueInfoProto(name=n) for n in outputs if n not in declared)
        self.content = model.SerializeToString()
        self._start()

    def _start(self) -> None:
        options = onnxruntime.SessionOptions()
        if not self.optimised:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4  # Errors are raised too.
        options.intra_op_num_threads = torch.get_num_threads()
        # Threads that spin between calls would take the cores from PyTorch's.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(
            self.content, options, providers=["CPUExecutionProvider"]
        )

    def __call__(self, x: Tensor) -> list[np.ndarray]:
        """Each output, with one flat row per sample."""
        if self.batch is None and not self._is_free:
            self._try_batches(x[:1])
        return self._run(x, self.batch or len(x))

    def _try_batches(self, sample: Tensor) -> None:
        """Some graphs declare a free batch and have none, or give a column for each sample."""
        try:
            for size in (2, 3):
                self._run(sample, size)
            self._is_free = True
        except InputError:
            self._run(sample, 1)
            self.batch = 1

    def _run(self, x: Tensor, size: int) -> list[np.ndarray]:
        values = filled(x.detach().cpu(), size).numpy()
        if self.dtype.kind != "f":
            values = values.round()
        values = np.ascontiguousarray(values, self.dtype)
        try:
            chunks = [
                self._session.run(self.outputs, {self.input: values[start : start + size]})
                for start in range(0, len(values), size)
            ]
        except Exception as error:
            if "allocate memory" in str(error) or "bad_alloc" in str(error):
                raise MemoryError(str(error)) from error
            raise InputError(
                f"ONNX Runtime failed on samples shaped {tuple(x.shape[1:])}: {error}"
            ) from error
        for name, output in zip(self.outputs, chunks[0], strict=True):
            long = [side for side in output.shape if side > 1]
            batch = [size] if size > 1 else []
            if long[: len(batch)] != batch or len(long) > len(batch) + 1:
                raise InputError(
                    f"For {size} samples the graph's output {name!r} is shaped {output.shape}. "
                    "Feint attacks classifiers, which give one row of scores per sample."
                )
        return [
            np.array(parts).reshape(len(values), -1)[: len(x)]
            for parts in zip(*chunks, strict=True)
        ]

    def __deepcopy__(self, memo: Any) -> "Runtime":
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_session"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()
