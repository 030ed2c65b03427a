from functools import partial

import numpy as np
import pytest
from PIL import Image

from feint import InputError
from feint.files.data import limits, open_data

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
read_images = partial(open_data, labelled=False)


def fill(folder, *names, size=(6, 4), mode="RGB"):
    """Each image is as bright as its place among the names."""
    for level, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", size, level).convert(mode).save(folder / name, "PNG")
    return folder


def levels(data):
    return data.x.reshape(len(data), -1)[:, 0].tolist()


def test_class_folders_go_in_sorted_order_without_clutter(tmp_path):
    fill(tmp_path, "dog/10.PNG", "dog/9.png", "Zebra/a.JPG", "cat/more/a.png")
    fill(tmp_path, "__MACOSX/dog/._9.png", "dog/._9.png", "dog/Thumbs.db", ".DS_Store")
    (tmp_path / "dog" / "again").symlink_to(tmp_path)
    data = open_data(tmp_path)
    assert dict(zip(levels(data), data.y, strict=True)) == {0: 2, 1: 2, 2: 0, 3: 1}
    assert data.class_names == ["Zebra", "cat", "dog"] and len(data.findings) == 1
    assert data.x.shape == (4, 3, 4, 6) and data.x.dtype == np.uint8 and data.channel_axis == 1


@pytest.mark.parametrize(
    ("folders", "model", "expected"),
    [
        ("0 1 2", {}, [0, 1, 2]),
        ("00 01 02 03 04 05 06 07 08 09 10", {}, list(range(11))),
        ("7", {}, [7]),
        ("0 1 2 3 4 5 6 7 8 9 10", {}, "'10' may be the model's output 10, but it is output 2"),
        ("01 02", {}, "classes="),
        ("0 2 5", {}, "classes="),
        ("1 2", {"class_names": ["LABEL_0", "LABEL_1", "LABEL_2"]}, "classes="),
        ("1 2", {"class_names": ["tench", "goldfish", "shark"]}, [1, 2]),
        ("2 10", {"flat": True}, [2, 10]),
        ("00002 00010", {"classes": [2, 5, 10]}, [2, 10]),
        ("2 10", {"class_names": ["1", "10", "2"]}, [2, 1]),
        ("cat Sea_lion", {"class_names": ["sea lion, seal", "dog", "cat"]}, [2, 0]),
        ("a b", {"class_names": ["LABEL_0", "LABEL_1"]}, [0, 1]),
        ("a b", {"class_names": ["x", "y", "z"]}, "which of its 3 classes"),
        ("cat cow", {"class_names": ["cat", "dog"]}, "'cow'"),
        ("cat crane", {"class_names": ["cat", "crane", "crane"]}, "could be any"),
        ("1 other", {}, "both numbers and names"),
        ("cat", {}, "does not show which"),
        ("test train", {}, "splits"),
    ],
)
def test_folders_are_matched_to_the_models_classes(tmp_path, folders, model, expected):
    fill(tmp_path, *(f"{name}/a.png" for name in folders.split()))
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            open_data(tmp_path, **model)
    else:
        assert open_data(tmp_path, **model).y.tolist() == expected


def test_a_labels_file_names_images_as_people_write_them(tmp_path):
    fill(tmp_path, "images/a.png", "images/007.png", "images/c.PNG", "images/unlisted.png")
    (tmp_path / "credits.csv").write_text("file,author\n")
    labels = tmp_path / "labels.csv"
    labels.write_text("Target;Label;File\n1;5;C:\\images\\c.png\n2;6;007\n3;7;a.png\n")
    with pytest.raises(InputError, match=r"left out: 'images/unlisted.png'"):
        open_data(tmp_path)
    assert "unlisted.png" in open_data(labels).findings[0]
    (tmp_path / "images/unlisted.png").unlink()
    for path in (tmp_path, labels):
        data = open_data(path, shape=(3, 4, 6))
        assert levels(data) == [2, 1, 0] and data.names[1] == "images/007.png"
        assert data.y.tolist() == [5, 6, 7] and data.targets.tolist() == [1, 2, 3]
    for text, message in (("b.png,1", "Row 2 .*'b.png'"), ("a.png,1\na,2", "as row 2 does")):
        labels.write_text(f"file,label\n{text}\n")
        with pytest.raises(InputError, match=message):
            open_data(tmp_path)
    labels.rename(tmp_path / "labels.txt").write_text("a.png 3\nc.png 4\n007.png 5\n")
    assert open_data(tmp_path).y.tolist() == [3, 4, 5]


