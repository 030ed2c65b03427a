"""The pieces that every format's reader uses."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from feint.core.findings import Finding
from feint.core.images import FILE_DEPTHS, channel_ends
from feint.errors import InputError
from feint.files.spec import ModelSpec, Shape, is_row
from feint.models.connect import recognise
from feint.models.estimators import UnpackedPipeline
from feint.models.external import External

RUNS_CODE = "which can run any code when it is loaded"


def described(
    model: Any, shape: Shape | None = None, findings: Iterable[Finding] = ()
) -> ModelSpec:
    """Any model, with whatever it says about itself besides what its file has said."""
    parts = recognise(model)
    findings = list(findings)
    if isinstance(model, External):
        shape, findings = model.sample_shape, [*findings, *model.notes]
    classes = getattr(model, "classes_", None)
    spec = ModelSpec(
        model,
        shape,
        _channel_axis(shape),
        classes=None if classes is None else np.asarray(classes).tolist(),
        findings=findings,
    )
    return _with_columns(spec, parts) if isinstance(parts, UnpackedPipeline) else spec


def _channel_axis(shape: Shape | None) -> int | None:
    if shape is None or len(shape) != 3 or is_row(shape):
        return None
    return next(iter(channel_ends(shape, FILE_DEPTHS)), None)


def _with_columns(spec: ModelSpec, parts: UnpackedPipeline) -> ModelSpec:
    assert parts.classes is not None
    names = getattr(parts.whole, "feature_names_in_", None)
    columns = [str(name) for name in (() if names is None else names)]
    if columns == [f"Column_{place}" for place in range(len(columns))]:
        columns = []  # LightGBM's names for columns that had none
    width = len(columns) or getattr(parts.whole, "n_features_in_", None)
    return replace(
        spec,
        shape=spec.shape or ((int(width),) if width else None),
        flat=True,
        columns=columns or None,
        categories=lambda names: parts.lineage(names).categories,
        class_names=[str(label) for label in parts.classes.tolist()],
    )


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
            f"{path} {reason}.", cure="If you trust where it came from, pass `trust=True`."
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
