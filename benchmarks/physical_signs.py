"""The sign classifiers and photos of the sticker benchmark."""

import numpy as np
import torch
from cases import CACHE
from safetensors.torch import load_file, save_file
from torch import nn

from feint.physical import Views


def gtsrb(folder):
    """Training and test photos, uint8 with channels last, and their labels."""
    with np.load(folder / "data" / "gtsrb.npz") as data:
        return [data[key] for key in ("x_train", "y_train", "x_test", "y_test")]


def as_input(photos):
    return torch.from_numpy(photos).permute(0, 3, 1, 2) / 255


def _block(before, after, side=3):
    convolution = nn.Conv2d(before, after, side, padding=side // 2, bias=False)
    return [convolution, nn.MaxPool2d(2), nn.BatchNorm2d(after), nn.ReLU()]


def _network(name):
    if name == "plain":
        body = [*_block(3, 24), *_block(24, 48), *_block(48, 64), nn.Flatten()]
        head = [nn.Linear(1024, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Dropout(0.2)]
        return nn.Sequential(*body, *head, nn.Linear(128, 43))
    body = [*_block(3, 16, 5), *_block(16, 32), *_block(32, 64), nn.Flatten(), nn.Dropout(0.3)]
    return nn.Sequential(nn.GroupNorm(1, 3, affine=False), *body, nn.Linear(1024, 43))


def classifier(name, photos, labels, epochs=25):
    """A network trained under the default views. "standardising" first evens out each exposure."""
    torch.manual_seed(0)
    model, path = _network(name), CACHE / f"gtsrb_{name}.safetensors"
    if not path.exists():
        _train(model, as_input(photos), torch.from_numpy(labels).long(), epochs)
        CACHE.mkdir(exist_ok=True)
        save_file({key: value.contiguous() for key, value in model.state_dict().items()}, path)
    model.load_state_dict(load_file(path))
    return model.to(memory_format=torch.contiguous_format).eval()


def _train(model, x, y, epochs):
    model.to(memory_format=torch.channels_last)
    generator, batches = torch.Generator().manual_seed(0), len(x) // 64
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 6e-3, total_steps=epochs * batches)
    for _ in range(epochs):
        for rows in torch.randperm(len(x), generator=generator).tensor_split(batches):
            views = Views().draw(x[rows].shape, generator).take(x[rows])
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(views), y[rows]).backward()
            optimiser.step()
            schedule.step()