def test_without_labels_every_image_is_read(tmp_path):
    fill(tmp_path, "data/a/deep/1.JPEG", "data/a/2.png", "data/cover.png", "elsewhere/3.png")
    (tmp_path / "data/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/a/LICENSE").write_text("Free to use")
    data = read_images(tmp_path / "data")
    assert sorted(levels(data)) == [0, 1, 2, 3] and "'a/LICENSE'" in data.findings[0]


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("name", ["b/2.HEIC", "b/no suffix", "b/2.png_large", "2.ico", "link"])
def test_images_that_would_be_passed_over_are_named(tmp_path, name, labelled):
    fill(tmp_path, "a/1.png", "b/1.png", name)
    if name == "link":
        (tmp_path / name).unlink()
        (tmp_path / name).symlink_to(tmp_path / "unmounted")
    elif name.endswith("HEIC"):
        (tmp_path / name).write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(InputError, match=f"'{name}'"):
        open_data(tmp_path, labelled=labelled)


def test_further_pages_of_a_file_get_a_finding(tmp_path):
    first, second = (Image.new("L", (6, 4), level) for level in (1, 2))
    first.save(tmp_path / "stack.tif", save_all=True, append_images=[second])
    data = read_images(tmp_path)
    assert levels(data) == [1] and data.findings[0].code == "images_first_frame"


def test_only_the_sampled_images_are_decoded_and_a_damaged_one_is_named(tmp_path):
    fill(tmp_path, *(f"{place // 5}/{place}.png" for place in range(10)))
    data = open_data(tmp_path, limit=4)
    assert levels(data) == data.rows.tolist() and (data.y == data.rows // 5).all()
    place = min(set(range(10)) - set(data.rows))
    damaged = tmp_path / f"{place // 5}/{place}.png"
    damaged.write_bytes(damaged.read_bytes()[:45])
    assert (open_data(tmp_path, limit=4).x == data.x).all()
    with pytest.raises(InputError, match=f"{place}.png cannot be read"):
        open_data(tmp_path)


def test_images_as_people_have_them(tmp_path):
    def again(image, **options):
        image.save(tmp_path / "a.png", **options)
        return read_images(tmp_path / "a.png", shape=(None, None, 3)).x[0]

    turned = Image.Exif()
    turned[0x0112] = 6
    assert (again(Image.fromarray(PIXELS), exif=turned) == np.rot90(PIXELS, -1)).all()
    assert (again(Image.fromarray(PIXELS).quantize(256), transparency=0) == PIXELS).all()
    assert (again(Image.fromarray(np.dstack([PIXELS, PIXELS[..., 0]]))) == PIXELS).all()
    assert (again(Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257)) == PIXELS[..., :1]).all()
    assert read_images(tmp_path / "a.png", shape=(None, None)).x.shape == (1, 4, 6)


def test_images_are_laid_out_as_the_model_needs(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    grey = np.asarray(Image.fromarray(PIXELS).convert("L"))
    for model, expected in (
        ({"shape": (3, None, None)}, PIXELS.transpose(2, 0, 1)),
        ({"shape": (4, 6, 3)}, PIXELS),
        ({"channel_axis": -1}, PIXELS),
        ({"shape": (1, 4, 6), "channel_axis": 1}, grey[None]),
        ({"shape": (4, 6)}, grey),
        ({"shape": (72,), "flat": True}, PIXELS.ravel()),
        ({"shape": (24,), "flat": True}, grey.ravel()),
    ):
        assert np.array_equal(read_images(tmp_path, **model).x[0], expected)
    with pytest.raises(InputError, match="size="):
        read_images(tmp_path, shape=(25,), flat=True)


def test_grey_and_colour_mix_but_sizes_need_a_choice(tmp_path):
    fill(tmp_path, "1.png", mode="L")
    assert read_images(tmp_path).x.shape == (1, 1, 4, 6)
    fill(tmp_path, "10.png", "2.png")
    data = read_images(tmp_path)
    assert data.names == ["1.png", "2.png", "10.png"] and data.x.shape == (3, 3, 4, 6)
    fill(tmp_path, "3.png", size=(5, 5))
    with pytest.raises(InputError, match=r"3.png has 5 by 5.*size="):
        read_images(tmp_path)
    assert read_images(tmp_path, size=(8, 9)).x.shape == (4, 3, 8, 9)
    with pytest.raises(InputError, match="labelled=False"):
        open_data(tmp_path)


def test_images_are_resized_bilinearly(tmp_path):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (150, 230, 3), np.uint8))
    image.save(tmp_path / "a.png")
    data = read_images(tmp_path, size=(28, 30), channel_axis=-1)
    assert (data.x[0] == np.asarray(image.resize((30, 28), Image.Resampling.BILINEAR))).all()
    assert [finding.code for finding in data.findings] == ["images_resized"]
    for size in (28, (28, 30, 3), (28, 0)):
        with pytest.raises(InputError, match="size must be"):
            read_images(tmp_path, size=size)


def test_an_image_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "IMAGE_PIXELS", 23)
    with pytest.raises(InputError, match="24 pixels, and the limit is 23"):
        read_images(fill(tmp_path, "a.png"))
