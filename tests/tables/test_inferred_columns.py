"""Rules that are inferred from the rows under test hide nothing of the model."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC
from table_cases import TREES, fit

import feint
from feint.attacks import Exact
from feint.cli import main

RANDOM = np.random.default_rng(0)
TRAIN = pd.DataFrame(
    {
        "amount": RANDOM.random(600),
        "links": RANDOM.integers(0, 6, 600),
        "shop": RANDOM.choice(list("abc"), 600),
    }
)
NUMBERS = TRAIN[["amount", "links"]]
BOOSTERS = {"xgboost": {"enable_categorical": True}, "lightgbm": {"min_data_per_group": 1}}


def one_hot(core):
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    steps = make_column_transformer((encoder, ["shop"]), remainder=StandardScaler())
    return make_pipeline(steps, core)


@pytest.mark.parametrize("labels", [[1] * 20, [[0, 1]] * 20], ids=["flat", "one-hot"])
def test_rows_of_one_class_are_no_reference(labels):
    model = fit(TREES["tree"](), NUMBERS, NUMBERS.amount > 0.5)
    with pytest.raises(feint.InputError, match=r"one class.*Columns\.of\(training_data\)"):
        feint.evaluate(model, NUMBERS[:20], labels, feint.Linf(0.1))
    stated = feint.Linf(0.1, domain=feint.Columns.of(NUMBERS))
    report = feint.evaluate(model, NUMBERS[NUMBERS.amount > 0.5][:20], labels, stated)
    assert report.verdict.endswith("on scales from the 600 reference rows.")


@pytest.mark.parametrize("kind", ["tree", "xgboost", "lightgbm", "histogram"])
@pytest.mark.parametrize("scaled", [False, True])
def test_a_split_beyond_the_rows_range_can_be_crossed(kind, scaled):
    model = make_pipeline(*[StandardScaler()] * scaled, TREES[kind]())
    rows = NUMBERS[NUMBERS.amount < 0.45]
    report = feint.evaluate(fit(model, NUMBERS, NUMBERS.amount > 0.5), rows, None, feint.Linf(0.5))
    reach = rows.amount + 0.5 * np.diff(np.percentile(rows.amount, [1, 99]))
    clear = (reach - 0.5).abs() > 0.01
    assert (report.result.success == (reach > 0.5))[clear].all() and report.certified_accuracy
    assert report.verdict.endswith(f"on scales from the {len(rows)} rows under test.")


@pytest.mark.parametrize(
    ("core", "target"),
    [
        (LogisticRegression(), None),
        (LogisticRegression(), 2),
        (SVC(kernel="linear"), None),
        (KNeighborsClassifier(1), None),
    ],
)
def test_no_proof_about_weights_rests_on_the_rows_range(core, target):
    x = NUMBERS[["amount"]]
    model, rows = fit(core, x, np.digitize(x.amount, [0.4, 0.7])), x[x.amount < 0.2][:9]
    stated = feint.attack(
        model, rows, None, feint.L2(9, domain=feint.Columns.of(rows)), Exact(), target=target
    )
    assert stated.counts["certified"] == 9
    inferred = feint.attack(model, rows, None, feint.L2(9), Exact(), target=target)
    assert not inferred.counts["certified"] and (inferred.adversarial.amount < 0.2).all()
    near = feint.attack(model, rows, None, feint.L2(0.1), Exact(), target=target)
    assert near.counts["certified"] == 9


def test_trees_that_can_be_read_only_within_the_rows_range_prove_nothing():
    # Past the rows' range, -1 and NaN both stand for missing.
    train = NUMBERS.assign(amount=NUMBERS.amount.where(NUMBERS.links > 0))
    model = TREES["xgboost"]().set_params(missing=-1).fit(train.fillna(-1), ~(train.amount < 0.5))
    rows = train[~(train.amount > 0.4)]
    stated = feint.Linf(0.01, domain=feint.Columns.of(rows))
    assert feint.evaluate(model, rows, None, stated).certified_accuracy == 1
    report = feint.evaluate(model, rows, None, feint.Linf(0.01))
    assert not report.certified_accuracy and "splits beyond the range" in report.findings[0]


def test_a_count_that_looks_like_a_flag_can_pass_1():
    model = fit(TREES["tree"](), NUMBERS, NUMBERS.links > 3)
    result = feint.attack(model, NUMBERS[NUMBERS.links < 2], None, feint.L0(1))
    assert result.success.all() and (result.adversarial.links == 4).all()


@pytest.mark.parametrize("kind", ["tree", "linear", "network"])
def test_a_constant_column_moves_if_the_model_uses_it_and_nothing_is_proven(kind):
    rows, model = NUMBERS[NUMBERS.links == 2], torch.nn.Linear(2, 1)
    model.weight.data, model.bias.data = torch.tensor([[0.0, 1]]), torch.tensor([-2.5])
    if kind != "network":
        core = TREES["tree"]() if kind == "tree" else LogisticRegression()
        model = fit(core, NUMBERS, NUMBERS.links > 2)
    assert feint.evaluate(model, rows, None, feint.L0(1)).robust_accuracy == 0
    report = feint.evaluate(model, rows, None, feint.Linf(0.01), effort="quick")
    assert report.robust_accuracy == 1 and not report.certified_accuracy
    assert any("'links'" in finding and "guessed" in finding for finding in report.findings)


def test_a_constant_column_that_the_model_ignores_stays_frozen():
    model = fit(TREES["tree"](), NUMBERS, NUMBERS.amount > 0.5)
    report = feint.evaluate(model, NUMBERS.assign(links=2), None, feint.Linf(0.01))
    assert report.certified_accuracy > 0.9 and "frozen: 'links'" in report.findings[0]


@pytest.mark.parametrize("kind", ["linear", "tree", "histogram", *BOOSTERS])
@pytest.mark.parametrize("shops", [["a"], ["a", "b"]])
def test_a_category_that_the_rows_lack_is_tried(kind, shops):
    train, rows = TRAIN, TRAIN[TRAIN.shop.isin(shops)][:30]
    if kind in ("linear", "tree"):
        model = one_hot(LogisticRegression() if kind == "linear" else TREES[kind]())
    else:
        model = TREES[kind]().set_params(**BOOSTERS.get(kind, {}))
        train, rows = (frame.astype({"shop": "category"}) for frame in (train, rows))
    result = feint.attack(fit(model, train, TRAIN.shop == "c"), rows, None, feint.Linf(0.01))
    assert result.success.all() and (result.adversarial.shop == "c").all()
    assert feint.verify(model, rows, result.adversarial, None, feint.Linf(0.01)).success.all()


def test_a_numbered_category_that_the_rows_lack_is_tried():
    encoder = make_column_transformer((OneHotEncoder(), ["links"]), remainder="passthrough")
    model = fit(make_pipeline(encoder, LogisticRegression()), NUMBERS, NUMBERS.links == 5)
    result = feint.attack(model, NUMBERS[NUMBERS.links < 3], None, feint.L0(1))
    assert result.success.all() and (result.adversarial.links == 5).all()


@pytest.mark.parametrize(
    "values", [[f"u{n}" for n in range(40)], [f"call me on day {n % 25}" for n in range(40)]]
)
def test_identifiers_and_free_text_are_no_categories(values):
    rows = TRAIN[:40].assign(note=values)
    with pytest.raises(feint.InputError, match=r"'note' holds identifiers.*frozen=\['note'\]"):
        feint.evaluate(lambda frame: frame[["amount"]].to_numpy() - 0.5, rows, None, feint.L0(1))
    assert len(feint.Columns.of(rows, categorical="note").columns[-1].categories) > 20
    # A pipeline that drops the column needs no word about it.
    dropping = make_column_transformer((StandardScaler(), ["amount"]))
    model = fit(make_pipeline(dropping, LogisticRegression()), rows, rows.amount > 0.5)
    assert feint.attack(model, rows, None, feint.L0(1)).adversarial.note.equals(rows.note)


def test_a_column_that_a_vectoriser_reads_is_no_category_however_few_its_texts():
    rows = pd.DataFrame({"body": ["free money", "our report"] * 5, "n": np.arange(10.0)})
    steps = make_column_transformer((CountVectorizer(), "body"), remainder="passthrough")
    model = make_pipeline(steps, LogisticRegression()).fit(rows, [1, 0] * 5)
    for domain in ("auto", feint.Columns.of(rows)):
        with pytest.raises(feint.InputError, match="'body' is read as free text"):
            feint.evaluate(model, rows, None, feint.Linf(0.1, domain=domain))
    frozen = feint.Linf(0.1, domain=feint.Columns.of(rows, frozen="body"))
    assert feint.evaluate(model, rows, None, frozen, effort="quick").robust_accuracy == 1


def test_the_command_takes_a_reference(tmp_path, monkeypatch, capsys):
    def run(words):
        with pytest.raises(SystemExit) as stop:
            main(f"evaluate model.json {words} --eps 0.2 --json".split())
        printed = capsys.readouterr()
        return printed.err if stop.value.code else json.loads(printed.out)

    monkeypatch.chdir(tmp_path)
    table = TRAIN.assign(spam=1 * ((TRAIN.amount > 0.7) & (TRAIN.shop != "c")))
    model = xgboost.XGBClassifier(n_estimators=3, enable_categorical=True, n_jobs=1)
    model.fit(TRAIN.astype({"shop": "category"}), table.spam).save_model("model.json")
    table.to_csv("all.csv", index=False)
    TRAIN.iloc[:, ::-1].assign(shop=["unseen", *TRAIN.shop[1:]]).to_csv("features.csv", index=False)
    table[table.spam == 1].to_csv("spam.csv", index=False)
    table[:50].to_csv("few.csv", index=False)

    for words in ("spam.csv", "spam.csv --limit 9", "spam.csv --reference spam.csv"):
        assert "--reference" in run(f"{words} --label spam")
    assert run("all.csv --label spam --limit 1")["samples"] == 1
    assert "just these 50 rows" in run("few.csv --label spam")["findings"][0]
    for reference in ("all.csv", "features.csv"):
        report = run(f"spam.csv --label spam --reference {reference}")
        assert report["clean_accuracy"] == 1 and report["robust_accuracy"] == 0
        assert report["settings"]["scales_from"] == f"the 600 rows of {reference}"
    assert "leave --domain out" in run("all.csv --label spam --reference all.csv --domain none")
