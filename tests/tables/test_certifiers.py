"""A certifier for another kind of model joins by its protocol alone."""

import pytest
import torch
from torch import nn

import feint
from feint import certify
from feint.certify.base import Solved

WEIGHTS, EPS = torch.tensor([1.0, -2.0, 0.5]), 0.1


def certifier(is_faithful, audited):
    class Holder:
        """Knows the one score of this test's network, and bounds it by Hoelder's inequality."""

        @classmethod
        def of(cls, model, ball):
            return cls() if ball.p == torch.inf else None

        def solve(self, search, work):
            judge, rows = search.judge, search.open_rows()
            least = (judge.block.inputs @ WEIGHTS).abs() / WEIGHTS.abs().sum()
            judge.prove(rows, 0.999 * least[rows].double())
            return Solved(judge.certified, judge.block.inputs)

        def audit(self, search, rows, solved):
            audited.extend(rows.tolist())

    Holder.is_faithful = is_faithful
    return Holder


@pytest.mark.parametrize("is_faithful", [True, False])
def test_a_new_certifier_is_picked_audited_and_believed_only_if_faithful(is_faithful, monkeypatch):
    network, audited = nn.Linear(3, 2, bias=False), []
    network.weight.data = torch.stack([torch.zeros(3), WEIGHTS])
    x = torch.randn(20, 3, generator=torch.Generator().manual_seed(0)) / 3
    is_robust = ((x @ WEIGHTS).abs() > EPS * WEIGHTS.abs().sum()).numpy()
    monkeypatch.setattr(
        certify, "CERTIFIERS", (*certify.CERTIFIERS, certifier(is_faithful, audited))
    )

    result = feint.evaluate(network, x, None, feint.Linf(EPS, domain=None), effort="quick").result
    assert set(result.status[is_robust]) == {"certified" if is_faithful else "survived"}
    assert set(result.status[~is_robust]) == {"broken"}
    assert audited == list(range(20))
    assert result.lower_bound.any() == is_faithful

    in_another_norm = feint.evaluate(network, x, None, feint.L2(EPS, domain=None), effort="quick")
    assert not in_another_norm.result.lower_bound.any()
