"""`feint demo`: two small networks on scikit-learn's digits, with nothing to download."""

import itertools
import json
import os
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table
from sklearn.datasets import load_digits
from torch import Tensor, nn

from feint.api import attack, evaluate
from feint.attacks import PGD
from feint.errors import InputError
from feint.json_values import SCHEMA
from feint.models.borrowing import seeded
from feint.report.as_json import as_json
from feint.report.gallery import draw_gallery
from feint.report.report import Report
from feint.threats import Linf

THREAT = Linf(0.15)
_TEST_SAMPLES = 400
_EPOCHS = 40


def run_demo(out: Path | None, seed: int, as_object: bool = False) -> None:
    out = _new_file(out)
    torch.set_num_threads(1)  # On networks this small, more threads only wait for each other.
    console = Console(highlight=False, markup=False, stderr=as_object)
    reports = {}
    with seeded(seed):
        (x_train, y_train), (x, y) = _digits()
        for name, hardened in (("ordinary", False), ("adversarially trained", True)):
            Console(stderr=True).print(f"Training and attacking the {name} network...")
            model = _train(x_train, y_train, hardened)
            reports[name] = evaluate(model, x, y, THREAT, seed=seed)

    console.print(
        f"\n{len(x)} unseen digits; each pixel may move by {THREAT.eps:.0%} of its range."
    )
    console.print(_comparison(reports))
    panels = {
        f"The {name} network: {report.clean_accuracy:.0%} right, and at most "
        f"{report.robust_accuracy:.0%} under {THREAT}": report.result
        for name, report in reports.items()
    }
    draw_gallery(x, panels).savefig(out, dpi=110, format="png")
    console.print(f"Inputs, perturbations and adversarial examples are in {out}", soft_wrap=True)
    if as_object:
        runs = {name: as_json(report) for name, report in reports.items()}
        print(json.dumps({"schema": SCHEMA, "kind": "demo", "picture": str(out), "runs": runs}))


def _new_file(wanted: Path | None) -> Path:
    """A path that can be written, and that holds nothing yet."""
    if wanted is None:
        names = (f"feint-demo{f'-{n}' if n > 1 else ''}.png" for n in itertools.count(1))
        wanted = next(path for path in map(Path, names) if not path.exists())
    if wanted.is_dir() or wanted.suffix.lower() != ".png":
        raise InputError(f"--out must name a .png file, not {wanted}.")
    if wanted.exists():
        raise InputError(f"{wanted} already exists. Choose another --out, or remove it.")
    if not (wanted.parent.is_dir() and os.access(wanted.parent, os.W_OK)):
        raise InputError(f"Cannot write in the folder {wanted.parent}. Choose another --out.")
    return wanted


def _digits() -> list[tuple[Tensor, Tensor]]:
    digits = load_digits()
    x, y = (
        torch.tensor(digits.images / 16, dtype=torch.float32)[:, None],
        torch.tensor(digits.target),
    )
    order = torch.randperm(len(x))
    return [(x[rows], y[rows]) for rows in (order[_TEST_SAMPLES:], order[:_TEST_SAMPLES])]


def _train(x: Tensor, y: Tensor, hardened: bool) -> nn.Module:
    model = nn.Sequential(
        *(nn.Flatten(), nn.Linear(64, 128), nn.ReLU()),
        *(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _EPOCHS)
    for epoch in range(_EPOCHS):
        for rows in torch.randperm(len(x)).split(128):
            batch = x[rows]
            if hardened:
                method = PGD(steps=5, early_stop=False)
                batch = attack(model, batch, y[rows], THREAT, method, seed=epoch).attempt
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch), y[rows]).backward()
            optimizer.step()
        schedule.step()
    return model


def _comparison(reports: dict[str, Report]) -> Table:
    table = Table("Network", "Clean", "Under attack", "95% interval", "Time")
    for name, report in reports.items():
        table.add_row(
            name,
            f"{report.clean_accuracy:.1%}",
            f"at most {report.robust_accuracy:.1%}",
            "{:.1%} to {:.1%}".format(*report.interval),
            f"{report.cost.seconds:.1f} s",
        )
    return table
