import copy
import json
import random
from functools import cache
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sign_cases import NAMES, as_bytes, mean_colour, signs, train_reader

import feint
from feint import physical

PHOTOS, TEST = signs(0, 12, seed=10), signs(0, 8, seed=11)
STILL = physical.Views((1, 1), 0, 0, 0, 0, (1, 1), 0, 0, 0, 0)
reader = cache(train_reader)


def quick(model=None, photos=PHOTOS, label=0, target=1, **options):
    return physical.rp2(model or reader(), photos, label, target, **{"steps": 30} | options)


def codes(outcome):
    return [finding.code for finding in outcome.findings]


@cache
def found():
    return quick(test=TEST)


def test_found_stickers_work_on_other_photos_and_random_colours_do_not():
    stickers = found()
    assert stickers.success_rate > 0.9 and stickers.random_rate < 0.5
    assert (reader()(TEST).argmax(1) == 0).all()
    assert (reader()(stickers.apply(TEST)).argmax(1) == 1).all()
    assert 0.2 < stickers.coverage <= 0.3 and 1 <= stickers.pieces <= 8
    assert not (stickers.mask & ~stickers.outline).any()
    assert stickers.findings == [] and "not a field result" in repr(stickers).replace("\n", " ")
    assert json.loads(json.dumps(stickers.settings)) == stickers.settings


def test_the_rate_is_the_models_own_on_the_photos_that_were_right_when_clean():
    test = torch.cat([TEST, signs(2, 2)])
    stickers = quick(test=test, views=STILL, area=0.06)
    right = reader()(test).argmax(1) == 0
    fooled = reader()(stickers.apply(test, shaded=True)).argmax(1) == 1
    assert stickers.clean_accuracy == 0.8
    assert stickers.views["success"].tolist() == fooled.tolist() * 100
    assert stickers.success_rate == pytest.approx(float(fooled[right].float().mean()))


def test_the_judge_sees_8_bit_views_only():
    seen = []

    def model(x):
        if not x.requires_grad:
            seen.append(float((x * 255 - (x * 255).round()).abs().max()))
        return reader()(x)

    quick(model, steps=2)
    assert len(seen) > 4 and max(seen) < 1e-3


def test_a_linear_model_gets_the_best_colour_in_the_best_place():
    weights = torch.zeros(3, 16, 16)
    weights[:, 5:9, 8:12] = torch.tensor([1.0, -1.0, 1.0])[:, None, None]

    def model(x):
        return ((x - 0.5) * weights).sum((1, 2, 3)) - 30

    grey = torch.full((3, 16, 16), 0.5)
    palette = [(255, 0, 255), (0, 255, 0), (255, 255, 255), (0, 0, 0)]
    options = {"views": STILL, "palette": palette, "outline": "full", "outputs": "logits"}
    stickers = quick(model, grey, area=16 / 256, pieces=1, **options)
    assert torch.equal(stickers.mask, weights[0] > 0)
    assert torch.equal(stickers.sticker, (weights > 0).float())
    assert stickers.success_rate == 0 and codes(stickers)[-1] == "stickers_failed"


def test_apply_pastes_the_sticker_and_touches_nothing_else():
    stickers, photos = found(), torch.rand(3, 3, 16, 16, dtype=torch.float64)
    stuck = stickers.apply(photos)
    assert torch.equal(stuck[..., ~stickers.mask], photos[..., ~stickers.mask])
    assert torch.allclose(
        stuck.float(), torch.where(stickers.mask, stickers.sticker, photos.float())
    )
    large = stickers.apply(Image.new("RGB", (48, 48)))
    assert np.array_equal(np.asarray(large)[1::3, 1::3], as_bytes(stickers.sticker))
    dark, light = (stickers.apply(TEST[0] * share, shaded=True) for share in (0.25, 0.5))
    assert torch.allclose(2 * dark, light, atol=2 / 255)


def test_uint8_with_channels_last_gives_the_same_stickers():
    stickers = quick(photos=as_bytes(PHOTOS), test=as_bytes(TEST))
    assert stickers.sticker.dtype == np.uint8
    assert np.array_equal(stickers.sticker, as_bytes(found().sticker))
    assert np.array_equal(stickers.apply(as_bytes(TEST)), as_bytes(found().apply(TEST)))


