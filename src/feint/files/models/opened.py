"""What opening a model gives, and the pieces that every format's reader uses."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

from feint.errors import InputError
from feint.files.data.layout import is_row
from feint.models.connect import recognise
from feint.models.estimators import UnpackedPipeline

Shape = tuple[int | None, ...]

_CHANNELS = (1, 3, 4)


@dataclass(frozen=True)
class Opened:
    """A model, and what its file says about the data that it takes.

    Attributes:
        model: Ready for `feint.evaluate`.
        shape: One sample's shape, with `None` for a free axis. `None` if unknown.
        channel_axis: 1 or -1, in a batch of images.
        resizing: A hub model's `size` (height, width), and its library's own `resize`.
        columns: The names of the features that it was fitted on.
        findings: What Feint noticed while reading it, in sentences.
    """

    model: Any
    shape: Shape | None = None
    channel_axis: int | None = None
    resizing: dict[str, Any] | None = None
    class_names: list[str] | None = None
    columns: list[str] | None = None
    is_estimator: bool = False
    findings: list[str] = field(default_factory=list)


def described(model: Any, findings: tuple[str, ...] = ()) -> Opened:
    """Any model, with whatever it says about itself."""
    parts = recognise(model)
    shape = getattr(model, "sample_shape", None)
    notes = [*findings, *getattr(model, "feint_notes", ())]
    if not isinstance(parts, UnpackedPipeline):
        return Opened(model, shape, _channel_axis(shape), findings=notes)
    assert parts.classes is not None
    names = getattr(parts.whole, "feature_names_in_", None)
    columns = None if names is None else [str(name) for name in names]
    if columns == [f"Column_{place}" for place in range(len(columns or ()))]:
        columns = None  # LightGBM's names for columns that had none
    width = len(columns) if columns else getattr(parts.whole, "n_features_in_", None)
    shape = shape or ((int(width),) if width else None)
    classes = [str(label) for label in parts.classes.tolist()]
    return Opened(model, shape, _channel_axis(shape), None, classes, columns, True, notes)


def _channel_axis(shape: Shape | None) -> int | None:
    if shape is None or len(shape) != 3 or is_row(shape):
        return None
    return 1 if shape[0] in _CHANNELS else -1 if shape[-1] in _CHANNELS else None


def need(package: str, extra: str) -> Any:
    try:
        return import_module(package)
    except ImportError as error:
        raise InputError(
            f"This model needs {package}, which cannot be imported ({error}). "
            f'In a clone of Feint, run: pip install ".[{extra}]"'
        ) from error


def require_trust(path: Path, trust: bool, reason: str) -> None:
    if trust is not True:
        raise InputError(
            f"{path} {reason}. If you trust where it came from, pass --trust, or trust=True in "
            "Python."
        )


@contextmanager
def reading(source: object, kind: str) -> Iterator[None]:
    """Turns whatever a library raises about a bad file into an error that names the file."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        cause = str(error).partition("Stack trace:")[0].strip()[:500]
        raise InputError(
            f"{source} cannot be loaded as {kind}. {type(error).__name__}: {cause}"
        ) from error
