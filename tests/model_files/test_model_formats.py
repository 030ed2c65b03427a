"""Every format but ONNX and the hubs, and the trust that each needs."""

import copy
import json
import pickle
import sys
import zipfile

import cloudpickle
import joblib
import lightgbm
import numpy as np
import pytest
import skops.io
import torch
import xgboost
from safetensors.torch import save_file
from sklearn.datasets import load_iris
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.tree import DecisionTreeClassifier
from torch import nn

import feint
from feint.files.models import open_model

X, Y = load_iris(return_X_y=True, as_frame=True)
X.columns = ["a", "b", "c", "d"]
IMAGES = torch.rand(5, 1, 4, 4, generator=torch.Generator().manual_seed(0))


class Tokens(nn.Module):
    """Has the batch size in an expand and in a view."""

    def __init__(self, pooled=False):
        super().__init__()
        self.pooled, self.drop = pooled, nn.Dropout()
        self.token, self.head = nn.Parameter(torch.ones(1, 1, 4)), nn.Linear(20, 3)

    def forward(self, x):
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x[:, 0]], 1)
        scores = self.head(self.drop(x.relu().view(x.shape[0], -1)))
        return scores.mean(0, keepdim=True) if self.pooled else scores


class Marker:
    """Leaves a file behind if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def shipped(model):
    return pickle.loads(cloudpickle.dumps(model))


def refusal(path, **options):
    with pytest.raises(feint.InputError) as caught:
        feint.load_model(path, **options)
    return str(caught.value)


@pytest.mark.parametrize("suffix", [".pkl", ".onnx", ".json", ".txt", ".skops", ".safetensors", ""])
@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        lambda thing, path: torch.save(thing, path, _use_new_zipfile_serialization=False),
        lambda thing, path: joblib.dump(thing, path, compress=3),
        lambda thing, path: path.write_bytes(pickle.dumps(thing)),
        lambda thing, path: path.write_bytes(pickle.dumps(thing, 0)),
    ],
)
def test_no_code_runs_without_trust_whatever_the_suffix(tmp_path, save, suffix):
    path = tmp_path / f"model{suffix}"
    save(Marker(tmp_path / "ran"), path)
    assert str(path) in refusal(path) and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("compress", [0, 3, "gzip", "bz2", "xz"])
def test_a_pickled_estimator_loads_with_trust(tmp_path, compress):
    model, path = DecisionTreeClassifier().fit(X, Y), tmp_path / "model.bin"
    joblib.dump(model, path, compress=compress)
    assert "trust=True" in refusal(path)
    opened = open_model(path, trust=True)
    assert opened.flat and (opened.model.predict(X) == Y).all()
    assert (opened.columns, opened.shape, opened.class_names) == (list(X), (4,), ["0", "1", "2"])
    assert "pipeline" in refusal(path, trust=True, mean=0.5)


def test_skops_needs_trust_for_every_type_that_skops_does_not_trust(tmp_path):
    path, linear = tmp_path / "model.skops", LogisticRegression(max_iter=500).fit(X, Y)
    skops.io.dump(linear, path)
    assert np.array_equal(feint.load_model(path).coef_, linear.coef_)
    for model, part in (
        (RandomForestClassifier(2), "_tree.Tree"),
        (HistGradientBoostingClassifier(max_iter=2), "TreePredictor"),
        (KNeighborsClassifier(), "KDTree"),
        (xgboost.XGBClassifier(n_estimators=2, n_jobs=1), "Booster"),
    ):
        skops.io.dump(model.fit(X, Y), path)
        assert part in refusal(path) and "trust=True" in refusal(path, trust="no")
        assert (feint.load_model(path, trust=True).predict(X) == model.predict(X)).all()
    skops.io.dump(make_pipeline(FunctionTransformer(copy.copy), linear).fit(X, Y), path)
    assert "copy.copy" in refusal(path) and "trust=True" in refusal(path)
    assert (feint.load_model(path, trust=True).predict(X) == linear.predict(X)).all()


@pytest.mark.parametrize("trust", [False, True])
def test_weights_alone_are_refused_with_the_cure(tmp_path, trust):
    weights = nn.Linear(2, 2).state_dict()
    torch.save(weights, tmp_path / "plain.pt")
    torch.save({"epoch": 3, "state_dict": weights}, tmp_path / "nested.ckpt")
    torch.save(weights, tmp_path / "early.pth", _use_new_zipfile_serialization=False)
    save_file(weights, tmp_path / "model.safetensors")
    np.savez(tmp_path / "arrays.npz", **weights)
    for path in tmp_path.iterdir():
        message = refusal(path, trust=trust)
        assert "weights only" in message and "file.py:function" in message


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"a,b\n1,2\n", "no format"),
        (b"\x89HDF\r\n\x1a\n", 'format="onnx"'),
        (b"binf\0\0\0?", "old binary format"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b'{"tree_info": []}', "save_model"),
        (b'{"learner": {"gradient_booster"', "cannot be loaded"),
        (b"tree\nversion=v4\n", "cut short"),
        (b"PK\x03\x04cut", "zip archive"),
    ],
)
def test_other_files_are_refused_with_the_cause(tmp_path, content, cause):
    (tmp_path / "model").write_bytes(content)
    assert cause in refusal(tmp_path / "model", trust=True)


def test_folders_missing_files_and_missing_extras(tmp_path, monkeypatch):
    assert "config.json" in refusal(tmp_path) and "No such file" in refusal(tmp_path / "absent")
    with zipfile.ZipFile(tmp_path / "model.keras", "w") as archive:
        archive.writestr("model.weights.h5", "")
    assert "through ONNX" in refusal(tmp_path / "model.keras")
    (tmp_path / "model.onnx").write_bytes(b"\x08\x07")
    for package in ("onnxruntime", "timm"):
        monkeypatch.setitem(sys.modules, package, None)
    assert ".[onnx]" in refusal(tmp_path / "model.onnx")
    assert ".[hub]" in refusal("timm:resnet18")


@pytest.mark.parametrize("form", ["1", "3", "dynamic", "pooled", "script", "whole"])
def test_saved_networks_take_any_batch_with_gradients(tmp_path, form):
    network, path = Tokens(form == "pooled").eval(), tmp_path / "model.pt2"
    if form == "script":
        torch.jit.script(network).save(path)
    elif form == "whole":
        torch.save(network, path)
    else:
        free = ({0: torch.export.Dim("batch", max=4)},) if form == "dynamic" else None
        example = IMAGES[: 3 if form in ("3", "dynamic") else 1].clone()
        torch.export.save(torch.export.export(network, (example,), dynamic_shapes=free), path)
    assert "trust=True" in refusal(path)
    opened = open_model(path, trust=True)
    assert bool(opened.findings) == (form == "pooled")
    assert opened.shape == (None if form in ("script", "whole") else (1, 4, 4))
    network.pooled = False
    ours, theirs = (
        feint.attack(model, IMAGES, None, feint.Linf(0.1), feint.attacks.BIM())
        for model in (copy.deepcopy(shipped(opened.model)), network)
    )
    assert torch.equal(ours.attempt, theirs.attempt) and not torch.equal(ours.attempt, IMAGES)


class Levels(nn.Module):
    def forward(self, x):
        return (x / 255).flatten(1)[:, :3]


def test_a_program_that_was_exported_for_uint8_gets_uint8(tmp_path):
    levels = (255 * IMAGES).to(torch.uint8)
    torch.export.save(torch.export.export(Levels(), (levels[:2],)), tmp_path / "model.pt2")
    model = feint.load_model(tmp_path / "model.pt2", trust=True)
    result = feint.attack(model, levels, None, feint.Linf(1.0))
    torch.testing.assert_close(torch.as_tensor(result.clean_scores), Levels()(levels))
    assert result.success.all()


def test_a_program_exported_in_training_mode_is_flagged(tmp_path):
    torch.export.save(torch.export.export(Tokens(), (IMAGES,)), tmp_path / "model.pt2")
    assert "training mode" in open_model(tmp_path / "model.pt2", trust=True).findings[0]


@pytest.mark.parametrize("name", ["model.json", "model.ubj", "model.txt"])
def test_boosted_trees_load_without_trust_and_are_solved(tmp_path, name):
    path, options = tmp_path / name, {"n_estimators": 3, "n_jobs": 1}
    if name == "model.txt":
        model = lightgbm.LGBMClassifier(verbose=-1, **options).fit(X, Y)
        model.booster_.save_model(path)
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    else:
        model = xgboost.XGBClassifier(**options).fit(X, Y)
        model.save_model(path)
    if name == "model.json":
        path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding="utf-8-sig")
    opened = open_model(path.rename(tmp_path / "renamed"))
    assert opened.flat and opened.columns == list(X) and opened.shape == (4,)
    result = feint.attack(shipped(opened.model), X[::10], None, feint.Linf(0.1))
    np.testing.assert_allclose(result.clean_scores, model.predict_proba(X[::10]), atol=1e-6)
    assert set(result.status) == {"broken", "certified"}


def test_xgboost_stops_where_its_classifier_would(tmp_path):
    model = xgboost.XGBClassifier(early_stopping_rounds=3, n_jobs=1)
    model.fit(X, Y, eval_set=[(X, 2 - Y)], verbose=False).save_model(tmp_path / "model.json")
    opened = open_model(tmp_path / "model.json")
    assert opened.findings[0].code == "early_stopping" and opened.columns == list(X)
    np.testing.assert_allclose(opened.model.predict_proba(X), model.predict_proba(X))


SCRIPT = """
from dataclasses import dataclass
import numpy as np
from torch import nn
from layers import WIDTH, Head

