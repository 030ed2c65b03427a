"""`feint evaluate` and `feint attack`."""

from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

from feint.cli.options import (
    DataOptions,
    DataPath,
    ModelName,
    ModelOptions,
    OutputOptions,
    SearchOptions,
    Target,
    ThreatOptions,
    number,
    with_groups,
)
from feint.cli.replies import Reply
from feint.errors import InputError

MethodName = Annotated[
    str | None, Option(help="A named attack, such as pgd, apgd, square, hopskipjump or exact.")
]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="NAME=VALUE", help="A setting of the method, as in steps=40."),
]


@with_groups
def evaluate(
    model: ModelName,
    data: DataPath,
    threat: ThreatOptions,
    reading: DataOptions,
    loading: ModelOptions,
    search: SearchOptions,
    output: OutputOptions,
    target: Target = None,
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
    least = None if fail_under is None else number("--fail-under", fail_under)
    if least is not None and not 0 <= least <= 1:
        raise InputError(f"--fail-under takes a share such as 0.4 or 40%, not {fail_under}.")
    if least is not None and (threat.eps is None or target is not None):
        raise InputError("--fail-under tests robust accuracy, which needs --eps and no --target.")
    from feint import api
    from feint.cli.inputs import label_from

    def call(opened: Any, samples: Any, *arguments: Any, **options: Any) -> Any:
        labels = harmful and [label_from("--harmful", text, opened, samples) for text in harmful]
        return api.evaluate(*arguments, effort=effort, harmful=labels or None, **options)

    reply, report = _run(call, model, data, target, threat, reading, loading, search, output)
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


@with_groups
def attack(
    model: ModelName,
    data: DataPath,
    threat: ThreatOptions,
    reading: DataOptions,
    loading: ModelOptions,
    search: SearchOptions,
    output: OutputOptions,
    target: Target = None,
    method: MethodName = None,
    settings: Settings = None,
) -> Reply:
    """Look for an adversarial example of each sample, by a named attack or the default search.

    \b
    Examples:
      feint attack model.onnx test.npz --eps 8/255 --method pgd --set steps=20 --out results
      feint attack model.onnx test.npz --norm l2 --target 3 --limit 20
    """
    from feint import api

    named = method_from(method, settings)

    def call(_: Any, __: Any, *arguments: Any, **options: Any) -> Any:
        return api.attack(*arguments, **options | {"method": named})

    return _run(call, model, data, target, threat, reading, loading, search, output)[0]


def _run(
    call: Callable[..., Any],
    model: str,
    data: Any,
    target: str | None,
    threat: ThreatOptions,
    reading: DataOptions,
    loading: ModelOptions,
    search: SearchOptions,
    options: OutputOptions,
) -> tuple[Reply, Any]:
    from feint.cli import inputs
    from feint.cli.output import Output, finish_attack
    from feint.threats.space import block_spans

    output, opened = Output(options, resumes=True), inputs.model_from(model, loading)
    samples = inputs.data_from(data, reading, opened, search.seed, threat)
    allowed, x = inputs.threat_from(threat, samples)
    run = call(
        *(opened, samples, opened.model, x, samples.y, allowed),
        target=inputs.target_from(target, opened, samples),
        classes=inputs.classes_for(reading, opened, samples),
        channel_axis=samples.channel_axis if x.ndim > 3 else None,
        checkpoint=output.checkpoint(len(block_spans(x.shape))),
        examples=not options.no_examples,
        **search.keywords(),
    )
    return finish_attack(output, run, [opened], samples), run


def method_from(name: str | None, settings: list[str] | None) -> Any:
    from feint import attacks
    from feint.search.search import Method

    kinds = {key.lower(): getattr(attacks, key) for key in attacks.__all__ if key != "Descent"}
    kinds = {
        key: kind
        for key, kind in kinds.items()
        if isinstance(kind, type) and issubclass(kind, Method)
    }
    kinds["cw"] = attacks.CarliniWagner
    if name is None and not settings:
        return None
    if (kind := kinds.get((name or "").lower().replace("-", "").replace("_", ""))) is None:
        raise InputError(f"--method must be one of {', '.join(sorted(kinds))}, not {name!r}.")
    known = list(kind.__dataclass_fields__)
    given = {
        key.replace("-", "_"): _value(text)
        for key, _, text in (s.partition("=") for s in settings or ())
    }
    if unknown := given.keys() - known:
        raise InputError(
            f"{kind.__name__} has no setting {unknown.pop()!r}. Its settings are {known}."
        )
    return kind(**given)


def _value(text: str) -> Any:
    if text.lower() in ("true", "false") or text.isdecimal():
        return int(text) if text.isdecimal() else text.lower() == "true"
    try:
        return number("--set", text)
    except InputError:
        return text
