"""timm and transformers models, from tiny local folders."""

import json
import pickle

import cloudpickle
import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

import feint
from feint.files.models import open_model

PICTURE = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
X = torch.tensor(PICTURE).permute(2, 0, 1)[None] / 255
MEAN, STD = (0.1, 0.2, 0.3), (0.4, 0.5, 0.6)


def saved(folder, processor=None, kind="ViTForImageClassification", **changes):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 8}
    config = transformers.ViTConfig(image_size=16, id2label={0: "cat", 1: "dog"}, **sizes)
    network = getattr(transformers, kind)(config).eval()
    network.save_pretrained(folder)
    (processor or transformers.ViTImageProcessor(size=16)).save_pretrained(folder)
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | changes))
    return network


@pytest.mark.parametrize(
    ("name", "settings", "share", "keep_aspect"),
    [
        ("ViT", {"size": 16, "image_mean": MEAN, "image_std": STD}, 1, False),
        ("ConvNext", {"size": {"shortest_edge": 16}, "crop_pct": 0.8}, 0.8, True),
        ("MobileViT", {"size": {"shortest_edge": 32}, "crop_size": 16}, 0.5, True),
    ],
)
def test_transformers_models_bring_their_preprocessing(
    tmp_path, name, settings, share, keep_aspect
):
    processor = getattr(transformers, f"{name}ImageProcessor")(**settings)
    network, opened = saved(tmp_path, processor), open_model(f"hf:{tmp_path}")
    assert (opened.shape, opened.class_names) == ((3, 16, 16), ["cat", "dog"])
    geometry = {"size": (16, 16), "crop_share": share, "keep_aspect": keep_aspect}
    assert geometry.items() <= opened.resizing.items()
    inputs = processor(Image.fromarray(PICTURE), do_resize=False, return_tensors="pt")
    model = pickle.loads(cloudpickle.dumps(opened.model))
    torch.testing.assert_close(model(X), network(**inputs).logits)


def test_a_model_without_a_trained_head_is_refused(tmp_path):
    saved(tmp_path, kind="ViTModel")
    with pytest.raises(feint.InputError, match="no weights for classifier"):
        feint.load_model(tmp_path)


def test_a_models_own_code_never_runs(tmp_path):
    code = {"AutoConfig": "own.Config", "AutoModelForImageClassification": "own.Model"}
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    saved(tmp_path, model_type="own", auto_map=code)
    with pytest.raises(feint.InputError, match="never runs"):
        feint.load_model(f"hf:{tmp_path}", trust=True)
    saved(tmp_path, auto_map=code, attn_implementation="flash_attention_2")
    assert feint.load_model(f"hf:{tmp_path}")(X).shape == (1, 2)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("prefix", ["timm:", "hf:", ""])
def test_timm_models_bring_their_preprocessing(tmp_path, prefix):
    network = timm.create_model("test_resnet", num_classes=2).eval()
    save_file(network.state_dict(), tmp_path / "model.safetensors")
    geometry = {"input_size": [3, 16, 16], "crop_pct": 0.9, "interpolation": "bicubic"}
    settings = {"architecture": "test_resnet", "num_classes": 2, "label_names": ["cat", "dog"]}
    settings["pretrained_cfg"] = geometry | {"mean": MEAN, "std": STD}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    opened = open_model(f"{prefix}{tmp_path}")
    assert opened.class_names == ["cat", "dog"] and opened.channel_axis == 1
    assert list(opened.resizing.values()) == [(16, 16), 0.9, True, "bicubic"]
    mean, std = (torch.tensor(values)[:, None, None] for values in (MEAN, STD))
    result = feint.attack(
        opened.model, PICTURE[None], None, feint.Linf(1 / 255), feint.attacks.FGSM()
    )
    np.testing.assert_allclose(result.clean_scores, network((X - mean) / std).detach(), atol=1e-6)
    replaced = feint.load_model(f"{prefix}{tmp_path}", mean=0, std=1)
    torch.testing.assert_close(replaced(X), network(X))


def test_an_unknown_timm_name_is_bad_input():
    with pytest.raises(feint.InputError, match="Unknown model"):
        feint.load_model("timm:no_such_network")
