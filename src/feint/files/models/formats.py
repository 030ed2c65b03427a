"""Tells a file's format from its content, and opens it: pickles, skops and boosters' files here."""

import codecs
import json
import re
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from feint.core.findings import Finding
from feint.errors import InputError
from feint.files.models import programs
from feint.files.models.readers import RUNS_CODE, described, need, reading, require_trust
from feint.files.spec import ModelSpec

_PICKLE_STARTS = (
    *(bytes([0x80, protocol]) for protocol in range(2, 6)),
    # What joblib compresses with: zlib, gzip, bzip2, xz, lzma and lz4.
    *(b"x\x01", b"x^", b"x\x9c", b"x\xda", b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"]\0\0", b'\x04"M'),
)
_PICKLE_SUFFIXES = (".pkl", ".pickle", ".joblib", ".sav")  # Protocols 0 and 1 have no mark.
_EARLY_TORCH_MARK = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")

_KERAS = (
    "{path} is a Keras or TensorFlow model, which Feint attacks through ONNX. Convert it with "
    'model.export("model.onnx", format="onnx"), or with python -m tf2onnx.convert, and pass that.'
)
_UNKNOWN = (
    "{path} is in no format that Feint knows. It opens ONNX, torch.export, TorchScript, skops, "
    "XGBoost, LightGBM, pickle and joblib files. For any other, write a function that loads the "
    "model, and pass file.py:function."
)
_BUILD = (
    "Write a function that builds the network, calls its load_state_dict(weights) and returns it, "
    "and pass file.py:function. In Python, pass the network itself."
)
_STOPPED_EARLY = Finding(
    "early_stopping",
    "The model was trained with early stopping, so Feint uses its first {rounds} rounds, as "
    "XGBClassifier does.",
)
_UNSAVED = "Save the model with its save_model method, and pass that file."


def open_file(path: Path, trust: bool) -> ModelSpec:
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a regular file.")
        with path.open("rb") as file:
            head = file.read(512)
    except OSError as error:
        raise InputError(
            f"The model {path} cannot be read: {error.strerror}. Give a file's path, timm:NAME, "
            "hf:NAME or file.py:function."
        ) from error
    if not head:
        raise InputError(f"{path} is empty. Save the model again.")
    if head.startswith(b"PK\x03\x04"):
        return _open_archive(path, trust)
    if head[4:10] == b'\0\0\0\0{"':  # safetensors: the header's length, then the header
        raise _weights_only(path)
    if head.startswith(b"\x80") and _EARLY_TORCH_MARK in head[:32]:
        return _open_checkpoint(path, trust, is_early=True)
    if head.startswith(_PICKLE_STARTS):
        return _open_pickle(path, trust)
    text = codecs.decode(head, json.detect_encoding(head), "replace").lstrip()
    if text.startswith("{"):
        return _open_xgboost(path, is_binary=text[1:2] in tuple("LliIU$#"))
    if text.split()[:1] == ["tree"]:
        return _open_lightgbm(path)
    suffix = path.suffix.lower()
    if text.startswith("version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer. Fetch the model with git lfs pull.")
    if head.startswith(b"\x89HDF") or head[4:8] == b"TFL3" or path.name == "saved_model.pb":
        raise InputError(_KERAS.format(path=path))
    if head.startswith(b"\x08") or suffix == ".onnx":  # An ONNX file opens with its IR version.
        need("onnx", "onnx")
        need("onnxruntime", "onnx")
        from feint.files.models.onnx.classifiers import open_graph

        return open_graph(path)
    if suffix in _PICKLE_SUFFIXES:
        return _open_pickle(path, trust)
    raise InputError(_why_not(head, suffix).format(path=path))


def _why_not(head: bytes, suffix: str) -> str:
    if head.startswith(b"binf") or suffix in (".bst", ".xgb", ".model"):
        return (
            "{path} is no model that Feint knows. If it is in XGBoost's old binary format, load "
            'it in XGBoost 2 and call save_model("model.json").'
        )
    if suffix == ".t7" or (head[257:262] == b"ustar" and suffix in (".pt", ".pth")):
        return "{path} is in a Torch format too old to load safely. " + _BUILD
    return _KERAS if suffix == ".pb" else _UNKNOWN


def _open_archive(path: Path, trust: bool) -> ModelSpec:
    with reading(path, "a zip archive"), zipfile.ZipFile(path) as archive:
        names = {PurePosixPath(name).name for name in archive.namelist()}
    if names & {"archive_format", "serialized_exported_program.json"}:
        return described(programs.open_exported(path, trust))
    if "constants.pkl" in names:
        return described(programs.open_script(path, trust))
    if "data.pkl" in names:
        return _open_checkpoint(path, trust, is_early=False)
    if "schema.json" in names:
        return _open_skops(path, trust)
    if "model.weights.h5" in names:
        raise InputError(_KERAS.format(path=path))
    if all(name.endswith(".npy") for name in names):
        raise InputError(f"{path} holds arrays: data, or weights only. {_BUILD}")
    raise InputError(_UNKNOWN.format(path=path))


