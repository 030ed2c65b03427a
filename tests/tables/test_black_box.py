"""Models that give only scores or labels."""

import numpy as np
import pytest
import torch
from helpers import linear_case, linear_distance
from sklearn.ensemble import BaggingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from table_cases import (
    NORMS,
    SCALE,
    TREES,
    assert_possible,
    blobs,
    fit,
    least_on_table,
    small_table,
)

import feint
from feint import attacks

every_norm = pytest.mark.parametrize("norm", NORMS, ids=lambda norm: norm.name)


@pytest.mark.parametrize("norm", [feint.L2, feint.Linf])
def test_hop_skip_jump_approaches_a_linear_optimum_and_never_beats_it(norm):
    model, x, y = linear_case(classes=2, features=30, count=20)
    result = feint.attack(
        lambda batch: model(batch).argmax(1), x, y, norm(), attacks.HopSkipJump(20)
    )
    ratio = result.distance / linear_distance(model, x, y, norm.name)
    assert ratio.min() >= 1 - 1e-4 and np.median(ratio) < 1.1
    assert all(
        model(example[None]).argmax() != label
        for example, label in zip(result.adversarial, y, strict=True)
    )


def test_hop_skip_jump_reaches_a_target_and_keeps_to_its_queries():
    model, x, y = linear_case(classes=4, count=30)
    result = feint.attack(model, x, y, feint.L2(), attacks.HopSkipJump(queries=700), target=2)
    assert (result.prediction == 2).all() and 500 < result.queries.max() <= 710
    assert not result.findings


@every_norm
def test_labels_alone_get_near_the_optimum_and_the_report_says_so(norm):
    model, x, y = linear_case(count=20)
    names = np.array(["pear", "apple", "fig"])

    def predict(batch):
        return names[model(torch.from_numpy(batch)).argmax(1).numpy()].tolist()

    report = feint.evaluate(predict, x.numpy(), names[y], norm())
    ratio = report.result.distance / linear_distance(model, x, y, norm.name)
    assert ratio.min() >= 1 - 1e-4 and np.median(ratio) < 1.3
    assert predict(report.result.adversarial) == report.result.prediction.tolist()
    assert "black-box" in report.findings[0] and report.result.settings["outputs"] == "labels"


def test_a_label_that_was_never_seen_counts_and_keeps_its_name():
    def predict(batch):
        return np.where(batch[:, 0] > 0.6, "rare", "common")

    x = np.array([[0.5, 0.5], [0.1, 0.5]])
    result = feint.attack(predict, x, ["common"] * 2, feint.Linf(0.2))
    assert result.prediction.tolist() == ["rare", "common"]
    assert result.status.tolist() == ["broken", "survived"]


def test_without_a_starting_point_a_sample_is_undecided():
    x, _ = blobs(count=5)
    report = feint.evaluate(lambda batch: np.zeros(len(batch), int), x, None, feint.Linf(0.2))
    assert set(report.result.status) == {"undecided"} and "nowhere to start" in report.findings[-1]


def test_labels_of_another_kind_are_refused_unless_classes_names_them():
    model, x, y = linear_case()
    names = np.array(["pear", "apple", "fig"])
    arguments = (lambda batch: model(batch).argmax(1), x, names[y], feint.Linf(0.01))
    with pytest.raises(feint.InputError, match="classes="):
        feint.evaluate(*arguments)
    assert feint.evaluate(*arguments, classes=names, effort="quick").clean_accuracy == 1


@pytest.mark.parametrize(
    ("norm", "gives"),
    list(zip(NORMS, ["predict", "predict_proba", "predict_proba", "predict"], strict=True)),
)
def test_a_function_of_a_frame_sees_only_rows_that_can_exist(norm, gives):
    table, y = small_table(seed=6, missing=True)

    def numbers(rows):
        codes = rows["route"].map({"direct": 0, "list": 1, "relay": 2, "web": 3})
        return np.column_stack([rows["links"], rows["age"], rows["signed"], codes]).astype(float)

    model = fit(TREES["forest"](), numbers(table), y)

    def function(rows):
        assert_possible(rows, rows.astype(table.dtypes))
        return getattr(model, gives)(numbers(rows))

    columns, x = feint.Columns.of(table, scale=SCALE, cost=0.45), table[:12]
    least = least_on_table(lambda rows: model.predict(numbers(rows)), x, norm.name, 0.45)
    result = feint.attack(function, x, None, norm(domain=columns))
    assert_possible(result.adversarial, x)
    assert (result.distance >= least - 1e-9).all() and np.isclose(
        result.distance, least
    ).mean() > 0.8


def test_the_estimators_own_predict_decides_where_its_scores_disagree():
    x, y = blobs(features=4)
    inner = LogisticRegression(C=10).fit(x, y)
    for threshold in (0.15, 0.85):
        model = FixedThresholdClassifier(LogisticRegression(C=10), threshold=threshold).fit(x, y)
        exact = feint.attack(inner, x[:30], None, feint.Linf(0.1), threshold=threshold)
        assert (feint.attack(model, x[:30], None, feint.Linf(0.1)).success == exact.success).all()


class Counting(BaggingClassifier):
    def predict_proba(self, x):
        self.seen_ += len(x)
        return super().predict_proba(x)


@pytest.mark.parametrize("method", [None, attacks.HopSkipJump(), attacks.CoordinateSearch()])
@pytest.mark.parametrize("eps", [None, 0.02])
def test_queries_caps_every_call_of_an_estimator(method, eps):
    x, y = blobs()
    model = Counting(n_estimators=2, random_state=0).fit(x, y)
    model.seen_ = 0
    result = feint.attack(model, x[:4], None, feint.Linf(eps), method, queries=150)
    assert model.seen_ == result.queries.sum() == result.cost.forwards
    assert 50 < result.queries.max() <= 150


def test_a_handful_of_queries_on_labels_makes_no_survivor():
    x, y = blobs()
    report = feint.evaluate(
        LogisticRegression().fit(x, y).predict, x[:20], None, feint.Linf(0.05), queries=10
    )
    assert report.robust_accuracy == 0 and "undecided samples count as wrong" in report.verdict
