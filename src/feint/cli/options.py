"""The options that commands share. Typer reads their text, before any command runs."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option


def read_by(parser: Callable[[str], Any], text: str) -> Any:
    """An option with this help, in which its value goes by the parser's name."""
    return Option(parser=parser, metavar=parser.__name__.upper(), help=text)


def number(text: str) -> float:
    """A decimal, a fraction or a percentage.

    >>> number("1/4"), number("90%")
    (0.25, 0.9)
    """
    try:
        top, _, bottom = text.removesuffix("%").partition("/")
        return float(top) / float(bottom or 1) / (100 if text.endswith("%") else 1)
    except (ValueError, ZeroDivisionError):
        raise BadParameter(f"It takes a number such as 0.03 or 8/255, not {text!r}.") from None


def numbers(text: str) -> Any:
    """One number, or a list of those with commas between."""
    return list(map(number, text.split(","))) if "," in text else number(text)


def share(text: str) -> float:
    if not 0 <= (value := number(text)) <= 1:
        raise BadParameter(f"It takes a share such as 0.4 or 40%, not {text!r}.")
    return value


def name_or_bounds(text: str) -> Any:
    if text in ("auto", "pixels", "continuous", "columns", "none"):
        return text
    if text.count(",") != 1:
        raise BadParameter(f"It is one of {_DOMAINS}, not {text!r}.")
    return numbers(text)


def labels(text: str) -> list[Any]:
    """Numbers if all are whole, and otherwise text."""
    names = [name.strip() for name in text.split(",")]
    are_whole = all(name.removeprefix("-").isdecimal() for name in names)
    return [int(name) for name in names] if are_whole else names


def image_size(text: str) -> tuple[int, int]:
    sides = text.lower().split("x")
    if len(sides) > 2 or not all(side.isdecimal() and int(side) for side in sides):
        raise BadParameter(f"It takes a side or HEIGHTxWIDTH, as in 224 or 32x48, not {text!r}.")
    return int(sides[0]), int(sides[-1])


def setting(text: str) -> tuple[str, Any]:
    """A name, and its value: a boolean, a whole number, another number, or else text."""
    name, _, value = text.partition("=")
    name = name.replace("-", "_")
    if value.lower() in ("true", "false"):
        return name, value.lower() == "true"
    try:
        return name, int(value) if value.isdecimal() else number(value)
    except BadParameter:
        return name, value


_DOMAINS = "auto, pixels, continuous, columns, none or LOW,HIGH"
MODEL_HELP = (
    "An ONNX, torch.export, skops, XGBoost or LightGBM file, timm:NAME, hf:NAME, or "
    "file.py:function."
)
DATA_HELP = "An .npz, CSV or Parquet file, or a folder of images."
ModelName = Annotated[str, Argument(metavar="MODEL", help=MODEL_HELP)]
DataPath = Annotated[Path, Argument(metavar="DATA", help=DATA_HELP)]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="Repeats a run.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
NoExamples = Annotated[
    bool, Option("--no-examples", help="Keep every value of the inputs out of all output.")
]

# The groups in which commands offer the fields of `SharedOptions`
THREAT = ("norm", "eps", "domain", "columns", "reference")
METHOD = ("method", "settings")
DATA = ("label", "drop", "classes", "limit", "size", "header", "decimal", "encoding", "no_labels")
MODEL = ("trust", "mean", "std")
RUN = ("seed", "device", "batch_size")
SEARCH = (*RUN, "outputs", "precision", "threshold", "queries", "time_limit", "ray")
OUTPUT = ("out", "overwrite", "no_examples", "json")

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
    "feint.Columns.of(..., frozen=": "--columns FILE or --drop",
    "feint.Columns.of(": "--columns FILE",
    "feint.normalized(model, 0, 1 / 255)": "--std 1/255",
    "feint.normalized(model, 0, 1)": "--std 1",
    "feint.normalized": "--mean and --std",
}


@dataclass(frozen=True)
class SharedOptions:
    """Those that a command does not offer keep their defaults."""

    norm: Annotated[Literal["linf", "l2", "l1", "l0"], Option(case_sensitive=False)] = "linf"
    eps: Annotated[
        Any,
        read_by(numbers, "The budget, as in 8/255, or a list. Without it, the smallest is sought."),
    ] = None
    domain: Annotated[Any, read_by(name_or_bounds, f"One of {_DOMAINS}.")] = "auto"
    columns: Annotated[
        Path | None, Option(help="A TOML or JSON file of rules for a table's columns.")
    ] = None
    reference: Annotated[
        Path | None,
        Option(help="A table to infer the columns' ranges from, such as the training data."),
    ] = None
    target: Annotated[
        str | None, Option(help="The label to reach, or `file` for a labels file's targets.")
    ] = None

    method: Annotated[
        str | None, Option(help="A named attack, such as pgd, apgd, square, hopskipjump or exact.")
    ] = None
    settings: Annotated[
        list[Any] | None,
        Option("--set", parser=setting, metavar="NAME=VALUE", help="A setting of the method."),
    ] = None

    label: Annotated[str | None, Option(help="A table's label column, by name or position.")] = None
    drop: Annotated[list[str] | None, Option(help="A column to leave out. Repeat for more.")] = None
    classes: Annotated[Any, read_by(labels, "Each output's label, as in a,b,c.")] = None
    limit: Annotated[int | None, Option(min=1, help="Take a seeded sample of this many.")] = None
    size: Annotated[Any, read_by(image_size, "Resize images, as in 224 or 32x48.")] = None
    header: Annotated[
        bool | None, Option("--header/--no-header", help="Whether a table has one, if unclear.")
    ] = None
    decimal: Annotated[Literal[".", ","] | None, Option(help="A table's mark, if unclear.")] = None
    encoding: Annotated[str | None, Option(help="A table's encoding, if not UTF-8.")] = None
    no_labels: Annotated[
        bool, Option("--no-labels", help="Take the model's predictions as the labels.")
    ] = False

    trust: Annotated[
        bool, Option("--trust", help="Allow model files that can run code when loaded.")
    ] = False
    mean: Annotated[
        Any, read_by(numbers, "Subtract this inside the model, as in 0.485,0.456,0.406.")
    ] = None
    std: Annotated[Any, read_by(numbers, "Then divide by this.")] = None

    seed: Seed = 0
    device: Annotated[str | None, Option(help="Where networks run, as in cuda.")] = None
    batch_size: Annotated[int | None, Option(min=1, help="By default, the fastest.")] = None
    outputs: Annotated[
        Literal["logits", "probabilities", "labels"] | None, Option(help="What the model gives.")
    ] = None
    precision: Annotated[Literal["auto", "full", "fast"] | None, Option()] = None
    threshold: Annotated[float | None, Option(help="A binary model's own threshold.")] = None
    queries: Annotated[int | None, Option(min=1, help="A cap on model passes per sample.")] = None
    time_limit: Annotated[float | None, Option(help="Seconds after which searches stop.")] = None
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Share the work on Ray: an address, or local.")
    ] = None

    out: Annotated[
        Path | None, Option(metavar="DIR", help="A folder for the run, its examples and its page.")
    ] = None
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier run there.")] = False
    no_examples: NoExamples = False
    json: Json = False

    def keywords(self) -> dict[str, Any]:
        """Those given that go to the library's calls as they are."""
        return {name: getattr(self, name) for name in SEARCH if getattr(self, name) is not None}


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
