"""`feint demo`: two small networks on scikit-learn's digits, with nothing to download."""

import io
import itertools
import json
import os
from pathlib import Path

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from sklearn.datasets import load_digits
from torch import Tensor, nn

from feint.api import evaluate
from feint.attacks import PGD
from feint.attacks.descent import descend, plain_context
from feint.cli.replies import Reply, tell
from feint.core.eval_mode import seeded
from feint.core.json_values import SCHEMA
from feint.core.terminal import printable
from feint.errors import InputError
from feint.files.drafts import check_free, replacing
from feint.report.gallery import draw_gallery
from feint.report.report import Report
from feint.search.goal import Goal
from feint.threats import Linf
from feint.threats.balls import LinfBall
from feint.threats.region import Region

THREAT = Linf(0.15)
_TEST_SAMPLES = 400
_EPOCHS = 40


def run_demo(out: Path | None, seed: int, as_object: bool = False) -> Reply:
    path = _new_file(out)
    torch.set_num_threads(1)  # On networks this small, more threads only wait for each other.
    reports = {}
    with seeded(seed):
        (x_train, y_train), (x, y) = _digits()
        for name, hardened in (("ordinary", False), ("adversarially trained", True)):
            tell(f"Training and attacking the {name} network...")
            model = _train(x_train, y_train, hardened)
            reports[name] = evaluate(model, x, y, THREAT, seed=seed)

    def write() -> None:
        panels = {
            f"The {name} network: {report.clean_accuracy:.0%} right, and at most "
            f"{_at_most(report):.0%} under {THREAT}": report.result
            for name, report in reports.items()
        }
        with replacing(path) as file:
            draw_gallery(x, panels).savefig(file, dpi=110, format="png")
        tell(printable(f"Inputs, perturbations and adversarial examples are in {path}"))

    if as_object:
        runs = {name: report.to_json() for name, report in reports.items()}
        facts = {"schema": SCHEMA, "kind": "demo", "picture": str(path), "runs": runs}
        return Reply(json.dumps(facts), path, write)
    console = Console(file=(text := io.StringIO()), highlight=False, markup=False)
    console.print(f"{len(x)} unseen digits; each pixel may move by {THREAT.eps:.0%} of its range.")
    console.print(_comparison(reports))
    return Reply(text.getvalue().rstrip(), path, write)


def _new_file(wanted: Path | None) -> Path:
    """A path that can be written, and that holds nothing yet."""
    if wanted is None:
        names = (f"feint-demo{f'-{n}' if n > 1 else ''}.png" for n in itertools.count(1))
        wanted = next(path for path in map(Path, names) if not os.path.lexists(path))
    if wanted.suffix.lower() != ".png":
        raise InputError(f"--out must name a .png file, not {wanted}.")
    check_free(wanted)
    return wanted


def _at_most(report: Report) -> float:
    return report.range_at(THREAT.eps).high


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
    method, context = PGD(steps=5).recipe(), plain_context(model, x, torch.default_generator)
    for _ in range(_EPOCHS):
        for rows in torch.randperm(len(x)).split(128):
            batch = x[rows]
            if hardened:
                region = Region.around(batch, LinfBall(), THREAT.eps, (0, 1))
                batch = batch + descend(method, context, region, Goal(y[rows])).view_as(batch)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch), y[rows]).backward()
            optimizer.step()
        schedule.step()
    return model


def _comparison(reports: dict[str, Report]) -> Table:
    table = Table("Network", "Clean", "Under attack", "95% interval", "Time", box=box.ASCII2)
    for name, report in reports.items():
        table.add_row(
            name,
            f"{report.clean_accuracy:.1%}",
            f"at most {_at_most(report):.1%}",
            "{:.1%} to {:.1%}".format(*report.interval),
            f"{report.cost.seconds:.1f} s",
        )
    return table