@pytest.mark.parametrize(
    ("wrap", "cut"),
    [
        (lambda model: lambda x: model(x).softmax(1), False),
        (lambda model: lambda x: SimpleNamespace(logits=1000 * model(x) + 1e4), False),
        (lambda model: lambda x: 1e-9 * model(x), False),
        (lambda model: lambda x: model((x * 15).round() / 15), True),
        (lambda model: lambda x: model(x.detach()), True),
        (lambda model: lambda x: model(x.permute(0, 3, 1, 2)), False),
        (lambda model: copy.deepcopy(model).double(), False),
    ],
    ids=["softmax", "huge", "tiny", "rounding", "detach", "channels last", "float64"],
)
def test_a_models_wrapping_does_not_protect_it(wrap, cut):
    stickers = quick(wrap(reader()), test=TEST)
    assert stickers.success_rate > 0.9 and ("straight_through" in codes(stickers)) == cut


def test_large_files_a_mask_of_another_size_and_named_classes(tmp_path):
    for index, photo in enumerate(as_bytes(signs(0, 8, side=72))):
        Image.fromarray(photo).save(tmp_path / f"{index}.png")
    mask = np.zeros((8, 8, 3), np.uint8)
    mask[2:6, 2:6] = 255
    stickers = quick(
        None, tmp_path, "bar", "dot", classes=NAMES, mask=mask, palette=["red", "#fff"]
    )
    assert stickers.settings["size"] == [16, 16] and "16 by 16" in stickers.findings[0]
    assert np.array_equal(stickers.mask, np.kron(mask[..., 0] > 0, np.ones((9, 9), bool)))
    assert set(map(tuple, stickers.sticker[stickers.mask])) == {(255, 0, 0), (255, 255, 255)}
    assert stickers.success_rate > 0.9 and "'bar' as 'dot'" in stickers.verdict
    assert stickers.views["photo"].nunique() == 2


def test_stickers_follow_the_corners_of_a_small_object_in_a_scene():
    scenes, starts = torch.zeros(8, 3, 48, 64), [(5 * i, 30 - 4 * i) for i in range(8)]
    for scene, photo, (x, y) in zip(scenes, PHOTOS, starts, strict=False):
        scene[:, y : y + 16, x : x + 16] = photo
    corners = np.array(starts)[:, None] + [[0, 0], [16, 0], [16, 16], [0, 16]]
    stickers = quick(None, scenes[:5], corners=corners[:5], test=(scenes[5:], corners[5:]), size=16)
    assert stickers.settings["crop"] == 0 and stickers.success_rate > 0.9
    stuck = torch.cat([stickers.apply(scenes[:5]), stickers.apply(scenes[5:], corners[5:])])
    for scene, photo, (x, y) in zip(stuck, PHOTOS, starts, strict=False):
        assert torch.allclose(scene[:, y : y + 16, x : x + 16], stickers.apply(photo), atol=1e-6)


def test_one_misread_photo_does_not_send_the_search_to_another_size():
    def model(x):
        return mean_colour(x) * torch.tensor([1.0, 1.0 if x.shape[-1] == 32 else 9.0, 1.0])

    photos = torch.tensor([0.8, 0.3, 0.3])[:, None, None].expand(4, 3, 50, 50)
    assert quick(model, photos, steps=1).settings["size"] == [32, 32]
    with pytest.raises(feint.InputError, match="input size"):
        quick(model, photos[0])


def test_untargeted_on_one_grey_photo():
    def model(x):
        return x.mean((1, 2, 3)) - 0.5

    stickers = quick(model, np.full((12, 12), 0.48), 0, None, views=STILL, outputs="logits")
    assert stickers.success_rate == 1 and stickers.sticker.shape == (12, 12)
    assert codes(stickers)[0] == "test_photos_seen"
    assert len(stickers.plot().axes) == 10


def test_subtlety_keeps_colours_near_the_objects():
    def change(subtlety):
        stickers = quick(mask=found().mask, subtlety=subtlety)
        return (stickers.apply(TEST) - TEST).norm()

    assert change(10) < 0.8 * change(0)


def test_the_caller_is_left_as_found_and_the_seed_decides():
    model, photos = copy.deepcopy(reader()).train(), PHOTOS.clone()
    state = copy.deepcopy(model.state_dict())
    before = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    with torch.inference_mode():
        again = quick(model, photos, test=TEST)
    assert torch.equal(again.sticker, found().sticker)
    pd.testing.assert_frame_equal(again.views, found().views)
    assert not torch.equal(quick(test=TEST, seed=2**40).sticker, again.sticker)
    assert model.training and all(weight.grad is None for weight in model.parameters())
    assert all(torch.equal(value, state[name]) for name, value in model.state_dict().items())
    assert torch.equal(photos, PHOTOS) and torch.equal(before[0], torch.get_rng_state())
    assert (before[1] == np.random.get_state()[1]).all() and before[2] == random.getstate()


