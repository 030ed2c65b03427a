import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import linear_case, linear_distance
from markupsafe import escape
from scipy.stats import binomtest

import feint
from feint import attacks
from feint.report.html import page
from feint.search.result import PER_SAMPLE

MODEL, X, Y = linear_case()
WRONG = torch.where(torch.arange(40) < 4, (Y + 1) % 3, Y)
EXACT = np.where(WRONG == Y, linear_distance(MODEL, X, Y, "Linf"), 0)


@pytest.fixture(scope="module")
def report():
    return feint.evaluate(MODEL, X, WRONG, feint.Linf(0.08))


def test_the_figures(report):
    robust = EXACT > 0.08
    assert (report.clean_accuracy, report.robust_accuracy) == (0.9, robust.mean())
    assert report.certified_accuracy == 0 and report.median_distance is None
    assert report.interval == pytest.approx(tuple(binomtest(robust.sum(), 40).proportion_ci()))
    assert report.by_class["robust_accuracy"].tolist() == [
        robust[k == WRONG].mean() for k in range(3)
    ]
    assert report.by_class["misclassified"].sum() == 4
    frame = report.result.to_frame()
    assert (
        frame["success"].tolist() == (~robust).tolist()
        and np.isinf(frame["distance"][robust]).all()
    )
    assert frame["optimal"].tolist() == (EXACT == 0).tolist()


def test_a_printed_report_gives_an_upper_bound_within_a_terminals_width(report):
    text = str(report)
    assert f"accuracy is at most {report.robust_accuracy:.1%}" in text.splitlines()[0]
    assert max(map(len, text.splitlines())) <= 88
    assert "stability is at most" in str(feint.evaluate(MODEL, X, None, feint.Linf(0.08)))


def test_a_method_name_stays_text_in_a_notebook():
    step = attacks.Descent(steps=2, label="<script>")
    html = feint.Report(feint.attack(MODEL, X, Y, feint.Linf(0.2), step))._repr_html_()
    assert "&lt;script&gt;" in html and "<script>" not in html


def test_skipped_samples_are_in_no_rate():
    report = feint.evaluate(MODEL, X, Y, feint.Linf(1), target=0)
    assert report.samples == (Y != 0).sum() and report.success_rate == 1
    assert list(report.by_class.index) == [1, 2] and "reach the target" in str(report)


def test_the_curve_and_its_plot():
    report = feint.evaluate(MODEL, X, WRONG, feint.Linf())
    assert report.median_distance == pytest.approx(np.median(EXACT[4:]), rel=0.01)
    assert "median distance of at most" in str(report)
    for eps, accuracy in report.curve.items():
        assert accuracy == pytest.approx(report.accuracy_at(eps))
    assert report.accuracy_at(0.08) == (EXACT > 0.08).mean()
    figure = report.plot(label="one")
    assert figure.axes[0].lines[0].get_ydata().tolist() == report.curve.tolist()
    assert feint.evaluate(MODEL, X, Y, feint.Linf([0, 0.1])).plot(figure.axes[0]) is figure
    figure.savefig(io.BytesIO())


def test_progress_goes_to_standard_error_and_only_when_wanted(capsys):
    feint.evaluate(MODEL, X, Y, feint.Linf(0.08))
    assert capsys.readouterr() == ("", "")
    feint.evaluate(MODEL, X, Y, feint.Linf(0.08), progress=True)
    out, err = capsys.readouterr()
    assert not out and "100%" in err


def assert_same(a, b):
    assert type(a) is type(b) and str(a) == str(b)
    a, b = (getattr(run, "result", run) for run in (a, b))
    for name in (*PER_SAMPLE, "classes", "details"):
        one, other = getattr(a, name), getattr(b, name)
        assert type(one) is type(other)
        if isinstance(one, torch.Tensor):
            assert one.dtype == other.dtype and torch.equal(one, other)
        else:
            np.testing.assert_equal(one, other)
    assert (a.threat, a.cost, a.settings) == (b.threat, b.cost, b.settings)


