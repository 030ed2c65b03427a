"""`feint physical`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Option

import feint
from feint.cli.commands import command, new_app
from feint.cli.options import RUN, ModelName, image_size, read_by
from feint.cli.replies import Reply
from feint.errors import InputError

if TYPE_CHECKING:
    from feint.cli.session import Session
    from feint.files.spec import ModelSpec


def json_file(text: str) -> Any:
    try:
        return json.loads(Path(text).read_bytes())
    except (OSError, ValueError) as error:
        raise BadParameter(f"Cannot read {text!r} as JSON: {error}") from error


Label = Annotated[str, Option(help="The object's true class.")]
Target = Annotated[str | None, Option(help="What it should be read as. By default, anything else.")]
Corners = Annotated[
    Any,
    read_by(json_file, "Each photo's four [x, y] corners, clockwise from the top left."),
]
Size = Annotated[Any, read_by(image_size, "The model's input size, if it cannot be inferred.")]

app = new_app(
    """Make stickers that fool a model from many distances and angles, and test them on film.

    \b
    Example:
      feint physical rp2 model.onnx photos --label 0 --target 3 --width "90 cm" --out stickers
    """
)


@app.command()
@command(*RUN, "outputs")
def rp2(
    session: "Session",
    model: ModelName,
    photos: Annotated[Path, Argument(metavar="PHOTOS", help="A folder or .npz of one object.")],
    label: Label,
    target: Target = None,
    test: Annotated[
        Path | None, Option(help="Other photos. By default, a quarter of these.")
    ] = None,
    mask: Annotated[Path | None, Option(help="An image that is white where stickers go.")] = None,
    corners: Corners = None,
    palette: Annotated[
        str | None, Option(help="Printable colours, as in black,white,#c00.")
    ] = None,
    area: Annotated[float, Option(min=0, max=1, help="The most of the object to cover.")] = 0.3,
    width: Annotated[str, Option(help="The real width of a photo's view, for printing.")] = "90 cm",
    steps: Annotated[int, Option(min=1, help="The most steps.")] = 500,
    size: Size = None,
) -> Reply:
    """Design stickers for an object. --out gets them as a PNG that prints at the right size.

    \b
    Example:
      feint physical rp2 model.onnx photos --label 0 --target 3 --width "90 cm" --out stickers
    """
    from feint.physical.printing import inches, read_palette

    inches(width)
    if palette:
        read_palette(palette.split(","), channels=3)
    spec = session.model(model)
    stickers = feint.physical.rp2(
        spec.model,
        _images(photos),
        test=test and _images(test),
        mask=mask,
        palette=palette and palette.split(","),
        area=area,
        steps=steps,
        corners=corners,
        **_scene(spec, label, target, size),
        **session.options.keywords(),
    )
    return session.finish(stickers, lambda folder: stickers.export(folder / "stickers.png", width))


@app.command("drive-by")
@command(*RUN, "outputs")
def drive_by(
    session: "Session",
    model: ModelName,
    frames: Annotated[
        Path, Argument(metavar="FRAMES", help="A folder or .npz of frames, in order.")
    ],
    label: Label,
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
    from feint.cli.folder import stored_run
    from feint.physical.photos import Photos

    spec, film = session.model(model), _images(frames)
    pasted: Any = stickers and feint.load(stored_run(stickers))
    if stickers and not isinstance(pasted, feint.physical.Stickers):
        raise InputError(f"{stickers} is not a run of rp2.")
    if simulate:
        film = feint.physical.approach(Photos(film, "FRAMES").raw(0), seed=session.options.seed)
    done = feint.physical.drive_by(
        spec.model,
        film,
        every=every,
        stickers=pasted,
        corners=corners,
        **_scene(spec, label, target, size),
        **session.options.keywords(),
    )
    return session.finish(done)


def _images(path: Path) -> Any:
    from feint.files.data import open_data

    # Photos in a folder may differ in size, and are resized later.
    if (path := path.expanduser()).is_dir():
        return path
    data = open_data(path, labelled=False)
    if data.kind != "images":
        raise InputError(f"{path} holds no images: its samples are shaped {data.x.shape[1:]}.")
    return data.x


def _scene(spec: "ModelSpec", label: str, target: str | None, size: Any) -> dict[str, Any]:
    """The arguments that both commands share."""
    from feint.cli.inputs import label_from

    return {
        "label": label_from("--label", label, spec),
        "target": None if target is None else label_from("--target", target, spec),
        "size": size or spec.size,
    }
