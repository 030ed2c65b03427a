"""`feint evaluate` and `feint attack`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import feint
from feint.cli.commands import command
from feint.cli.options import DATA, METHOD, SEARCH, THREAT, DataPath, ModelName, number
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
    effort: Annotated[str, Option(help="quick, standard or thorough.")] = "standard",
    harmful: Annotated[
        list[str] | None, Option(help="A label that the model exists to stop. Repeat for more.")
    ] = None,
    fail_under: Annotated[
        str | None,
        Option(
            metavar="SHARE",
            help="Exit with 1 if robust accuracy, or the share of harmful rows stopped, is lower.",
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

    least = None if fail_under is None else number("--fail-under", fail_under)
    if least is not None and not 0 <= least <= 1:
        raise InputError(f"--fail-under takes a share such as 0.4 or 40%, not {fail_under}.")
    if least is not None and (session.options.eps is None or session.options.target is not None):
        raise InputError("--fail-under tests robust accuracy, which needs --eps and no --target.")
    spec, samples, arguments = _read(session, model, data)
    labels = [label_from("--harmful", text, spec, samples) for text in harmful or ()]
    report = feint.evaluate(**arguments, effort=effort, harmful=labels or None)
    reply = session.finish_attack(report, spec, samples)
    return reply if least is None else reply._replace(failures=_failures(report, least))


def _failures(report: Any, least: float) -> tuple[str, ...]:
    """Each figure that is below `--fail-under`. Undecided samples count against both."""
    figures = {"robust accuracy": report.robust_accuracy}
    failures = []
    if report.violations is not None:
        if len(stopped := report.harmful_stopped):
            figures["the share of harmful rows that are stopped"] = stopped.mean()
        else:
            failures.append("Failed: no row is harmful, so --fail-under cannot test those.")
    for name, share in figures.items():
        if share < least:
            failures.append(f"Failed: {name} is {share:.2%}, below --fail-under {least:.2%}.")
    return tuple(failures)


@command(*THREAT, "target", *METHOD, *DATA, *SEARCH, resumes=True)
def attack(session: "Session", model: ModelName, data: DataPath) -> Reply:
    """Look for an adversarial example of each sample, by a named attack or the default search.

    \b
    Examples:
      feint attack model.onnx test.npz --eps 8/255 --method pgd --set steps=20 --out results
      feint attack model.onnx test.npz --norm l2 --target 3 --limit 20
    """
    from feint.cli.inputs import method_from

    method = method_from(session.options)
    spec, samples, arguments = _read(session, model, data)
    return session.finish_attack(feint.attack(**arguments, method=method), spec, samples)


def _read(session: "Session", model: str, path: Path) -> tuple["ModelSpec", "Data", dict[str, Any]]:
    """The model, the data, and the arguments that `evaluate` and `attack` share."""
    from feint.threats.space import block_spans

    spec = session.model(model)
    data, x, threat = session.threatened(path, spec)
    arguments = {"model": spec.model, "x": x, "y": data.y, "threat": threat}
    arguments |= {
        "target": session.target(spec, data),
        "classes": session.classes(spec, data),
        "channel_axis": data.channel_axis,
        "checkpoint": session.checkpoint(len(block_spans(x.shape))),
        "examples": not session.options.no_examples,
    }
    return spec, data, arguments | session.options.keywords()
