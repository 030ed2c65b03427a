"""A file depends on declared names alone, and findings keep their codes wherever they go."""

import json
import pickle
import subprocess
import sys
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import linear_case
from scipy.stats import binomtest

import feint
from feint.core.findings import Finding
from feint.core.intervals import Rate
from feint.core.outcome import Cost, Outcome, Terms, stored
from feint.files.store import read_outcome, write_outcome
from feint.report.html import page
from feint.search.concatenation import concatenate

STORED = Path(__file__).parent.parent / "stored"
QUOTING = Finding("odd_cell", "Column 'town' holds 'Zermatt'.")
COMMON = {"findings": [QUOTING], "cost": Cost(1, 2, 0.5, 3), "settings": {"seed": 0}}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Flips(Outcome):
    """All that a new kind of outcome has to declare."""

    kind = "flips"
    terms = Terms("poisoning", "availability")
    verdict = "Some labels were flipped."

    rows: np.ndarray = stored("rows")
    error: float = stored("error", shareable=True)
    model: object = None

    @property
    def key_figures(self):
        return [("Error", str(Rate(self.error, 4)))]

    def json_figures(self):
        return {"error": self.error}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Renamed(Outcome):
    flipped: np.ndarray = stored("rows")
    test_error: float = stored("error")


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def codes(run):
    return [finding.code for finding in run.findings]


def test_renamed_attributes_read_and_write_the_same_file(tmp_path):
    feint.save(Flips(rows=np.arange(3), error=0.25, model=print, **COMMON), tmp_path / "old")
    renamed = read_outcome(tmp_path / "old", Renamed)
    assert (renamed.flipped.tolist(), renamed.test_error) == ([0, 1, 2], 0.25)
    write_outcome(tmp_path / "new", "flips", renamed)
    assert members(tmp_path / "new") == members(tmp_path / "old")
    assert read_outcome(tmp_path / "new", Flips).model is None
    with pytest.raises(feint.InputError, match="newer Feint"):
        feint.load(tmp_path / "new")


def test_a_new_kind_prints_and_has_json_and_a_page():
    flips = Flips(rows=np.arange(3), error=0.25, model=print, **COMMON)
    facts = flips.to_json()
    assert (facts["kind"], facts["error"], facts["robust_accuracy"]) == ("flips", 0.25, None)
    assert facts["terms"] == ["poisoning", "availability", "untargeted", "black box"]
    assert (facts["findings"], facts["finding_codes"]) == ([QUOTING], ["odd_cell"])
    assert facts["cost"] == {"forwards": 1, "gradients": 2, "seconds": 0.5, "retrainings": 3}
    for text in (repr(flips), flips._repr_html_(), page(flips)):
        assert flips.verdict in text and "25.0% (95%" in text and "3 retrainings" in text
    bare = flips.without_examples()
    assert (bare.rows, bare.model, bare.error) == (None, None, 0.25)


@pytest.mark.parametrize("path", sorted(STORED.iterdir()), ids=lambda path: path.stem)
def test_every_stored_file_is_written_back_with_all_that_it_held(path, tmp_path):
    """The files were written by earlier releases, so they pin each kind's declared names."""
    feint.save(feint.load(path), tmp_path / "again")
    old, new = members(path), members(tmp_path / "again")
    assert old.keys() == new.keys()
    for name in filter(lambda name: name.endswith(".json"), old):
        before, after = (
            {key: value is None for key, value in json.loads(files[name]).items()}
            for files in (old, new)
        )
        before.pop("model", None)
        assert before.items() <= after.items()
    assert feint.load(tmp_path / "again").to_json() == feint.load(path).to_json()


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(4, 10, 2),
        pd.Index(["a", "a", "b"], name="key"),
        pd.MultiIndex.from_tuples([(1, "a"), (1, "a"), (0, "b")]),
        pd.date_range("2020-01-01", periods=3, tz="UTC"),
    ],
)
@pytest.mark.parametrize("rows", [3, 1])
def test_a_frame_keeps_its_values_types_and_order(index, rows, tmp_path):
    kinds = ["f8", "i2", "category", "f4", "bool", "u8", "Int64", "f8", "O", "f2", "i2", "string"]
    frame = pd.concat([pd.Series([0, at, 1]).astype(kind) for at, kind in enumerate(kinds)], axis=1)
    frame[7] = [np.nan, np.inf, -0.1]
    frame = frame.set_axis(index).set_axis([*"zyxwvutsrq", 0, "z"], axis=1).iloc[:rows]
    feint.save(Flips(rows=frame, error=0, **COMMON), tmp_path / "run")
    again = read_outcome(tmp_path / "run", Flips).rows
    pd.testing.assert_frame_equal(again, frame, check_exact=True, check_freq=False)


def test_a_fresh_process_opens_a_topics_file():
    script = "import sys, feint; print(*(feint.load(path).kind for path in sys.argv[1:]), sep='/')"
    paths = [STORED / f"version-2-{kind}.feint" for kind in ("drive-by", "teaching", "transfer")]
    done = subprocess.run([sys.executable, "-c", script, *paths], capture_output=True, text=True)
    assert done.stdout.strip() == "drive-by/teaching/transfer", done.stderr


def test_older_versions_are_migrated():
    assert codes(feint.load(STORED / "version-2-feature-collision.feint")) == ["uncoded"] * 2
    for kind, fits in (("poisoned-svm", 38), ("teaching", 4)):
        cost = feint.load(STORED / f"version-2-{kind}.feint").cost
        assert (cost.retrainings, cost.forwards) == (fits, 0)


def test_a_version_4_file_has_its_codes_and_its_table():
    report = feint.load(STORED / "version-4-evaluation.feint")
    assert codes(report) == ["few_rows", "constant_columns"]
    assert report.result.status.tolist() == ["certified", "certified", "certified", "broken"]
    examples = report.result.adversarial
    assert list(map(str, examples.dtypes)) == ["category", "int16", "float32"]
    assert examples["size"].to_dict() == {"a": 4, "b": 0, "c": 10, "d": 5}


def test_a_code_survives_every_journey(tmp_path):
    result = feint.attack(*linear_case(), feint.Linf(0.01), feint.attacks.FGSM())
    result = replace(result, findings=[QUOTING, "A user's own note."])
    feint.save(feint.Report(result), tmp_path / "run", examples=False)
    loaded = feint.load(tmp_path / "run")
    joined = concatenate([result, result], 2 * len(result))
    for run in (loaded, joined, pickle.loads(pickle.dumps(loaded)), loaded.annotated(seed=1)):
        assert codes(run) == ["odd_cell", "uncoded"]
    assert loaded.findings[0] == "Column 'town' holds [withheld]."
    facts = json.loads(json.dumps(result.to_json()))
    assert facts["finding_codes"] == ["one_method", "odd_cell", "uncoded"]
    assert facts["findings"][1:] == result.findings


@pytest.mark.parametrize(("hits", "samples"), [(0, 7), (7, 7), (1, 49), (29, 100)])
def test_a_rate_has_the_exact_interval(hits, samples):
    rate = Rate.of(np.arange(samples) < hits)
    assert rate.interval == pytest.approx(tuple(binomtest(hits, samples).proportion_ci()))
    assert Rate(0.0, samples, undecided=rate.share).interval == (0, rate.interval[1])
