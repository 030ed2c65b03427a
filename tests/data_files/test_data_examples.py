import csv
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import feint
from feint.files.data import open_data, read_columns, write_examples

AWKWARD = [
    *("=1+1", "+a", "-a", "@a", "\t=a", " =a", "'=a", "''", "'tis", "\uff1da", "a;=b", "# a"),
    *("007", "1e5", "1,5", "(3)", "NA", "None", "?", "", " ", "true", "inf", "label", "sep=;"),
    *(" a ", "a\xa0b", "e\u0301", 'a, "b"', "a\nb", "a\r\nb", "a\rb", "a|b", "a\0", "\ufeffa"),
]


def again(folder, data, x, **model):
    folder.mkdir()
    paths = write_examples(folder, data, SimpleNamespace(adversarial=x, label=data.y, target=None))
    assert sorted(paths) == sorted(folder.iterdir())
    back = open_data(folder, **model)
    assert back.y.tolist() == data.y.tolist()
    return back


def table(tmp_path, frame, y, **model):
    frame.assign(outcome=y).to_parquet(tmp_path / "in.parquet")
    return open_data(tmp_path / "in.parquet", label=-1, **model)


def test_every_value_survives_and_no_text_is_a_formula(tmp_path):
    count, rng = len(AWKWARD) + 1, np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "=text": [*AWKWARD, np.nan],
            "2024": rng.normal(size=count) * 10.0 ** rng.integers(-300, 300, count),
            "whole": [-0.0, np.nan, *range(count - 2)],
            "class": 2**62 + np.arange(count),
            "flag": np.arange(count) % 2 == 0,
        }
    )
    model = {"classes": ["-1", "=b"]}
    data = table(tmp_path, frame, np.resize(model["classes"], count), **model)
    back = again(tmp_path / "out", data, data.x, **model)
    pd.testing.assert_frame_equal(back.x, frame, check_exact=True)
    assert np.signbit(back.x.whole[0])
    with (tmp_path / "out/examples.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    texts = [*header, *(row[at] for row in rows for at in (0, -1))]
    assert not any(text.lstrip().startswith(tuple("=+-@\uff1d")) for text in texts)
    assert [float(row[1]) for row in rows] == frame["2024"].tolist()


@pytest.mark.parametrize("text", AWKWARD)
def test_one_row_of_awkward_text_survives(tmp_path, text):
    names = [text or "a", "other"]
    frame = pd.DataFrame([[text, text]], columns=names)
    for place, model in enumerate(({}, {"columns": names})):
        data = table(tmp_path, frame, [0], **model)
        back = again(tmp_path / str(place), data, data.x, **model)
        pd.testing.assert_frame_equal(back.x, frame)


def test_types_that_csv_lacks_are_kept_beside_it(tmp_path):
    frame = pd.DataFrame({"a": np.float32([0.1, 0.7]), "b": pd.Categorical(["u", "v"])})
    data = table(tmp_path, frame, [0, 1])
    pd.testing.assert_frame_equal(again(tmp_path / "out", data, data.x).x, frame)
    assert open_data(tmp_path / "out/examples.csv").x.a.tolist() == frame.a.tolist()


def test_a_table_without_names_survives(tmp_path):
    (tmp_path / "in.data").write_text("1,0.5,3,20\n0,1.5,4,21\n")
    data = open_data(tmp_path / "in.data", label=0, drop=-1)
    pd.testing.assert_frame_equal(again(tmp_path / "out", data, data.x).x, data.x)


@pytest.mark.parametrize(
    "model",
    [
        {},
        {"shape": (1, 8, 8)},
        {"shape": (8, 8)},
        {"shape": (8, 8, 4), "channel_axis": -1},
        {"shape": (3, 3, 3), "channel_axis": 1},
        {"shape": (192,), "flat": True, "size": (8, 8)},
        {"size": (8, 8), "resize": lambda image: image.resize((11, 11)).crop((1, 1, 9, 9))},
    ],
)
def test_images_are_not_resized_or_rescaled_again(tmp_path, model):
    for name in ("a/=x.png", "a/=X.bmp", "b/=x.png", "b/x..\\..\\y.png"):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (12, 10)).save(tmp_path / "in" / name)
    data = open_data(tmp_path / "in", **model)
    x = np.random.default_rng(0).integers(0, 256, data.x.shape, np.uint8)
    for place, examples in enumerate((x, np.float32(x / 255), x * 0.999)):
        back = again(tmp_path / str(place), data, examples, **model)
        assert back.x.dtype == examples.dtype and np.array_equal(back.x, examples)
    with pytest.raises(feint.InputError, match="empty folder"):
        write_examples(tmp_path / "0", data, None)


def test_attacked_images_are_still_adversarial(case, tmp_path):
    model, x, y = case
    np.savez(tmp_path / "in.npz", x=(x[:, 0] * 255).round().numpy(), y=y.numpy())
    data = open_data(tmp_path / "in.npz", limit=12)
    result = feint.attack(model, data.x, data.y, feint.Linf(0.2), feint.attacks.PGD(steps=5))
    (tmp_path / "out").mkdir()
    assert write_examples(tmp_path / "out", data, result)[0].suffix == ".png"
    back = open_data(tmp_path / "out")
    wrong = model.eval()(torch.from_numpy(back.x) / 255).argmax(1).numpy() != back.y
    assert result.counts["broken"] and (wrong == result.success).all()


def test_attacked_rows_are_still_adversarial(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"size": rng.normal(size=60), "land": rng.choice(["NA", "US"], 60)})
    y = np.where(frame["size"] > 0, "big", "small")
    steps = make_column_transformer((OneHotEncoder(), ["land"]), remainder="passthrough")
    model = make_pipeline(steps, LogisticRegression()).fit(frame, y)
    frame.assign(kind=y).to_csv(tmp_path / "in.csv")
    hints = {"columns": model.feature_names_in_, "classes": model.classes_, "flat": True}
    data = open_data(tmp_path / "in.csv", label="kind", limit=10, **hints)
    result = feint.attack(
        model, data.x, data.y, feint.L2(domain=read_columns(None, data.reference))
    )
    (tmp_path / "out").mkdir()
    (path,) = write_examples(tmp_path / "out", data, result)
    back = open_data(path, **hints)
    assert (model.predict(back.x) != back.y).all() and (back.y == y[data.rows]).all()


def test_a_table_attacked_as_a_tensor_is_still_written_as_one(tmp_path):
    data = table(tmp_path, pd.DataFrame({"a": [0.5, 1.5], "b": [1, 2]}), [0, 1])
    examples = torch.tensor([[0.1, 1], [1.7, 2]])
    back = again(tmp_path / "out", data, examples)
    assert list(back.x) == ["a", "b"] and np.array_equal(back.x, examples.numpy())
