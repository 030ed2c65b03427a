"""A second device on a machine without one.

Within `with pretend("cuda") as gpu`, tensors can be moved to that device and made on it. Their
numbers stay in the host's memory, but they answer with its name and must keep its rules: no mixing
with the host's tensors or generators, no NumPy, and under `"mps"` no float64. It has no streams or
graphs, and `torch.cuda.is_available()` is false.

`gpu.syncs` gains an entry whenever a real device would make the host wait. Backward passes are
neither checked nor counted, since PyTorch runs most of one out of Python's sight.
"""

import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_HOST = torch.device("cpu")
_HostGenerator = torch.Generator

# The host needs their values, or the size of their result.
_WAITING = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__contains__"),
    *("is_nonzero", "equal", "allclose", "nonzero", "argwhere", "masked_select", "bincount"),
    *("unique", "unique_consecutive"),
}
# They take only a shape or a type from their other tensors.
_UNFUSSY = {"expand_as", "view_as", "reshape_as", "_has_compatible_shallow_copy_type", "__set__"}
_WITHOUT_HOST_SCALARS = {"cat", "concat", "stack", "hstack", "vstack"}
_ONLY_FLOATS = {"matmul", "__matmul__", "mm", "bmm", "mv", "dot"}


@contextmanager
def pretend(kind):
    """Gives the process a device of this kind, `"cuda"` or `"mps"`, until the block ends."""
    gpu = _Device(kind)
    stand_ins = {
        "Generator": _Generator,
        "cuda.is_available": lambda: False,
        "cuda.get_device_capability": lambda device=None: (9, 0),
        "cuda.synchronize": lambda device=None: gpu.wait("synchronize"),
    }
    with ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(mock.patch(f"torch.{name}", stand_in))
        yield stack.enter_context(gpu)


