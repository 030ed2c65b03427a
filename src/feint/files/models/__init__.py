"""Opens models from files, hubs and Python source."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from feint.core.arrays import as_array, as_tensor
from feint.core.call import Call
from feint.errors import InputError
from feint.files.models import formats, hubs, scripts
from feint.files.spec import ModelSpec
from feint.models.normalize import normalized

__all__ = ["ModelSpec", "load_model", "open_model"]

Source = str | os.PathLike[str]


def load_model(source: Source, *, trust: bool = False, mean: Any = None, std: Any = None) -> Any:
    """A model that is ready for `feint.evaluate`.

    Args:
        source: The path of an ONNX, `torch.export`, TorchScript, skops, XGBoost, LightGBM, pickle
            or joblib file; or `"timm:NAME"`, `"hf:NAME"` or `"file.py:function"`.
        trust: Allows the formats that can run code when loaded.
        mean, std: The model gets `(x - mean) / std`, as with `feint.normalized`. A hub model
            brings its own, which these replace.

    >>> import joblib, tempfile
    >>> from sklearn.linear_model import LogisticRegression
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = joblib.dump(LogisticRegression().fit([[0], [1]], [0, 1]), f"{folder}/model.joblib")
    ...     load_model(f"{folder}/model.joblib", trust=True)
    LogisticRegression()
    """
    return open_model(source, trust=trust, mean=mean, std=std).model


def open_model(
    source: Source, *, trust: bool = False, mean: Any = None, std: Any = None
) -> ModelSpec:
    """As `load_model`, with what the source says about the data that the model takes."""
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"source must be a path or a name, not a {type(source).__name__}.")
    # A Python file may draw or train its model, which must be the same each time.
    with Call(seed=0), torch.enable_grad():
        return _open(os.fspath(source), trust, mean, std)


def _open(source: str, trust: bool, mean: Any, std: Any) -> ModelSpec:
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (pathlib's raises on an unknown user)
    hub, colon, name = source.partition(":")
    if colon and hub in hubs.READERS:
        return hubs.READERS[hub](name, mean, std)
    if os.path.isdir(path):  # noqa: PTH112 (pathlib's raises on a name that is too long)
        formats.check_folder(path)
        return hubs.open_transformers(str(path), mean, std)
    if script := re.fullmatch(r"(.+\.py)(?::([\w.]*))?", str(path), re.IGNORECASE):
        spec = scripts.open_script(Path(script[1]), script[2])
    else:
        spec = formats.open_file(path, trust)
    if mean is None and std is None:
        return spec
    if spec.flat:
        raise InputError(
            "The model is an estimator.",
            cure="`mean=` and `std=` are for networks. Put a scaler in a pipeline with it.",
        )
    statistics = (0 if mean is None else mean, 1 if std is None else std)
    return replace(spec, model=_normalized(spec.model, *statistics))


def _normalized(model: Any, mean: Any, std: Any) -> Any:
    if isinstance(model, nn.Module):
        return normalized(model, mean, std)
    normalize = normalized(nn.Identity(), mean, std).double()

    def call(batch: Any) -> Any:
        """A plain function still gets batches of the data's own type."""
        if isinstance(batch, Tensor):
            return model(normalize(batch))
        return model(as_array(normalize(as_tensor(batch))))

    return call
