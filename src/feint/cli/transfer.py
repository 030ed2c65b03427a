"""`feint transfer`."""

import io
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from feint.cli.evasion import MethodName, Settings, method_from
from feint.cli.options import (
    MODEL_HELP,
    DataOptions,
    DataPath,
    ModelOptions,
    OutputOptions,
    RunOptions,
    ScoringOptions,
    Target,
    ThreatOptions,
    new_app,
    with_groups,
)
from feint.cli.replies import Reply

Steps = Annotated[int | None, Option(min=1, help="The default method's gradients per sample.")]

app = new_app(
    """Attack a model without seeing inside it.

    \b
    Example:
      feint transfer craft test.npz --surrogate mine.onnx --victim model.onnx --eps 16/255
    """
)


@app.command()
@with_groups
def craft(
    data: DataPath,
    surrogate: Annotated[list[str], Option(help=f"{MODEL_HELP} Repeat for more.")],
    threat: ThreatOptions,
    reading: DataOptions,
    loading: ModelOptions,
    run: ScoringOptions,
    options: OutputOptions,
    victim: Annotated[str | None, Option(help="A model that only judges the examples.")] = None,
    target: Target = None,
    steps: Steps = None,
    method: MethodName = None,
    settings: Settings = None,
) -> Reply:
    """Perturb every sample on surrogates, and see how many examples fool a victim.

    \b
    Example:
      feint transfer craft test.npz --surrogate mine.onnx --victim model.onnx --eps 8/255 --out sent
    """
    from feint import transfer
    from feint.cli import inputs
    from feint.cli.output import Output, finish_attack

    output, sources = Output(options), [*surrogate, *([victim] if victim else [])]
    opened = [inputs.model_from(source, loading) for source in sources]
    samples, models = _shared_data(data, reading, opened, run.seed, threat)
    allowed, x = inputs.threat_from(threat, samples)
    crafted = transfer.craft(
        models[: len(surrogate)],
        x,
        samples.y,
        allowed,
        method_from(method, settings),
        classes=inputs.classes_for(reading, opened[0], samples),
        victim=models[-1] if victim else None,
        victim_options={"outputs": run.outputs},
        steps=steps,
        target=inputs.target_from(target, opened[0], samples),
        **run.keywords(),
    )
    return finish_attack(output, crafted, opened, samples)


@app.command()
@with_groups
def matrix(
    data: DataPath,
    models: Annotated[list[str], Argument(metavar="MODEL...", help=MODEL_HELP)],
    threat: ThreatOptions,
    reading: DataOptions,
    loading: ModelOptions,
    run: ScoringOptions,
    options: OutputOptions,
    steps: Steps = None,
) -> Reply:
    """Measure how often examples made on each model fool each of the others.

    \b
    Example:
      feint transfer matrix test.npz mine.onnx model.onnx --eps 16/255 --out crossed
    """
    from feint import transfer
    from feint.cli import inputs
    from feint.cli.output import Output

    output, opened = Output(options), [inputs.model_from(source, loading) for source in models]
    samples, ready = _shared_data(data, reading, opened, run.seed, threat)
    allowed, x = inputs.threat_from(threat, samples)
    short = [Path(source).name for source in models]
    named = dict(zip(short if len(set(short)) == len(short) else models, ready, strict=True))
    rates = transfer.matrix(
        named,
        x,
        samples.y,
        allowed,
        steps=steps,
        classes=inputs.classes_for(reading, opened[0], samples),
        **run.keywords(),
    )
    return output.finish(rates, samples.findings)


@app.command()
@with_groups
def substitute(
    oracle: Annotated[str, Argument(metavar="ORACLE", help=MODEL_HELP)],
    data: Annotated[
        Path, Argument(metavar="SEEDS", help="Inputs like those that the oracle sees.")
    ],
    reading: DataOptions,
    loading: ModelOptions,
    run: RunOptions,
    options: OutputOptions,
    queries: Annotated[int, Option(min=1, help="The most inputs to ask about.")] = 6400,
) -> Reply:
    """Train a network to imitate a model from its labels. --out gets it as a torch.export file.

    \b
    Example:
      feint transfer substitute model.onnx test.npz --limit 150 --queries 1000 --out copied
    """
    from feint import transfer
    from feint.cli import inputs
    from feint.cli.output import Output

    output, opened = Output(options), inputs.model_from(oracle, loading)
    samples = inputs.data_from(data, reading, opened, run.seed)
    seeds = inputs.as_floats(samples.x)
    learnt = transfer.substitute(opened.model, seeds, queries, **run.keywords())

    def export(folder: Path) -> None:
        import torch

        batch = torch.zeros(2, *seeds.shape[1:])
        free = ({0: torch.export.Dim.AUTO},)
        program = torch.export.export(learnt.model.cpu(), (batch,), dynamic_shapes=free)
        # PyTorch's own writer does not report a full disk as an OSError.
        torch.export.save(program, content := io.BytesIO())
        (folder / "substitute.pt2").write_bytes(content.getvalue())

    return output.finish(learnt, samples.findings, export)


def _shared_data(
    data: Path, reading: DataOptions, opened: list[Any], seed: int, threat: ThreatOptions
) -> tuple[Any, list[Any]]:
    """The samples as the first network takes them, and the models."""
    from feint.cli.inputs import data_from

    first = next((model for model in opened if model.shape is not None), opened[0])
    samples = data_from(data, reading, first, seed, threat)
    return samples, [model.model for model in opened]
