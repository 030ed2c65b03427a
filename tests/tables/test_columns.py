"""Frames in and frames out, and what reports say about tables."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.cluster import KMeans
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier
from table_cases import NORMS, SCALE, TREES, blobs, encoded, fit, small_table
from xgboost import XGBRegressor

import feint
from feint import attacks

every_norm = pytest.mark.parametrize("norm", NORMS, ids=lambda norm: norm.name)


def test_what_is_inferred():
    table = pd.DataFrame(
        {
            "share": np.linspace(0, 1, 101),
            "count": np.arange(101.0),
            "rare": [0] * 100 + [8],
            "flag": [0, 1] * 50 + [1],
            "kind": ["a", "b"] * 50 + [None],
            "same": 3.5,
        }
    )
    reach = feint.Columns.of(table, rise="count").reach("Linf", 0.5)
    assert reach["kind"].tolist() == ["number", "integer", "integer", "flag", "category", "number"]
    assert reach["may_rise"].tolist() == pytest.approx([0.49, 49, 4, 1, 1, 0])
    assert reach["may_fall"].tolist() == pytest.approx([0.49, 0, 4, 1, 1, 0])
    assert feint.Columns.of(table).reach("L2", 0.5)["may_rise"][["flag", "kind"]].tolist() == [0, 0]


def odd_frame():
    random = np.random.default_rng(0)
    numbers = random.integers(0, 20, 60)
    return pd.DataFrame(
        {
            "f32": random.random(60).astype(np.float32),
            "i8": numbers.astype(np.int8),
            "nullable": pd.array(np.where(numbers > 3, numbers, None), "Int64"),
            "boxed": pd.Series(numbers[::-1].tolist(), dtype=object).to_numpy(),
            "text": pd.array(np.where(numbers % 5, np.where(numbers % 2, "=a", "b"), None), object),
            "ordered": pd.Categorical.from_codes(numbers % 3, ["low", "mid", "high"], ordered=True),
            "numbered": pd.Categorical(numbers % 4 * 10),
            "maybe": pd.array(np.where(numbers % 7, numbers > 9, None), "boolean"),
            "when": pd.date_range("2020-01-01", periods=60, tz="UTC"),
            "id": 2**62 + np.arange(60),
            7: random.normal(size=60),
        },
        index=pd.MultiIndex.from_arrays([numbers % 3, list("xy" * 30)], names=["a", "b"]),
    ).astype({"text": object})


def test_names_index_and_dtypes_come_back_and_can_be_stored(tmp_path):
    x = odd_frame()

    def score(rows):
        assert (rows.dtypes == x.dtypes).all() and rows["id"].isin(x["id"]).all()
        numbers = (
            rows[["f32", "i8", "nullable", "boxed", "numbered", "maybe", 7]]
            .astype("Float64")
            .fillna(0)
        )
        return (
            numbers.sum(axis=1) + 9 * (rows["text"] == "b") - 7 * rows["ordered"].cat.codes - 40
        ).to_numpy(float)

    columns = feint.Columns.of(x, frozen=["when", "id"], rise="ordered")
    report = feint.evaluate(score, x, None, feint.Linf(0.2, domain=columns), effort="quick")
    examples = report.result.adversarial
    assert examples.index.equals(x.index) and examples.dtypes.equals(x.dtypes)
    assert examples.isna().equals(x.isna()) and examples[["when", "id"]].equals(x[["when", "id"]])
    assert (examples["ordered"] >= x["ordered"]).all()
    assert ((score(examples) > 0) != (score(x) > 0)).tolist() == report.result.success.tolist()
    assert (report.columns["changed"].drop(["when", "id"]) > 0).all()
    assert (
        feint.verify(score, x, examples, None, report.threat).status == report.result.status
    ).all()

    report.save(tmp_path / "run.feint")
    loaded = feint.load(tmp_path / "run.feint")
    pd.testing.assert_frame_equal(
        loaded.result.adversarial.fillna({"text": ""}), examples.fillna({"text": ""})
    )
    assert loaded.threat == report.threat and repr(loaded) == repr(report)


def test_verify_refuses_rows_that_cannot_exist():
    table, y = small_table()
    model = fit(encoded(LogisticRegression()), table, y)
    threat = feint.L0(4, domain=feint.Columns.of(table))
    examples = feint.attack(model, table[:4], None, threat).adversarial.astype({"links": float})
    examples.iloc[0, 0] += 0.5 if examples.iloc[0, 0] < 6 else -0.5
    examples.iloc[1, 3], examples.iloc[2, 0] = "pigeon", np.nan
    result = feint.verify(model, table[:4], examples[examples.columns[::-1]], None, threat)
    assert result.success.tolist() == [False, False, False, True]


class Strict(torch.nn.Module):
    """A linear model that refuses rows that cannot exist."""

    def __init__(self, estimator):
        super().__init__()
        self.layer = torch.nn.Linear(estimator.coef_.shape[1], 1)
        self.layer.weight.data = torch.tensor(estimator.coef_).float()
        self.layer.bias.data = torch.tensor(estimator.intercept_).float()

    def forward(self, x):
        assert (
            (x[:, 1:] == x[:, 1:].round()).all()
            and (x[:, 4:].sum(1) == 1).all()
            and (x[:, 3:] >= 0).all()
        )
        return self.layer(x)


@every_norm
@pytest.mark.parametrize(
    "form", [lambda x: x, lambda x: torch.tensor(x.to_numpy())], ids=["frame", "tensor"]
)
def test_constraints_hold_during_the_search_of_a_pytorch_model(norm, form):
    table, y = small_table(seed=2)
    x = pd.get_dummies(table, dtype=float).astype(float)
    x.insert(0, "share", np.random.default_rng(0).random(len(x)) + 0.3 * y)
    estimator = LogisticRegression().fit(x, y)
    columns = feint.Columns.of(x, one_hot=[list(x.columns[4:])], cost=0.3)
    least = feint.attack(estimator, x[:30], None, norm(domain=columns)).distance
    eps = 1 if norm is feint.L0 else float(np.median(least)) * 1.02
    result = feint.attack(Strict(estimator), form(x[:30]), None, norm(eps, domain=columns))
    assert type(result.adversarial) is type(form(x))
    assert result.success[least < 0.99 * eps].all() and not result.success[least > eps].any()
    if norm in (feint.Linf, feint.L2):
        named = feint.attack(
            Strict(estimator), form(x[:30]), None, norm(eps, domain=columns), attacks.PGD()
        )
        assert named.success.sum() >= 0.7 * result.success.sum()


def test_a_row_outside_inferred_bounds_widens_them_for_itself_only():
    model = DecisionTreeClassifier().fit([[0.5], [5.5], [9.5]], [0, 1, 0])
    columns = feint.Columns.of(np.array([[0.5], [2.5]]), scale=1)
    result = feint.attack(model, np.array([[1.0], [9.0]]), None, feint.Linf(domain=columns))
    assert result.status.tolist() == ["certified", "broken"] and result.distance[
        1
    ] == pytest.approx(1.5)


def test_free_changes_need_an_eps_above_zero_and_a_mask_holds():
    table, y = small_table()
    model = fit(encoded(TREES["tree"]()), table, y)
    assert feint.attack(model, table, None, feint.Linf(0)).adversarial.equals(table)
    changed = (
        feint.attack(model, table, None, feint.Linf(1e-9, mask=[1, 1, 0, 1])).adversarial != table
    )
    assert changed.any().tolist() == [False, False, False, True]


def test_plain_bounds_on_a_frame_are_in_raw_units():
    x, y = blobs()
    frame = pd.DataFrame(10 * x, columns=list("abc"))
    model = LogisticRegression().fit(frame, y)
    result = feint.attack(model, frame[:9], None, feint.L2(domain=None))
    assert np.allclose(
        result.distance, np.abs(model.decision_function(frame[:9])) / np.linalg.norm(model.coef_)
    )


def test_the_report_names_the_columns_that_attacks_lean_on():
    random = np.random.default_rng(0)
    x = pd.DataFrame(random.random((300, 3)), columns=["idle", "<b>key", "some"])
    model = LogisticRegression().fit(x, x["some"] > 0.5)
    model.coef_, model.intercept_ = np.array([[0.0, 3.0, 1.0]]), np.array([-2.0])
    report = feint.evaluate(
        model, x, None, feint.Linf(0.02, domain=feint.Columns.of(x, scale=1, bounds=(-1, 2)))
    )
    assert report.columns["reliance"].to_dict() == pytest.approx(
        {"<b>key": 0.75, "some": 0.25, "idle": 0}
    )
    assert "<b>key (75%)" in repr(report) and "<b>" not in report._repr_html_()


def test_integrity_counts_a_harmful_row_that_first_becomes_another_harmful_class():
    x = np.array([[0.1], [0.3], [0.5], [0.9]])
    model = DecisionTreeClassifier().fit(x, ["worm", "virus", "normal", "normal"])
    rows, labels = np.array([[0.15], [0.02], [0.45], [0.95]]), ["worm", "worm", "normal", "normal"]
    report = feint.evaluate(model, rows, labels, feint.Linf(0.3), harmful=["worm", "virus"])
    assert report.result.prediction.tolist() == ["normal", "virus", "virus", "normal"]
    assert report.violations["attacked_rate"].to_dict() == {"integrity": 0.5, "availability": 0.5}
    assert "50.0% of 2 harmful rows pass" in repr(report)
    distances = feint.evaluate(
        model, rows, labels, feint.Linf(), harmful=["worm", "virus"]
    ).violations
    assert distances["median_distance"].tolist() == pytest.approx([0.315, 0.3])


TABLE, Y = small_table()
MODEL = fit(encoded(LogisticRegression()), TABLE, Y)
NUMBERS = TABLE[["links", "age"]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": LogisticRegression()}, "not fitted"),
        ({"model": encoded(TREES["xgboost"]())}, "not fitted"),
        ({"model": GridSearchCV(LogisticRegression(), {})}, "no fitted model"),
        ({"model": fit(encoded(LinearRegression()), TABLE, Y)}, "regressor"),
        ({"model": XGBRegressor(n_estimators=1).fit(NUMBERS, Y).get_booster()}, "regressor"),
        ({"model": KMeans(2).fit(NUMBERS)}, "not a classifier"),
        ({"model": make_pipeline(StandardScaler()).fit(NUMBERS)}, "not a classifier"),
        ({"model": DecisionTreeClassifier().fit(NUMBERS, np.c_[Y, Y]), "x": NUMBERS}, "several"),
        ({"x": TABLE.drop(columns="age")}, "age"),
        (
            {"model": fit(TREES["lightgbm"](), NUMBERS, Y), "x": NUMBERS[["age", "links"]]},
            "another order",
        ),
        (
            {"model": fit(TREES["tree"](), NUMBERS, Y), "x": NUMBERS[["age"]]},
            "lacks the columns 'links'",
        ),
        ({"model": fit(TREES["tree"](), NUMBERS, Y)}, "extra columns 'signed'"),
        ({"x": TABLE.replace("web", "pigeon")}, "pigeon"),
        ({"x": TABLE.assign(day=pd.Timestamp(0))}, "frozen=\\['day'\\]"),
        ({"x": TABLE.assign(age=np.inf)}, "'age' holds inf in row 0"),
        ({"x": TABLE[:1].assign(signed=1), "y": Y[:1]}, "training_data"),
        ({"x": TABLE.set_axis(list("abbc"), axis=1)}, "more than one column named 'b'"),
        ({"y": np.array(["ham", "spam"])[Y]}, "cannot give"),
        ({"harmful": "spam"}, "harmful names 'spam'"),
        ({"harmful": [0, 1]}, "not all"),
        ({"model": torch.nn.Linear(4, 2)}, "'route' holds none"),
        ({"threat": feint.L2(1, domain=None)}, "'route' of x holds"),
        ({"threat": feint.L2(1, domain=feint.Columns.of(NUMBERS))}, "which its domain lacks"),
        (
            {"threat": feint.L2(1, domain=feint.Columns.of(TABLE, bounds={"age": (0, None)}))},
            "within its bounds",
        ),
    ],
)
def test_the_error_names_the_cause(arguments, message):
    with pytest.raises(feint.InputError, match=message):
        feint.evaluate(
            **{"model": MODEL, "x": TABLE, "y": Y, "threat": feint.Linf(0.1)} | arguments
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frozen": "link"}, "'link', which is not a column"),
        ({"rise": "age", "fall": ["age"]}, "both rise and fall"),
        ({"rise": "route"}, "no order"),
        ({"scale": {"age": 0}}, "scale of 'age'"),
        ({"cost": {"age": 1}}, "does not apply"),
        ({"bounds": {"age": (3, 1)}}, "exceeds"),
        ({"one_hot": ["links", "signed"]}, "not one-hot in row"),
    ],
)
def test_bad_rules(options, message):
    with pytest.raises(feint.InputError, match=message):
        feint.Columns.of(TABLE, **options)


def test_columns_in_another_order_give_the_same_result_where_the_model_goes_by_name():
    threat = feint.L1(domain=feint.Columns.of(TABLE, scale=SCALE))
    expected, turned = (
        feint.attack(MODEL, x[:20], None, threat) for x in (TABLE, TABLE.iloc[:, ::-1])
    )
    assert turned.adversarial[TABLE.columns].equals(expected.adversarial)


def test_a_category_that_the_model_would_refuse_is_never_tried():
    columns = feint.Columns.of(TABLE, categorical={"route": ["pigeon", "web", "list"]})
    result = feint.attack(MODEL, TABLE[:40], None, feint.Linf(0.1, domain=columns))
    moved = result.adversarial["route"][result.adversarial["route"] != TABLE["route"][:40]]
    assert len(moved) and set(moved) <= {"web", "list"}


def test_a_mask_and_bounds_with_names_go_by_name():
    model, x = fit(LogisticRegression(), NUMBERS, Y), NUMBERS.astype(float)[:20]
    mask, high = pd.Series({"age": True, "links": False}), pd.Series({"age": 3, "links": 6})
    examples = feint.attack(model, x, None, feint.L2(domain=(-9, high), mask=mask)).adversarial
    assert (examples != x).any().to_dict() == {"links": False, "age": True} and examples[
        "age"
    ].max() <= 3
    with pytest.raises(feint.InputError, match="not x's"):
        feint.attack(model, x, None, feint.L2(mask=mask.rename({"age": "years"})))


def test_rules_from_a_few_rows_are_a_finding():
    few, many = (
        feint.attack(MODEL, x, None, feint.Linf(0.1)).findings for x in (TABLE[:30], TABLE)
    )
    assert "just these 30 rows" in few[0] and not many


def test_a_frozen_identifier_with_many_values_may_feed_the_model():
    table = pd.concat([TABLE] * 3, ignore_index=True).assign(route=[f"id{n}" for n in range(600)])
    model = fit(encoded(LogisticRegression()), table, np.tile(Y, 3))
    threat = feint.Linf(0.2, domain=feint.Columns.of(table, frozen="route"))
    report = feint.evaluate(model, table, None, threat)
    assert 0 < report.certified_accuracy == report.robust_accuracy < 1
    assert report.result.adversarial["route"].equals(table["route"])
