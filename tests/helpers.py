"""Small models with known answers, and an independent check of results."""

import math

import numpy as np
import torch
from torch import nn

P = {"Linf": math.inf, "L2": 2, "L1": 1, "L0": 0}


class Wrapped(nn.Module):
    """A model with a step before it and a step after it."""

    def __init__(self, model, before=None, after=None):
        super().__init__()
        self.model, self.before, self.after = model, before, after

    def forward(self, x):
        output = self.model(self.before(x) if self.before else x)
        return self.after(output) if self.after else output


def train_on_digits(x, y):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = nn.Sequential(
            *(nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True)),
            *(nn.Flatten(), nn.Dropout(0.1), nn.Linear(512, 32), nn.ReLU(), nn.Linear(32, 10)),
        )
        optimizer = torch.optim.Adam(model.parameters(), 3e-3)
        for _ in range(200):
            rows = torch.randint(len(x), (64,))
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
    optimizer.zero_grad()
    return model.eval()


def linear_case(classes=3, features=12, count=40, seed=0, dtype=torch.float32):
    """A random linear model, with samples in [0, 1] that it labels itself."""
    generator = torch.Generator().manual_seed(seed)
    model = nn.Linear(features, classes).to(dtype).eval()
    with torch.no_grad():
        model.weight.copy_(torch.randn(classes, features, generator=generator))
        model.bias.copy_(-model.weight.sum(1) / 2)
        x = torch.rand(count, features, generator=generator).to(dtype)
        return model, x, model(x).argmax(1) if classes > 1 else (model(x)[:, 0] > 0).long()


def linear_distance(model, x, y, norm, box=(0, 1)):
    """The least distance to any other class, by bisection or sorting in float64."""
    weight, bias = (p.detach().double().numpy() for p in (model.weight, model.bias))
    if len(weight) == 1:
        weight, bias = np.vstack([0 * weight, weight]), np.append(0, bias)
    distances = []
    for point, label in zip(np.asarray(x, dtype=float), np.asarray(y), strict=True):
        w = np.delete(weight[label] - weight, label, 0)
        lead = w @ point + np.delete(bias[label] - bias, label)
        room = np.where(w > 0, point - box[0], box[1] - point)
        distances.append(_least_move(np.abs(w), room, lead, norm).min())
    return np.array(distances)


def _least_move(w, room, lead, norm):
    possible = (w * room).sum(1) > lead
    if norm in ("L1", "L0"):
        order = np.argsort(-(w if norm == "L1" else w * room), 1)
        w, room = (np.take_along_axis(values, order, 1) for values in (w, room))
        needed = (lead[:, None] - np.cumsum(w * room, 1) + w * room).clip(0)
        sizes = np.minimum(needed / w, room).sum(1) if norm == "L1" else (needed > 0).sum(1)
        return np.where(possible, sizes, np.inf)
    direction = w if norm == "L2" else np.ones_like(w)
    low, high = np.zeros(len(w)), np.full(len(w), 1e4)
    for _ in range(70):
        k = (low + high) / 2
        enough = (w * np.minimum(k[:, None] * direction, room)).sum(1) > lead
        low, high = np.where(enough, low, k), np.where(enough, k, high)
    move = np.minimum(high[:, None] * direction, room)
    return np.where(possible, np.linalg.norm(move, P[norm], axis=1), np.inf)


def size(examples, x, norm):
    delta = torch.as_tensor(examples).double() - torch.as_tensor(x).double()
    return torch.linalg.vector_norm(delta.reshape(len(delta), -1), P[norm], 1).numpy()


def assert_honest(result, model, x, y, threat, target=None, box=(0, 1)):
    """Everything that a result claims, checked without Feint's judge."""
    for examples in (result.adversarial, result.attempt):
        assert type(examples) is type(x) and examples.dtype == x.dtype and examples.shape == x.shape
        assert (examples >= box[0]).all() and (examples <= box[1]).all()
        if threat.eps is not None:
            assert (size(examples, x, threat.name) <= threat.eps).all()
    with torch.no_grad():
        prediction = model(result.adversarial).argmax(1).numpy()
    met = prediction != np.asarray(y) if target is None else prediction == np.asarray(target)
    assert (met == result.success)[result.counted].all()
    assert (prediction == result.prediction).all()
    broken = result.status == "broken"
    assert (result.adversarial[~broken] == x[~broken]).all()
    assert np.allclose(result.distance[broken], size(result.adversarial, x, threat.name)[broken])
