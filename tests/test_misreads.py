"""What would be taken for something else is refused, its cure works, and look-alikes pass."""

import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import Wrapped, linear_case, linear_distance
from onnx_graphs import write
from torch import nn

import feint
from feint import attacks, physical, transfer
from feint.cli import main

MODEL, X, Y = linear_case()
WEIGHT, BIAS = (p.detach().numpy() for p in MODEL.parameters())
THREAT = feint.Linf(0.05)
ROBUST = (linear_distance(MODEL, X, Y, "Linf") > 0.05).mean()


def fgsm(model, x, y=None, threat=THREAT, **options):
    return feint.attack(model, x, y, threat, attacks.FGSM(), **options)


def traced(model):
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.trace(model, X)


# The scale of 8-bit images

IMAGES = torch.randint(20, 236, (60, 1, 8, 8), generator=torch.Generator().manual_seed(0)).byte()
PIXEL_WEIGHTS = torch.randn(64, generator=torch.Generator().manual_seed(1)) + 0.3
SUMS = IMAGES.flatten(1) / 255 @ PIXEL_WEIGHTS
CUT = SUMS.quantile(0.85)
RARE = (SUMS > CUT).long()


def unit_model(cut=CUT, gain=1.0):
    def logits(x):
        return gain * (x @ PIXEL_WEIGHTS - cut)[:, None] * torch.tensor([-0.5, 0.5])

    return Wrapped(nn.Flatten(), after=logits)


def raw_model(**settings):
    return Wrapped(unit_model(**settings), lambda x: x / 255)


@pytest.mark.parametrize("domain", ["auto", None, feint.Pixels()])
@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("rows", [slice(None), RARE == 0, slice(1)], ids=["all", "common", "one"])
def test_a_network_for_0_to_255_is_refused_uint8_in_0_to_1(rows, labelled, domain):
    y = RARE[rows] if labelled else None
    with pytest.raises(feint.InputError, match="seems to take values from 0 to 255"):
        feint.evaluate(raw_model(), IMAGES[rows], y, feint.Linf(4 / 255, domain=domain))


@pytest.mark.parametrize(
    ("model", "x", "y"),
    [
        (raw_model(gain=100), IMAGES, None),
        (raw_model(), IMAGES / 255, RARE),
        (raw_model(), IMAGES / 255, None),
        (Wrapped(raw_model(), after=lambda z: z[:, 1].sigmoid()), IMAGES, None),
        (Wrapped(raw_model(), after=lambda z: z.argmax(1)), IMAGES, RARE),
    ],
    ids=["steep", "floats", "unlabelled floats", "sigmoid", "labels"],
)
def test_relatives_of_a_network_for_0_to_255(model, x, y):
    with pytest.raises(feint.InputError, match="seems to take values from 0 to 255"):
        feint.evaluate(model, x, y, feint.Linf(4 / 255))


@pytest.mark.parametrize("y", [RARE, None])
def test_a_network_for_0_to_1_is_refused_raw_values(y):
    with pytest.raises(feint.InputError, match=r"seems to take values in \[0, 1\]"):
        feint.evaluate(unit_model(), IMAGES, y, feint.Linf(4, domain=(0, 255)))


@pytest.mark.parametrize("rows", [slice(None), RARE == 0, RARE == 1, slice(1)])
@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize(
    ("model", "threat"),
    [
        (unit_model(), feint.Linf(4 / 255)),
        (raw_model(), feint.Linf(4, domain=(0, 255))),
        (feint.normalized(raw_model(), 0, 1 / 255), feint.Linf(4 / 255)),
    ],
)
def test_the_right_scale_gives_the_exact_figure(model, threat, labelled, rows):
    report = feint.evaluate(model, IMAGES[rows], RARE[rows] if labelled else None, threat)
    holds = (SUMS - CUT).abs() > 4 / 255 * PIXEL_WEIGHTS.abs().sum()
    assert report.result.counts["survived"] == holds[rows].sum()


def test_look_alikes_of_a_wrong_scale_pass():
    threat = feint.Linf(4 / 255)
    bias_free = fgsm(unit_model(cut=0, gain=1e-3), IMAGES, None, threat)
    assert bias_free.counts["survived"] == (SUMS.abs() > 4 / 255 * PIXEL_WEIGHTS.abs().sum()).sum()
    # On the raw scale its bias would vanish, and it would get the rare class right.
    cautious = fgsm(unit_model(cut=SUMS.max() + 3), IMAGES, RARE, threat)
    assert cautious.counts["misclassified"] == RARE.sum()
    stated = fgsm(feint.normalized(raw_model(), 0, 1), IMAGES, RARE, threat)
    assert stated.counts["misclassified"] == RARE.sum()


