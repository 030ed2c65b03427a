"""The outcomes of the other topics, each stored as its dataclass's fields."""

from dataclasses import asdict, fields
from importlib import import_module
from pathlib import Path
from typing import Any

from feint.files.store import archive
from feint.search.result import Cost

# A file names only its kind, so it cannot make Feint build anything else.
KINDS = {
    "transfer matrix": ("transfer", "Matrix"),
    "loss slice": ("transfer", "LossSlice"),
    "substitute": ("transfer", "Substitute"),
    "poisoned SVM": ("poison", "PoisonedSVM"),
    "teaching": ("poison", "Teaching"),
    "feature collision": ("poison", "Collision"),
    "stickers": ("physical", "Stickers"),
    "drive-by": ("physical", "DriveBy"),
}


def kind_of(outcome: Any) -> str | None:
    place = (type(outcome).__module__.split(".")[:2], type(outcome).__name__)
    return next(
        (kind for kind, (topic, name) in KINDS.items() if place == (["feint", topic], name)), None
    )


def write_outcome(path: Path, kind: str, outcome: Any) -> None:
    """A trained model is left out, since loading one could run code."""
    parts = {item.name: getattr(outcome, item.name) for item in fields(outcome)}
    parts |= {"cost": asdict(outcome.cost)} | ({"model": None} if "model" in parts else {})
    archive.write(path, kind, parts, [])


def read_outcome(path: Path) -> Any:
    with archive.reading(path) as (kind, parts, _):
        topic, name = KINDS[kind]
        return getattr(import_module(f"feint.{topic}"), name)(
            **parts | {"cost": Cost(**parts["cost"])}
        )
