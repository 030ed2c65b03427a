"""A copy or a solver that is wrong on purpose loses every certificate."""

import ast
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC
from table_cases import SCALE, TREES, blobs, encoded, fit, least_on_table, small_table

import feint
from feint.certify import audit, base
from feint.certify.linear import scores
from feint.certify.trees.paths import Paths
from feint.models.estimators import links, smooth
from feint.models.estimators.forest import Forest
from feint.models.estimators.preprocessor import AffinePreprocessor
from feint.models.estimators.splits import Splits
from feint.threats import space

TABLE, Y = small_table(seed=3)
THREAT = feint.L1(0.35, domain=feint.Columns.of(TABLE, scale=SCALE, cost=0.4))


def after(monkeypatch, owner, name, change):
    """Lets `change` spoil an object, or replace the result, after each call of a method."""
    original = getattr(owner, name)

    def spoiled(*arguments, **options):
        result = original(*arguments, **options)
        changed = change(arguments[0], result)
        return result if changed is None else changed

    monkeypatch.setattr(owner, name, spoiled)


def shrink_weights(copy, _):
    copy.weights *= 0.9


def move_a_split(forest, _):
    forest.cut[(forest.left >= 0) & (forest.subset < 0) & (forest.attribute == 0)] += 1


def forget_a_category(forest, _):
    forest.subsets[:, 2] = forest.subsets[:, 0]


def change_a_leaf(forest, _):
    forest.value[forest.leaves(forest.first[None, :-1])[0, 0]] *= 0.5


def clip_the_range(front, _):
    front.high = front.high.clip(max=2)


def overstate(_, solution):
    return solution[0], solution[1] * 2


SABOTAGE = {
    "weights": (LogisticRegression, {}, smooth.Linear, "__init__", shrink_weights),
    "link": (LogisticRegression, {"threshold": 0.8}, links.Softmax, "cut", lambda *_: (1.0, 0.16)),
    "linear solver": (LogisticRegression, {}, scores, "least_move", overstate),
    "split": (TREES["xgboost"], {}, Forest, "__init__", move_a_split),
    "category": (TREES["forest"], {}, Splits, "__init__", forget_a_category),
    "leaf": (TREES["lightgbm"], {}, Forest, "__init__", change_a_leaf),
    "range": (TREES["tree"], {}, AffinePreprocessor, "__init__", clip_the_range),
}


def assert_withdrawn(report, least, eps):
    assert not report.certified_accuracy and not report.result.lower_bound.any()
    assert [finding.code for finding in report.findings].count("audit_failed") == 1
    assert report.result.success.tolist() == (least <= eps).tolist()


@pytest.mark.parametrize("kind", SABOTAGE)
def test_a_wrong_copy_or_solver_loses_its_certificates_to_a_search(kind, monkeypatch):
    make, options, *sabotage = SABOTAGE[kind]
    model, x = fit(encoded(make()), TABLE, Y), TABLE[:12]

    def predict(rows):
        return model.predict_proba(rows)[:, 1] > options.get("threshold", 0.5)

    least = least_on_table(predict, x, "L1", 0.4)
    honest = feint.evaluate(model, x, None, THREAT, **options)
    assert honest.certified_accuracy == (least > 0.35).mean() > 0 and not honest.findings
    after(monkeypatch, *sabotage)
    assert_withdrawn(feint.evaluate(model, x, None, THREAT, effort="quick", **options), least, 0.35)


def test_a_solver_that_gives_up_on_trees_too_soon_is_caught_at_its_worst_point(monkeypatch):
    x, y = blobs(features=6, count=300)
    model = fit(TREES["xgboost"](), x, y)
    after(monkeypatch, Paths, "limit", lambda _, limit: limit - 1.5)
    result = feint.attack(model, x[:40], None, feint.Linf(0.1), feint.attacks.Exact())
    assert not result.counts["certified"] and result.findings[0].code == "audit_failed"