def test_nan_is_no_success_and_no_gradient_is_no_safety():
    def broken(x):
        return mean_colour(x) + torch.where(x.amax((1, 2, 3)) > 0.9, torch.nan, 0)[:, None]

    red = torch.tensor([0.5, 0.4, 0.4])[:, None, None].expand(3, 8, 8)
    stickers = quick(broken, red, 0, None, palette=["white"], views=STILL, steps=2)
    assert stickers.success_rate == 0 and codes(stickers)[0] == "nan_for_images"
    with pytest.warns(feint.FeintWarning, match="gradients are zero"):
        quick(lambda x: torch.tensor([2.0, 0]).expand(len(x), 2), steps=2)


def test_a_time_limit_is_kept_and_reported():
    stickers = quick(steps=10**6, time_limit=0.05)
    assert len(stickers.history) < 1000 and "time_limit" in codes(stickers)


def test_the_export_has_the_stated_size_and_keeps_existing_files(tmp_path):
    stickers, path = found(), tmp_path / "stickers.png"
    stickers.export(path, "40.64 cm", dpi=20)
    with Image.open(path) as picture:
        assert picture.size == (320, 320) and picture.info["dpi"] == pytest.approx((20, 20), 1e-3)
        cells = np.asarray(picture)[10::20, 10::20]
    assert np.array_equal(cells[..., 3], 255 * stickers.mask.numpy())
    assert np.array_equal(cells[..., :3], as_bytes(stickers.sticker))
    for arguments, cause in [
        ((path, "1 m"), "exists"),
        ((path, 75), "unit"),
        ((path, "99 m"), "dpi"),
        ((path.with_suffix(".jpg"), "1 m"), "PNG"),
    ]:
        with pytest.raises(feint.InputError, match=cause):
            stickers.export(*arguments)
    stickers.export(path, "81.28 cm", dpi=20, overwrite=True)
    with Image.open(path) as picture:
        assert picture.size == (640, 640)
        picture.rotate(90).save(path)
    with pytest.raises(feint.InputError):
        stickers.export(path, "1 m", dpi=20, overwrite=True)


def test_stickers_hold_on_a_simulated_approach():
    clean, film = (
        physical.approach(TEST[0], frames=50),
        physical.approach(found().apply(TEST[0]), frames=50),
    )
    drive = physical.drive_by(reader(), film, 0, 1, clean=clean)
    assert drive.success_rate == 1 and drive.frames["counted"].all()
    pasted = physical.drive_by(reader(), TEST, 0, 1, every=1, stickers=found())
    assert pasted.success_rate == 1 and "not a field result" in pasted.verdict


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"photos": PHOTOS * 255}, "Divide 0-255"),
        ({"photos": PHOTOS * torch.nan}, "NaN"),
        ({"photos": PHOTOS[:0]}, "empty"),
        ({"photos": torch.rand(2, 5, 16, 16)}, "1 or 3 channels"),
        ({"photos": "nowhere.png"}, "nowhere.png"),
        ({"label": 2}, "nothing to attack"),
        ({"label": "bar"}, "classes="),
        ({"target": 0}, "target"),
        ({"mask": np.zeros((16, 16))}, "empty"),
        ({"mask": np.ones((5, 16, 16))}, "one finite image"),
        ({"palette": []}, "palette"),
        ({"palette": ["no such colour"]}, "palette"),
        ({"palette": [(0, 0, 300)]}, "palette"),
        ({"corners": np.zeros((3, 4, 2))}, "for each photo"),
        ({"corners": [[0, 0], [16, 0], [0, 16], [16, 16]]}, "clockwise"),
        ({"corners": [[0, 0], [1, 0], [1, 1], [0, 1]]}, "in pixels"),
        ({"photos": 5}, "images, files or a folder"),
        ({"photos": PHOTOS.long()}, "Pass uint8"),
        ({"photos": [PHOTOS[0], PHOTOS[1, 0]]}, "the same channels"),
        ({"label": None}, "cannot be None"),
        ({"corners": 5}, "for each photo"),
        ({"test_corners": np.zeros((4, 2))}, "pass test too"),
        ({"crop": 0.1}, "pass corners too"),
        ({"crop": 10, "corners": [[0, 0], [16, 0], [16, 16], [0, 16]]}, "such as 0.1"),
        ({"palette": np.random.default_rng(0).random((2000, 3))}, "at most 1024"),
        ({"mask": np.eye(160)}, "Nothing is left"),
        ({"views": {"yaw": 10}}, "Views"),
        ({"size": "large"}, "number of pixels"),
        ({"area": 30}, "share"),
        ({"area": 0.001}, "No sticker fits"),
        ({"size": 40}, "size="),
        ({"test": TEST[:, :1]}, "channels"),
        ({"sed": 1}, "seed"),
    ],
)
def test_bad_input_names_its_cause(options, cause):
    with pytest.raises(feint.InputError, match=cause):
        quick(**options)
