"""Poison on a second device equals that on the CPU, whatever the data's type."""

import numpy as np
import pytest
import torch
from pretend import pretend
from sklearn.linear_model import Ridge
from sklearn.svm import SVC

from feint import poison


@pytest.mark.parametrize("kind", ["cuda", "mps"])
@pytest.mark.parametrize(
    ("depth", "dtype", "retrain"),
    [(8, torch.float64, "last"), (3, torch.uint8, "all"), (8, torch.uint8, lambda *_: None)],
    ids=["float64", "headless", "own loop"],
)
def test_a_collision_runs_there_and_comes_home(trained, digits, kind, depth, dtype, retrain):
    x, y = digits[0][:12], digits[1][:12] % 2
    x = (255 * x).round().byte() if dtype == torch.uint8 else x.to(dtype)
    given = {"base_labels": 1, "train": (x, y), "retrain": retrain, "steps": 2, "epochs": 1}
    expected = poison.feature_collision(trained[:depth], x[:1], x[1:2], **given)
    with pretend(kind):
        result = poison.feature_collision(trained[:depth], x[:1], x[1:2], **given, device=kind)
        assert result.x.is_cpu and all(weight.is_cpu for weight in result.model.parameters())
    assert np.allclose(result.distance, expected.distance, rtol=0.01)
    assert result.prediction == expected.prediction and result.x.dtype == dtype


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_whole_numbers_stay_on_their_device(kind):
    x = torch.randint(9, (16, 3), generator=torch.Generator().manual_seed(0))
    with pretend(kind) as gpu:
        x, y = x.to(kind), (x[:, 0] > 4).long().to(kind)
        taught = poison.teach(Ridge(), x, y, [0.1, 0.1, 0], change="both")
        added = poison.svm(SVC(), train=(x, y), validation=(x, y), starts=1, steps=2)
        assert {part.device for part in (taught.x, taught.y, added.x, added.y)} == {gpu.device}
    assert taught.closed > 0.99 and taught.x.is_floating_point() and added.x.dtype == x.dtype
