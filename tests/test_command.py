"""The commands, from files to what they print and write. Every example in --help is run."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import skops.io
import torch
import xgboost
from PIL import Image
from sklearn.linear_model import LogisticRegression
from table_cases import TREES, fit, small_table
from torch import nn

import feint
from feint.cli import main
from feint.cli.options import SharedOptions, as_flag
from feint.files.data import open_data
from feint.threats import space

HOSTILE = "<img src=x onerror=alert(1)>"
NETWORK = """
import torch

def build():
    print("loading")
    model = torch.nn.Sequential(
        torch.nn.Flatten(), torch.nn.Linear(64, 24), torch.nn.ReLU(), torch.nn.Linear(24, 10)
    )
    model.load_state_dict(torch.load(__file__.replace("net.py", "weights.pt")))
    return model
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory, digits):
    """The files that the examples name."""
    folder = tmp_path_factory.mktemp("files")
    x_train, y_train, x, y = digits
    for seed, name in enumerate(("mine.onnx", "model.onnx")):
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            model = nn.Sequential(nn.Flatten(), nn.Linear(64, 24), nn.ReLU(), nn.Linear(24, 10))
        optimizer = torch.optim.Adam(model.parameters(), 0.02)
        for _ in range(60):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x_train), y_train).backward()
            optimizer.step()
        with pytest.warns(DeprecationWarning):
            torch.onnx.export(model, (x[:1],), folder / name, dynamo=False)
    torch.save(model.state_dict(), folder / "weights.pt")
    (folder / "net.py").write_text(NETWORK)
    levels = (x_train[:, 0] * 255).round().byte().numpy()
    np.savez(folder / "train.npz", x=levels[:200], y=y_train[:200])
    np.savez(folder / "test.npz", x_test=(x[:, 0] * 255).round().byte().numpy(), y_test=y)
    (folder / "photos").mkdir()
    for number, image in enumerate(levels[y_train == 0][:8]):
        Image.fromarray(image).save(folder / "photos" / f"{number}.png")

    random = np.random.default_rng(0)
    mail = pd.DataFrame(random.random((60, 3)), columns=["links", HOSTILE, "=1+1"])
    spam = (mail.sum(axis=1) > 1.5).astype(int)
    mail.assign(spam=spam).to_csv(folder / "mail.csv", index=False)
    skops.io.dump(LogisticRegression().fit(mail, spam), folder / "linear.skops")
    xgboost.XGBClassifier(n_estimators=5).fit(mail.to_numpy(), spam).save_model(
        folder / "filter.json"
    )
    return folder


@pytest.fixture
def run(files, tmp_path, monkeypatch, capsys):
    """Runs a command among a copy of the files, and gives its status and both outputs."""
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)

    def run(command):
        with pytest.raises(SystemExit) as done:
            main(shlex.split(command))
        return done.value.code, *capsys.readouterr()

    return run


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


def examples_in_help(run, command):
    status, text, _ = run(f"{command} --help")
    lines = re.findall(r"^ +feint (.+)$", text.replace("\\\n", " "), re.MULTILINE)
    assert status == 0 and lines
    return lines


@pytest.mark.filterwarnings("ignore::feint.errors.FeintWarning")
@pytest.mark.parametrize(
    "commands",
    [
        ["", "trace"],
        ["evaluate", "report"],
        ["attack"],
        ["transfer", "transfer craft", "transfer matrix", "transfer substitute"],
        ["poison svm", "poison teach", "poison collision"],
        ["physical rp2", "physical drive-by"],
    ],
    ids=" / ".join,
)
def test_every_example_in_help_runs_and_its_stored_run_opens_whole(run, commands):
    run("evaluate mine.onnx test.npz --eps 8/255 --limit 9 --out hardened")
    for line in (line for command in commands for line in examples_in_help(run, command)):
        quick = " --steps 20" * bool(re.match("physical rp2|poison [sc]", line))
        status, out, error = run(f"{line} --json{quick}")
        assert status == 0, (line, error)
        facts = strict_json(out)
        if (folder := re.search(r"--out (\w+)$", line)) is not None:
            assert {"samples", "interval", "counts", "threat", "findings"} <= facts.keys()
            assert strict_json(run(f"report {folder[1]} --json")[1]) == facts
            page = Path(folder[1], "report.html").read_text(encoding="utf-8")
            assert facts["terms"][0] in page and line.split()[0] in page and HOSTILE not in page
            assert run(f"report {folder[1]} --no-examples --out {folder[1]}-bare.html")[0] == 0


