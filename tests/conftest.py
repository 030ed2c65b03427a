import copy

import pytest
import torch
from helpers import train_on_digits
from hypothesis import HealthCheck, settings
from sklearn.datasets import load_digits

# The models are tiny, so more threads would only wait for each other.
torch.set_num_threads(1)

# `pytest --hypothesis-profile=long --hypothesis-seed=N` fuzzes for much longer.
UNHURRIED = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("long", max_examples=2500, derandomize=False, **UNHURRIED)
settings.register_profile("quick", max_examples=120, derandomize=True, **UNHURRIED)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def digits():
    """8-bit training and test images, as floats in [0, 1]."""
    data = load_digits()
    x = torch.tensor(data.images, dtype=torch.float32).mul(255 / 16).round()[:, None] / 255
    y = torch.tensor(data.target)
    return x[:1500], y[:1500], x[1500:1580], y[1500:1580]


@pytest.fixture(scope="session")
def trained(digits):
    return train_on_digits(*digits[:2])


@pytest.fixture
def case(trained, digits):
    """A small convolutional network with batch norm, and samples that it has not seen."""
    return copy.deepcopy(trained), digits[2].clone(), digits[3].clone()
