"""An ill-posed question gets an error that names the cause."""

import numpy as np
import pytest
import torch
from helpers import Wrapped, linear_case

import feint
from feint import attacks

MODEL, X, Y = linear_case()
THREAT = feint.Linf(0.1)


def changed(values, row, value):
    values = values.clone()
    values[row] = value
    return values


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": (X * 255).round()}, r"from \d+ to 255.*Divide"),
        ({"x": (X - 0.5) / 0.25}, r"ranges from -1\.9.*feint.normalized"),
        ({"x": changed(X, 7, np.nan)}, "NaN.*row 7"),
        ({"x": changed(X, 9, np.inf), "threat": feint.L2(1, domain=None)}, "infinite.*row 9"),
        ({"x": X[:0], "y": Y[:0]}, "no samples"),
        ({"x": [[0.1], [0.2, 0.3]]}, "one shape"),
        ({"x": X.long()}, "no default domain"),
        ({"x": X[:, :5]}, r"samples shaped \(5,\)"),
        ({"y": Y[:30]}, "40 samples.*30 labels"),
        ({"y": changed(Y, 4, 3)}, "label 3, first in row 4"),
        ({"y": changed(Y, 4, -1)}, "label -1, first in row 4"),
        ({"y": changed(Y.float(), 2, 0.5)}, "0.5, first in row 2"),
        ({"y": ["cat"] * 40}, "'cat'.*classes="),
        ({"y": torch.full((40, 3), 1 / 3)}, r"not one-hot.*y\.argmax"),
        ({"y": torch.ones(40, 3)}, r"^(?!.*argmax).*multi-label.*y\[:, tag\]"),
        ({"y": changed(torch.eye(3)[Y], 5, 0)}, "^(?!.*argmax).*row 5.*multi-label"),
        ({"y": torch.eye(4)[Y]}, "over 4 classes"),
        ({"target": changed((Y + 1) % 3, 6, Y[6])}, "equals its label, first in row 6"),
        ({"target": Y, "y": None}, "equals its label, first in row 0"),
        ({"target": 7}, "target holds the label 7"),
        ({"target": 0, "y": 0 * Y}, "none can be attacked"),
        ({"threat": feint.Linf(8)}, "8/255"),
        ({"threat": feint.Linf(8), "x": (X * 255).byte()}, "8/255"),
        ({"threat": feint.Linf(0.001), "x": (X * 255).byte()}, "under one level"),
        ({"threat": feint.Linf(0.1, domain=feint.Pixels())}, "grid"),
        ({"threat": feint.Linf(0.1, mask=[1, 0])}, "mask has shape"),
        ({"threat": 0.1}, "such as feint.Linf"),
        ({"model": MODEL.state_dict()}, "weights only.*load_state_dict"),
        ({"model": "absent.pt"}, "absent.pt"),
        ({"model": torch.nn.Linear}, "trained instance"),
        ({"model": lambda x: MODEL(x).argmax(1), "also": attacks.PGD()}, "returns labels"),
        ({"model": lambda x: MODEL(x).sum()}, "returned shape"),
        ({"model": lambda x: None}, "NoneType"),
        ({"model": lambda x: MODEL(x), "x": (X * 255).byte()}, "uint8"),
        ({"model": lambda x: x.mean(1), "y": None}, "logit or a probability"),
        ({"outputs": "probabilities"}, "scores range from"),
        ({"threshold": 0.5}, "binary models"),
        ({"classes": ["a", "b"]}, "classes names 2"),
        ({"classes": 3}, "each class's label"),
        ({"effort": "maximum"}, "'thorough'"),
        ({"precision": "half"}, "'fast'"),
        ({"batch_size": 0}, "batch_size"),
        ({"seed": 1.5}, "seed"),
        ({"batchsize": 4}, "Did you mean: batch_size"),
        ({"device": "abacus"}, "device"),
        ({"channel_axis": 2}, "channel_axis"),
        ({"also": [attacks.PGD]}, r"PGD\(\)"),
    ],
)
def test_the_error_names_the_cause(arguments, message):
    with pytest.raises(feint.InputError, match=message):
        feint.evaluate(**{"model": MODEL, "x": X, "y": Y, "threat": THREAT} | arguments)


def test_a_bad_row_in_a_late_block_is_refused_before_any_search():
    model, x, y = linear_case(count=2500)
    calls = []
    counted = Wrapped(model, lambda batch: calls.append(len(batch)) or batch)
    for bad in ((changed(x, 2400, np.nan), y), (x, changed(y, 2400, 9))):
        with pytest.raises(feint.InputError, match="row 2400"):
            feint.evaluate(counted, *bad, THREAT)
    assert sum(calls) < 1100


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: feint.Linf(-0.1), "-0.1"),
        (lambda: feint.L2(float("nan")), "nan"),
        (lambda: feint.L2("8/255"), "8/255"),
        (lambda: feint.L0(2.5), "whole"),
        (lambda: feint.Linf(0.1, domain=(1, 0)), "low bound"),
        (lambda: feint.Linf(0.1, domain="pixels"), "domain must be"),
        (lambda: feint.Linf(0.1, mask=[0, 255]), "mask > 127"),
        (lambda: attacks.PGD(steps=0), "steps"),
        (lambda: attacks.PGD(step_size=-1), "step size"),
        (lambda: attacks.APGD(loss="hinge"), "'dlr'"),
        (lambda: attacks.Square(queries=0), "queries"),
        (lambda: feint.normalized(MODEL, 0.5, 0), "above 0"),
        (lambda: feint.attack(MODEL, X, Y, feint.L1(1), attacks.PGD()), "serves Linf and L2"),
        (lambda: feint.attack(MODEL, X, Y, feint.L2(), attacks.PGD()), "needs a budget"),
        (lambda: feint.attack(MODEL, X, Y, THREAT, "pgd"), "must be an attack"),
        (lambda: feint.verify(MODEL, X, X[:3], Y, THREAT), "examples has shape"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(feint.InputError, match=message):
        make()


@pytest.mark.parametrize(
    "form",
    [
        lambda y: y[:, None],
        lambda y: torch.eye(3)[y],
        lambda y: y.float().numpy(),
        torch.Tensor.tolist,
    ],
)
def test_labels_in_any_form_give_the_same_result(form):
    expected = feint.attack(MODEL, X, Y, THREAT)
    assert torch.equal(feint.attack(MODEL, X, form(Y), THREAT).attempt, expected.attempt)


def test_named_classes():
    names = np.array(["pear", "apple", "fig"], dtype=object)
    result = feint.attack(MODEL, X, names[Y], THREAT, classes=names, target="fig")
    expected = feint.attack(MODEL, X, Y, THREAT, target=2)
    assert (result.prediction == names[expected.prediction]).all()


def test_accuracy_near_chance_is_a_finding(case):
    model, x, y = case
    assert "preprocessing" in feint.evaluate(model, x, (y + 1) % 10, THREAT).findings[0]