def test_the_command_gives_what_python_gives_and_the_examples_read_back(run, digits, tmp_path):
    status, out, error = run("evaluate net.py:build test.npz --eps 12/255 --out found --json")
    facts, x = strict_json(out), (digits[2] * 255).round().byte()
    again = strict_json(run("evaluate model.onnx found/examples --eps 0 --json")[1])
    expected = feint.evaluate(f"{tmp_path}/net.py:build", x, digits[3], feint.Linf(12 / 255))
    assert status == 0 and "loading" in error and facts["counts"] == expected.result.counts
    assert facts["threat"] == {"norm": "Linf", "eps": 12 / 255, "domain": "pixels", "masked": False}
    assert 0.1 < facts["robust_accuracy"] < facts["clean_accuracy"]
    assert again["clean_accuracy"] == facts["robust_accuracy"]


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_a_boosters_own_categories_and_labels_come_from_a_csv_file(run, library):
    table, y = small_table()
    x = table.astype({"links": "category", "route": "category"})
    model = fit(
        TREES[library]().set_params(**{"enable_categorical": True} if library == "xgboost" else {}),
        x,
        y,
    )
    (model if library == "xgboost" else model.booster_).save_model("booster.json")
    table.assign(grade=3 + 5 * y).to_csv("table.csv", index=False)
    status, out, error = run(
        "evaluate booster.json table.csv --classes 3,8 --harmful 8 --norm l0 --eps 1 --json"
    )
    assert status == 0, error
    expected = feint.evaluate(model, x, y, feint.L0(1), harmful=1)
    assert strict_json(out)["counts"] == expected.result.counts
    assert strict_json(out)["violations"][0]["samples"] == y.sum()


def test_exit_statuses(run, tmp_path):
    call = "evaluate model.onnx test.npz --limit 20 --eps 8/255"
    robust = strict_json(run(f"{call} --json")[1])["robust_accuracy"]
    assert [run(f"{call} --fail-under {share}")[0] for share in (robust, robust + 0.01)] == [0, 1]
    (tmp_path / "broken.py").write_text("def predict(batch):\n    raise OSError('disk')\n")
    assert run("evaluate broken.py:predict test.npz --eps 0.1")[0] == 3


def test_options_reach_the_threat_the_method_and_the_data(run):
    with np.load("test.npz") as stored:
        x, y = stored["x_test"][:6].repeat(2, 1).repeat(2, 2), stored["y_test"][:6]
    np.savez("large.npz", x=x, y=y, target=(y + 1) % 10)
    status, _, error = run(
        "attack net.py:build large.npz --size 8 --norm L2 --eps 1/2 --domain continuous --out sent "
        "--target file --method pgd --set step-size=1/8 --set steps=3 --set early_stop=false"
    )
    assert status == 0, error
    method = feint.attacks.PGD(step_size=0.125, steps=3, early_stop=False)
    small = open_data("large.npz", size=(8, 8)).x / np.float32(255)
    threat = feint.L2(0.5, domain=(0, 1))
    expected = feint.attack("net.py:build", small, y, threat, method, target=(y + 1) % 10)
    assert np.array_equal(feint.load("sent/run.feint").attempt, expected.attempt)
    assert np.array_equal(open_data("sent/examples").targets, (y + 1) % 10)


def test_a_reference_gives_the_ranges_with_or_without_its_labels(run):
    wide = pd.read_csv("mail.csv").assign(links=lambda table: 10 * table.links)
    wide.to_csv("labelled.csv", index=False)
    wide.drop(columns="spam").to_csv("bare.csv", index=False)
    call = "evaluate linear.skops mail.csv --label spam --eps 0.05 --json"
    own, labelled, bare = (
        strict_json(run(f"{call} --reference {name}.csv")[1])["robust_accuracy"]
        for name in ("mail", "labelled", "bare")
    )
    assert labelled == bare < own


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("evaluate model.onnx test.npz --eps 8", "8/255"),
        ("evaluate model.onnx test.npz --eps much", "takes a number"),
        ("evaluate model.onnx test.npz --norm l3", "--norm"),
        ("evaluate model.onnx test.npz --domain 1", "--domain"),
        ("evaluate model.onnx test.npz --fail-under 0.5", "needs --eps"),
        ("evaluate model.onnx test.npz --eps 0.1 --fail-under 50", "a share"),
        ("evaluate model.onnx test.npz --eps 0.1 --target cat", "--target names 'cat'"),
        ("evaluate model.onnx lost.npz", "does not exist"),
        ("evaluate weights.pt test.npz", "--trust|weights only"),
        ("evaluate model.onnx test.npz --out test.npz", "Cannot write"),
        ("attack model.onnx test.npz --eps 0.1 --method gdp", "pgd"),
        ("attack model.onnx test.npz --eps 0.1 --method pgd --set speed=3", "step_size"),
        ("report test.npz", "not a run"),
        ("evaluate model.onnx test.npz --eps 0.1 --classes 0,1,2,3,4,5,6,7,8,9,10", "model has 10"),
        ("physical drive-by model.onnx mail.csv --label 0", "holds no images"),
        ("trace x*y --at x=1,2", "--at"),
        ("evaluate model.onnx", "DATA"),
    ],
)
def test_bad_input_exits_with_2_and_names_the_cause(run, command, message):
    status, out, error = run(f"{command} --json")
    assert (status, out) == (2, "") and re.search(message, error)


