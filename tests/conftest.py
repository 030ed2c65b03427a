import copy

import pytest
import torch
from helpers import train_on_digits
from sklearn.datasets import load_digits

# The models are tiny, so more threads would only wait for each other.
torch.set_num_threads(1)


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
