"""Image classifiers from timm and transformers, by name or folder. No remote code runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor, nn

from feint.core.findings import Finding
from feint.errors import InputError
from feint.files.models.batches import fit
from feint.files.models.readers import need, reading
from feint.files.spec import ModelSpec, Resize
from feint.models.normalize import normalized
from feint.models.outputs import unwrap

_REPLACED = Finding(
    "normalisation_replaced", "The given mean or std replaces the one that the model came with."
)


@dataclass(frozen=True)
class _Preprocessing:
    """What a hub's library does to a picture.

    Attributes:
        channels: Those that the network takes.
        mean, std: Of values in [0, 1], for each of those.
        size, resize: What comes before the normalisation, unless a picture keeps its size.
    """

    channels: int
    mean: Any
    std: Any
    bgr: bool = False
    size: tuple[int, int] | None = None
    resize: Resize | None = None


class HubModel(nn.Module):
    """Takes images in [0, 1] and gives logits."""

    def __init__(self, network: nn.Module, channels: int, bgr: bool) -> None:
        super().__init__()
        self.network, self.channels, self.bgr = network, channels, bgr

    def forward(self, x: Tensor) -> Tensor:
        x = fit(x, (self.channels, None, None))
        return unwrap(self.network(x.flip(1) if self.bgr else x))


def open_timm(name: str, mean: Any, std: Any) -> ModelSpec:
    timm = need("timm", "hub")
    if Path(name, "config.json").is_file():
        name = f"local-dir:{name}"
    elif "/" in name and ":" not in name:
        name = f"hf-hub:{name}"
    with reading(name, "a timm model"):
        network = timm.create_model(name, pretrained=True)
        config = timm.data.resolve_model_data_config(network)
        transform = timm.data.create_transform(**config, normalize=False)
    if not network.num_classes:
        raise InputError(f"{name} gives features and has no classes. Name a classifier.")

    def resize(image: Image.Image) -> Image.Image:
        return _picture(transform(image).numpy())

    channels, height, width = config["input_size"]
    own = _Preprocessing(channels, config["mean"], config["std"], False, (height, width), resize)
    return _spec(network, own, mean, std, _timm_class_names(timm, network))


def _timm_class_names(timm: Any, network: Any) -> list[str] | None:
    names = network.pretrained_cfg.get("label_names")
    if isinstance(names, list):
        return [str(name) for name in names]
    if "imagenet" in str(network.pretrained_cfg.get("dataset")) or network.num_classes == 1000:
        subset = timm.data.infer_imagenet_subset(network)
        return subset and timm.data.ImageNetInfo(subset).label_descriptions()
    return None


def open_transformers(name: str, mean: Any, std: Any) -> ModelSpec:
    transformers = need("transformers", "hub")
    with reading(name, "a Hugging Face image classifier"):
        settings, _ = transformers.PretrainedConfig.get_config_dict(name)
        if "pretrained_cfg" in settings and "architecture" in settings:
            return open_timm(name, mean, std)
        network = _classifier(transformers, name, settings)
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        own = _measure(processor, getattr(network.config, "num_channels", 3))
        labels = network.config.id2label
        names = [str(labels[place]) for place in range(len(labels))]
    return _spec(network, own, mean, std, names)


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
    if (problem := settings.get("problem_type")) in ("multi_label_classification", "regression"):
        raise InputError(
            f"{name} has the problem_type {problem!r}, and Feint attacks classifiers that give "
            "each image one label."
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


def _spec(
    network: nn.Module, own: _Preprocessing, mean: Any, std: Any, names: list[str] | None
) -> ModelSpec:
    findings = [] if mean is None and std is None else [_REPLACED]
    mean, std = own.mean if mean is None else mean, own.std if std is None else std
    model = HubModel(normalized(network, mean, std), own.channels, own.bgr).eval()
    shape = (own.channels, *(own.size or (None, None)))
    return ModelSpec(model, shape, 1, own.size, own.resize, class_names=names, findings=findings)


def _measure(processor: Any, channels: int) -> _Preprocessing:
    """Processors spell their settings in many ways, so these are read off plain pictures."""

    def process(images: Sequence[Image.Image]) -> np.ndarray:
        return np.asarray(processor(images, return_tensors="pt")["pixel_values"], dtype=float)

    mode = "L" if channels == 1 else "RGB"
    batch = process([Image.new(mode, (64, 64), colour) for colour in ("black", "white", "red")])
    _, channels, height, width = batch.shape
    black, white, red = batch[:, :, height // 2, width // 2]
    std = 1 / (white - black)
    mean, bgr = -black * std, bool(red[-1] > black[-1] and channels == 3)
    name = type(processor).__name__

    def resize(image: Image.Image) -> Image.Image:
        levels = np.round(255 * (process([image])[0].T * std + mean)).T
        if levels.min() < 0 or levels.max() > 255:
            raise InputError(f"{name} pads images with values that no pixel has. Crop them first.")
        return _picture(levels[::-1] if bgr else levels)

    other = process([Image.new(mode, (47, 47))]).shape[2:]
    if other == (height, width):
        return _Preprocessing(channels, mean, std, bgr, (height, width), resize)
    if (other, height, width) == ((47, 47), 64, 64):
        return _Preprocessing(channels, mean, std, bgr)
    raise InputError(
        f"{name} gives each image a size that depends on its own. Load the model in a function "
        "of your own, and pass file.py:function."
    )


def _picture(planes: np.ndarray) -> Image.Image:
    pixels = np.moveaxis(planes, 0, -1).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if len(planes) == 1 else pixels)


READERS = {"timm": open_timm, "hf": open_transformers}