@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("evaluate model.onnx test.npz", "--fail-under 0.5"),
        ("evaluate model.onnx test.npz --eps 0.1", "--fail-under 50"),
        ("evaluate model.onnx test.npz", "--effort some"),
        ("evaluate model.onnx test.npz", "--eps -1"),
        ("evaluate model.onnx test.npz", "--norm L0 --eps 0.5"),
        ("evaluate model.onnx test.npz", "--domain 1,0"),
        ("evaluate model.onnx test.npz", "--domain none --reference train.npz"),
        ("evaluate model.onnx test.npz", "--size 8x"),
        ("evaluate model.onnx test.npz", "--mean middle"),
        ("evaluate filter.json mail.csv", "--decimal dot"),
        ("evaluate model.onnx test.npz", "--threshold 2"),
        ("evaluate model.onnx test.npz", "--device abacus"),
        ("attack model.onnx test.npz", "--method pgd --set steps=0"),
        ("transfer craft test.npz --surrogate mine.onnx", "--method gdp"),
        ("poison svm test.npz", "--kernel sigmoid"),
        ("poison svm test.npz", "--c 0"),
        ("poison teach linear.skops mail.csv", "--weights 1,x"),
        ("poison collision model.onnx --targets test.npz --bases train.npz", "--eps -1"),
        ("physical rp2 model.onnx photos --label 0", "--width 90"),
        ("physical rp2 model.onnx photos --label 0", "--palette plaid"),
        ("physical drive-by model.onnx photos --label 0", "--corners lost.json"),
    ],
)
def test_a_bad_option_is_refused_before_anything_is_written(run, command, options):
    status, _, error = run(f"{command} {options} --out new/folder")
    assert status == 2 and not Path("new").exists()
    assert re.search("|".join(re.findall(r"--(\w+)", options)) + "|steps", error)


@pytest.mark.parametrize(
    ("text", "python", "flag"),
    [
        ("a,label\n\xe9,1\n", 'such as encoding="cp1252" or', "such as --encoding cp1252 or"),
        ("1;1.234;0\n2;5;1\n", 'decimal="." or decimal=","', "--decimal . or --decimal ,"),
        ("1,abc,0\n2,5,1\n3,6,1\n", "header=True or header=False", "--header or --no-header"),
    ],
)
def test_an_error_names_its_cure_as_the_caller_spells_it(run, text, python, flag):
    Path("odd.csv").write_text(text, encoding="cp1252")
    with pytest.raises(feint.InputError, match=python):
        open_data("odd.csv")
    error = run("evaluate filter.json odd.csv")[2]
    assert flag in error and "=" not in error


def test_an_error_in_a_file_of_rules_keeps_its_flag(run):
    pd.read_csv("mail.csv")[:1].to_csv("odd.csv", index=False)
    Path("rules.toml").write_text("frozen = []")
    error = run("evaluate linear.skops odd.csv --label spam --columns rules.toml")[2]
    assert "In rules.toml" in error and "--reference" in error and "feint." not in error


def test_words_in_the_data_are_never_taken_for_options(run):
    Path("odd.csv").write_text("a,b,c,label\n1,2,3,`size=`\n4,5,6,0\n")
    error = run("evaluate filter.json odd.csv")[2]
    assert "'`size=`'" in error and "--size" not in error and "--label" in error


def test_only_the_command_spells_flags():
    source = Path(feint.__file__).parent
    flags = {"--" + name.replace("_", "-") for name in SharedOptions.__dataclass_fields__}
    for path in set(source.rglob("*.py")) - set(source.glob("cli/*.py")):
        code = re.sub('(?s)""".*?"""', "", path.read_text("utf-8"))
        assert not flags.intersection(re.findall("--[a-z-]+", code)), path


def test_every_option_that_a_cure_names_has_a_flag(run):
    commands = ("evaluate", "poison teach", "poison collision")
    offered = set(re.findall("--[a-z-]+", "".join(run(f"{name} --help")[1] for name in commands)))
    for path in Path(feint.__file__).parent.rglob("*.py"):
        code = re.sub('(?s)""".*?"""|# .*?\n', "", path.read_text("utf-8"))
        for option in re.findall("`([\\w.]+[=(][^`]*)`", code):
            assert set(re.findall("--[\\w.-]+", as_flag(option))) <= offered, (path, option)


