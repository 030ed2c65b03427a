"""Streaming, resuming and sharding all give the result of one plain run."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Wrapped, linear_case
from sklearn.tree import DecisionTreeClassifier
from table_cases import TREES, encoded, fit, small_table
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import feint
from feint import attacks
from feint.core import memmaps
from feint.evaluation.identity import digest
from feint.search.result import PER_SAMPLE
from feint.threats import space

THREAT = feint.Linf(0.06)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(space, "_BLOCK_SAMPLES", 15)


def assert_same(a, b):
    for name in PER_SAMPLE:
        ours, theirs = getattr(a, name), getattr(b, name)
        assert type(ours) is type(theirs) or isinstance(ours, np.ndarray), name
        assert ours.equals(theirs) if hasattr(ours, "equals") else np.array_equal(ours, theirs), (
            name
        )
    assert (a.findings, a.settings, a.cost.gradients) == (b.findings, b.settings, b.cost.gradients)


class Stop(Exception):
    pass


def stopped(model, *arguments, after, monkeypatch, **options):
    """Runs until so many blocks are stored."""
    from feint.evaluation.checkpoints import Checkpoints

    put = Checkpoints.put

    def failing(self, index, result):
        if index == after:
            raise Stop
        put(self, index, result)

    with monkeypatch.context() as patch, pytest.raises(Stop):
        patch.setattr(Checkpoints, "put", failing)
        feint.attack(model, *arguments, **options)


@pytest.mark.parametrize("kind", ["network", "random", "labels", "table"])
def test_an_interrupted_run_resumes_with_the_same_result(
    kind, case, small_blocks, tmp_path, monkeypatch
):
    model, x, y = case
    x, y, threat, method = x[:40], y[:40], THREAT, None
    if kind == "random":
        model, method = Wrapped(model, lambda x: x + 0.02 * torch.randn_like(x)), attacks.PGD(3)
    elif kind == "labels":
        model, method = Wrapped(model, after=lambda z: z.argmax(1)), attacks.HopSkipJump(2)
    elif kind == "table":
        x, y = small_table(count=40, missing=True)
        model, threat = fit(encoded(TREES["forest"]()), x, y), feint.L1(0.5)
    stopped(model, x, y, threat, method, checkpoint=tmp_path, after=2, monkeypatch=monkeypatch)
    first = (tmp_path / "block-0.feint").stat().st_mtime_ns
    resumed = feint.attack(model, x, y, threat, method, checkpoint=tmp_path)
    assert_same(resumed, feint.attack(model, x, y, threat, method))
    assert (tmp_path / "block-0.feint").stat().st_mtime_ns == first


def test_it_refuses_to_resume_anything_else(small_blocks, tmp_path, monkeypatch):
    model, x, y = linear_case()
    other = linear_case(seed=1)[0]
    call = {"model": lambda x: model(x), "x": x, "y": y, "threat": THREAT, "checkpoint": tmp_path}
    feint.attack(**call)
    last = x.clone()
    last[-1, -1] /= 2
    for change, cause in [
        ({"model": lambda x: other(x)}, "model"),
        ({"x": last}, "data set"),
        ({"y": y.flip(0)}, "data set"),
        ({"threat": feint.Linf(0.07)}, "threat"),
        ({"threat": feint.Linf(0.06, mask=torch.arange(12) > 0)}, "threat"),
        ({"seed": 1}, "method or options"),
        ({"method": attacks.PGD()}, "method or options"),
    ]:
        with pytest.raises(feint.InputError, match=f"another {cause}"):
            feint.attack(**call | change)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes.txt").write_text("keep")
    with pytest.raises(feint.InputError, match="in use"):
        feint.attack(**call | {"checkpoint": tmp_path / "mine"})


class Busy(torch.nn.Module):
    """Its calls leave traces, and its settings matter only far from the samples."""

    def __init__(self, limit=50.0, offset=0.0, activation=torch.nn.Identity):
        super().__init__()
        self.model, self.limit, self.activation = linear_case()[0], limit, activation()
        self.register_buffer("offset", torch.tensor(offset), persistent=False)
        self.calls, self.sizes, self.last, self.tags = 0, [], None, {"a", "b", "c"}
        self.register_forward_hook(lambda module, inputs, output: output)

    def forward(self, x):
        self.calls, self.last = self.calls + 1, x.detach()
        self.sizes.append(len(x))
        return self.model(self.activation(x).clamp(max=self.limit + self.offset))


def test_a_module_is_known_by_its_whole_state_and_not_by_traces_of_its_calls(tmp_path):
    (_, x, y), model = linear_case(), Busy()
    call = {"x": x, "y": y, "threat": THREAT, "method": attacks.FGSM(), "checkpoint": tmp_path}
    first = feint.attack(model, **call)
    for same in (model, Busy()):
        assert_same(feint.attack(same, **call), first)
    for other in (Busy(limit=60.0), Busy(offset=1.0), Busy(activation=torch.nn.ReLU)):
        with pytest.raises(feint.InputError, match="another model"):
            feint.attack(other, **call)


def assorted_models():
    x, y = small_table(count=40)
    trees = [fit(encoded(TREES[name]()), x, y) for name in ("forest", "xgboost", "lightgbm")]
    return [*trees, Busy(), torch.fx.symbolic_trace(linear_case()[0])]


def test_a_models_state_is_the_same_in_another_process():
    code = "import test_scale as t; print(*map(t.digest, t.assorted_models()))"
    paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    env = os.environ | {"PYTHONPATH": paths, "PYTHONHASHSEED": "1"}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert done.stdout.split() == list(map(digest, assorted_models())), done.stderr


@pytest.mark.parametrize("examples", [True, False])
@pytest.mark.parametrize("kind", ["estimator", "scores", "labels"])
def test_a_model_that_differs_on_the_last_block_alone_is_refused(
    kind, examples, small_blocks, tmp_path
):
    x = np.stack([np.linspace(0, 1, 40), np.tile([0.2, 0.8], 20)], 1)
    y = (x[:, 1] > 0.5).astype(int)

    def model(labels):
        tree = DecisionTreeClassifier(random_state=0).fit(x, labels)
        calls = {"scores": lambda x: tree.predict_proba(x), "labels": lambda x: tree.predict(x)}
        return calls.get(kind, tree)

    call = {"effort": "quick", "queries": 30, "checkpoint": tmp_path, "examples": examples}
    for _ in range(2):
        feint.evaluate(model(y), x, y, THREAT, **call)
    with pytest.raises(feint.InputError, match="another model"):
        feint.evaluate(model(np.where(x[:, 0] > 0.9, 1 - y, y)), x, y, THREAT, **call)


def test_a_function_that_now_resists_the_stored_examples_is_refused(small_blocks, tmp_path):
    model, x, y = linear_case()
    call = (x, y, THREAT, attacks.FGSM())
    result = feint.attack(lambda batch: model(batch), *call, checkpoint=tmp_path)
    row = np.flatnonzero(result.status == "broken")[-1]

    def patched(batch):
        known = (batch == result.adversarial[row]).all(1, keepdim=True)
        return model(batch.where(~known, x[row]))

    with pytest.raises(feint.InputError, match="another model"):
        feint.attack(patched, *call, checkpoint=tmp_path)


def test_a_random_model_with_its_own_generator_is_known_by_its_rates(tmp_path):
    (model, x, y), generator = linear_case(), torch.Generator().manual_seed(0)

    def noisy(sign):
        return lambda x: sign * model(x + 0.05 * torch.randn(x.shape, generator=generator))

    call = (x, y, THREAT, attacks.FGSM())
    first = feint.attack(noisy(1), *call, checkpoint=tmp_path)
    assert_same(feint.attack(noisy(1), *call, checkpoint=tmp_path), first)
    with pytest.raises(feint.InputError, match="another model"):
        feint.attack(noisy(-1), *call, checkpoint=tmp_path)


class Stream(IterableDataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        return (
            {"image": image.numpy(), "label": int(label)}
            for image, label in zip(self.x, self.y, strict=True)
        )


def test_datasets_and_loaders_stream_through_disk(case, small_blocks, monkeypatch, tmp_path):
    model, x, y = case
    expected = feint.attack(model, x, y, THREAT, attacks.PGD(5))
    monkeypatch.setattr(memmaps, "IN_MEMORY_BYTES", 1000)
    np.save(tmp_path / "x.npy", x.numpy())
    for source in (TensorDataset(x, y), DataLoader(TensorDataset(x, y), 7), Stream(x, y)):
        assert_same(feint.attack(model, source, None, THREAT, attacks.PGD(5)), expected)
    mapped = feint.attack(
        model, np.load(tmp_path / "x.npy", mmap_mode="r"), y, THREAT, attacks.PGD(5)
    )
    feint.save(mapped, tmp_path / "run.feint")
    for result in (mapped, feint.load(tmp_path / "run.feint")):
        assert isinstance(result.adversarial, np.memmap)
        assert np.array_equal(result.adversarial, expected.adversarial)


def test_a_shuffled_loader_keeps_its_labels_and_its_seed(case):
    model, x, y = case
    loader = DataLoader(TensorDataset(x, y), 16, shuffle=True)
    first, second = (
        feint.evaluate(model, loader, feint.Linf(0.001), effort="quick") for _ in range(2)
    )
    assert first.clean_accuracy == (model(x).argmax(1) == y).double().mean()
    assert torch.equal(first.result.attempt, second.result.attempt)
    with pytest.raises(feint.InputError, match="shuffles"):
        feint.evaluate(model, loader, y, THREAT)


def test_ray_gives_the_same_result_although_a_worker_is_killed(case, small_blocks, tmp_path):
    pytest.importorskip("ray")
    model, x, y = case
    driver, flag = os.getpid(), tmp_path / "killed"

    def mortal(batch):
        if os.getpid() != driver and batch.requires_grad and not flag.exists():
            flag.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return model(batch)

    sharded = feint.evaluate(mortal, x[:40], y[:40], THREAT, ray="local")
    assert flag.exists()
    assert_same(sharded.result, feint.evaluate(mortal, x[:40], y[:40], THREAT).result)
