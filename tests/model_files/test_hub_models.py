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
from feint.files.data import open_data
from feint.files.models import open_model

PICTURE = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
X = torch.tensor(PICTURE).permute(2, 0, 1)[None] / 255
PHOTOS = [
    np.random.default_rng(1).integers(256, size=(*size, 3), dtype=np.uint8)
    for size in ((37, 54), (45, 30), (9, 9))
]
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


def scores_of_photos(opened, folder):
    """From image files to scores, as the command goes."""
    folder.mkdir(exist_ok=True)
    for place, photo in enumerate(PHOTOS):
        Image.fromarray(photo).save(folder / f"{place}.png")
    x = open_data(folder, opened, labelled=False).x
    return pickle.loads(cloudpickle.dumps(opened.model))(torch.tensor(x) / 255)


SQUARE = {"height": 16, "width": 16}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ViT", {"size": 16, "image_mean": MEAN, "image_std": STD}),
        ("ViT", {"size": 16, "resample": 0}),
        ("ViT", {"size": 16, "resample": 1}),
        ("ConvNext", {"size": {"shortest_edge": 16}, "crop_pct": 0.8}),
        ("MobileViT", {"size": {"shortest_edge": 31}, "crop_size": 16}),
        ("Perceiver", {"size": SQUARE, "crop_size": {"height": 20, "width": 20}}),
        ("EfficientNet", {"size": SQUARE}),
        ("DeiT", {"size": {"height": 12, "width": 25}, "crop_size": SQUARE}),
        ("Bit", {"do_resize": False, "crop_size": SQUARE}),
    ],
)
def test_transformers_models_score_photos_as_their_library_does(tmp_path, name, settings):
    processor = getattr(transformers, f"{name}ImageProcessor")(**settings)
    network, opened = saved(tmp_path, processor), open_model(f"hf:{tmp_path}")
    assert (opened.shape, opened.class_names) == ((3, 16, 16), ["cat", "dog"])
    inputs = processor([Image.fromarray(photo) for photo in PHOTOS], return_tensors="pt")
    scores = scores_of_photos(opened, tmp_path / "photos")
    torch.testing.assert_close(scores, network(**inputs).logits)


def test_arrays_are_resized_as_files_are_and_the_models_own_size_is_kept(tmp_path):
    saved(tmp_path, transformers.ConvNextImageProcessor(size={"shortest_edge": 16}, resample=0))
    opened, path = open_model(tmp_path), tmp_path / "x.npy"

    def read(x):
        np.save(path, x[None])
        return open_data(path, opened, labelled=False)

    np.testing.assert_allclose(read(PHOTOS[0] / 255).x, read(PHOTOS[0]).x / 255, atol=1e-6)
    with pytest.raises(feint.InputError, match="without normalisation"):
        read(PHOTOS[0] / 127 - 1)
    data = read(PICTURE)
    assert (data.x[0] == PICTURE.transpose(2, 0, 1)).all() and data.findings[
        0
    ].code == "images_not_cropped"


def test_a_processor_that_gives_no_one_size(tmp_path):
    saved(tmp_path, transformers.ViTImageProcessor(do_resize=False))
    opened = open_model(tmp_path)
    assert (opened.shape, opened.size, opened.resize) == ((3, None, None), None, None)
    saved(tmp_path, transformers.BitImageProcessor(size=16, do_center_crop=False))
    with pytest.raises(feint.InputError, match="37 by 54 pixels to 16 by 23"):
        scores_of_photos(open_model(tmp_path), tmp_path / "photos")


def test_a_multi_label_model_is_refused(tmp_path):
    saved(tmp_path, problem_type="multi_label_classification")
    with pytest.raises(feint.InputError, match="multi_label"):
        feint.load_model(tmp_path)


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


def saved_by_timm(folder, **changes):
    network = timm.create_model("test_resnet", num_classes=2).eval()
    for weight in network.parameters():  # Its blocks start at zero, which hides the pixels.
        torch.nn.init.normal_(weight, std=0.3, generator=torch.Generator().manual_seed(0))
    save_file(network.state_dict(), folder / "model.safetensors")
    config = {"input_size": [3, 16, 16], "crop_pct": 0.9, "interpolation": "bicubic"}
    config |= {"mean": MEAN, "std": STD} | changes
    settings = {"architecture": "test_resnet", "num_classes": 2, "label_names": ["cat", "dog"]}
    (folder / "config.json").write_text(json.dumps(settings | {"pretrained_cfg": config}))
    return network, timm.data.create_transform(**config)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"crop_mode": "border"},
        {"crop_mode": "squash", "interpolation": "nearest"},
        {"input_size": [3, 16, 24], "interpolation": "lanczos"},
    ],
)
def test_timm_models_score_photos_as_their_library_does(tmp_path, changes):
    network, transform = saved_by_timm(tmp_path, **changes)
    expected = network(torch.stack([transform(Image.fromarray(photo)) for photo in PHOTOS]))
    scores = scores_of_photos(open_model(tmp_path), tmp_path / "photos")
    torch.testing.assert_close(scores, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("prefix", ["timm:", "hf:", ""])
def test_timm_models_bring_their_preprocessing(tmp_path, prefix):
    network, _ = saved_by_timm(tmp_path)
    opened = open_model(f"{prefix}{tmp_path}")
    assert opened.class_names == ["cat", "dog"] and opened.channel_axis == 1
    mean, std = (torch.tensor(values)[:, None, None] for values in (MEAN, STD))
    result = feint.attack(
        opened.model, PICTURE[None], None, feint.Linf(1 / 255), feint.attacks.FGSM()
    )
    np.testing.assert_allclose(result.clean_scores, network((X - mean) / std).detach(), rtol=1e-4)
    replaced = feint.load_model(f"{prefix}{tmp_path}", mean=0, std=1)
    torch.testing.assert_close(replaced(X), network(X))


def test_an_unknown_timm_name_is_bad_input():
    with pytest.raises(feint.InputError, match="Unknown model"):
        feint.load_model("timm:no_such_network")