def test_nothing_is_overwritten_unasked(run, tmp_path):
    call = "evaluate model.onnx test.npz --limit 10 --eps 0.2 --out"
    (tmp_path / "mine" / "examples").mkdir(parents=True)
    assert run(f"{call} mine --overwrite")[0] == 2
    assert run(f"{call} photos")[0] == 0 and len(list((tmp_path / "photos").glob("?.png"))) == 8
    before = (tmp_path / "photos" / "run.feint").read_bytes()
    assert run(f"{call} photos --seed 1")[0] == run("report photos --out photos")[0] == 2
    assert (tmp_path / "photos" / "run.feint").read_bytes() == before
    assert run("report photos --out photos/run.feint --overwrite")[0] == 2
    (tmp_path / "photos/examples/notes.txt").touch()
    assert run(f"{call} photos --overwrite")[0] == 2
    (tmp_path / "photos/examples/notes.txt").unlink()
    assert run(f"{call} photos --seed 1 --overwrite --no-examples")[0] == 0
    page = (tmp_path / "photos" / "report.html").read_text(encoding="utf-8")
    assert "<img" not in page and not (tmp_path / "photos" / "examples").exists()


def test_a_killed_command_resumes_and_refuses_another_threat(run, tmp_path):
    x = np.random.default_rng(0).random((space._BLOCK_SAMPLES + 50, 64), np.float32)
    np.savez("many.npz", x=x)
    (tmp_path / "mortal.py").write_text(
        "import os, signal, net\nmodel = net.build()\n\ndef predict(batch):\n"
        "    if 'MORTAL' in os.environ and os.path.exists('out/unfinished/block-0.feint'):\n"
        "        os.kill(os.getpid(), signal.SIGKILL)\n    return model(batch)\n"
    )
    call = "attack mortal.py:predict many.npz --no-labels --method pgd --json --eps 0.01"
    killed = subprocess.run(
        [sys.executable, "-m", "feint", *call.split(), "--out", "out"],
        env=os.environ | {"MORTAL": "1", "OMP_NUM_THREADS": "1"},
    )
    assert killed.returncode == -9
    status, _, error = run(f"{call}1 --out out")
    assert status == 2 and "another threat" in error
    assert run(f"{call} --out out")[0] == run(f"{call} --out whole")[0] == 0
    resumed, whole = (feint.load(f"{name}/run.feint") for name in ("out", "whole"))
    assert (
        np.array_equal(resumed.attempt, whole.attempt)
        and not (tmp_path / "out/unfinished").exists()
    )


def test_help_imports_nothing_heavy():
    code = "import atexit, sys, feint.cli; atexit.register(lambda: print(*sys.modules));"
    code += "feint.cli.main(['evaluate', '--help'])"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True
    ).stdout.split()
    assert "typer" in loaded and not {"torch", "numpy", "pandas"} & set(loaded)


CHROMIUM = (
    shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
)


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")
def test_in_a_browser_names_stay_text_and_every_picture_loads(run, tmp_path):
    assert run("evaluate linear.skops mail.csv --norm l1 --harmful 1 --out table")[0] == 0
    assert run("evaluate model.onnx test.npz --eps 0.1,0.2 --limit 9 --out images")[0] == 0
    assert run("report table images --out both.html")[0] == 0
    # The page forbids scripts, so the probe runs in a page around it.
    (tmp_path / "probe.html").write_text(
        '<iframe src=both.html onload="const d = this.contentDocument, pictures = [...d.images];'
        "document.title = [pictures.length, pictures.every(i => i.naturalWidth), d.scripts.length,"
        "d.body.innerText.includes('onerror=alert'), d.querySelector('h1').innerText].join('|')\">"
    )
    flags = "--headless --disable-gpu --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync"
    flags += " --allow-file-access-from-files --dump-dom" + " --no-sandbox" * (
        hasattr(os, "geteuid") and os.geteuid() == 0
    )
    done = subprocess.run(
        [
            CHROMIUM,
            *flags.split(),
            f"--user-data-dir={tmp_path / 'profile'}",
            (tmp_path / "probe.html").as_uri(),
        ],
        capture_output=True,
        text=True,
        timeout=120,
    )
    count, loaded, scripts, named, heading = re.search("<title>(.*)</title>", done.stdout)[1].split(
        "|"
    )
    assert int(count) > 9 and (loaded, scripts, named) == ("true", "0", "true")
    assert heading.startswith("Under L1, it takes a median distance")
    assert "'=1+1" in (tmp_path / "table/examples/examples.csv").read_text(encoding="utf-8")
