"""`feint evaluate` and `feint attack`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

import feint
from feint.cli.commands import command
from feint.cli.options import DATA, METHOD, SEARCH, THREAT, DataPath, ModelName, read_by, share
from feint.cli.replies import Reply
from feint.errors import InputError

if TYPE_CHECKING:
    from feint.cli.session import Session
    from feint.files.data import Data
    from feint.files.spec import ModelSpec


@command(*THREAT, "target", *DATA, *SEARCH, resumes=True)
def evaluate(
    session: "Session",
    model: ModelName,
    data: DataPath,
    effort: Literal["quick", "standard", "thorough"] = "standard",
    harmful: Annotated[
        list[str] | None, Option(help="A label that the model exists to stop. Repeat for more.")
    ] = None,
    fail_under: Annotated[
        float | None,
        read_by(
            share, "Exit with 1 if robust accuracy, or the share of harmful rows stopped, is lower."
        ),
    ] = None,
) -> Reply:
    """Measure a model's accuracy under the strongest attack that Feint can make.

    With --out, a run that was stopped goes on when you repeat the command.

    \b
    Examples:
      feint evaluate model.onnx test.npz --norm linf --eps 8/255 --out results
      feint evaluate model.onnx test.npz --eps 2/255 --limit 500 --fail-under 0.4 --json
      feint evaluate filter.json mail.csv --label spam --harmful 1 --norm l1
    """
    from feint.cli.inputs import label_from

    options = session.options
    if fail_under is not None and (options.eps is None or options.target is not None):
        raise InputError("--fail-under tests robust accuracy, which needs --eps and no --target.")
    spec, samples, arguments = _read(session, model, data)
    labels = [label_from("--harmful", text, spec, samples) for text in harmful or ()]
    report = feint.evaluate(**arguments, effort=effort, harmful=labels or None)
    reply = session.finish_attack(report, spec, samples)
    return reply if fail_under is None else reply._replace(failures=_failures(report, fail_under))


def _failures(report: Any, least: float) -> tuple[str, ...]:
    """Each figure that is below `--fail-under`. Undecided samples count against both."""
    figures = {"robust accuracy": report.robust_accuracy}
    failures = []
    if report.violations is not None:
        if len(stopped := report.harmful_stopped):
            figures["the share of harmful rows that are stopped"] = stopped.mean()
        else:
            failures.append("Failed: no row is harmful, so --fail-under cannot test those.")
    for name, figure in figures.items():
        if figure < least:
            failures.append(f"Failed: {name} is {figure:.2%}, below --fail-under {least:.2%}.")
    return tuple(failures)


@command(*THREAT, "target", *METHOD, *DATA, *SEARCH, resumes=True)
def attack(session: "Session", model: ModelName, data: DataPath) -> Reply:
    """Look for an adversarial example of each sample, by a named attack or the default search.

    \b
    Examples:
      feint attack model.onnx test.npz --eps 8/255 --method pgd --set steps=20 --out results
      feint attack model.onnx test.npz --norm l2 --target 3 --limit 20
    """
    spec, samples, arguments = _read(session, model, data)
    return session.finish_attack(feint.attack(**arguments, method=session.method), spec, samples)


def _read(session: "Session", model: str, path: Path) -> tuple["ModelSpec", "Data", dict[str, Any]]:
    """The model, the data, and the arguments that `evaluate` and `attack` share."""
    from feint.threats.space import block_spans

    spec = session.model(model)
    data, arguments = session.task(path, spec)
    arguments |= {
        "model": spec.model,
        "channel_axis": data.channel_axis,
        "checkpoint": session.checkpoint(len(block_spans(data.x.shape))),
        "examples": not session.options.no_examples,
    }
    return spec, data, arguments
