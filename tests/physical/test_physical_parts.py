from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import ndimage
from sign_cases import as_bytes, mean_colour, signs
from torch import nn

from feint import InputError, physical
from feint.physical import geometry
from feint.physical.camera import CameraParams
from feint.physical.geometry import as_layer
from feint.physical.masks import MaskBuilder, read_mask
from feint.physical.photos import locate


def shot(distance=1.0, angles=(0, 0, 0), blur=0.0):
    parts = ([distance], [angles], [[0, 0]], [[1]], [0], [blur], 0)
    return CameraParams(*(torch.tensor(part, dtype=torch.float32) for part in parts))


IMAGE = torch.rand(1, 1, 20, 20, generator=torch.Generator().manual_seed(0))


def test_views_match_plain_rotation_shrinking_and_scipys_blur():
    assert torch.allclose(shot().take(IMAGE), IMAGE, atol=1e-5)
    assert torch.allclose(shot(angles=(0, 0, 90)).take(IMAGE), IMAGE.rot90(-1, (2, 3)), atol=1e-5)
    halved = torch.nn.functional.avg_pool2d(IMAGE, 2)
    assert torch.allclose(shot(distance=2).take(IMAGE)[..., 5:15, 5:15], halved, atol=1e-5)
    blurred = ndimage.gaussian_filter(IMAGE[0, 0].numpy(), 1.2)
    assert np.allclose(shot(blur=1.2).take(IMAGE)[0, 0, 5:15, 5:15], blurred[5:15, 5:15], atol=1e-3)


def test_yaw_narrows_the_object_by_its_cosine_and_roll_keeps_its_shape():
    image = torch.zeros(1, 1, 60, 120)
    image[..., 24:36, 48:72] = 1
    assert float(shot(angles=(60, 0, 0)).take(image).sum()) == pytest.approx(144, 0.02)
    upright = shot(angles=(0, 0, 90)).take(image)[0, 0]
    assert float(upright[18:42, 54:66].sum()) == pytest.approx(288, 1e-3)


def test_a_layer_lands_inside_its_corners():
    from matplotlib.path import Path

    corners = np.array([[12.0, 5], [50, 14], [44, 33], [6, 38]])
    layer = as_layer(torch.ones(1, 40, 40), torch.ones(40, 40))
    stuck = locate(torch.zeros(1, 40, 60), corners).with_stickers(layer)[0].image[0].numpy()
    y, x = np.mgrid[:40, :60] + 0.5
    inside = Path(corners).contains_points(np.column_stack([x.ravel(), y.ravel()])).reshape(40, 60)
    assert (stuck[ndimage.binary_erosion(inside)] == 1).all()
    assert (stuck[~ndimage.binary_dilation(inside, np.ones((3, 3)))] == 0).all()


@pytest.mark.parametrize(("size", "area"), [((32, 32), 0.3), ((45, 70), 0.1), ((32, 32), 0.03)])
def test_any_boxes_are_cut_solid_on_the_object_and_within_the_area(size, area):
    outline, generator = geometry.disc(size, 0.75), torch.Generator().manual_seed(0)
    builder = MaskBuilder(outline, size, area, 8)
    for _ in range(3):
        starts = 24 * torch.rand(8, 2, generator=generator)
        boxes = torch.cat([starts, starts + 9 * torch.rand(8, 2, generator=generator)], 1)
        mask = builder.cut(boxes).numpy()
        assert 0 < mask.sum() <= area * outline.sum() and not (mask & ~outline.numpy()).any()
        assert (ndimage.binary_opening(mask, np.ones((3, 3))) == mask).all()
        assert ndimage.label(mask)[1] <= 8


def film(colours):
    return torch.eye(3)[list(colours)][:, :, None, None].repeat(1, 1, 8, 8)


def test_a_drive_by_counts_every_kth_frame_that_was_right_when_clean():
    frames, clean = film([2, 0, 2, 0, 1, 0, 0, 0, 2]), film([0, 1, 0, 1, 0, 1, 0, 1, 1])
    drive = physical.drive_by(mean_colour, frames, 0, 2, every=2)
    assert drive.frames["frame"].tolist() == [0, 2, 4, 6, 8]
    assert (drive.success_rate, drive.longest_run, drive.cost.gradients) == (3 / 5, 2, 0)
    assert physical.drive_by(mean_colour, frames, 0, every=2).success_rate == 4 / 5
    assert physical.drive_by(mean_colour, frames, 0, 2, every=2, clean=clean).success_rate == 2 / 4
    hopeless = physical.drive_by(mean_colour, frames, 1, every=8, clean=film([0] * 9))
    assert np.isnan(hopeless.success_rate) and "no rate" in repr(hopeless)
    with pytest.raises(InputError, match="as many frames"):
        physical.drive_by(mean_colour, frames, 0, every=2, clean=clean[:4])