@dataclass
class Settings:
    width: "int" = WIDTH

def build(settings=Settings()):
    return nn.Sequential(nn.Flatten(), Head(16, settings.width))

def predict(batch):
    assert isinstance(batch, np.ndarray)
    return batch

def trained():
    model = build()
    model[1](model[1].weight).sum().backward()
    model[1].bias.data -= model[1].bias.grad
    return model

def forgetful():
    build()

def failing():
    raise SystemExit("no weights")

ready = build()
if __name__ == "__main__":
    raise RuntimeError
"""


def script(folder, width=3):
    folder.mkdir(exist_ok=True)
    layers = f"from torch import nn\nWIDTH = {width}\nclass Head(nn.Linear): pass\n"
    (folder / "layers.py").write_text(layers)
    (folder / "my model.py").write_text(SCRIPT)
    return folder / "my model.py"


def test_a_python_file_gives_a_builder_a_model_or_a_function(tmp_path):
    path, places = script(tmp_path), list(sys.path)
    first, second = (feint.load_model(f"{path}:build") for _ in range(2))
    assert torch.equal(first(IMAGES), shipped(second)(IMAGES))
    with torch.inference_mode():
        trained = feint.load_model(f"{path}:trained")
    assert torch.allclose(trained[1].bias, first[1].bias - 3)
    assert feint.load_model(f"{path}:ready")(IMAGES).shape == (5, 3)
    assert feint.load_model(f"{script(tmp_path / 'other', 7)}:build")(IMAGES).shape == (5, 7)
    predict = shipped(feint.load_model(f"{path}:predict", mean=[1, 2], std=2))
    assert predict(np.full((1, 2), 3.0)).tolist() == [[1, 0.5]]
    assert sys.path == places and "layers" not in sys.modules


@pytest.mark.parametrize(
    ("ending", "cause"),
    [("", ":build"), (":biuld", "build, predict"), (":forgetful", "None"), (":failing", "weights")],
)
def test_a_python_file_that_gives_no_model(tmp_path, ending, cause):
    assert cause in refusal(f"{script(tmp_path)}{ending}")
