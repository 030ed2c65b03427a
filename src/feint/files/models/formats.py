"""Tells a file's format from its content, without loading it."""

import codecs
import json
import zipfile
from pathlib import Path, PurePosixPath

from feint.errors import InputError
from feint.files.models import boosters, pickles, programs
from feint.files.models.opened import Opened, described, need, reading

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


def open_file(path: Path, trust: bool) -> Opened:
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
        raise pickles.weights_only(path)
    if head.startswith(b"\x80") and _EARLY_TORCH_MARK in head[:32]:
        return pickles.open_checkpoint(path, trust, is_early=True)
    if head.startswith(_PICKLE_STARTS):
        return pickles.open_pickle(path, trust)
    text = codecs.decode(head, json.detect_encoding(head), "replace").lstrip()
    if text.startswith("{"):
        return boosters.open_xgboost(path, is_binary=text[1:2] in tuple("LliIU$#"))
    if text.split()[:1] == ["tree"]:
        return boosters.open_lightgbm(path)
    suffix = path.suffix.lower()
    if text.startswith("version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer. Fetch the model with git lfs pull.")
    if head.startswith(b"\x89HDF") or head[4:8] == b"TFL3" or path.name == "saved_model.pb":
        raise InputError(_KERAS.format(path=path))
    if head.startswith(b"\x08") or suffix == ".onnx":  # An ONNX file opens with its IR version.
        need("onnx", "onnx")
        need("onnxruntime", "onnx")
        from feint.files.models.onnx import open_graph

        return open_graph(path)
    if suffix in _PICKLE_SUFFIXES:
        return pickles.open_pickle(path, trust)
    raise InputError(_why_not(head, suffix).format(path=path))


def _why_not(head: bytes, suffix: str) -> str:
    if head.startswith(b"binf") or suffix in (".bst", ".xgb", ".model"):
        return (
            "{path} is no model that Feint knows. If it is in XGBoost's old binary format, load "
            'it in XGBoost 2 and call save_model("model.json").'
        )
    if suffix == ".t7" or (head[257:262] == b"ustar" and suffix in (".pt", ".pth")):
        return "{path} is in a Torch format too old to load safely. " + pickles.BUILD
    return _KERAS if suffix == ".pb" else _UNKNOWN


def _open_archive(path: Path, trust: bool) -> Opened:
    with reading(path, "a zip archive"), zipfile.ZipFile(path) as archive:
        names = {PurePosixPath(name).name for name in archive.namelist()}
    if names & {"archive_format", "serialized_exported_program.json"}:
        return described(programs.open_exported(path, trust))
    if "constants.pkl" in names:
        return described(programs.open_script(path, trust))
    if "data.pkl" in names:
        return pickles.open_checkpoint(path, trust, is_early=False)
    if "schema.json" in names:
        return pickles.open_skops(path, trust)
    if "model.weights.h5" in names:
        raise InputError(_KERAS.format(path=path))
    if all(name.endswith(".npy") for name in names):
        raise InputError(f"{path} holds arrays: data, or weights only. {pickles.BUILD}")
    raise InputError(_UNKNOWN.format(path=path))


def check_folder(folder: Path) -> None:
    """Refuses a folder that neither transformers nor timm saved."""
    if (folder / "saved_model.pb").exists():
        raise InputError(_KERAS.format(path=folder))
    if not (folder / "config.json").is_file():
        raise InputError(f"{folder} is a folder with no config.json. Name the model's own file.")
