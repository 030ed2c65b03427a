"""The models and samples that the benchmarks share."""

import argparse
import csv
import importlib.util
import multiprocessing
import os
import time
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import nn

CACHE = Path(__file__).parent / ".cache"
SMOOTH = "mnist_gelu_pgd"


def parser(description):
    result = argparse.ArgumentParser(description=description)
    result.add_argument("folder", type=Path, help="holds models/ and data/")
    result.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    result.add_argument("--only", default="", help="run the cases whose name holds this text")
    return result


def machine(device):
    name = torch.cuda.get_device_name() if device == "cuda" else f"{os.cpu_count()} CPU cores"
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, PyTorch {torch.__version__}"


def timed(call, *arguments, **options):
    """The call's value and its seconds."""
    start = time.perf_counter()
    value = call(*arguments, **options)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return value, time.perf_counter() - start


def in_new_process(call, *arguments):
    """The call's value, free of whatever earlier calls did to the allocator and its caches."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(call, arguments)


def load(folder, name, count, start=0, device="cpu"):
    """A model and test samples for it. The model has been called once, untimed."""
    if name.startswith("timm/"):
        model, (x, y) = _imagenet_model(name), _photos(folder, start, count)
    else:
        model = _smooth_model(folder) if name == SMOOTH else _published_model(folder, name)
        x, y = _images(folder, name.split("_")[0], "test", start, count)
    model, x, y = model.to(device).eval(), x.to(device), y.to(device)
    with torch.no_grad():
        model(x[:8])
    return model, x, y


def _images(folder, data_set, part, start, count):
    with np.load(folder / "data" / f"{data_set}.npz") as data:
        x, y = (torch.from_numpy(data[f"{k}_{part}"][start : start + count]) for k in "xy")
    x = x[:, None] if x.ndim == 3 else x.permute(0, 3, 1, 2)
    return x.contiguous() / 255, y.long()


def _photos(folder, start, count):
    from PIL import Image

    photos = folder / "data" / "photos"
    rows = list(csv.DictReader((photos / "labels.csv").read_text().splitlines()))
    rows = rows[start : start + count]
    x = torch.from_numpy(np.stack([Image.open(photos / row["file"]) for row in rows]))
    return x.permute(0, 3, 1, 2).contiguous() / 255, torch.tensor([int(r["label"]) for r in rows])


def _imagenet_model(name):
    import timm
    from torchvision.transforms import Normalize

    model = timm.create_model(name.removeprefix("timm/"), pretrained=True)
    config = model.pretrained_cfg
    return nn.Sequential(Normalize(config["mean"], config["std"]), model)


def _published_model(folder, name):
    spec = importlib.util.spec_from_file_location("nets", folder / "models" / "nets.py")
    nets = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(nets)
    return nets.load(name)


def _smooth_model(folder):
    """A network without ReLUs, trained once against PGD at Linf 0.3."""
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 4, 2, 1), nn.GELU(), nn.Conv2d(16, 32, 4, 2, 1), nn.GELU()),
        *(nn.Flatten(), nn.Linear(1568, 100), nn.GELU(), nn.Linear(100, 10)),
    )
    weights = CACHE / f"{SMOOTH}.safetensors"
    if not weights.exists():
        _train_against_pgd(model, *_images(folder, "mnist", "train", 0, 60_000))
        CACHE.mkdir(exist_ok=True)
        save_file(model.state_dict(), weights)
    model.load_state_dict(load_file(weights))
    return model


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
