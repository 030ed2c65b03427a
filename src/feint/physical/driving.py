"""The drive-by test: classify every k-th frame of a film."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from feint.core import checks
from feint.core.locking import synchronized
from feint.core.options import Options
from feint.core.progress import Progress
from feint.errors import InputError
from feint.physical import findings
from feint.physical.classifier import Classifier, borrowed, connect
from feint.physical.drive import DriveBy
from feint.physical.geometry import at_most, eight_bit, resize
from feint.physical.photos import Photos
from feint.physical.scene import Scene, Scenes, read_corners
from feint.physical.stickers import Stickers

if TYPE_CHECKING:
    import pandas as pd

_BATCH = 32
_EXAMPLES, _EXAMPLE_SIDE = 8, 128


@synchronized
def drive_by(
    model: Any,
    frames: Any,
    label: Any,
    target: Any = None,
    *,
    every: int = 10,
    clean: Any = None,
    stickers: Stickers | None = None,
    corners: Any = None,
    size: int | tuple[int, int] | None = None,
    crop: bool | float | None = None,
    **options: Any,
) -> DriveBy:
    """Classifies frames 0, `every`, 2 `every` and so on of a film, rounded to 8 bits.

    Args:
        model: A network or function that takes floats in [0, 1]. It may give only labels.
        frames: In order, in any form that `rp2` takes photos in, or from `approach`. A folder is
            ordered by the numbers in its files' names, and only the frames needed are read.
        label, target: The object's true class, and the one aimed at. By default, any wrong one.
        clean: The same film without stickers. Only frames that are right in it then count.
        stickers: What `rp2` returned, to paste on a clean film.
        corners, size, crop, options: As in `rp2`, with corners for every frame of the film.

    >>> film = torch.zeros(40, 3, 8, 8)
    >>> film[:10, 0] = film[10:, 2] = 1  # red, then blue
    >>> drive_by(lambda x: x.mean((2, 3)), film, label=0, target=2).success_rate
    0.75
    """
    began, given = time.monotonic(), Options.of(options)
    checks.integer("every", every)
    if given.time_limit is not None:
        raise InputError("A drive-by has no search to cut short. Raise every, not time_limit.")
    if stickers is not None and (clean is not None or not isinstance(stickers, Stickers)):
        raise InputError(
            "stickers takes what rp2 returned, and pastes it on frames, which are then the clean "
            "film themselves. Pass either stickers or clean."
        )
    with borrowed(given) as loan, Progress(1, given.progress) as progress:
        album = Photos(frames, "frames", given.channel_axis, every)
        film = Scenes(album, read_corners(corners, len(album), "corners", every))
        bare = None if stickers is None else film
        if clean is not None:
            bare = Scenes(Photos(clean, "clean", given.channel_axis, every), film.corners)
            if (len(bare), bare.photos.channels) != (len(film), album.channels):
                raise InputError("clean must have as many frames and channels as frames has.")
        goal, known = (label, target), bare is not None
        classifier = connect(
            model, bare or film, goal, loan, given, size=size, crop=crop, clean=known
        )
        layer = None if stickers is None else stickers.layer(album.channels)

        def attacked(row: int) -> Scene:
            if stickers is None or layer is None:
                return film[row]
            scene = stickers.recognise(film[row])
            return scene.with_stickers(layer, scene.exposure(stickers.white))[0]

        progress.block(slice(0, 1), 0, 1)
        progress.stage("Classifying frames", 1 / (1 + known))
        prediction, logits = _classify(classifier, attacked, len(film), progress)
        before = (
            None
            if bare is None
            else _classify(classifier, bare.__getitem__, len(film), progress)[0]
        )
        rows = np.unique(np.linspace(0, len(film) - 1, _EXAMPLES).round().astype(int))
        examples = torch.stack([classifier.frame(attacked(row)).image for row in rows])
        examples = resize(examples, at_most(classifier.framing.size, _EXAMPLE_SIDE))

    table = _table(classifier, prediction, logits, before, every)
    return DriveBy(
        *classifier.label_and_target,
        frames=table,
        examples=(examples * 255).round().byte().movedim(1, 3).numpy(),
        example_rows=rows,
        findings=classifier.findings + findings.of_predictions(table),
        cost=classifier.cost(time.monotonic() - began),
        settings=classifier.settings | {"every": int(every), "pasted": stickers is not None},
    )


def _classify(
    classifier: Classifier, scene_at: Callable[[int], Scene], count: int, progress: Progress
) -> tuple[Tensor, Tensor]:
    parts = []
    for start in range(0, count, _BATCH):
        rows = range(start, min(start + _BATCH, count))
        images = torch.stack([classifier.frame(scene_at(row)).image for row in rows])
        parts.append(classifier.predict(eight_bit(images)))
        progress.advance(len(rows) / count)
    prediction, logits = (torch.cat(part) for part in zip(*parts, strict=True))
    return prediction, logits


def _table(
    classifier: Classifier, prediction: Tensor, logits: Tensor, before: Tensor | None, every: int
) -> "pd.DataFrame":
    import pandas as pd

    goal, scored = classifier.goal, "scores" in classifier.network.offers
    probabilities = (logits.softmax(1) if scored else logits).numpy()  # Labels come one-hot.
    columns = {
        "frame": np.arange(len(prediction)) * every,
        "prediction": classifier.named(prediction),
        "confidence": probabilities.max(1),
        "label_probability": probabilities[:, int(goal.label)],
        "target_probability": None if goal.target is None else probabilities[:, int(goal.target)],
        "clean_prediction": None if before is None else classifier.named(before),
        "counted": True if before is None else classifier.right(before),
        "success": classifier.fooled(prediction),
    }
    return pd.DataFrame({name: values for name, values in columns.items() if values is not None})
