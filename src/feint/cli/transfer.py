"""`feint transfer`."""

import io
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import feint
from feint.cli.commands import command, new_app
from feint.cli.options import DATA, METHOD, MODEL_HELP, RUN, THREAT, DataPath
from feint.cli.replies import Reply

if TYPE_CHECKING:
    from feint.cli.session import Session
    from feint.files.spec import ModelSpec

Steps = Annotated[int | None, Option(min=1, help="The default method's gradients per sample.")]

app = new_app(
    """Attack a model without seeing inside it.

    \b
    Example:
      feint transfer craft test.npz --surrogate mine.onnx --victim model.onnx --eps 16/255
    """
)


@app.command()
@command(*THREAT, "target", *METHOD, *DATA, *RUN, "outputs")
def craft(
    session: "Session",
    data: DataPath,
    surrogate: Annotated[list[str], Option(help=f"{MODEL_HELP} Repeat for more.")],
    victim: Annotated[str | None, Option(help="A model that only judges the examples.")] = None,
    steps: Steps = None,
) -> Reply:
    """Perturb every sample on surrogates, and see how many examples fool a victim.

    \b
    Example:
      feint transfer craft test.npz --surrogate mine.onnx --victim model.onnx --eps 8/255 --out sent
    """
    specs = [session.model(source) for source in [*surrogate, victim] if source is not None]
    samples, arguments = session.task(data, _first_shaped(specs))
    crafted = feint.transfer.craft(
        [spec.model for spec in specs[: len(surrogate)]],
        method=session.method,
        victim=None if victim is None else specs[-1].model,
        victim_options={"outputs": session.options.outputs},
        steps=steps,
        **arguments,
    )
    return session.finish_attack(crafted, specs[0], samples)


@app.command()
@command(*THREAT, *DATA, *RUN, "outputs")
def matrix(
    session: "Session",
    data: DataPath,
    models: Annotated[list[str], Argument(metavar="MODEL...", help=MODEL_HELP)],
    steps: Steps = None,
) -> Reply:
    """Measure how often examples made on each model fool each of the others.

    \b
    Example:
      feint transfer matrix test.npz mine.onnx model.onnx --eps 16/255 --out crossed
    """
    specs = [session.model(source) for source in models]
    _, arguments = session.task(data, _first_shaped(specs))
    short = [Path(source).name for source in models]
    names = short if len(set(short)) == len(short) else models
    named = {name: spec.model for name, spec in zip(names, specs, strict=True)}
    return session.finish(feint.transfer.matrix(named, steps=steps, **arguments))


@app.command()
@command(*DATA, *RUN)
def substitute(
    session: "Session",
    oracle: Annotated[str, Argument(metavar="ORACLE", help=MODEL_HELP)],
    data: Annotated[Path, Argument(metavar="SEEDS", help="Inputs like those that it sees.")],
    queries: Annotated[int, Option(min=1, help="The most inputs to ask about.")] = 6400,
) -> Reply:
    """Train a network to imitate a model from its labels. --out gets it as a torch.export file.

    \b
    Example:
      feint transfer substitute model.onnx test.npz --limit 150 --queries 1000 --out copied
    """
    import torch

    from feint.cli.inputs import as_floats

    spec = session.model(oracle)
    seeds = as_floats(session.data(data, spec).x)
    learnt = feint.transfer.substitute(spec.model, seeds, queries, **session.options.keywords())

    def export(folder: Path) -> None:
        batch = torch.zeros(2, *seeds.shape[1:])
        free = ({0: torch.export.Dim.AUTO},)
        program = torch.export.export(learnt.model.cpu(), (batch,), dynamic_shapes=free)
        # PyTorch's own writer does not report a full disk as an OSError.
        torch.export.save(program, content := io.BytesIO())
        (folder / "substitute.pt2").write_bytes(content.getvalue())

    return session.finish(learnt, export)


def _first_shaped(specs: list["ModelSpec"]) -> "ModelSpec":
    """The model that the samples are laid out for."""
    return next((spec for spec in specs if spec.shape is not None), specs[0])
