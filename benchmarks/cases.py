"""The networks and images that the topics share."""

import csv
import runpy

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

SMOOTH = "mnist_gelu_pgd"


def load(run, name, count, start=0):
    """A model and test samples for it. The model has been called once, untimed."""
    rows = slice(start, start + count)
    if name.startswith("timm/"):
        model, (x, y) = imagenet_model(name), _photos(run, rows)
    else:
        model = _smooth_model(run) if name == SMOOTH else _published_model(run, name)
        x, y = images(run, name.split("_")[0], "test", rows)
    model, x, y = model.to(run.device).eval(), x.to(run.device), y.to(run.device)
    predict(model, x[:8])
    return model, x, y


@torch.no_grad()
def predict(model, x):
    return model(x).argmax(1)


def arrays(run, data_set, part):
    """Images as they are stored, uint8 with channels last, and their labels."""
    with np.load(run.folder / "data" / f"{data_set}.npz") as data:
        return data[f"x_{part}"], data[f"y_{part}"]


def images(run, data_set, part, rows=slice(None)):
    x, y = arrays(run, data_set, part)
    return as_input(x[rows]), torch.from_numpy(y[rows]).long()


def as_input(stored):
    x = torch.from_numpy(stored)
    return (x[:, None] if x.ndim == 3 else x.permute(0, 3, 1, 2)).contiguous() / 255


def _photos(run, rows):
    photos = run.folder / "data" / "photos"
    listed = list(csv.DictReader((photos / "labels.csv").read_text().splitlines()))[rows]
    x = np.stack([Image.open(photos / row["file"]) for row in listed])
    return as_input(x), torch.tensor([int(row["label"]) for row in listed])


def imagenet_model(name, **options):
    import timm
    from torchvision.transforms import Normalize

    model = timm.create_model(name.removeprefix("timm/"), pretrained=True, **options)
    config = model.pretrained_cfg
    return nn.Sequential(Normalize(config["mean"], config["std"]), model).eval()


def _published_model(run, name):
    return runpy.run_path(str(run.folder / "models" / "nets.py"))["load"](name)


def trained_once(run, name, model, train):
    """The model with the weights in the cache, where `train(model)` puts them the first time."""
    path = run.cache / f"{name}.safetensors"
    if not path.exists():
        train(model)
        run.cache.mkdir(parents=True, exist_ok=True)
        save_file({key: value.contiguous() for key, value in model.state_dict().items()}, path)
    model.load_state_dict(load_file(path))
    return model.to(memory_format=torch.contiguous_format).eval()


def _smooth_model(run):
    """A network without ReLUs, trained against PGD at Linf 0.3."""
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 4, 2, 1), nn.GELU(), nn.Conv2d(16, 32, 4, 2, 1), nn.GELU()),
        *(nn.Flatten(), nn.Linear(1568, 100), nn.GELU(), nn.Linear(100, 10)),
    )
    return trained_once(
        run, SMOOTH, model, lambda model: _train_against_pgd(model, *images(run, "mnist", "train"))
    )


def _train_against_pgd(model, x, y, epochs=3, batch=100):
    import torchattacks

    steps = epochs * len(x) // batch
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
    for step in range(steps):
        rows = torch.randint(len(x), (batch,))
        eps = 0.3 * min(1, 3 * (step + 1) / steps)
        examples = torchattacks.PGD(model, eps, eps / 3, steps=7)(x[rows], y[rows])
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(examples), y[rows]).backward()
        optimizer.step()
        schedule.step()
