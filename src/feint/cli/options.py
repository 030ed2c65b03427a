"""The options that commands share, and how their text is read."""

import inspect
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from feint.cli.replies import Reply, deliver
from feint.errors import InputError

MODEL_HELP = (
    "An ONNX, torch.export, skops, XGBoost or LightGBM file, timm:NAME, hf:NAME, or "
    "file.py:function."
)
DATA_HELP = "An .npz, CSV or Parquet file, or a folder of images."
ModelName = Annotated[str, Argument(metavar="MODEL", help=MODEL_HELP)]
DataPath = Annotated[Path, Argument(metavar="DATA", help=DATA_HELP)]
Target = Annotated[
    str | None, Option(help="The label to reach, or `file` for a labels file's targets.")
]
# The options whose flag is not their Python name, by how their Python spelling starts.
_OTHER_FLAGS = {
    "labelled=False": "--no-labels",
    "size=(height, width)": "--size HEIGHTxWIDTH",
    "domain=(low, high)": "--domain LOW,HIGH",
    "domain=None": "--domain none",
    "domain=feint.Pixels()": "--domain pixels",
    "domain=feint.Columns.of(x)": "--domain columns",
    "domain=feint.Columns.of(training_data)": "--reference FILE",
    "domain=feint.Columns.of(": "--columns FILE",
    "feint.Columns.of(..., frozen=": "--drop, or frozen in --columns FILE",
    "feint.Columns.of(": "--columns FILE",
    "feint.normalized(model, 0, 1 / 255)": "--std 1/255",
    "feint.normalized(model, 0, 1)": "--std 1",
    "feint.normalized": "--mean and --std",
}


def new_app(text: str) -> typer.Typer:
    return typer.Typer(
        help=text,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


@dataclass(frozen=True)
class ModelOptions:
    trust: Annotated[
        bool, Option("--trust", help="Allow model files that can run code when loaded.")
    ] = False
    mean: Annotated[
        str | None, Option(help="Subtract this inside the model, as in 0.485,0.456,0.406.")
    ] = None
    std: Annotated[str | None, Option(help="Then divide by this.")] = None


@dataclass(frozen=True)
class DataOptions:
    label: Annotated[str | None, Option(help="A table's label column, by name or position.")] = None
    drop: Annotated[list[str] | None, Option(help="A column to leave out. Repeat for more.")] = None
    classes: Annotated[
        str | None, Option(metavar="A,B,...", help="The label of each of the model's outputs.")
    ] = None
    limit: Annotated[int | None, Option(min=1, help="Take a seeded sample of this many.")] = None
    size: Annotated[str | None, Option(help="Resize images, as in 224 or 32x48.")] = None
    header: Annotated[
        bool | None, Option("--header/--no-header", help="Whether a table has one, if unclear.")
    ] = None
    decimal: Annotated[str | None, Option(help="A table's decimal mark, if unclear.")] = None
    encoding: Annotated[str | None, Option(help="A table's encoding, if not UTF-8.")] = None
    no_labels: Annotated[
        bool, Option("--no-labels", help="Take the model's predictions as the labels.")
    ] = False


@dataclass(frozen=True)
class ThreatOptions:
    norm: Annotated[str, Option(help="linf, l2, l1 or l0.")] = "linf"
    eps: Annotated[
        str | None,
        Option(help="The budget, as in 8/255, or a list. Without it, the smallest is sought."),
    ] = None
    domain: Annotated[str, Option(help="auto, pixels, continuous, columns, none, or LOW,HIGH.")] = (
        "auto"
    )
    columns: Annotated[
        Path | None, Option(help="A TOML or JSON file of rules for a table's columns.")
    ] = None
    reference: Annotated[
        Path | None,
        Option(help="A table to infer the columns' ranges from, such as the training data."),
    ] = None


@dataclass(frozen=True)
class RunOptions:
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="Repeats a run.")] = 0
    device: Annotated[str | None, Option(help="Where networks run, as in cuda.")] = None
    batch_size: Annotated[int | None, Option(min=1, help="By default, the fastest.")] = None

    def keywords(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


@dataclass(frozen=True)
class ScoringOptions(RunOptions):
    outputs: Annotated[
        str | None, Option(help="logits, probabilities or labels, if that is unclear.")
    ] = None


@dataclass(frozen=True)
class SearchOptions(ScoringOptions):
    precision: Annotated[str, Option(help="auto, full or fast.")] = "auto"
    threshold: Annotated[float | None, Option(help="A binary model's own threshold.")] = None
    queries: Annotated[int | None, Option(min=1, help="A cap on model passes per sample.")] = None
    time_limit: Annotated[float | None, Option(help="Seconds after which searches stop.")] = None
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Share the work on Ray: an address, or local.")
    ] = None


@dataclass(frozen=True)
class OutputOptions:
    out: Annotated[
        Path | None, Option(metavar="DIR", help="A folder for the run, its examples and its page.")
    ] = None
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier run there.")] = False
    no_examples: Annotated[
        bool, Option("--no-examples", help="Keep every value of the inputs out of all output.")
    ] = False
    json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False
    context: Any = None  # Typer's, whose `obj` is the command's words


def with_groups(command: Callable[..., Reply]) -> Callable[..., None]:
    """Spreads a command's dataclass parameters into options, and delivers its reply.

    Meanwhile, whatever a model prints goes to standard error, so that it cannot spoil the JSON.
    """
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: own.annotation for name, own in parameters.items() if is_dataclass(own.annotation)
    }
    fields = {
        name: [
            part for part in inspect.signature(group).parameters.values() if part.name != "context"
        ]
        for name, group in groups.items()
    }

    @wraps(command)
    def run(context: typer.Context, **values: Any) -> None:
        for name, group in groups.items():
            given = {part.name: values.pop(part.name) for part in fields[name]}
            if group is OutputOptions:
                given["context"] = context
            values[name] = group(**given)
        with redirect_stdout(sys.stderr):
            reply = command(**values)
        raise typer.Exit(deliver(reply))

    flat = [inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)]
    for name, own in parameters.items():
        flat += [part.replace(kind=part.KEYWORD_ONLY) for part in fields.get(name, [own])]
    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {part.name: part.annotation for part in flat}
    return run


def as_flag(option: str) -> str:
    """The command's spelling of an option that an error names.

    >>> [as_flag(text) for text in ("batch_size=1", "domain=(0, 255)", "header=False", "label=")]
    ['--batch-size 1', '--domain 0,255', '--no-header', '--label']
    """
    for start, flag in _OTHER_FLAGS.items():
        if option.startswith(start):
            return flag
    name, _, value = option.replace("_", "-").partition("=")
    if value in ("True", "False"):
        return f"--{name}" if value == "True" else f"--no-{name}"
    value = value.strip("()[]'\"").replace(", ", "x" if name == "size" else ",")
    return f"--{name}" if value in ("", "...") else f"--{name} {value}"


def number(option: str, text: str) -> float:
    """A decimal, a fraction or a percentage.

    >>> number("--eps", "1/4"), number("--fail-under", "90%")
    (0.25, 0.9)
    """
    try:
        top, _, bottom = text.removesuffix("%").partition("/")
        return float(top) / float(bottom or 1) / (100 if text.endswith("%") else 1)
    except (ValueError, ZeroDivisionError):
        raise InputError(f"{option} takes a number such as 0.03 or 8/255, not {text!r}.") from None


def numbers(option: str, text: str | None) -> Any:
    """One number, or a list of those with commas between."""
    if text is None:
        return None
    values = [number(option, part) for part in text.split(",")]
    return values if "," in text else values[0]
