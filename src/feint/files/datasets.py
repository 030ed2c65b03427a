"""A PyTorch dataset or loader, read once into an array that may live on disk."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, RandomSampler

from feint.core.arrays import as_array
from feint.core.eval_mode import seeded
from feint.core.memmaps import stacked
from feint.errors import InputError

_INPUT_KEYS = ("x", "input", "inputs", "image", "img", "pixel_values", "features")
_LABEL_KEYS = ("y", "label", "labels", "target")
_BATCH = 64


def is_dataset(x: Any) -> bool:
    return isinstance(x, Dataset | DataLoader)


def read_dataset(source: Any, y: Any, seed: int) -> tuple[Tensor, Any]:
    """The samples, and their own labels unless `y` gives others.

    Reading once, with a seed, gives a shuffled loader or a random transform one fixed outcome.
    """
    loader = source if isinstance(source, DataLoader) else DataLoader(source, _BATCH)
    if y is not None and isinstance(loader.sampler, RandomSampler):
        raise InputError("The loader shuffles, so y would not line up with it. Pass y=None.")
    labels: list[np.ndarray] = []

    def batches() -> Iterator[np.ndarray]:
        for batch in _checked(loader):
            inputs, own = _split(batch)
            if own is not None:
                labels.append(as_array(own))
            yield as_array(inputs)

    with seeded(seed):
        x = stacked(batches())
    return torch.from_numpy(x), np.concatenate(labels) if y is None and labels else y


def _checked(loader: DataLoader) -> Iterator[Any]:
    if loader.batch_sampler is None:
        raise InputError(
            "The loader has batch_size=None. Pass its dataset, or give it a batch size."
        )
    try:
        yield from loader
    except (TypeError, RuntimeError) as error:
        if "default_collate" not in str(error) and "equal size" not in str(error):
            raise
        raise InputError(
            f"The dataset's samples must be tensors or arrays of one shape ({error}). Give it a "
            "transform that resizes them and makes tensors in [0, 1]."
        ) from error


def _split(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, Mapping):
        inputs, labels = (
            next((batch[k] for k in keys if k in batch), None)
            for keys in (_INPUT_KEYS, _LABEL_KEYS)
        )
        if inputs is None:
            raise InputError(
                f"The dataset's samples have none of the keys {', '.join(_INPUT_KEYS)}."
            )
        return inputs, labels
    if isinstance(batch, tuple | list):
        return batch[0], batch[1] if len(batch) > 1 else None
    return batch, None
