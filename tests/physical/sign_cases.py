"""Drawn signs, and small models that read them."""

import torch
from torch import nn

from feint import physical
from feint.physical.geometry import centres, disc, eight_bit

NAMES = ["bar", "post", "dot"]


def signs(kind, count, side=16, seed=0):
    """Red discs with a white mark, on random ground and in random light."""
    generator = torch.Generator().manual_seed(seed)
    y, x = centres(side)[:, None].abs(), centres(side).abs()
    mark = [(y < 0.15) & (x < 0.6), (y < 0.6) & (x < 0.15), (y < 0.3) & (x < 0.3)][kind]
    face = torch.where(mark, 0.95, torch.tensor([0.8, 0.1, 0.1])[:, None, None])
    ground = torch.rand(count, 3, 1, 1, generator=generator)
    light = 0.6 + 0.4 * torch.rand(count, 1, 1, 1, generator=generator)
    return eight_bit(torch.where(disc((side, side), 0.8), face, ground) * light)


def train_reader():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Conv2d(3, 6, 3, 2), nn.BatchNorm2d(6), nn.ReLU(), nn.Flatten(), nn.Linear(294, 3)
        )
    x = torch.cat([signs(kind, 16, seed=kind) for kind in range(3)])
    y, generator = torch.arange(3).repeat_interleave(16), torch.Generator().manual_seed(0)
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(60):
        views = physical.Views().draw(x.shape, generator).take(x)
        nn.functional.cross_entropy(model(views), y).backward()
        optimiser.step()
        optimiser.zero_grad()
    return model.eval()


def as_bytes(images):
    """uint8 arrays with channels last."""
    return (images * 255).round().byte().movedim(-3, -1).numpy()


def mean_colour(x):
    return x.mean((2, 3))