@pytest.mark.parametrize(
    "run",
    [
        lambda: feint.evaluate(
            MODEL, X, Y, feint.Linf([0.05, 0.1], mask=X > 0.1, domain=(X / 2, 1))
        ),
        lambda: feint.evaluate(
            MODEL, (X * 255).byte().numpy(), None, feint.L0(pixels=True), target=1
        ),
        lambda: feint.evaluate(
            MODEL, X.bfloat16(), None, feint.L2(0.1, domain=None), classes=["é", "1", ""]
        ),
        lambda: feint.attack(MODEL, X, Y, feint.L1(), attacks.PenaltyDescent(5, keep_path=True)),
        lambda: feint.attack(*linear_case(count=2100), feint.Linf(0.1), attacks.FGSM()),
        lambda: feint.evaluate(
            *linear_case(classes=2)[:2], None, feint.L2(0.1), classes=[False, True]
        ),
    ],
)
def test_a_saved_run_opens_whole(run, tmp_path):
    run = run()
    feint.save(run, tmp_path / "run.feint")
    assert_same(run, feint.load(str(tmp_path / "run.feint")))
    assert [path.name for path in tmp_path.iterdir()] == ["run.feint"]


def test_a_version_1_file_still_opens():
    report = feint.load(Path(__file__).parent / "stored" / "version-1.feint")
    assert report.threat == feint.Linf(0.25, domain=(0, 2), mask=[True, True])
    assert report.result.status.tolist() == ["survived", "broken", "misclassified"]
    assert report.result.label.tolist() == ["cat", "cat", "cat"]
    assert report.result.adversarial.tolist() == [[2, 0], [1, 1.25], [0, 2]]
    assert report.robust_accuracy == 1 / 3 and report.result.distance.tolist() == [np.inf, 0.25, 0]


@pytest.mark.parametrize(
    "path",
    sorted((Path(__file__).parent / "stored").glob("version-2*")),
    ids=lambda path: path.stem,
)
def test_a_version_2_file_of_each_kind_still_opens(path):
    run = feint.load(path)
    assert run.kind.lower().replace(" ", "-") == path.stem.removeprefix("version-2-")
    assert escape(run.to_json()["verdict"]) in page(run)


def test_a_version_2_table_is_whole():
    report = feint.load(Path(__file__).parent / "stored" / "version-2-evaluation.feint")
    examples = report.result.adversarial
    assert examples.index.tolist() == ["a", "b", "c"] and examples["kind"].dtype == "category"
    assert examples["size"].tolist() == [3, 9, 2] and examples["size"].dtype == np.int16
    assert report.result.status.tolist() == ["broken", "certified", "broken"]
    assert report.threat.domain.reach("Linf", 0.2)["may_rise"].to_dict() == {"size": 2, "kind": 1}


def test_a_failed_save_keeps_the_old_file(report, tmp_path, monkeypatch):
    path = tmp_path / "run.feint"
    report.save(path)
    before = path.read_bytes()

    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("safetensors.torch.save", full_disk)
    with pytest.raises(OSError, match="No space"):
        report.save(path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


def rewritten(data, change):
    target = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(target, "w") as new:
        for name, content in change({name: old.read(name) for name in old.namelist()}).items():
            new.writestr(name, content)
    return target.getvalue()


def pickled(_):
    torch.save({"weights": torch.ones(1)}, buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "damaged"),
        (lambda data: data[: len(data) // 2], "damaged"),
        (lambda data: data.replace(b"survived", b"survives", 1), "damaged"),
        (pickled, "not a run that Feint saved"),
        (
            lambda data: rewritten(
                data, lambda m: {k: v for k, v in m.items() if "blocks" not in k}
            ),
            "damaged",
        ),
        (
            lambda data: rewritten(
                data, lambda m: m | {"format.json": json.dumps({"version": 99})}
            ),
            "Upgrade",
        ),
    ],
)
def test_a_bad_file_gets_a_clear_error(report, tmp_path, damage, message):
    path = tmp_path / "run.feint"
    report.save(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(feint.InputError, match=message):
        feint.load(path)
