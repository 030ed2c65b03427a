"""Image classifiers from timm and transformers, by name or folder. No remote code runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from feint.errors import InputError
from feint.files.models.batches import fit
from feint.files.models.opened import Opened, need, reading
from feint.models.borrowing import seeded
from feint.models.normalize import normalized
from feint.models.outputs import unwrap

_REPLACED = "The given mean or std replaces the one that the model came with."
_BICUBIC = 3  # Pillow's number for it


class HubModel(nn.Module):
    """Takes images in [0, 1] and gives logits."""

    def __init__(self, network: nn.Module, channels: int, mean: Any, std: Any, bgr: bool) -> None:
        super().__init__()
        self.network, self.channels, self.bgr = normalized(network, mean, std), channels, bgr

    def forward(self, x: Tensor) -> Tensor:
        x = fit(x, (self.channels, None, None))
        return unwrap(self.network(x.flip(1) if self.bgr else x))


def open_timm(name: str, mean: Any, std: Any) -> Opened:
    timm = need("timm", "hub")
    if Path(name, "config.json").is_file():
        name = f"local-dir:{name}"
    elif "/" in name and ":" not in name:
        name = f"hf-hub:{name}"
    with reading(name, "a timm model"), seeded(0), torch.inference_mode(False):
        network = timm.create_model(name, pretrained=True)
        config = timm.data.resolve_model_data_config(network)
    if not network.num_classes:
        raise InputError(f"{name} gives features and has no classes. Name a classifier.")
    squashed = config.get("crop_mode") == "squash"
    geometry = (config["crop_pct"], not squashed, config["interpolation"] == "bicubic")
    own = (config["mean"], config["std"])
    names = _timm_class_names(timm, network)
    return _opened(network, config["input_size"], geometry, own, (mean, std), names)


def _timm_class_names(timm: Any, network: Any) -> list[str] | None:
    names = network.pretrained_cfg.get("label_names")
    if isinstance(names, list):
        return [str(name) for name in names]
    if "imagenet" in str(network.pretrained_cfg.get("dataset")) or network.num_classes == 1000:
        subset = timm.data.infer_imagenet_subset(network)
        return subset and timm.data.ImageNetInfo(subset).label_descriptions()
    return None


def open_transformers(name: str, mean: Any, std: Any) -> Opened:
    transformers = need("transformers", "hub")
    with reading(name, "a Hugging Face image classifier"), seeded(0), torch.inference_mode(False):
        settings, _ = transformers.PretrainedConfig.get_config_dict(name)
        if "pretrained_cfg" in settings and "architecture" in settings:
            return open_timm(name, mean, std)
        network = _classifier(transformers, name, settings)
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        shape, own, bgr = _measure(processor, getattr(network.config, "num_channels", 3))
        labels = network.config.id2label
        names = [str(labels[place]) for place in range(len(labels))]
    return _opened(network, shape, _geometry(processor, shape[1]), own, (mean, std), names, bgr)


def _classifier(transformers: Any, name: str, settings: dict[str, Any]) -> Any:
    # Quantised models fetch kernels, which are code, from the hub.
    custom = (
        "auto_map" in settings and settings.get("model_type") not in transformers.CONFIG_MAPPING
    )
    if custom or settings.get("quantization_config"):
        raise InputError(
            f"{name} needs code from the hub, which Feint never runs. If you trust it, load it in "
            "a function of your own, and pass file.py:function."
        )
    load = transformers.AutoModelForImageClassification.from_pretrained
    safely = {"trust_remote_code": False, "weights_only": True, "output_loading_info": True}
    # Left open, the attention is the file's to choose, and it may name a kernel on the hub.
    try:
        network, loaded = load(name, attn_implementation="sdpa", **safely)
    except ValueError:
        network, loaded = load(name, attn_implementation="eager", **safely)
    missing = sorted(key for key in loaded["missing_keys"] if "num_batches_tracked" not in key)
    if missing:
        raise InputError(
            f"{name} has no weights for {', '.join(missing[:3])}, so its predictions would be "
            "random. Name a model that was trained to classify images."
        )
    return network.float()


def _measure(processor: Any, channels: int) -> tuple[Sequence[int], tuple[Any, Any], bool]:
    """The shape, mean, deviation and channel order that the processor really applies.

    Processors spell these in many ways, so they are read off black, white and red pictures.
    """
    from PIL import Image

    mode = "L" if channels == 1 else "RGB"
    pictures = [Image.new(mode, (64, 64), colour) for colour in ("black", "white", "red")]
    batch = np.asarray(processor(pictures, return_tensors="pt")["pixel_values"], dtype=float)
    black, white, red = batch[:, :, batch.shape[2] // 2, batch.shape[3] // 2]
    std = 1 / (white - black)
    return batch.shape[1:], (-black * std, std), bool(red[-1] > black[-1] and channels == 3)


def _geometry(processor: Any, height: int) -> tuple[float, bool, bool]:
    """The share that is kept, whether the aspect is, and whether resizing is bicubic."""
    size = dict(processor.size or {})
    edge, share = size.get("shortest_edge"), getattr(processor, "crop_pct", None)
    bicubic, kind = processor.resample == _BICUBIC, type(processor).__name__
    if kind.startswith("ConvNext") and edge and edge >= 384:
        return 1.0, False, bicubic
    if kind.startswith("Levit") and edge:
        share = 224 / 256
    return min(1.0, share or height / (edge or size.get("height") or height)), bool(edge), bicubic


def _opened(
    network: nn.Module,
    shape: Sequence[int],
    geometry: tuple[float, bool, bool],
    own: tuple[Any, Any],
    given: tuple[Any, Any],
    names: list[str] | None,
    bgr: bool = False,
) -> Opened:
    mean, std = (theirs if ours is None else ours for theirs, ours in zip(own, given, strict=True))
    share, keep_aspect, bicubic = geometry
    resizing = {
        "size": tuple(shape[1:]),
        "crop_share": float(share),
        "keep_aspect": keep_aspect,
        "interpolation": "bicubic" if bicubic else "bilinear",
    }
    model = HubModel(network, shape[0], mean, std, bgr).eval()
    findings = [_REPLACED] if any(values is not None for values in given) else []
    return Opened(model, tuple(shape), 1, resizing, names, findings=findings)


READERS = {"timm": open_timm, "hf": open_transformers}