class _Generator(_HostGenerator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.claimed = torch.device(device)
        return generator

    def __init__(self, device="cpu"):
        pass

    @property
    def device(self):
        return self.claimed


def _is_away(tensor):
    """Whether a tensor is on the device. The mark is on its memory, so that views share it."""
    return torch._C._has_storage(tensor) and hasattr(tensor.untyped_storage(), "is_away")


def _tensors(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, tuple | list):
            found += _tensors(value)
    return found


class _Device(TorchFunctionMode):
    def __init__(self, kind):
        super().__init__()
        self.device, self.syncs = torch.device(kind, 0), []

    def wait(self, cause):
        """Records a synchronisation, as `"item at balls.py:65"`."""
        frame = sys._getframe(1)
        while frame.f_globals["__name__"].partition(".")[0] in ("torch", __name__):
            frame = frame.f_back
        self.syncs.append(f"{cause} at {Path(frame.f_code.co_filename).name}:{frame.f_lineno}")

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__get__":
            return self._attribute(function, args[0])
        if name in _UNFUSSY or name in ("backward", "_parse_to"):
            return function(*args, **kwargs)
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move(name, *args, **kwargs)
        if name == "grad":
            pairs = zip(function(*args, **kwargs), _tensors(args[1:2]), strict=True)
            return tuple(self._beside(owner, gradient) for gradient, owner in pairs)
        if kwargs.get("device") is not None or name.startswith("new_"):
            return self._create(function, name, args, kwargs)

        tensors = _tensors((*args, *kwargs.values()))
        at_home = [tensor for tensor in tensors if not _is_away(tensor)]
        if len(at_home) == len(tensors):
            _check_generator(kwargs, _HOST)
            return function(*args, **kwargs)
        if torch._C._current_graph_task_id() == -1:
            self._check(name, args, kwargs, at_home)
        result = function(*args, **kwargs)
        borrowed = [tensor.untyped_storage() for tensor in at_home]
        for tensor in _tensors([result]):
            if not any(tensor.untyped_storage() is memory for memory in borrowed):
                self._mark(tensor)
        return result

    def _attribute(self, getter, tensor):
        name, value = getattr(getter.__self__, "__name__", ""), getter(tensor)
        if name in ("device", "is_cpu", "is_cuda", "is_mps") and _is_away(tensor):
            return self.device if name == "device" else name == f"is_{self.device.type}"
        return self._beside(tensor, value) if name == "grad" else value

    def _beside(self, owner, gradient):
        return self._mark(gradient) if gradient is not None and _is_away(owner) else gradient

    def _mark(self, tensor):
        if tensor.dtype == torch.float64 and self.device.type == "mps":
            raise TypeError("MPS has no float64.")
        tensor.untyped_storage().is_away = True
        return tensor

    def _place(self, tensor):
        return self.device if _is_away(tensor) else _HOST

    def _is_mine(self, device):
        if device.type not in ("cpu", "meta", self.device.type):
            raise RuntimeError(f"There is no {device} here, only {self.device}.")
        return device.type == self.device.type

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        if name in ("cpu", "cuda"):
            args, kwargs = (name,), {}
        elif args and isinstance(args[0], Tensor):
            args = (self._place(args[0]), args[0].dtype, *args[1:])
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        device = device or self._place(tensor)
        goes_away = self._is_mine(device)
        crosses = goes_away != _is_away(tensor)
        if crosses and not non_blocking:
            self.wait(f"copy to {device.type}")
        moved = tensor.to(
            _HOST if goes_away else device,
            dtype,
            copy=copy or crosses,
            memory_format=layout or torch.preserve_format,
        )
        return self._mark(moved) if goes_away else moved

    def _create(self, function, name, args, kwargs):
        device = torch.device(kwargs.get("device") or self._place(args[0]))
        _check_generator(kwargs, device)
        goes_away = self._is_mine(device)
        made = function(*args, **kwargs | {"device": _HOST if goes_away else device})
        if name in ("tensor", "as_tensor", "asarray", "new_tensor"):
            source = args[1] if name == "new_tensor" else args[0]
            if goes_away != (isinstance(source, Tensor) and _is_away(source)):
                self.wait(f"copy to {device.type}")
                made = made.clone()
        return self._mark(made) if goes_away else made

    def _check(self, name, args, kwargs, at_home):
        """The rules for a call that has some tensor on the device."""
        _check_generator(kwargs, self.device)
        if name in ("numpy", "__array__"):
            raise TypeError(f"NumPy cannot read a tensor on {self.device}.")
        if name in _ONLY_FLOATS and not args[0].is_floating_point():
            raise RuntimeError(f"{self.device} has no {name} for {args[0].dtype}.")
        if name in _WAITING or _has_unknown_size(name, args, kwargs):
            self.wait(name)
        if name in ("__getitem__", "__setitem__"):
            self._check_indexing(*args)
        elif name == "copy_":
            if at_home:
                self.wait(name)
        elif at_home:
            in_place = name.endswith("_") and not name.endswith("__")
            takes_scalars = name not in _WITHOUT_HOST_SCALARS
            if in_place and at_home[0] is args[0]:
                takes_scalars = False
            if not takes_scalars or any(tensor.ndim for tensor in at_home):
                raise RuntimeError(f"{name} mixes tensors on {self.device} and on the CPU.")

    def _check_indexing(self, tensor, index, value=None):
        parts = index if isinstance(index, tuple) else (index,)
        arrays = [part for part in parts if isinstance(part, Tensor | np.ndarray | list)]
        away = [part for part in arrays if isinstance(part, Tensor) and _is_away(part)]
        if not _is_away(tensor) and any(part.ndim for part in away):
            raise RuntimeError(f"A tensor on the CPU is indexed by one on {self.device}.")
        crosses = isinstance(value, Tensor) and _is_away(value) != _is_away(tensor)
        if crosses and arrays and value.ndim:
            raise RuntimeError(f"An indexed write mixes tensors on {self.device} and on the CPU.")
        writes_number = value is not None and not isinstance(value, Tensor)
        masks = [part for part in away if part.dtype == torch.bool]
        if writes_number and len(masks) == len(arrays) == 1:
            return  # PyTorch makes this a masked_fill_.
        from_host = crosses or len(away) < len(arrays) or (arrays and writes_number)
        if masks or from_host or any(part.ndim == 0 for part in away):
            self.wait("indexing")


def _has_unknown_size(name, args, kwargs):
    if name == "repeat_interleave":
        return isinstance(args[min(1, len(args) - 1)], Tensor) and "output_size" not in kwargs
    return name in ("where", "one_hot") and len(args) + len(kwargs) == 1


def _check_generator(kwargs, device):
    generator = kwargs.get("generator")
    if generator is not None and generator.device.type != device.type:
        raise RuntimeError(f"A generator on {generator.device} cannot draw for {device}.")
