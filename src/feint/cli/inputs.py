"""From the command line's text to a model, samples and a threat."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from feint.cli.options import DataOptions, ModelOptions, ThreatOptions, numbers
from feint.core.memmaps import empty_or_memmap, release
from feint.errors import InputError
from feint.files.data import Data, open_data, read_columns
from feint.files.data.labels import labels_called
from feint.files.models import Opened, open_model
from feint.models.estimators import UnpackedPipeline
from feint.threats.norms import NORMS, Pixels, Threat
from feint.threats.space import block_spans
from feint.threats.tabular import frames
from feint.threats.tabular.columns import Columns
from feint.threats.tabular.origin import check_several_classes

_SCALED = (
    "The model got the 8-bit values divided by 255. If it takes them raw, pass --domain 0,255."
)


def model_from(source: str, options: ModelOptions) -> Opened:
    mean, std = numbers("--mean", options.mean), numbers("--std", options.std)
    return open_model(source, trust=options.trust, mean=mean, std=std)


def classes_of(model: Opened | None) -> list[Any] | None:
    classes = None if model is None else getattr(model.model, "classes_", None)
    return None if classes is None else np.asarray(classes).tolist()


def named_classes(text: str) -> list[Any]:
    """The labels in --classes: numbers if all are whole, and otherwise text."""
    names = [name.strip() for name in text.split(",")]
    return (
        [int(name) for name in names]
        if all(name.removeprefix("-").isdecimal() for name in names)
        else names
    )


def classes_for(options: DataOptions, model: Opened, data: Data) -> list[Any] | None:
    """What the model's outputs must be. Names taken in sorted order must cover them all."""
    if options.classes is not None:
        return named_classes(options.classes)
    assumed = data.class_names and data.class_names != model.class_names and not model.is_estimator
    return list(range(len(data.class_names or ()))) if assumed else None


def size_from(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    sides = text.lower().split("x")
    if len(sides) > 2 or not all(side.isdecimal() and int(side) for side in sides):
        raise InputError(f"--size takes a side or HEIGHTxWIDTH, as in 224 or 32x48, not {text!r}.")
    return int(sides[0]), int(sides[-1])


def data_from(
    path: Path,
    options: DataOptions,
    model: Opened | None,
    seed: int,
    threat: ThreatOptions | None = None,
) -> Data:
    """The samples, laid out as the model needs. Without a model, as an estimator does."""
    hints: dict[str, Any] = {"flat": True}
    if model is not None:
        names = ("shape", "channel_axis", "resizing", "columns", "class_names")
        hints = {name: getattr(model, name) for name in names}
        hints |= {"flat": model.is_estimator, "classes": classes_of(model)}
    if options.classes is not None:
        hints |= {"classes": named_classes(options.classes), "class_names": None}
    parts = UnpackedPipeline(model.model) if model is not None and model.is_estimator else None
    if parts is not None:
        hints["encoded"] = lambda names: parts.lineage(names).categories
    if size := size_from(options.size):
        plain = {"crop_share": 1.0, "keep_aspect": False, "interpolation": "bilinear"}
        hints["resizing"] = (hints.get("resizing") or plain) | {"size": size}
    hints |= {"header": options.header, "decimal": options.decimal, "encoding": options.encoding}
    roles: dict[str, Any] = {
        "label": options.label,
        "drop": options.drop or (),
        "labelled": not options.no_labels,
    }
    path = path.expanduser()
    data = open_data(path, limit=options.limit, seed=seed, **roles, **hints)
    if threat is not None and threat.reference is not None:
        data = _with_reference(data, path, threat.reference.expanduser(), roles, hints)
    is_scaled = threat is not None and threat.domain == "auto" and threat.reference is None
    if parts is not None and getattr(data.x, "dtype", None) == np.uint8 and is_scaled:
        data.findings.append(_SCALED)
    if parts is None or parts.steps or data.kind != "table":
        return data
    return _with_category_dtypes(data, parts)


def _with_reference(
    data: Data, own_path: Path, path: Path, roles: dict[str, Any], hints: dict[str, Any]
) -> Data:
    """The reference is laid out as the data is, or holds the features alone."""
    if path.exists() and path.samefile(own_path):
        return data
    try:
        rows = open_data(path, **roles, **hints).x
    except InputError as error:
        try:
            rows = open_data(path, labelled=False, **hints).x
        except InputError:
            raise error from None
    return replace(data, reference=rows, reference_file=path)


def _with_category_dtypes(data: Data, parts: UnpackedPipeline) -> Data:
    """Trees that split categories themselves want them in that dtype, which CSV lacks."""
    import pandas as pd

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


def threat_from(options: ThreatOptions, data: Data) -> tuple[Threat, Any]:
    """The threat, and the samples in the form that it takes."""
    norms, x, named = {name.lower(): kind for name, kind in NORMS.items()}, data.x, options.domain
    if options.norm.lower() not in norms:
        raise InputError(f"--norm must be linf, l2, l1 or l0, not {options.norm!r}.")
    is_table = data.kind == "table"
    domain: Any
    has_rules = options.columns is not None or options.reference is not None
    if has_rules and named not in ("auto", "columns"):
        raise InputError("--columns and --reference give the domain, so leave --domain out.")
    if named == "columns" or has_rules or (named == "auto" and is_table):
        domain = _columns_from(options, data)
    elif named == "pixels" or (named == "auto" and x.dtype == np.uint8):
        domain = Pixels()
    elif named in ("auto", "continuous", "none"):
        domain, x = None if named == "none" else (0, 1), as_floats(x)
    elif not (
        isinstance(domain := numbers("--domain", named) if "," in named else None, list)
        and len(domain) == 2
    ):
        raise InputError(
            f"--domain must be auto, pixels, continuous, columns, none or LOW,HIGH, not {named!r}."
        )
    return norms[options.norm.lower()](numbers("--eps", options.eps), domain=domain), x


def _columns_from(options: ThreatOptions, data: Data) -> Columns:
    columns = read_columns(options.columns, data.x if data.reference is None else data.reference)
    if data.reference_file is not None:
        return columns.sourced(under_test=False, file=data.reference_file.name)
    if options.columns is None or columns.scales_from is not None:
        check_several_classes(data.y if data.reference is None else data.all_labels)
    return columns.sourced(under_test=True, labels_checked=True)


def label_from(option: str, text: str, model: Opened | None, data: Data | None = None) -> Any:
    """The label that some text stands for, in any spelling that a data file could have."""
    names = list(getattr(data, "class_names", None) or getattr(model, "class_names", None) or [])
    seen = [] if data is None or data.y is None else np.unique(data.y).tolist()
    known = classes_of(model) or list(range(len(names)))
    known = known if set(seen) <= set(known) else seen
    if len(matches := labels_called(text, known, names)) == 1:
        return matches[0]
    if text == "-1" and known == [0, 1]:
        return 0
    if text.isdecimal() and not matches and not (names or classes_of(model)):
        return int(text)
    raise InputError(
        f"{option} names {text!r}, but the labels are {str(names or known or 'numbers')[:200]}."
    )


def target_from(text: str | None, model: Opened | None, data: Data) -> Any:
    if text == "file" and data.targets is not None:
        return data.targets
    return None if text is None else label_from("--target", text, model, data)
