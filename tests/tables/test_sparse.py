"""Sparse matrices reach the model sparse, and come back so."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler
from table_cases import TREES, fit

import feint
from feint.threats import space

RANDOM = np.random.default_rng(0)
COUNTS = RANDOM.integers(1, 4, (300, 12)) * (RANDOM.random((300, 12)) < 0.3)
# Whether a word occurs matters more than how often, so XGBoost sets 0 apart.
Y = 1 * ((COUNTS > 0) @ RANDOM.normal(size=12) - 0.8 * (COUNTS[:, 0] > 1) > 0)
WORDS, THREAT = sparse.csr_matrix(COUNTS), feint.L0(1, domain=(0, 3))
MODELS = {
    "xgboost": lambda: TREES["xgboost"]().set_params(n_estimators=10),
    "scaled xgboost": lambda: make_pipeline(MaxAbsScaler(), TREES["xgboost"]()),
    "forest": TREES["forest"],
    "linear": lambda: make_pipeline(MaxAbsScaler(), LogisticRegression()),
    "bayes": MultinomialNB,
}


def holds_against_one_change(predict, rows):
    tries = np.repeat(rows[:, None], 48, 1)
    tries[:, np.arange(48), np.arange(48) // 4] = np.arange(48) % 4
    answers = predict(sparse.csr_matrix(tries.reshape(-1, 12))).reshape(len(rows), 48)
    return (answers == predict(sparse.csr_matrix(rows))[:, None]).all(1)


@pytest.mark.parametrize("kind", MODELS)
def test_proofs_equal_brute_force(kind):
    model = fit(MODELS[kind](), WORDS, Y)
    holds = holds_against_one_change(model.predict, COUNTS[:80])
    result = feint.attack(model, WORDS[:80], None, THREAT)
    assert holds.any() and result.status.tolist() == np.where(holds, "certified", "broken").tolist()
    assert np.array_equal(model.predict(result.adversarial), result.prediction)


@pytest.mark.parametrize("kind", ["xgboost", "scaled xgboost"])
def test_the_faintest_stored_value_is_no_longer_missing_to_xgboost(kind):
    model, x = fit(MODELS[kind](), WORDS / 3, Y), WORDS[:40] / 3
    faint = sparse.csr_matrix((x.toarray() == 0) * 1e-60) + x
    flips = model.predict(faint) != model.predict(x)
    result = feint.attack(model, x, None, feint.L2(1e-50))
    assert flips.any() and result.success[flips].all() and result.counts["certified"]


@pytest.mark.parametrize("form", [sparse.csr_array, sparse.csc_matrix, sparse.coo_array])
def test_the_format_comes_back_through_blocks_checkpoints_files_and_pages(
    form, monkeypatch, tmp_path
):
    monkeypatch.setattr(space, "_BLOCK_SAMPLES", 8)
    model, x = fit(MODELS["xgboost"](), WORDS, Y), form(COUNTS[:20])
    first, again = (
        feint.evaluate(model, x, Y[:20], THREAT, checkpoint=tmp_path / "kept") for _ in range(2)
    )
    examples = first.result.adversarial
    assert type(examples) is form and examples.dtype == x.dtype and (examples != x).nnz
    first.save(tmp_path / "run.feint")
    feint.save_page(first, tmp_path / "page.html")
    for other in (again, feint.load(tmp_path / "run.feint")):
        assert not (other.result.adversarial != examples).nnz
    verified = feint.verify(model, x, examples, Y[:20], THREAT)
    assert np.array_equal(verified.success, first.result.success)


def test_a_function_gets_it_sparse_and_a_module_gets_a_tensor():
    weights, x = RANDOM.normal(size=12), WORDS[:10] / 3

    def function(batch):
        assert sparse.issparse(batch) and batch.count_nonzero() == batch.nnz
        return batch @ weights + 0.1

    module = torch.nn.Linear(12, 1).double()
    module.weight.data[0], module.bias.data[0] = torch.tensor(weights), 0.1
    results = [feint.attack(model, x, None, feint.Linf(0.3)) for model in (function, module)]
    assert np.array_equal(*(result.status for result in results)) and results[0].success.any()


def test_other_sparse_containers_are_refused_with_their_cure():
    frame = pd.DataFrame.sparse.from_spmatrix(WORDS[:5])
    for x, cure in ((frame, "to_coo"), (torch.tensor(COUNTS[:5]).to_sparse(), "to_dense")):
        with pytest.raises(feint.InputError, match=cure):
            feint.attack(fit(MultinomialNB(), WORDS, Y), x, None, THREAT)


def test_stored_zeros_are_refused_where_they_could_mean_something_else():
    x = WORDS[:20].copy()
    x.data[::5] = 0
    with pytest.raises(feint.InputError, match="eliminate_zeros"):
        feint.attack(fit(MODELS["xgboost"](), WORDS, Y), x, None, THREAT)
    model = fit(MODELS["forest"](), WORDS, Y)
    assert np.array_equal(feint.attack(model, x, None, THREAT).clean_prediction, model.predict(x))
    assert x.nnz == WORDS[:20].nnz