def test_the_command_refuses_the_wrong_scale_for_an_onnx_file(tmp_path, capsys):
    weights = (PIXEL_WEIGHTS / 255).numpy()[:, None]
    steps = [("Flatten", ...), ("MatMul", ..., weights), ("Sub", ..., CUT.numpy())]
    np.savez(tmp_path / "images.npz", x=IMAGES.numpy(), y=RARE.numpy())
    files = [str(write(tmp_path, ["n", 1, 8, 8], *steps)), str(tmp_path / "images.npz")]

    def status(*options):
        with pytest.raises(SystemExit) as stop:
            main(["evaluate", *files, *options])
        return stop.value.code

    for more in ([], ["--no-labels"], ["--domain", "continuous"]):
        assert status("--eps", "4/255", *more) == 2
        assert "--domain 0,255" in capsys.readouterr().err
    assert status("--eps", "4", "--domain", "0,255") == 0
    assert status("--eps", "4/255", "--std", "1/255") == 0


# eps under one level

LEVELS = IMAGES.float()


@pytest.mark.parametrize(
    ("x", "threat"),
    [
        (LEVELS, feint.Linf(8 / 255, domain=(0, 255))),
        (LEVELS / 255 * 255, feint.Linf(8 / 255, domain=None)),
        (LEVELS.numpy(), feint.L2(0.5, domain=(0, np.inf))),
        (LEVELS.flatten(1), feint.L1(0.9, domain=None)),
        (LEVELS // 16, feint.Linf([0, 2 / 255, 8], domain=(0, 255))),
        (LEVELS - 123.68, feint.Linf(8 / 255, domain=(-123.68, 131.32))),
    ],
)
def test_an_eps_under_one_level_of_floats_is_refused(x, threat):
    with pytest.raises(feint.InputError, match=r"under one level.*did you mean"):
        feint.evaluate(raw_model(), x, RARE, threat)


@pytest.mark.parametrize(
    ("x", "domain"),
    [
        (LEVELS + torch.linspace(0, 0.9, 8), (0, 255)),
        (LEVELS // 16, None),
        (LEVELS // 128, (0, 1)),
        (LEVELS.flatten(1)[:, :12], None),
        (LEVELS.flatten(1)[:, :12], (0, np.arange(255, 267))),
        (pd.DataFrame(LEVELS.flatten(1).numpy()), (0, 255)),
    ],
    ids=["continuous", "counts", "binary", "matrix", "bounds per column", "frame"],
)
def test_tables_and_continuous_data_may_move_by_less_than_one(x, domain):
    def model(batch):
        return np.asarray(batch).reshape(len(batch), -1).sum(1) + 5

    result = feint.verify(model, x, x, None, feint.Linf(0.03, domain=domain))
    assert set(result.status) == {"survived"}


# Multi-label models


def numpy_sigmoid(batch):
    return 1 / (1 + np.exp(-(np.asarray(batch) @ WEIGHT.T + BIAS)))


TAGGERS = {
    "module": lambda _: nn.Sequential(MODEL, nn.Sigmoid()),
    "rare tags": lambda _: lambda x: (MODEL(x).tanh() - 5).sigmoid(),
    "heads": lambda _: lambda x: torch.stack([(z - 5).sigmoid() for z in MODEL(x).T], 1),
    "by hand": lambda _: lambda x: 1 / (1 + (-MODEL(x)).exp()),
    "logarithms": lambda _: lambda x: MODEL(x).sigmoid().log(),
    "flags": lambda _: lambda x: (MODEL(x) > 0).int(),
    "numpy": lambda _: numpy_sigmoid,
    "script": lambda _: traced(nn.Sequential(MODEL, nn.Sigmoid())),
    "rare script": lambda _: traced(Wrapped(MODEL, after=lambda z: (z.tanh() - 5).sigmoid())),
    "onnx": lambda folder: write(
        folder, ["n", 12], ("Gemm", ..., WEIGHT.T, BIAS), ("Sigmoid", ...)
    ),
}


@pytest.mark.parametrize("count", [1, 40])
@pytest.mark.parametrize("kind", TAGGERS)
def test_a_multi_label_model_is_refused(kind, count, tmp_path):
    with pytest.raises(feint.InputError, match=r"multi-label.*outputs="):
        feint.evaluate(TAGGERS[kind](tmp_path), X[:count], None, THREAT)


def test_a_hub_model_that_calls_itself_multi_label_is_refused():
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 8}
    config = transformers.ViTConfig(
        image_size=8, num_channels=1, problem_type="multi_label_classification", **sizes
    )
    model = feint.normalized(transformers.ViTForImageClassification(config), 0.5, 0.5)
    with pytest.raises(feint.InputError, match=r'multi_label_classification.*outputs="logits"'):
        fgsm(model, IMAGES[:2])
    assert len(fgsm(model, IMAGES[:2], outputs="logits")) == 2


@pytest.mark.parametrize("outputs", ["logits", "probabilities"])
@pytest.mark.parametrize("kind", ["module", "script", "onnx"])
def test_a_sigmoid_network_is_judged_by_its_top_score_if_the_user_says_so(kind, outputs, tmp_path):
    report = feint.evaluate(TAGGERS[kind](tmp_path), X, Y, THREAT, outputs=outputs)
    assert report.robust_accuracy == pytest.approx(ROBUST)


def test_one_tag_is_judged_as_the_refusal_advises():
    tagger, tags = TAGGERS["module"](None), (MODEL(X) > 0).long()
    report = feint.evaluate(lambda x: tagger(x)[:, 1], X, tags[:, 1], THREAT)
    holds = MODEL(X)[:, 1].abs() > 0.05 * MODEL.weight[1].abs().sum()
    assert report.result.counts["survived"] == holds.sum()


@pytest.mark.parametrize(
    "model",
    [
        nn.Identity(),
        lambda x: np.asarray(x) ** 3,
        lambda x: MODEL(x).softmax(1)[:, :2],
        lambda x: MODEL(x).softmax(1).numpy().round(1),
        lambda x: torch.stack([1 - MODEL(x)[:, 0].sigmoid(), MODEL(x)[:, 0].sigmoid()], 1),
        lambda x: (MODEL(x)[:, :1] * torch.tensor([-1, 1])).sigmoid(),
        lambda x: (-0.2 * torch.cdist(x, X[:3]) ** 2).exp(),
        lambda x: x.sigmoid() @ torch.eye(12, 3),
    ],
    ids=["logits", "numpy", "some", "rounded", "complement", "opposed", "radial", "hidden"],
)
def test_scores_in_0_to_1_are_not_always_tags(model):
    assert set(feint.verify(model, X, X, None, THREAT).status) == {"survived"}


# Samples that affect each other


def attend(x):
    return x + (x @ x.T).softmax(1) @ x - 0.5


MIXERS = {
    "statistics": Wrapped(MODEL, lambda x: (x - x.mean(0)) / x.std(0)),
    "attention": Wrapped(MODEL, attend),
    "maximum": Wrapped(MODEL, lambda x: x / x.max()),
    "past": Wrapped(MODEL, lambda x: x.cumsum(0) / torch.arange(1, len(x) + 1)[:, None]),
    "softmax": Wrapped(MODEL, after=lambda z: z.softmax(0)),
    "random": Wrapped(MODEL, lambda x: x / x.max() + 0.01 * torch.randn_like(x)),
    "labels": lambda x: MODEL(x - x.mean(0) + 0.5).argmax(1),
}


@pytest.mark.parametrize("count", [1, 40])
@pytest.mark.parametrize("kind", MIXERS)
@pytest.mark.filterwarnings("ignore:std")
def test_a_model_that_mixes_samples_is_refused(kind, count):
    # Every sample has the same maximum, as images do.
    x = (X / X.amax(1, keepdim=True))[:count]
    with pytest.raises(feint.InputError, match=r"other samples in its batch.*batch_size=1"):
        feint.evaluate(MIXERS[kind], x, None, THREAT)


def test_a_table_whose_rows_mix_is_refused():
    def model(rows):
        return (rows["age"] - rows["age"].mean()).to_numpy() + 2

    table = pd.DataFrame({"age": [20, 35, 50], "job": ["a", "b", "a"]})
    with pytest.raises(feint.InputError, match="batch_size=1"):
        feint.evaluate(model, table, None, feint.Linf(1))


@pytest.mark.parametrize("options", [{"batch_size": 1}, {"queries": 10}])
def test_each_sample_is_judged_alone_on_request_or_under_a_small_cap(options):
    sizes = set()
    # Alone, a sample is its batch's mean.
    model = Wrapped(nn.Sequential(MODEL), lambda x: sizes.add(len(x)) or 2 * x - x.mean(0))
    result = feint.attack(model, X, Y, THREAT, attacks.BIM(steps=5), **options)
    expected = feint.attack(MODEL, X, Y, THREAT, attacks.BIM(steps=5))
    assert sizes == {1} and (result.status == expected.status).all()


def test_a_tuned_copy_also_gets_one_sample_at_a_time(case):
    model, x, y = case
    sizes = set()
    watched = Wrapped(model, lambda batch: sizes.add(len(batch)) or batch)
    feint.attack(watched, x[:8], y[:8], THREAT, attacks.BIM(), batch_size=1)
    assert sizes == {1}


@pytest.mark.parametrize("options", [{}, {"batch_size": 1}])
def test_a_model_that_cannot_take_one_sample_gets_another_cure(options):
    model = nn.Sequential(nn.BatchNorm1d(12, track_running_stats=False), MODEL)
    with pytest.raises(feint.InputError, match="track_running_stats=True"):
        feint.evaluate(model, X, Y, THREAT, **options)


def quantise(x):
    step = x.detach().abs().max() / 127
    return x + ((x / step).round() * step - x).detach()


@pytest.mark.parametrize("count", [1, 2, 9])
def test_the_checks_keep_to_a_cap_when_something_looks_wrong(count):
    model = Wrapped(MODEL, quantise)
    for cap in range(20, 27):
        report = feint.evaluate(model, X[:count], Y[:count], THREAT, queries=cap)
        assert report.result.queries.max() <= cap and "alone" in report.findings[0]


def test_a_slight_dependence_gives_verdicts_that_hold_alone():
    model = Wrapped(MODEL, quantise)
    result = feint.attack(model, X[:8], Y[:8], feint.L2(), attacks.DDN(steps=30))
    alone = torch.cat([model(row[None]) for row in result.adversarial]).argmax(1)
    assert result.success.all() and (alone != Y[:8]).all()
    assert (model(result.adversarial).argmax(1) != Y[:8]).all()
    assert "judged each sample alone" in result.findings[0]


def autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        return MODEL(x).float()


@pytest.mark.parametrize(
    "model",
    [
        lambda x: MODEL(x) * (1 + 1e-3 * (len(x) % 2)),
        autocast,
        Wrapped(linear_case(dtype=torch.bfloat16)[0], after=lambda z: z + 100),
        lambda x: MODEL(x + 0.3 * torch.randn_like(x)),
        lambda x: MODEL(torch.poisson(20 * x) / 20),
        lambda x: MODEL(x.flip(1) if torch.rand(()) < 0.5 else x),
        lambda x: MODEL(x + 0.3 * torch.randn_like(x)).argmax(1),
    ],
    ids=["kernels", "autocast", "half", "noise", "poisson", "coin", "random labels"],
)
def test_rounding_and_randomness_are_not_mixing(model):
    result = feint.verify(model, X[:6], X[:6], None, THREAT)
    assert not any("batch" in finding for finding in result.findings)


# All of them


@pytest.mark.parametrize(
    ("model", "x", "cause"),
    [
        (raw_model(), IMAGES[:4], "0 to 255"),
        (Wrapped(MODEL, lambda x: x.flatten(1)[:, :12], torch.sigmoid), IMAGES[:4], "multi-label"),
        (Wrapped(unit_model(), lambda x: x / x.max()), IMAGES[:4], "batch_size=1"),
    ],
)
def test_transfer_and_physical_refuse_the_same(model, x, cause):
    threat, plain = feint.Linf(4 / 255), unit_model()
    calls = [
        lambda: transfer.craft(model, x, None, threat, steps=1),
        lambda: transfer.craft([plain, model], x, None, threat, steps=1),
        lambda: transfer.craft(plain, x, None, threat, victim=model, steps=1),
        lambda: physical.drive_by(model, x, 0, every=1, size=8),
        lambda: physical.rp2(model, x, 0, steps=1, size=8),
    ]
    for call in calls:
        with pytest.raises(feint.InputError, match=cause):
            call()


def test_a_victim_with_sigmoids_can_be_declared():
    victim, stated = TAGGERS["module"](None), {"outputs": "logits"}
    line = transfer.loss_slice(MODEL, victim, X[:1], Y[:1], THREAT, points=3, victim_options=stated)
    assert np.allclose(line.losses["victim"], line.losses["surrogate"])


@pytest.mark.parametrize("cap", [None, 20, 50])
def test_the_checks_take_eight_passes_and_count_them(cap):
    seen = []
    model = Wrapped(MODEL, lambda batch: seen.append(len(batch)) or batch)
    checked = feint.verify(model, X, X, Y, THREAT, queries=cap)
    assert checked.queries.sum() == sum(seen) == checked.cost.forwards
    assert sum(seen) - feint.verify(MODEL, X, X, Y, THREAT, batch_size=1).cost.forwards == 8
