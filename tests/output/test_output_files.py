"""Feint replaces only its own files, keeps them as private as they were, and survives a kill."""

import errno
import os
import shutil
import stat
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import linear_case
from output_cases import CALL, contents, moments
from PIL import Image

import feint
from feint.files.drafts import locked

STORED = Path(__file__).parent.parent / "stored"
WHOLE = [".feint.json", ".feint.lock", "examples/examples.npz", "report.html", "run.feint"]


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def append(path):
    with Path(path).open("ab") as file:
        file.write(b"mine")


def link(path):
    Path(path).rename("elsewhere")
    Path(path).symlink_to(Path("elsewhere").resolve())


@pytest.mark.parametrize(
    ("change", "path"),
    [
        (append, "run.feint"),
        (append, "report.html"),
        (append, "examples/examples.npz"),
        (append, "examples/0003-annotated.png"),
        (append, ".feint.json"),
        (link, "report.html"),
        (link, "examples"),
        (os.mkdir, "examples/examples.bak"),
        (os.unlink, ".feint.json"),  # as an older Feint left it
    ],
)
def test_a_file_without_a_record_is_refused_before_any_work(run, change, path):
    assert run(CALL)[0] == 0
    change(f"out/{path}")
    before = contents(".")
    status, out, error = run(f"{CALL} --overwrite".replace("models.py", "absent.py"))
    assert (status, out) == (2, "") and "Move" in error and contents(".") == before


def test_a_file_that_arrives_during_the_run_stays_and_the_verdict_is_printed(run):
    Path("busy.py").write_text(
        "import models\n\ndef linear():\n"
        "    with open('out/report.html', 'w') as file:\n        file.write('mine')\n"
        "    return models.linear()\n"
    )
    status, out, error = run(f"{CALL} --overwrite".replace("models.py", "busy.py"))
    assert status == 2 and "Under Linf" in out and "in the way" in error
    assert Path("out/report.html").read_text() == "mine"


def test_hidden_files_and_those_among_the_blocks_stay(run):
    _, copies = moments(run, CALL)
    stopped = next(copy for copy in copies if (copy / "unfinished/block-1.feint").exists())
    shutil.copytree(stopped / "unfinished", "out/unfinished")
    shutil.copy("out/run.feint", "out/unfinished/block-7.feint")
    append("out/unfinished/notes.txt")
    append("out/examples/.DS_Store")
    assert run(f"{CALL} --overwrite --no-examples")[0] == 0
    assert [name for name in contents("out") if "/" in name] == [
        "examples/.DS_Store",
        "unfinished/block-7.feint",
        "unfinished/notes.txt",
    ]


def test_permissions_stay_and_no_draft_is_open_to_others(run):
    np.savez("images.npz", x=np.zeros((2, 1, 2, 2), np.uint8))
    assert run(CALL)[0] == 0
    private = {"run.feint": 0o600, "report.html": 0o640, "examples": 0o710}
    for name, own in (private | {"examples/examples.npz": 0o600}).items():
        Path("out", name).chmod(own)
    (status, *_), copies = moments(run, f"{CALL} --overwrite")
    hidden = [path for copy in copies for path in copy.iterdir() if path.name != "examples"]
    assert status == 0 and {mode(path) for path in hidden if path.is_dir()} == {0o700}
    assert run(f"{CALL} --overwrite".replace("data.npz", "images.npz"))[0] == 0
    assert {name: mode(f"out/{name}") for name in private} == private
    assert {mode(path) for path in Path("out/examples").iterdir()} == {0o600}


@pytest.mark.parametrize("more", ["", " --overwrite"])
def test_a_run_killed_at_any_moment_goes_on_and_leaves_no_drafts(run, more):
    if more:
        assert run(f"{CALL} --eps 0.3")[0] == 0
    _, copies = moments(run, CALL + more)
    expected = feint.load("out/run.feint").adversarial
    # Once every file is in place, the run is over.
    unfinished = [copy for copy in copies if contents(copy) != contents("out")]
    assert len(unfinished) > 15
    for copy in unfinished:
        shutil.rmtree("out")
        copy.rename("out")
        status, _, error = run(CALL + more)
        assert status == 0, (copy, error)
        assert list(contents("out")) == WHOLE and len(list(Path("out").rglob("*"))) == 6
        assert np.array_equal(feint.load("out/run.feint").adversarial, expected)
        assert np.array_equal(np.load("out/examples/examples.npz")["x"], expected)


def test_a_folder_in_use_is_refused(run):
    model, x, y = linear_case()
    assert run(CALL)[0] == 0
    with locked(Path("out")):
        for command in (f"{CALL} --overwrite", "report out --out out --overwrite"):
            status, _, error = run(command)
            assert status == 2 and "Another run" in error
    with locked(Path("blocks")), pytest.raises(feint.InputError, match="Another run"):
        feint.attack(model, x, y, feint.Linf(0.1), checkpoint="blocks")
    assert run("report out --out out --overwrite --no-examples")[0] == 0
    assert run(f"{CALL} --overwrite")[0] == 0


def test_a_full_disk_costs_neither_the_verdict_nor_the_earlier_run(run, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    verdict = run(CALL)[1].splitlines()[0]
    before = contents("out")
    monkeypatch.setattr(os, "fsync", full)
    status, out, error = run(f"{CALL} --overwrite")
    assert (status, error) == (3, "Error: Cannot write out: No space left on device.\n")
    assert out.startswith(verdict) and "could be kept in the checkpoint" in out
    assert contents("out") == before | {"unfinished/.feint.lock": b""}
    status, out, error = run("report out --out page.html")
    assert status == 3 and out.startswith(verdict) and len(error.splitlines()) == 1


def annotate(path):
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("notes.txt", "mine")


def draw_on(path):
    with Image.open(path) as picture:
        picture.putpixel((0, 0), (1, 2, 3, 4))
        picture.save(path)


@pytest.mark.parametrize(
    ("name", "write", "edit"),
    [
        ("run.feint", feint.save, annotate),
        ("page.html", lambda run, path: feint.save_page(run, path, overwrite=True), append),
        ("print.png", lambda run, path: run.export(path, "9 cm", overwrite=True), draw_on),
    ],
)
def test_python_replaces_only_what_feint_wrote(tmp_path, name, write, edit):
    stickers, path = feint.load(STORED / "version-2-stickers.feint"), tmp_path / name
    write(stickers, path)
    path.chmod(0o600)
    write(stickers, path)
    assert mode(path) == 0o600
    for change in (edit, lambda path: torch.save({}, path)):
        change(path)
        before = contents(tmp_path)
        with pytest.raises(feint.InputError, match="in the way"):
            write(stickers, path)
        assert contents(tmp_path) == before and list(before) == [name]
