"""`feint physical`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from feint.cli.options import (
    ModelName,
    ModelOptions,
    OutputOptions,
    ScoringOptions,
    new_app,
    with_groups,
)
from feint.cli.replies import Reply
from feint.errors import InputError

Label = Annotated[str, Option(help="The object's true class.")]
Target = Annotated[str | None, Option(help="What it should be read as. By default, anything else.")]
Corners = Annotated[
    Path | None,
    Option(help="A JSON list of each photo's four corners as [x, y], clockwise from the top left."),
]
Size = Annotated[str | None, Option(help="The model's input size, if it cannot be inferred.")]

app = new_app(
    """Make stickers that fool a model from many distances and angles, and test them on film.

    \b
    Example:
      feint physical rp2 model.onnx photos --label 0 --target 3 --width "90 cm" --out stickers
    """
)


@app.command()
@with_groups
def rp2(
    model: ModelName,
    photos: Annotated[Path, Argument(metavar="PHOTOS", help="A folder or .npz of one object.")],
    label: Label,
    loading: ModelOptions,
    run: ScoringOptions,
    options: OutputOptions,
    target: Target = None,
    test: Annotated[
        Path | None, Option(help="Other photos. By default, a quarter of these.")
    ] = None,
    mask: Annotated[Path | None, Option(help="An image that is white where stickers go.")] = None,
    corners: Corners = None,
    palette: Annotated[
        str | None, Option(help="Printable colours, as in black,white,#c00.")
    ] = None,
    area: Annotated[float, Option(help="The largest share of the object to cover.")] = 0.3,
    width: Annotated[str, Option(help="The real width of a photo's view, for printing.")] = "90 cm",
    steps: Annotated[int, Option(min=1, help="The most steps.")] = 500,
    size: Size = None,
) -> Reply:
    """Design stickers for an object. --out gets them as a PNG that prints at the right size.

    \b
    Example:
      feint physical rp2 model.onnx photos --label 0 --target 3 --width "90 cm" --out stickers
    """
    from feint import physical
    from feint.cli.inputs import model_from
    from feint.cli.output import Output
    from feint.physical.printing import inches

    inches(width)
    output, opened = Output(options), model_from(model, loading)
    stickers = physical.rp2(
        opened.model,
        _images(photos),
        **_labels(label, target, opened),
        test=test and _images(test),
        mask=mask,
        palette=palette and palette.split(","),
        area=area,
        steps=steps,
        **_geometry(opened, corners, size),
        **run.keywords(),
    )
    return output.finish(
        stickers, opened.findings, lambda folder: stickers.export(folder / "stickers.png", width)
    )


@app.command("drive-by")
@with_groups
def drive_by(
    model: ModelName,
    frames: Annotated[
        Path, Argument(metavar="FRAMES", help="A folder or .npz of frames, in order.")
    ],
    label: Label,
    loading: ModelOptions,
    run: ScoringOptions,
    options: OutputOptions,
    target: Target = None,
    every: Annotated[int, Option(min=1, help="Classify one frame in this many.")] = 10,
    stickers: Annotated[Path | None, Option(help="A stored rp2 run, to paste in.")] = None,
    simulate: Annotated[
        bool, Option("--simulate", help="Film a simulated approach to the first image.")
    ] = False,
    corners: Corners = None,
    size: Size = None,
) -> Reply:
    """Classify the frames of a film. Simulated rates are not field results.

    \b
    Example:
      feint physical drive-by model.onnx photos --label 0 --target 3 --stickers stickers --simulate
    """
    from feint import physical
    from feint.cli.folder import RUN
    from feint.cli.inputs import model_from
    from feint.cli.output import Output
    from feint.physical.photos import Photos
    from feint.report.saving import load

    output, opened, film = Output(options), model_from(model, loading), _images(frames)
    pasted: Any = stickers and load(stickers / RUN if stickers.is_dir() else stickers)
    if stickers and not isinstance(pasted, physical.Stickers):
        raise InputError(f"{stickers} is not a run of rp2.")
    done = physical.drive_by(
        opened.model,
        physical.approach(Photos(film, "FRAMES").raw(0), seed=run.seed) if simulate else film,
        **_labels(label, target, opened),
        every=every,
        stickers=pasted,
        **_geometry(opened, corners, size),
        **run.keywords(),
    )
    return output.finish(done, opened.findings)


def _images(path: Path) -> Any:
    from feint.files.data import read_images

    # Photos in a folder may differ in size, and are resized later.
    path = path.expanduser()
    return path if path.is_dir() else read_images(path).x


def _labels(label: str, target: str | None, model: Any) -> dict[str, Any]:
    from feint.cli.inputs import label_from

    aim = None if target is None else label_from("--target", target, model)
    return {"label": label_from("--label", label, model), "target": aim}


def _geometry(model: Any, corners: Path | None, size: str | None) -> dict[str, Any]:
    import json

    from feint.cli.inputs import size_from

    try:
        points = corners and json.loads(corners.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {corners} as JSON: {error}") from error
    return {"corners": points, "size": size_from(size) or (model.resizing or {}).get("size")}