def check_folder(folder: Path) -> None:
    """Refuses a folder that neither transformers nor timm saved."""
    if (folder / "saved_model.pb").exists():
        raise InputError(_KERAS.format(path=folder))
    if not (folder / "config.json").is_file():
        raise InputError(f"{folder} is a folder with no config.json. Name the model's own file.")


def _weights_only(path: Path) -> InputError:
    return InputError(f"{path} holds weights only, not a model. {_BUILD}")


def _open_pickle(path: Path, trust: bool) -> ModelSpec:
    require_trust(path, trust, f"is a pickle or joblib file, {RUNS_CODE}")
    import joblib

    with reading(path, "a pickle"):
        return _model_in(path, joblib.load, path)


def _open_checkpoint(path: Path, trust: bool, *, is_early: bool) -> ModelSpec:
    """`is_early` is for the format of PyTorch before 1.6, which is no zip archive."""
    if is_early and trust is not True:
        raise InputError(
            f"{path} is in a PyTorch format too old to load safely, and most such files hold "
            f"weights only. {_BUILD}",
            cure="If it holds a whole model, and you trust where it came from, pass `trust=True`.",
        )
    with reading(path, "a PyTorch checkpoint"):
        if trust is not True:
            # This reads the pickle's instructions, and runs none.
            if not torch.serialization.get_unsafe_globals_in_checkpoint(path):
                raise _weights_only(path)
            require_trust(path, trust, f"is a pickle from torch.save, {RUNS_CODE}")
        with path.open("rb") as file:
            return _model_in(path, torch.load, file, map_location="cpu", weights_only=False)


def _open_skops(path: Path, trust: bool) -> ModelSpec:
    skops = need("skops.io", "skops")
    with reading(path, "a skops file"):
        types = skops.get_untrusted_types(file=path)
        if types:
            reason = "which could run code or crash the process"
            require_trust(
                path, trust, f"holds types that skops does not trust ({', '.join(types)}), {reason}"
            )
        return _model_in(path, skops.load, path, trusted=types)


def _model_in(path: Path, load: Any, *arguments: Any, **options: Any) -> ModelSpec:
    try:
        content = load(*arguments, **options)
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"{path} refers to code that cannot be imported here ({error}). Install it, or write "
            "a function that imports it and loads the model, and pass file.py:function."
        ) from error
    if isinstance(content, Mapping):
        if any(callable(part) or hasattr(part, "predict") for part in content.values()):
            raise InputError(
                f"{path} holds a dictionary, with the keys {list(content)[:10]}. Write a function "
                "that returns the model in it, and pass file.py:function."
            )
        raise _weights_only(path)
    if isinstance(content, torch.Tensor):
        raise _weights_only(path)
    return described(content)


def _open_xgboost(path: Path, *, is_binary: bool) -> ModelSpec:
    with reading(path, "an XGBoost model"):
        content = path.read_bytes()
        if not is_binary:
            # XGBoost's own parser takes neither byte order marks nor leading blanks.
            document = json.loads(content)
            if "gradient_booster" not in document.get("learner", ()):
                raise InputError(f"{path} is JSON, but no model that XGBoost saved. {_UNSAVED}")
            content = json.dumps(document, ensure_ascii=False).encode()
        xgboost = need("xgboost", "boosting")
        model = booster = xgboost.Booster(model_file=bytearray(content))
        findings = []
        # The classifier has rules of its own: where to stop, and where to cut a raw score.
        if json.loads(booster.attr("scikit_learn") or "{}").get("_estimator_type") == "classifier":
            model = xgboost.XGBClassifier()
            model.load_model(bytearray(content))
            rounds = int(booster.attr("best_iteration") or sys.maxsize) + 1
            if rounds < booster.num_boosted_rounds():
                findings.append(_STOPPED_EARLY.format(rounds=rounds))
        return described(model, (booster.num_features(),), findings)


def _open_lightgbm(path: Path) -> ModelSpec:
    with reading(path, "a LightGBM model"):
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
        lines = [line.strip(" \t") for line in re.split("\r\n?|\n", text.strip())]
        if "end of trees" not in lines:
            raise InputError(f"{path} is a LightGBM model that is cut short or damaged. {_UNSAVED}")
        # Given byte offsets, LightGBM ends the whole process if an editor has shifted them.
        kept = (line for line in lines if not line.startswith("tree_sizes="))
        booster = need("lightgbm", "boosting").Booster(model_str="\n".join(kept) + "\n")
        return described(booster, (booster.num_feature(),))
