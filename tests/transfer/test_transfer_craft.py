"""`craft`, `matrix` and `loss_slice`, checked without Feint's judge."""

import io

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import Wrapped, linear_case, linear_distance, size
from scipy.stats import binomtest
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

import feint
from feint import attacks, transfer


@pytest.fixture(scope="module")
def classical(digits):
    """Models of four families with named classes, and flat samples."""
    names = np.array(list("jihgfedcba"))
    x, y = digits[0][:400].flatten(1).numpy(), names[digits[1][:400]]
    models = {
        "linear": LogisticRegression(),
        "svm": SVC(),
        "tree": DecisionTreeClassifier(random_state=0),
        "knn": KNeighborsClassifier(3),
    }
    models = {name: model.fit(x, y) for name, model in models.items()}
    return models, digits[2][:30].flatten(1).numpy(), names[digits[3][:30]]


@pytest.mark.parametrize("method", [None, attacks.MIFGSM(), attacks.APGD(5), attacks.MDIFGSM()])
def test_every_sample_is_perturbed_and_the_victim_only_judges(case, classical, method):
    model, x, y = case
    y[:3] = (y[:3] + 1) % 10
    asked, steps = [], 8 if method is None else None

    def victim(batch):
        asked.append(batch.clone())
        return 9 - torch.tensor(classical[0]["svm"].decision_function(batch.flatten(1))).argmax(1)

    result = transfer.craft(model, x, y, feint.Linf(0.15), method, victim=victim, steps=steps)
    assert sum(map(len, asked)) <= 2 * len(x) + 2 and not any(b.requires_grad for b in asked)
    alone = transfer.craft(model, x, y, feint.Linf(0.15), method, steps=steps)
    assert torch.equal(result.adversarial, alone.adversarial) and alone.transfer_rate is None
    assert (alone.prediction == model(alone.adversarial).argmax(1).numpy()).all()

    sizes = size(result.adversarial, x, "Linf")
    assert ((sizes > 0.149) & (sizes <= 0.15)).all() and np.allclose(result.details["size"], sizes)
    assert result.cost.gradients == len(x) * (steps or method.steps)
    right, fooled = (victim(x) == y).numpy(), (victim(result.adversarial) != y).numpy()
    assert 0 < result.transfer_rate == fooled[right].mean() < 1 and not right.all()
    assert (result.success == fooled).all() and isinstance(result, feint.Result)
    exact = binomtest(int(fooled[right].sum()), int(right.sum())).proportion_ci()
    assert result.interval == pytest.approx(exact) and f"{result.transfer_rate:.1%}" in repr(result)


@pytest.mark.parametrize(
    "norm", [feint.Linf(0.1), feint.L2(0.3), feint.L1(0.8), feint.L0(2)], ids=repr
)
def test_the_default_spends_the_budget_and_nears_a_linear_models_optimum(norm):
    model, x, y = linear_case(classes=2)
    result = transfer.craft(model, x, y, norm)
    exact, sizes = linear_distance(model, x, y, norm.name), size(result.adversarial, x, norm.name)
    assert (sizes <= norm.eps).all() and (sizes > 0.99 * norm.eps).all()
    assert (
        result.success[exact < 0.9 * norm.eps].all() and not result.success[exact > norm.eps].any()
    )


def test_a_targeted_rate_counts_hits_on_the_target(case):
    model, x, y = case
    victim = Wrapped(model, before=lambda batch: 0.8 * batch + 0.1)
    result = transfer.craft(model, x, y, feint.Linf(0.25), victim=victim, target=3, steps=15)
    right = (victim(x).argmax(1) == y) & (y != 3)
    hits = (victim(result.adversarial).argmax(1) == 3)[right]
    assert 0.5 < result.transfer_rate == hits.double().mean()
    assert torch.equal(result.adversarial[y == 3], x[y == 3])


def test_surrogates_count_equally_whatever_their_scale():
    (first, x, y), second = linear_case(classes=2), linear_case(classes=2, seed=1)[0]
    loud = Wrapped(second, after=lambda logits: 1000 * logits)
    result = transfer.craft([first, loud], x, y, feint.Linf(0.1, domain=None), attacks.FGSM())
    slopes = [(model.weight[y] - model.weight[1 - y]).detach() for model in (first, second)]
    mean = sum(slope / slope.abs().sum(1, keepdim=True) for slope in slopes)
    assert torch.allclose(result.adversarial, x - 0.1 * mean.sign(), atol=1e-6)
    assert result.cost.gradients == 2 * len(x)