def test_subfolders_are_read_only_if_a_folder_has_no_images_of_its_own(tmp_path):
    from PIL import Image

    (tmp_path / "masks").mkdir()
    Image.new("RGB", (8, 8), "blue").save(tmp_path / "masks" / "1.png")
    options = {"model": lambda x: np.asarray(x).mean((2, 3)), "label": 0, "every": 1}
    drive = physical.drive_by(frames=tmp_path, **options)
    assert drive.predictions.tolist() == [2] and drive.findings == []
    Image.new("RGB", (8, 8), "red").save(tmp_path / "1.png")
    drive = physical.drive_by(frames=tmp_path, **options)
    assert drive.predictions.tolist() == [0] and drive.findings[0].code == "subfolders_left_out"


def test_a_mask_is_where_an_image_is_bright_or_else_opaque(tmp_path):
    from PIL import Image

    marked = np.tri(5, 6, dtype=bool)
    colour = marked[..., None] * np.array([0, 255, 0], np.uint8)
    Image.fromarray(colour).save(tmp_path / "mask.png")
    holed = marked[..., None] * [0, 0, 0, 1]
    for mask in (
        marked[None, None],
        colour,
        colour.transpose(2, 0, 1),
        holed,
        tmp_path / "mask.png",
    ):
        assert np.array_equal(read_mask(mask, "mask"), marked)
    with pytest.raises(InputError, match="for all photos"):
        read_mask(np.stack([marked] * 4), "mask")


@pytest.mark.parametrize(
    "stated",
    [{"pretrained_cfg": {"input_size": (3, 9, 9)}}, {"config": SimpleNamespace(image_size=9)}],
)
def test_a_model_that_takes_any_size_gets_the_one_that_it_states(stated):
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    vars(model).update(stated)
    drive = physical.drive_by(model, signs(0, 2), 0, every=1)
    assert drive.settings["size"] == [9, 9] and drive.findings[0].code == "photos_resized"


def test_a_folder_is_read_in_number_order_and_only_where_needed(tmp_path):
    from PIL import Image

    for number in range(1, 12):
        (tmp_path / f"frame{number}.png").write_text("never opened")
    for number, colour in ((1, "red"), (6, "lime"), (11, "blue")):
        Image.new("RGB", (8 + number, 9), colour).save(tmp_path / f"frame{number}.png")
    names = ["$\\red$", "green", "blue"]
    drive = physical.drive_by(
        lambda x: np.asarray(x).mean((2, 3)), tmp_path, names[0], "blue", every=5, classes=names
    )
    assert drive.predictions.tolist() == names
    drive.plot().savefig(tmp_path / "plot.png", dpi=30)  # The label is no valid formula.


def test_a_model_that_gives_only_labels_can_be_driven_past_but_not_attacked():
    def model(x):
        return np.array(["red", "green", "blue"])[mean_colour(x).argmax(1).numpy()]

    drive = physical.drive_by(model, film([0] + [2] * 40 + [1]), "red", "blue", every=1)
    assert drive.predictions.tolist() == ["red"] + ["blue"] * 40 + ["green"]
    assert drive.success_rate == 40 / 42 and (drive.frames["confidence"] == 1).all()
    with pytest.raises(InputError, match="needs gradients"):
        physical.rp2(model, film([0]), "red", "blue")


@pytest.mark.parametrize("frames", [1, 5])
def test_a_model_gets_batches_in_the_layout_that_takes_them_or_else_single_images(frames):
    def pooled(x):  # Like a convolution, this also takes one bare image.
        if x.shape[-3] != 1:
            raise RuntimeError("expected 1 channels")
        return x.reshape(-1, 64).mean(1, keepdim=True) - 0.5

    grey = torch.ones(frames, 8, 8) if frames > 1 else torch.ones(8, 8)
    options = {"every": 1, "outputs": "logits"}
    drive = physical.drive_by(pooled, grey, 0, **options)
    assert drive.success_rate == 1 and drive.findings == []
    drive = physical.drive_by(lambda x: pooled(x.reshape(1, 1, 8, 8)), grey, 0, **options)
    assert drive.success_rate == 1
    assert [finding.code for finding in drive.findings] == ["one_sample_at_a_time"]


def test_a_scikit_learn_model_of_pixels_gets_stickers():
    from sklearn.linear_model import LogisticRegression

    x = as_bytes(torch.cat([signs(0, 10), signs(1, 10)])) / 255
    model = LogisticRegression().fit(x.reshape(20, -1), ["bar"] * 10 + ["post"] * 10)
    stickers = physical.rp2(model, x[:10], "bar", "post", steps=20)
    assert set(model.predict(stickers.apply(x[:10]).reshape(10, -1))) == {"post"}


def test_an_approach_gains_detail_and_keeps_the_photos_form():
    board = (np.indices((64, 64)) // 2).sum(0).astype(np.uint8) % 2 * 200
    frames = physical.approach(board, frames=6)
    assert frames.shape == (6, 64, 64) and frames.dtype == np.uint8
    assert frames[0].std() < 0.3 * frames[-1].std()
    assert np.array_equal(frames, physical.approach(board, frames=6))
