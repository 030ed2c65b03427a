"""No certificate or bound contradicts brute force, and no honest model fails its audit."""

import warnings

import numpy as np
from fuzz_cases import TESTED, Case, Spec, Trial, cases
from hypothesis import event, example, given, reject

import feint
from feint.attacks import Exact

# What Feint may refuse among the cases, each for a reason that it names.
REFUSALS = ("Exact serves", "No column varies", "under one level", "domain is wide")


def drowns_in_rounding(column):
    """Whether a model's sums over it can be all rounding, which differs from batch to batch."""
    return column.dtype == "float32" and abs(column.offset) > 2**24 * column.size


def pinned(column, *settings, budget=None, seed=0):
    """A case that runs whatever is drawn: one column, three classes, no threshold or target."""
    form, steps, model, norm, domain = settings
    return example(Case((column,), form, steps, model, 3, norm, domain, None, False, budget, seed))


# A whole number of steps that is eps exactly
@pinned(Spec("int64", 100.0, 0.0), "array", "none", "logistic", "L2", "columns", budget=1.0)
# A duel whose weights are all 0
@pinned(Spec("bool", 1.0, 0.0), "frame", "none", "svc", "Linf", "none")
# A stored value that LightGBM would take for 0 in an array
@pinned(
    Spec("float32", 1.0, -0.5, True),
    "sparse",
    "largest",
    "lightgbm",
    "Linf",
    "open columns",
    seed=731601,
)
# The least float, which XGBoost no longer takes for missing
@pinned(Spec("float64", 1.0, 0.0, True), "sparse", "none", "xgboost", "Linf", "columns", seed=2)
# Scores that overflow float32
@pinned(Spec("float32", 1e19, 0.0), "array", "none", "huber", "Linf", "columns")
@given(cases())
def test_no_proof_contradicts_brute_force(case):
    with warnings.catch_warnings(action="ignore"):
        try:
            trial = Trial(case)
            origins = trial.points[:TESTED]
            labels = trial.predict(origins)
            target = (labels + 1) % case.classes if case.targeted else None

            def meets(rows, predicted):
                return predicted != labels[rows] if target is None else predicted == target[rows]

            least = trial.least(origins, meets)
        except (
            ValueError,
            TypeError,
            ArithmeticError,
            IndexError,
        ):  # The library cannot fit or run this.
            reject()

        eps = None
        if case.budget is not None:
            eps = case.budget * float(least[0] if 0 < least[0] < np.inf else 1)
            eps = max(1, round(eps)) if case.norm == "L0" else eps
        threat = getattr(feint, case.norm)(eps, domain=trial.domain)
        options = {"threshold": case.threshold, "target": target}
        try:
            result = feint.attack(
                trial.model, trial.data(origins), labels, threat, Exact(), **options
            )
        except feint.InputError as error:
            assert any(words in str(error) for words in REFUSALS), error
            event(f"refused: {str(error).partition('because of')[2][:40] or str(error)[:6]}")
            reject()
        examples = trial.points_of(result.adversarial)
        fooled = meets(np.arange(TESTED), trial.predict(examples))
        if any(map(drowns_in_rounding, case.columns)):
            alone = np.concatenate([trial.predict(examples[[row]]) for row in range(TESTED)])
            fooled |= meets(np.arange(TESTED), alone)

    assert not any("audit" in finding for finding in result.findings)
    # A point on the boundary itself can change sides with the batch that it is in.
    attacked = result.status != "misclassified"
    assert (result.lower_bound <= least * (1 + 1e-12))[attacked].all()
    assert not ((result.status == "certified") & (least <= (eps or 1e300) * (1 - 1e-15))).any()
    broken = result.status == "broken"
    assert fooled[broken & (result.distance < 0.999 * (eps or np.inf))].all()
    assert np.allclose(trial.sizes(examples, origins)[broken], result.distance[broken], 1e-9, 0)
    for status in set(result.status.tolist()):
        event(status)
    if eps is not None:
        assert not ((result.status == "survived") & (least < 0.9 * eps)).any()