@pytest.mark.parametrize("order", [1, -1])
def test_surrogates_of_different_kinds_and_class_orders_combine(trained, classical, order):
    models, x, y = classical
    network = Wrapped(trained, before=lambda batch: batch.view(-1, 1, 8, 8))
    surrogates = [network, models["linear"], models["tree"]][::order]
    options = {"classes": list("jihgfedcba"), "victim": models["knn"], "steps": 10}
    result = transfer.craft(surrogates, x, y, feint.Linf(0.3), **options)
    assert (models["linear"].predict(result.adversarial) != y).mean() > 0.9
    assert (
        network(torch.tensor(result.adversarial)).argmax(1)
        != 106 - torch.tensor([ord(c) for c in y])
    ).float().mean() > 0.9
    assert (result.prediction == models["knn"].predict(result.adversarial)).all()


@pytest.mark.parametrize("kind", ["rounded", "numpy", "labels"])
def test_a_surrogate_without_gradients_still_serves(kind):
    model, x, y = linear_case(classes=2)
    w, b = (weights.detach().numpy() for weights in model.parameters())
    surrogate = {
        "rounded": Wrapped(model, before=lambda batch: (batch * 64).round() / 64),
        "numpy": lambda batch: np.asarray(batch) @ w.T + b,
        "labels": lambda batch: (np.asarray(batch) @ w.T + b).argmax(1),
    }[kind]
    result = transfer.craft(surrogate, x.numpy(), y, feint.Linf(0.2), victim=model)
    assert result.success[linear_distance(model, x, y, "Linf") < 0.15].all()
    assert ("straight" if kind == "rounded" else "no gradient") in " ".join(result.findings)


@pytest.mark.parametrize("cap", [1, 6, 40])
@pytest.mark.parametrize("labels", [False, True])
def test_the_default_fills_a_cap_on_queries_and_never_passes_it(cap, labels):
    model, x, y = linear_case(count=6)
    seen = []

    def counting(batch):
        seen.append(len(batch))
        return model(batch).argmax(1) if labels else model(batch)

    result = transfer.craft(counting, x, y, feint.Linf(0.1), queries=cap)
    assert sum(seen) == result.queries.sum() and (result.queries <= cap).all()
    assert labels or (result.queries == cap).all()


def test_bytes_come_back_as_bytes_and_the_callers_state_is_kept(case):
    model, x, y = case
    x, state = (x * 255).round().byte().numpy(), torch.get_rng_state()
    other = Wrapped(torch.nn.Sequential(torch.nn.Dropout(), model)).train()
    with torch.inference_mode():
        runs = [transfer.craft([model, other], x, y, feint.Linf(0.1), steps=4) for _ in range(2)]
    assert (
        runs[0].adversarial.dtype == np.uint8 and (runs[0].adversarial == runs[1].adversarial).all()
    )
    assert np.abs(runs[0].adversarial.astype(int) - x).max() == 25
    assert all(layer.training for layer in other.modules()) and torch.equal(
        state, torch.get_rng_state()
    )


def test_a_frame_keeps_its_rules():
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"a": rng.normal(size=80), "b": rng.integers(0, 30, 80), "c": rng.random(80)})
    y = np.where(x["a"] + x["b"] / 10 > 1.5, "high", "low")
    tree, linear = DecisionTreeClassifier(random_state=0).fit(x, y), LogisticRegression().fit(x, y)
    threat = feint.Linf(0.2, domain=feint.Columns.of(x, frozen=["c"]))
    for surrogate, victim in ((tree, linear), (linear, tree)):
        result = transfer.craft(surrogate, x, y, threat, victim=victim, steps=8)
        found, right = result.adversarial, victim.predict(x) == y
        assert found.dtypes.equals(x.dtypes) and found["c"].equals(x["c"])
        assert 0.4 < result.transfer_rate == (victim.predict(found) != y)[right].mean()


