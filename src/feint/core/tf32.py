"""Makes float32 mean float32. PyTorch may compute it in TF32 or bfloat16, and in cuDNN it does."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

backends: Any = torch.backends  # Its settings are made at run time.
_EXACT = ("ieee", "none")


class ExactFloat32:
    """Switches TF32 off, whichever of PyTorch's two APIs switched it on, and remembers how it was.

    PyTorch refuses to read an older flag that disagrees with the newer ones, so both are kept in
    step. Of the newer ones, parents come first: a child that only inherits is never written.
    """

    def __init__(self) -> None:
        self._forth: list[Callable[[], None]] = []
        self._back: list[Callable[[], None]] = []

    def in_products(self) -> None:
        products = (backends.cuda.matmul, backends.mkldnn.matmul)
        self._switch_off(backends, backends.cudnn)
        older = _unless_overruled(torch.get_float32_matmul_precision)
        if older not in (None, "highest"):
            self._change(torch.set_float32_matmul_precision, older, "highest", *products)
        self._switch_off(*products, backends.mkldnn.conv, backends.mkldnn.rnn)

    def in_cudnn(self) -> None:
        layers = (backends.cudnn.conv, backends.cudnn.rnn)
        if _unless_overruled(lambda: backends.cudnn.allow_tf32):
            self._change(partial(setattr, backends.cudnn, "allow_tf32"), True, False, *layers)
        self._switch_off(*layers)

    def restore(self) -> None:
        for undo in reversed(self._back):
            undo()

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """The caller's own settings, for a while."""
        self.restore()
        try:
            yield
        finally:
            for redo in self._forth:
                redo()

    def _switch_off(self, *owners: Any) -> None:
        for owner in owners:
            if (found := owner.fp32_precision) not in _EXACT:
                self._change(partial(setattr, owner, "fp32_precision"), found, "ieee")

    def _change(self, write: Callable[[Any], None], found: Any, exact: Any, *also: Any) -> None:
        """`also` are the newer settings that `write` overwrites."""
        self._back += [partial(setattr, one, "fp32_precision", one.fp32_precision) for one in also]
        self._back.append(partial(write, found))
        self._forth.append(partial(write, exact))
        write(exact)


def _unless_overruled(read: Callable[[], Any]) -> Any:
    try:
        return read()
    except RuntimeError:  # The newer API was used, and this flag no longer counts.
        return None
