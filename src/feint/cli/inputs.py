"""From the command line's text to samples, labels, a threat and a method."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from feint import attacks
from feint.cli.options import SharedOptions
from feint.core.arrays import rows_of
from feint.core.memmaps import empty_or_memmap, release
from feint.core.options import Options
from feint.errors import InputError
from feint.files.data import Data, open_data, read_columns
from feint.files.data.label_matching import labels_called
from feint.files.spec import ModelSpec
from feint.models.estimators import UnpackedPipeline
from feint.search.search import Method
from feint.threats.domains import Pixels
from feint.threats.norms import NORMS, Threat
from feint.threats.space import block_spans
from feint.threats.tabular import frames
from feint.threats.tabular.columns import Columns
from feint.threats.tabular.origin import check_several_classes


def check(options: SharedOptions) -> None:
    """Refuses what is wrong whatever the files hold."""
    Options(**options.keywords())
    _threat(options, options.domain if isinstance(options.domain, list) else None)
    if (options.columns or options.reference) and options.domain not in ("auto", "columns"):
        raise InputError("--columns and --reference give the domain, so leave --domain out.")


def data_from(path: Path, spec: ModelSpec, options: SharedOptions) -> Data:
    """The samples, laid out as the model needs."""
    if options.classes is not None:
        spec = replace(spec, classes=options.classes, class_names=None)
    if options.size is not None:
        spec = replace(spec, size=options.size)
    read = partial(
        open_data,
        spec=spec,
        header=options.header,
        decimal=options.decimal,
        encoding=options.encoding,
    )
    with_roles = partial(
        read, label=options.label, drop=options.drop or (), labelled=not options.no_labels
    )
    path = path.expanduser()
    data = with_roles(path, limit=options.limit, seed=options.seed)
    reference = options.reference.expanduser() if options.reference else path
    if not (reference.exists() and reference.samefile(path)):
        # The reference is laid out as the data is, or holds the features alone.
        try:
            rows = with_roles(reference).x
        except InputError as error:
            try:
                rows = read(reference, labelled=False).x
            except InputError:
                raise error from None
        data = replace(data, reference=rows, reference_file=reference)
    if spec.flat and spec.model is not None and data.kind == "table":
        return _with_category_dtypes(data, UnpackedPipeline(spec.model))
    return data


def _with_category_dtypes(data: Data, parts: UnpackedPipeline) -> Data:
    """Trees that split categories themselves want them in that dtype, which CSV lacks."""
    if parts.steps:
        return data
    reference, named = frames.as_frame(data.reference, "The reference").copy(), parts.named(data.x)
    kinds = {}
    for place, (name, values) in enumerate(data.x.items()):
        is_text = not frames.holds_numbers(values)
        if is_text and parts.goes_by_codes and place not in named:
            raise InputError(
                f"Column {name!r} holds text, and the model's file does not say which code each "
                "category had in training. Give the codes in that column, or save the model again "
                "with a newer version of its library."
            )
        if not (is_text or place in named) or name not in reference:
            continue
        if place in named and parts.library == "xgboost":  # It refuses other categories.
            reference[name] = reference[name].where(reference[name].isin(named[place]))
        kinds[name] = pd.CategoricalDtype(frames.categories(pd.concat([reference[name], values])))
    return replace(data, x=data.x.astype(kinds), reference=reference.astype(kinds))


def as_floats(x: Any) -> Any:
    """8-bit images in [0, 1]. Anything else stays as it is."""
    if getattr(x, "dtype", None) != np.uint8:
        return x
    floats = empty_or_memmap(x.shape, np.float32)
    for span in block_spans(x.shape):
        floats[span] = x[span] / np.float32(255)
        release(x)
    return floats


def with_held_out(sets: dict[str, Any], seed: int) -> dict[str, Any]:
    """A validation or test set that is not given takes a third of the training set."""
    x, y = sets["train"]
    thirds = np.array_split(np.random.default_rng(seed).permutation(len(y)), 3)
    parts = {"train": np.arange(len(y))}
    for name, rows in zip(("validation", "test"), thirds, strict=False):
        if name not in sets:
            parts[name], parts["train"] = rows, np.setdiff1d(parts["train"], rows)
    return sets | {name: (rows_of(x, rows), y[rows]) for name, rows in parts.items()}


def threat_from(options: SharedOptions, data: Data) -> tuple[Threat, Any]:
    """The threat, and the samples in the form that it takes."""
    x, domain = data.x, options.domain
    has_rules = options.columns is not None or options.reference is not None
    if domain == "columns" or has_rules or (domain == "auto" and data.kind == "table"):
        domain = _columns_from(options, data)
    elif domain == "pixels" or (domain == "auto" and x.dtype == np.uint8):
        domain = Pixels()
    elif domain in ("auto", "continuous", "none"):
        domain, x = None if domain == "none" else (0, 1), as_floats(x)
    return _threat(options, domain), x


def _threat(options: SharedOptions, domain: Any) -> Threat:
    return NORMS[options.norm.capitalize()](options.eps, domain=domain)


def _columns_from(options: SharedOptions, data: Data) -> Columns:
    columns = read_columns(options.columns, data.x if data.reference is None else data.reference)
    if data.reference_file is not None:
        return columns.sourced(under_test=False, file=data.reference_file.name)
    if options.columns is None or columns.scales_from is not None:
        check_several_classes(data.y if data.reference is None else data.all_labels)
    return columns.sourced(under_test=True, labels_checked=True)


def label_from(option: str, text: str, spec: ModelSpec, data: Data | None = None) -> Any:
    """The label that some text stands for, in any spelling that a data file could have."""
    names = (data.class_names if data else None) or spec.class_names or []
    seen = [] if data is None or data.y is None else np.unique(data.y).tolist()
    known = spec.classes or list(range(len(names)))
    known = known if set(seen) <= set(known) else seen
    if len(matches := labels_called(text, known, names)) == 1:
        return matches[0]
    if text == "-1" and known == [0, 1]:
        return 0
    if text.isdecimal() and not matches and not (names or spec.classes):
        return int(text)
    raise InputError(
        f"{option} names {text!r}, but the labels are {str(names or known or 'numbers')[:200]}."
    )


def method_from(options: SharedOptions) -> Any:
    if options.method is None and not options.settings:
        return None
    kinds: dict[str, Any] = {"cw": attacks.CarliniWagner}
    for name in set(attacks.__all__) - {"Descent"}:
        if isinstance(kind := getattr(attacks, name), type) and issubclass(kind, Method):
            kinds[name.lower()] = kind
    kind = kinds.get((options.method or "").lower().replace("-", "").replace("_", ""))
    if kind is None:
        names = ", ".join(sorted(kinds))
        raise InputError(f"--method must be one of {names}, not {options.method!r}.")
    given, known = dict(options.settings or ()), list(kind.__dataclass_fields__)
    if unknown := given.keys() - known:
        raise InputError(
            f"{kind.__name__} has no setting {unknown.pop()!r}. Its settings are {known}."
        )
    return kind(**given)
