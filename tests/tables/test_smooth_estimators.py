"""Smooth estimators get true gradients, through their pipelines."""

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, NuSVC
from table_cases import (
    SCALE,
    TREES,
    assert_possible,
    blobs,
    encoded,
    fit,
    least_on_table,
    small_table,
)

import feint
from feint import attacks
from feint.search.oracle import Backward, Query

SMOOTH = {
    "logistic": lambda: LogisticRegression(),
    "rbf": lambda: SVC(),
    "poly": lambda: NuSVC(nu=0.2, kernel="poly", coef0=1, decision_function_shape="ovo"),
    "mlp": lambda: MLPClassifier((8, 6), "tanh", solver="lbfgs", max_iter=40, random_state=0),
    "relu": lambda: MLPClassifier((12,), solver="lbfgs", max_iter=40, random_state=0),
    "knn": lambda: KNeighborsClassifier(3),
}


class Slopes:
    """An attack that only looks at the gradient of the second class's lead."""

    def run(self, search):
        rows = search.open_rows()
        points = search.region.origin[rows]
        self.logits, _, self.slopes = search.oracle.gradient(
            Query(rows, points), lambda z, _: z[:, 1] - z[:, 0], search.goal[rows], Backward()
        )


@pytest.mark.parametrize("kind", ["logistic", "rbf", "poly", "mlp", "relu"])
def test_gradients_match_finite_differences_of_the_users_model(kind):
    x, y = blobs(features=4)
    model = fit(make_pipeline(StandardScaler(), PCA(3), SMOOTH[kind]()), x, y)

    def lead(points):
        if hasattr(model, "decision_function"):
            return model.decision_function(points)
        return np.diff(np.log(model.predict_proba(points)))[:, 0]

    x = x[np.abs(lead(x)) < 8][:5]
    feint.attack(model, x, None, feint.Linf(0.1), probe := Slopes())
    expected = np.stack([(lead(x + step) - lead(x - step)) / 2e-5 for step in 1e-5 * np.eye(4)], 1)
    assert np.allclose(probe.slopes, expected, rtol=1e-4, atol=1e-5)
    assert np.allclose(torch.diff(probe.logits)[:, 0], lead(x))


@pytest.mark.parametrize("kind", SMOOTH)
@pytest.mark.parametrize("classes", [2, 4])
def test_the_default_search_is_near_brute_force(kind, classes):
    x, y = blobs(classes, features=2, seed=3)
    model = fit(SMOOTH[kind]().set_params(**{"nu": 0.05} if kind == "poly" else {}), x, y)
    grid = np.stack(np.meshgrid(*[np.linspace(0, 1, 121)] * 2), -1).reshape(-1, 2)
    labels, result = model.predict(grid), feint.attack(model, x[:16], None, feint.L2())
    least = np.array(
        [
            np.linalg.norm(grid[labels != label] - point, axis=1).min()
            for point, label in zip(x[:16], result.label, strict=True)
        ]
    )
    assert (model.predict(result.adversarial) != result.label).all()
    assert (result.distance <= 1.02 * least).mean() >= 0.8


@pytest.mark.parametrize(
    "method",
    [
        attacks.FGSM(),
        attacks.MIFGSM(),
        attacks.PGD(10),
        attacks.APGD(10),
        attacks.DDN(20),
        attacks.FMN(20),
        attacks.CarliniWagner(20, 0.05),
        attacks.PenaltyDescent(60, 0.001, c=30),
    ],
    ids=lambda method: method.name,
)
@pytest.mark.parametrize("kind", ["rbf", "knn"])
def test_every_named_gradient_attack_runs(kind, method):
    x, y = blobs(3, features=4)
    model = fit(SMOOTH[kind](), x, 2 * y - 1)
    result = feint.attack(model, x[:12], None, feint.L2(0.5), method)
    assert result.counts["broken"] >= 4
    assert (model.predict(result.adversarial) == result.prediction).all()


@pytest.mark.parametrize("norm", [feint.Linf, feint.L1, feint.L0], ids=lambda norm: norm.name)
def test_on_a_table_the_search_finds_what_brute_force_does(norm):
    table, y = small_table(3, seed=1, missing=True)
    model = fit(encoded(SMOOTH["rbf"]()), table, y)
    columns, x = feint.Columns.of(table, scale=SCALE, cost=0.45), table[:20]
    least = least_on_table(model.predict, x, norm.name, 0.45)
    assert np.allclose(feint.attack(model, x, None, norm(domain=columns)).distance, least)
    eps = 1 if norm is feint.L0 else 0.5
    result = feint.attack(model, x, None, norm(eps, domain=columns))
    assert (result.success == (least <= eps)).all()
    assert_possible(result.adversarial, x)


def test_trees_have_no_gradient_to_give():
    x, y = blobs()
    with pytest.raises(feint.InputError, match="needs gradients"):
        feint.attack(fit(TREES["tree"](), x, y), x, y, feint.Linf(0.1), attacks.PGD())
