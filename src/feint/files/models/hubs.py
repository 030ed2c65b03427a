"""Image classifiers from timm and transformers, by name or folder. No remote code runs."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from feint.core.eval_mode import seeded
from feint.errors import InputError
from feint.files.models import processors
from feint.files.models.batches import fit
from feint.files.models.opened import Opened, need, reading
from feint.models.normalize import normalized
from feint.models.outputs import unwrap

_REPLACED = "The given mean or std replaces the one that the model came with."


class HubModel(nn.Module):
    """Takes images in [0, 1] and gives logits."""

    def __init__(
        self, network: nn.Module, channels: int | None, mean: Any, std: Any, bgr: bool
    ) -> None:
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
        own = processors.of_timm(timm, timm.data.resolve_model_data_config(network))
    if not network.num_classes:
        raise InputError(f"{name} gives features and has no classes. Name a classifier.")
    return _opened(network, own, (mean, std), _timm_class_names(timm, network))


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
        own = processors.of_transformers(processor, getattr(network.config, "num_channels", 3))
        labels = network.config.id2label
        names = [str(labels[place]) for place in range(len(labels))]
    return _opened(network, own, (mean, std), names)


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


def _opened(
    network: nn.Module,
    own: processors.Preprocessing,
    given: tuple[Any, Any],
    names: list[str] | None,
) -> Opened:
    mean = own.mean if given[0] is None else given[0]
    std = own.std if given[1] is None else given[1]
    model = HubModel(network, own.shape[0], mean, std, own.bgr).eval()
    resizing = None if own.resize is None else {"size": own.shape[1:], "resize": own.resize}
    findings = [_REPLACED] if any(values is not None for values in given) else []
    return Opened(model, own.shape, 1, resizing, names, findings=findings)


READERS = {"timm": open_timm, "hf": open_transformers}
