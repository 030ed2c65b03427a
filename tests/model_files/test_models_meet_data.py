"""Images on their way from a file into a model, through the command and in Python."""

import json

import numpy as np
import pytest
from onnx_graphs import noise, write
from PIL import Image

import feint
from feint.cli import main

GREY = np.random.default_rng(0).integers(0, 256, (12, 6, 6), np.uint8)
PLANES = GREY.reshape(4, 3, 6, 6)[..., :5, :5].repeat(3, 0)


def linear(folder, shape, images):
    """A graph that takes `shape`, and its labels for the images, flattened as they are."""
    weights = noise(images[0].size, 3)
    weights -= weights.mean(0)
    path = write(folder, [1, *shape], ("Flatten", ...), ("MatMul", ..., weights))
    return path, (images.reshape(len(images), -1) @ weights).argmax(1)


def as_npz(folder, x, y):
    np.savez(folder / "data.npz", x=x, y=y)
    return folder / "data.npz"


def as_files(folder, x, y):
    for place, (image, label) in enumerate(zip(x, y, strict=True)):
        (folder / "data" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / "data" / str(label) / f"{place}.png")
    return folder / "data"


@pytest.fixture
def evaluate(capsys):
    """The command's clean accuracy, or its error."""

    def run(*words):
        with pytest.raises(SystemExit) as stop:
            main(["evaluate", *map(str, words), "--eps", "0", "--effort", "quick", "--json"])
        printed = capsys.readouterr()
        if stop.value.code:
            return " ".join(printed.err.split())
        return json.loads(printed.out)["clean_accuracy"]

    return run


@pytest.mark.parametrize("shape", [(36,), (36, 1), (1, 36), (1, 1, 36), (36, 1, 1), (1, 36, 1)])
def test_grey_images_are_flattened_for_a_flat_input(tmp_path, evaluate, shape):
    model, y = linear(tmp_path, shape, GREY)
    assert evaluate(model, as_files(tmp_path, GREY, y)) == 1
    for x in (GREY, GREY[:, None] / 255, GREY / 255):
        assert evaluate(model, as_npz(tmp_path, x, y)) == 1
    assert feint.evaluate(model, GREY, y, feint.Linf(0)).clean_accuracy == 1
    assert "--size" in evaluate(model, as_npz(tmp_path, GREY[:, :3, :3], y))


@pytest.mark.parametrize("shape", [(75,), (75, 1), (1, 1, 75)])
def test_colour_images_are_flattened_only_where_their_order_is_known(tmp_path, evaluate, shape):
    model, y = linear(tmp_path, shape, PLANES)
    assert evaluate(model, as_npz(tmp_path, PLANES, y)) == 1
    assert evaluate(model, as_npz(tmp_path, PLANES.reshape(12, 75), y)) == 1
    assert feint.evaluate(model, PLANES, y, feint.Linf(0)).clean_accuracy == 1
    pictures = np.moveaxis(PLANES, 1, -1)
    assert "channels first or last" in evaluate(model, as_npz(tmp_path, pictures, y))
    assert "channels first or last" in evaluate(model, as_files(tmp_path, pictures, y * 0))
    with pytest.raises(feint.InputError, match="channels first or last"):
        feint.evaluate(model, pictures, y, feint.Linf(0))


@pytest.mark.parametrize(
    ("shape", "images"), [((9, 4), GREY), (("pixels", 1), GREY), ((3, 25), PLANES)]
)
def test_images_are_not_resized_into_patches_or_flat_planes(tmp_path, evaluate, shape, images):
    model, y = linear(tmp_path, shape, images)
    assert "rearranged" in evaluate(model, as_npz(tmp_path, images, y))


@pytest.mark.parametrize(
    "order",
    ["0,1,10,11,2,3,4,5,6,7,8,9", "0,1,2,3,4,5,6,7,8,9,10,11", "1,10,2", "1,2,10", "0,2,5"],
)
def test_numbered_folders_need_their_order_and_both_cures_work(tmp_path, evaluate, order):
    names = order.split(",")
    x = 255 * np.eye(16, dtype=np.uint8)[: len(names)].reshape(-1, 4, 4)
    weights = np.eye(16, len(names), dtype=np.float32) * 9 - 1
    model = write(tmp_path, ["n", 1, 4, 4], ("Flatten", ...), ("MatMul", ..., weights))
    folder = as_files(tmp_path, x, names)
    assert f"--classes {','.join(sorted(names))} for ImageFolder" in evaluate(model, folder)
    assert evaluate(model, folder, "--classes", order) == 1
    rows = [f"{name}/{place}.png,{place}" for place, name in enumerate(names)]
    (folder / "labels.csv").write_text("\n".join(["file,label", *rows]))
    assert evaluate(model, folder) == 1
