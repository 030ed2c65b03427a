"""Models that a Python file defines: `file.py:function`. Naming one is consent to run it."""

import inspect
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from typing import Any

from torch import nn

from feint.errors import InputError
from feint.files.models.readers import described
from feint.files.spec import ModelSpec


def open_script(path: Path, name: str | None) -> ModelSpec:
    """`name` is a model, a function of a batch, or a function of nothing that returns either."""
    if not name:
        raise InputError(f"Name what builds the model in {path}, as in {path}:build.")
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    try:
        with _as_module(path.resolve()) as module:
            exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
            model = _look_up(module, name, path)
            model = model() if _is_builder(model) else model
    except (InputError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{path}:{name} raised {type(error).__name__}: {error}") from error
    if model is None:
        raise InputError(f"{path}:{name} gave None. It must return the model.")
    return described(model)


def _look_up(module: types.ModuleType, name: str, path: Path) -> Any:
    try:
        return attrgetter(name)(module)
    except AttributeError:
        own = [key for key, value in vars(module).items() if _is_from(module, value)]
        raise InputError(
            f"{path} has no {name!r}. It defines: {', '.join(own) or 'no function or class'}."
        ) from None


def _is_from(module: types.ModuleType, value: Any) -> bool:
    return callable(value) and getattr(value, "__module__", None) == module.__name__


def _is_builder(value: Any) -> bool:
    if isinstance(value, nn.Module) or not callable(value):
        return False
    try:
        signature = inspect.signature(value)
        signature.bind()
    except (TypeError, ValueError):
        return False
    takes_anything = any(p.kind is p.VAR_POSITIONAL for p in signature.parameters.values())
    return isinstance(value, type) or not takes_anything


@contextmanager
def _as_module(path: Path) -> Iterator[types.ModuleType]:
    """A module that can import the files beside it.

    All of them are forgotten afterwards. So two models can each have a `layers.py`, and
    cloudpickle sends their code along to workers.
    """
    module = types.ModuleType(f"_feint_model_{path.stem.replace('.', '_')}")
    module.__file__ = str(path)
    folder, before = str(path.parent), set(sys.modules)
    was_importable = any(Path(entry).resolve() == path.parent for entry in sys.path)
    sys.modules[module.__name__] = module
    sys.path.insert(0, folder)
    try:
        yield module
    finally:
        new = {name: sys.modules[name] for name in set(sys.modules) - before}
        beside = {name for name in new if _lies_in(path.parent, new[name]) and not was_importable}
        for name in new:
            if name == module.__name__ or name.partition(".")[0] in beside:
                del sys.modules[name]
        if folder in sys.path:
            sys.path.remove(folder)


def _lies_in(folder: Path, module: Any) -> bool:
    # Not getattr, which would wake lazy modules.
    spec = inspect.getattr_static(module, "__spec__", None)
    if spec is None or "." in spec.name:
        return False
    places = spec.submodule_search_locations or [spec.origin or ""]
    return any(Path(place).parent == folder for place in places)
