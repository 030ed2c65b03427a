"""Without examples no value of the inputs is anywhere, and no name can drive a terminal."""

import json
import shutil
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import skops.io
import torch
from helpers import linear_case
from output_cases import CALL, contents, moments
from PIL import Image
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import feint
from feint.report.html import page

STORED = Path(__file__).parent.parent / "stored"
SALARY = 987654.25
SECRETS = [
    *(b"987654", b"987,654", b"9.877e+05", b"Zermatt", b"zermatt", b"patient"),
    *(np.float64(SALARY).tobytes(), np.float32(SALARY).tobytes()),
]


def leaks(*outputs):
    whole = b"".join(text.encode() if isinstance(text, str) else text for text in outputs)
    return [secret for secret in SECRETS if secret in whole]


@pytest.fixture
def files(run):
    random = np.random.default_rng(0)
    numbers = pd.DataFrame(random.random((12, 4)), columns=list("abcd"))
    # With a least value of 0, the range and the scale equal a cell.
    numbers["a"] = np.repeat([0, SALARY], 6)
    y = (numbers["b"] > numbers["b"].median()).astype(int)
    numbers.assign(label=y).to_csv("numbers.csv", index=False)
    table = numbers.assign(town=["Zermatt", "Bern"] * 6)
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["town"]), remainder=StandardScaler()
    )
    skops.io.dump(make_pipeline(columns, LogisticRegression()).fit(table, y), "pipeline.skops")
    skops.io.dump(LogisticRegression(solver="liblinear").fit(numbers, y), "linear.skops")
    table.loc[0, "town"] = "Zermatt Nord"  # which a finding quotes
    table.assign(label=y).to_csv("table.csv", index=False)
    Path("scans/0").mkdir(parents=True)
    Path("scans/0/patient.txt").touch()
    for number in range(5):
        Image.new("L", (2, 2), 100 + number).save(f"scans/0/patient-{number}.png")


@pytest.mark.parametrize(
    "command",
    [
        "evaluate pipeline.skops table.csv --trust --eps 1 --harmful 1",
        "attack models.py:linear numbers.csv --eps 1 --method pgd",
        "evaluate models.py:linear scans --eps 0.1",
        "transfer craft numbers.csv --surrogate models.py:linear --eps 1",
        "transfer substitute linear.skops numbers.csv --queries 24",
        "poison svm numbers.csv --kernel rbf --validation numbers.csv --test numbers.csv --steps 2",
    ],
)
def test_no_value_is_in_any_output_at_any_moment(run, files, command):
    status, shown, error = run(f"{command} --out whole --json")
    assert status == 0 and leaks(*contents("whole").values()), error
    (status, *printed), copies = moments(run, f"{command} --out out --no-examples --json")
    stored = [content for folder in (*copies, "out") for content in contents(folder).values()]
    assert status == 0 and not leaks(*printed, *stored)
    assert json.loads(printed[0])["interval"] == json.loads(shown)["interval"]
    assert json.loads(run("report out --json")[1]) == json.loads(printed[0])
    for words in ("whole --json", "whole", "whole out"):
        status, *printed = run(f"report {words} --no-examples --out page.html --overwrite")
        assert status == 0 and not leaks(*printed, Path("page.html").read_bytes())


def test_an_error_quotes_no_cell(run, files):
    call = "evaluate models.py:linear numbers.csv --domain 0,1 --eps 0.1"
    assert leaks(run(call)[2])
    status, _, error = run(f"{call} --no-examples")
    assert status == 2 and "'a'" in error and not leaks(error)


def test_a_stopped_run_can_go_on_with_or_without_its_examples(tmp_path):
    model, x, y = linear_case()
    threat = feint.Linf(0.01, domain=(x / 2, 1), mask=x > 0.1)
    whole = feint.evaluate(model, x, y, threat, checkpoint=tmp_path)
    private = [whole.result.adversarial, x.double() / 2, x > 0.1, whole.result.clean_scores]

    def stored():
        content = b"".join(contents(tmp_path).values())
        return [np.asarray(values).tobytes() in content for values in private]

    assert all(stored())
    bare = feint.evaluate(model, x, y, threat, checkpoint=tmp_path, examples=False)
    assert not any(stored())
    assert bare.result.adversarial is None and bare.verdict == whole.verdict
    with pytest.raises(feint.InputError, match="domain"):
        feint.evaluate(model, x, y, bare.threat)
    again = feint.evaluate(model, x, y, threat, checkpoint=tmp_path)
    assert torch.equal(again.result.adversarial, whole.result.adversarial)


@pytest.mark.parametrize("path", sorted(STORED.glob("version-[12]*")), ids=lambda path: path.stem)
def test_each_kind_of_run_keeps_its_figures_without_its_samples(path, tmp_path):
    whole = feint.load(path)
    feint.save(whole, tmp_path / "bare.feint", examples=False)
    bare = feint.load(tmp_path / "bare.feint")
    inner = getattr(bare, "result", bare)
    held = {item.name for item in fields(inner) if getattr(inner, item.name) is not None}
    assert not held & {"x", "adversarial", "attempt", "originals", "examples", "sticker", "bases"}
    before, after = (dict(run.figures) for run in (whole, bare))
    assert before.keys() == after.keys()
    assert {name for name in before if before[name] != after[name]} <= {"Columns may move"}
    assert bare.to_json()["verdict"] == whole.to_json()["verdict"]
    assert "holds no samples" in page(bare)


def test_a_version_3_file_without_examples_opens():
    report = feint.load(STORED / "version-3-without-examples.feint")
    assert report.result.status.tolist() == ["broken", "certified", "broken"]
    assert report.result.adversarial is None and repr(report.threat.domain) == "withheld"
    assert report.columns["kind"].to_dict() == {"size": "integer", "kind": "category"}


HOSTILE = "a\x1b[2J\x07\x9b\u202e\rb\nc"
SPELLED = r"a\x1b[2J\x07\x9b\u202e\rb\nc"


def test_control_codes_are_spelled_out_in_python():
    report = feint.load(STORED / "version-2-evaluation.feint")
    crafted = feint.load(STORED / "version-2-transfer.feint")
    result = replace(report.result, findings=[HOSTILE])
    for shown in (result, feint.Report(result), replace(crafted, findings=[HOSTILE])):
        assert SPELLED in str(shown)
    assert str(feint.InputError(HOSTILE)) == str(feint.FeintWarning(HOSTILE)) == SPELLED


def test_control_codes_are_spelled_out_by_the_command(run):
    name = HOSTILE.replace("\r", "").replace("\n", "")
    table = pd.DataFrame(np.random.default_rng(0).random((4, 4)), columns=[*"abc", name])
    table.to_parquet("table.parquet")
    Path("loud.py").write_text(
        f"import warnings\n\ndef predict(x):\n    warnings.warn({name!r})\n"
        f"    raise KeyboardError({name!r})\n\nclass KeyboardError(Exception):\n    pass\n"
    )
    shutil.copy(STORED / "version-1.feint", name)
    for command in (
        f"evaluate models.py:linear table.parquet --no-labels --eps 1 --out '{name}-out'",
        f"report '{name}-out' '{name}'",
        f"report '{name}-lost'",
        CALL.replace("models.py:linear", "loud.py:predict"),
    ):
        text = "".join(run(command)[1:])
        assert r"\x1b[2J" in text and not set(text) & set(name[1] + name[-5:-2]), command
