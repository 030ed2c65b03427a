"""Feint shows how your own classifier fails under attack.

Names load on first use, so `import feint` does not import PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.4.0"

_HOMES = {
    "api": ("attack", "evaluate", "verify"),
    "errors": ("FeintWarning", "InputError"),
    "files.models": ("load_model",),
    "models.differentiable": ("differentiable",),
    "models.normalize": ("normalized",),
    "report.html": ("save_page",),
    "report.report": ("Report",),
    "report.saving": ("load", "save"),
    "search.result": ("Result",),
    "threats": ("L0", "L1", "L2", "Columns", "Linf", "Pixels", "norm"),
}
_TOPICS = ("attacks", "autodiff", "physical", "poison", "transfer")
__all__ = [
    "L0",
    "L1",
    "L2",
    "Columns",
    "FeintWarning",
    "InputError",
    "Linf",
    "Pixels",
    "Report",
    "Result",
    "attack",
    "attacks",
    "autodiff",
    "differentiable",
    "evaluate",
    "load",
    "load_model",
    "norm",
    "normalized",
    "physical",
    "poison",
    "save",
    "save_page",
    "transfer",
    "verify",
]

if TYPE_CHECKING:
    from feint import attacks, autodiff, physical, poison, transfer
    from feint.api import attack, evaluate, verify
    from feint.errors import FeintWarning, InputError
    from feint.files.models import load_model
    from feint.models.differentiable import differentiable
    from feint.models.normalize import normalized
    from feint.report.html import save_page
    from feint.report.report import Report
    from feint.report.saving import load, save
    from feint.search.result import Result
    from feint.threats import L0, L1, L2, Columns, Linf, Pixels, norm


def __getattr__(name: str) -> Any:
    if name in _TOPICS:
        return import_module(f"feint.{name}")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"feint.{module}"), name)
    raise AttributeError(f"module 'feint' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