@pytest.mark.parametrize(
    "core", [LogisticRegression(), SVC(kernel="linear"), KNeighborsClassifier(1), TREES["tree"]()]
)
@pytest.mark.parametrize("limit", [{}, {"queries": 2}])
def test_a_rule_at_one_columns_end_is_found_whatever_the_limits(core, limit, monkeypatch):
    x, y = blobs(classes=3, features=30)
    model = fit(core, x, y)
    honest = type(core).predict

    def with_a_rule(self, data):
        return np.where(data[:, 17] == 1, (honest(self, data) + 1) % 3, honest(self, data))

    monkeypatch.setattr(type(core), "predict", with_a_rule)
    result = feint.attack(model, x[:2], None, feint.L2(1e-3), feint.attacks.Exact(), **limit)
    assert not result.lower_bound.any() and result.findings[0].code == "audit_failed"


def test_a_model_that_refuses_a_challenge_gets_no_certificate(monkeypatch):
    x, y = blobs()
    model, honest = fit(LogisticRegression(), x, y), LogisticRegression.predict

    def strict(self, data):
        if data.max() == 1:
            raise ValueError("out of range")
        return honest(self, data)

    monkeypatch.setattr(LogisticRegression, "predict", strict)
    result = feint.attack(model, x[:2], None, feint.Linf(1e-3), feint.attacks.Exact())
    assert not result.lower_bound.any() and result.findings[0].code == "audit_failed"


def test_a_proof_that_was_finished_after_the_time_limit_is_audited_too(monkeypatch):
    x, y = blobs()
    arguments = (fit(LogisticRegression(), x, y), x[:9], None, feint.L2(1e-3))
    assert feint.evaluate(*arguments, time_limit=1e-9).certified_accuracy == 1
    after(monkeypatch, smooth.Linear, "__init__", shrink_weights)
    assert feint.evaluate(*arguments, time_limit=1e-9).certified_accuracy == 0


def test_a_disagreement_in_a_late_block_withdraws_the_earlier_ones_too(monkeypatch, tmp_path):
    monkeypatch.setattr(space, "_BLOCK_SAMPLES", 4)
    x, y = blobs()
    model, x = fit(LogisticRegression(), x, y), x[:12]
    honest = LogisticRegression.predict

    def with_a_rule(self, data):
        beside_the_last = (data != x[-1]).sum(1) == 1
        return np.where(beside_the_last, 1 - honest(self, data), honest(self, data))

    monkeypatch.setattr(LogisticRegression, "predict", with_a_rule)
    threat = feint.Linf([1e-4, 1e-3])
    for _ in range(2):  # The second call reads what the first one stored.
        report = feint.evaluate(
            model, x, None, threat, effort="quick", checkpoint=tmp_path / "kept"
        )
        assert not report.result.lower_bound.any() and report.result.counts["survived"] >= 11
        assert report.findings[0].code == "audit_failed"


def test_another_attack_that_beats_a_bound_withdraws_it(monkeypatch):
    x, y = blobs()
    model = fit(LogisticRegression(), x, y)
    after(monkeypatch, scores, "least_move", overstate)
    monkeypatch.setattr(base, "audit", lambda *_: None)
    report = feint.evaluate(model, x[:5], None, feint.L2(domain=None), effort="quick")
    assert not report.result.lower_bound.any() and report.findings[0].code == "audit_failed"


def test_every_challenge_could_exist_and_each_end_and_category_is_tried(monkeypatch):
    model, seen = fit(encoded(TREES["forest"]()), TABLE, Y), []

    def record(own, batch):
        assert own._block.at(None).admits(*batch).all()
        seen.append(batch[1])

    for name in ("corners", "single_changes", "mixtures"):
        after(monkeypatch, audit.Challenges, name, record)
    feint.evaluate(model, TABLE[:3], None, THREAT)
    tried = [set(column.tolist()) for column in torch.cat(seen).T]
    assert tried[0] >= {0, 6} and tried[1] >= {-2, 3} and tried[2:] == [{0, 1}, {0, 1, 2, 3}]


def test_the_audit_imports_no_solver():
    tree = ast.parse(Path(audit.__file__).read_text(encoding="utf-8"))
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert imports and not any("certify" in ast.unparse(node) for node in imports)