def test_a_random_victim_is_judged_on_many_draws():
    model, x, y = linear_case(classes=2, count=8)
    victim = Wrapped(model, after=lambda logits: logits + 0.01 * torch.randn_like(logits))
    result = transfer.craft(model, x, y, feint.Linf(0.1), attacks.FGSM(), victim=victim)
    assert (result.success == (linear_distance(model, x, y, "Linf") < 0.1)).all()
    assert "random" in result.findings[0]


@pytest.mark.parametrize(
    ("surrogates", "threat", "options", "message"),
    [
        (0, feint.Linf(0.1), {}, "empty"),
        (1, feint.Linf(), {}, "single eps"),
        (1, feint.Linf(0.1), {"method": attacks.BIM(), "steps": 3}, "default method"),
        (2, feint.Linf(0.1), {"method": attacks.FMN()}, "one model at a time"),
        (3, feint.Linf(0.1), {}, "share their classes"),
        (1, feint.Linf(0.1), {"victim": "model.pt"}, "path"),
    ],
)
def test_bad_input_names_its_cure(surrogates, threat, options, message):
    model, x, y = linear_case()
    with pytest.raises(feint.InputError, match=message):
        transfer.craft([model, model, linear_case(4)[0]][:surrogates], x, y, threat, **options)


def test_each_cell_of_the_matrix_is_the_rate_of_that_pair(classical):
    (models, x, y), threat = classical, feint.Linf(0.2)
    models = models | {"$labels": lambda batch: classical[0]["knn"].predict(batch)}
    sources, methods = ["linear", "svm", "tree", "knn"], {"svm": attacks.FGSM()}
    table = transfer.matrix(models, x, y, threat, methods, sources=sources, steps=6)
    for source in sources:
        method = methods.get(source)
        found = transfer.craft(models[source], x, y, threat, method, steps=None if method else 6)
        for target in sources:
            right, wrong = (
                models[target].predict(x) == y,
                models[target].predict(found.adversarial) != y,
            )
            assert table.rates.loc[source, target] == wrong[right].mean()
            assert table.published_rates.loc[source, target] == wrong.mean()
            exact = binomtest(int(wrong[right].sum()), int(right.sum())).proportion_ci()
            assert (table.low.loc[source, target], table.high.loc[source, target]) == pytest.approx(
                exact
            )
        assert table.rates.loc[source, source] > table.noise[source]
    exact = feint.attack(models["tree"], x, y, threat, attacks.Exact())
    assert table.fooled.loc["tree", "tree"] == exact.counts["broken"]
    assert table.rates["$labels"].equals(table.rates["knn"])
    assert len(table.to_frame()) == 20 and "most exposed" in repr(table)
    table.plot().savefig(io.BytesIO(), dpi=30)


def test_the_noise_has_the_size_of_the_attack():
    # One feature, 0.05 from the boundary: noise of 0.1 crosses it half of the time.
    x, models = torch.full((400, 1), 0.55), {"only": lambda batch: batch - 0.5}
    table = transfer.matrix(models, x, None, feint.Linf(0.1), attacks.FGSM(), outputs="logits")
    assert table.rates.iloc[0, 0] == 1 and table.noise["only"] == pytest.approx(0.5, abs=0.07)
    with pytest.raises(feint.InputError, match="no model 'other'"):
        transfer.matrix(models, x, None, feint.Linf(0.1), sources=["other"])


def test_a_slice_holds_the_losses_along_the_perturbation():
    (surrogate, x, y), victim = linear_case(classes=2, count=2), linear_case(classes=2, seed=1)[0]
    threat = feint.Linf(0.1, domain=None)
    line = transfer.loss_slice(surrogate, victim, x, y, threat, points=5, sigma=0.2, draws=300)
    delta = 0.1 * (surrogate.weight[1 - y] - surrogate.weight[y]).sign()
    noise = 0.2 * torch.randn(4000, 12, generator=torch.Generator().manual_seed(0))[:, None]
    for t, losses in line.losses.iterrows():
        for role, model in (("surrogate", surrogate), ("victim", victim)):
            for column, points, tolerance in (
                (role, x[None], 1e-4),
                (f"{role} smoothed", x + noise, 0.15),
            ):
                logits = model(points + t * delta).detach().flatten(0, 1)
                loss = torch.nn.functional.cross_entropy(logits, y.repeat(len(points)))
                assert losses[column] == pytest.approx(float(loss), rel=tolerance)
    assert len(line.plot().axes[0].lines) == 5 and "FGSM" in repr(line)
