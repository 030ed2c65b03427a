"""`rp2`: from the user's photos to judged stickers."""

import time
import warnings
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.core import checks
from feint.core.arrays import like
from feint.core.locking import synchronized
from feint.core.options import Options
from feint.core.progress import Progress
from feint.errors import FeintWarning, InputError
from feint.physical import findings, masks
from feint.physical.classifier import borrowed, connect
from feint.physical.design import Design
from feint.physical.geometry import Size, at_most, size_of, typical
from feint.physical.palette import read_palette
from feint.physical.photos import Photos
from feint.physical.pieces import Cutter
from feint.physical.rehearsal import Rehearsal
from feint.physical.scene import Scenes, exposure_of, read_corners, shared_corners
from feint.physical.stickers import Stickers
from feint.physical.trial import Trial
from feint.physical.views import Views

_LONGEST_SIDE = 1024  # of `.sticker` and `.mask`
_FEWEST_TO_SPLIT = 8


@synchronized
def rp2(
    model: Any,
    photos: Any,
    label: Any,
    target: Any = None,
    *,
    mask: Any = None,
    corners: Any = None,
    palette: Any = None,
    test: Any = None,
    test_corners: Any = None,
    outline: Any = None,
    area: float = 0.3,
    pieces: int = 8,
    views: Views | None = None,
    subtlety: float = 0.0,
    steps: int = 500,
    size: int | tuple[int, int] | None = None,
    crop: bool | float | None = None,
    **options: Any,
) -> Stickers:
    """Designs stickers that make the model misread an object from many distances and angles.

    Args:
        model: A network or function that takes floats in [0, 1] and returns scores.
        photos: Of one object, or one kind of object: an array or tensor with channels first or
            last, uint8 or in [0, 1]; a list of such images, Pillow images or files; or a folder.
        label: The object's true class.
        target: The class that it should be read as. By default, any wrong one.
        mask: Where the stickers go on the object, as an array or image of any size. By default
            a few rectangles are found.
        corners: The object's top left, top right, bottom right and bottom left in each photo, as
            (x, y) in pixels, shaped (N, 4, 2). Without them, photos are aligned crops.
        palette: The colours that can be printed, as names or (red, green, blue).
        test: Other photos, on which success is measured. By default a quarter of `photos` is
            held out, if there are at least 8.
        test_corners: Their corners. `test=(photos, corners)` does the same.
        outline: Where the object is, in the form of `mask`, or `"full"`. By default a disc that
            spans three quarters of an aligned crop, or that touches the sides between corners.
        area: The largest share of the outline that a found mask covers.
        pieces: The most rectangles in a found mask.
        views: The range of distance, angle, light and blur.
        subtlety: The weight of the L2 term, which keeps colours near the object's own. Try 3.
        steps: The most steps. Each takes 24 gradients, or 8 for inputs above 64 by 64 pixels.
        size: The model's input size, as a side or (height, width). By default it is inferred.
        crop: With corners, the margin round the object that the model sees, as a share of the
            object, or `False` for the whole photo. By default it is inferred.
        options: `seed`, `classes`, `device`, `batch_size`, `progress`, `precision`, `outputs`,
            `threshold`, `time_limit` and `channel_axis`, as in `feint.evaluate`.

    A model that tells red from blue by the mean colour:

    >>> red = torch.tensor([0.6, 0.5, 0.55]).reshape(3, 1, 1).expand(3, 16, 16)
    >>> stickers = rp2(lambda x: x.mean((2, 3)), red, 0, 2, steps=20, views=Views(tint=0))
    >>> stickers.success_rate, stickers.coverage <= 0.3
    (1.0, True)
    """
    began, given = time.monotonic(), Options.of(options)
    views = Views() if views is None else views
    _check_settings(area, pieces, views, subtlety, steps)
    with borrowed(given) as loan, Progress(1, given.progress) as progress:
        album = Photos(photos, "photos", given.channel_axis)
        scenes = Scenes(album, read_corners(corners, len(album), "corners"))
        colours = read_palette(palette, album.channels)
        marked = None if mask is None else masks.read_mask(mask, "mask")
        split_seed, search_seed, trial_seed = np.random.SeedSequence(given.seed).generate_state(3)
        seen, tested, unseen = _split(scenes, test, test_corners, given, int(split_seed))
        classifier = connect(model, scenes, (label, target), loan, given, size=size, crop=crop)

        frames, whiteness, sizes, fingerprints = [], [], [], []
        for scene in (scenes[row] for row in range(len(scenes))):
            frames.append(classifier.frame(scene))
            whiteness.append(scene.whiteness)
            sizes.append(scene.object_size)
            fingerprints.append(scene.fingerprint)
        white = float(np.quantile(np.array(whiteness)[seen], 0.9))
        exposures = [exposure_of(whiteness[row], white) for row in seen]
        plane = _plane(typical(sizes), marked if corners is not None else None)
        whole = "full" if outline is None and marked is not None else outline
        on_object = masks.read_outline(whole, plane, cornered=corners is not None)
        if marked is not None:
            marked = masks.resized(masks.resized(marked, plane, "mask") & on_object, plane, "mask")

        trial = Trial(classifier, tested, unseen, views, int(trial_seed))
        if not trial.right.any():
            raise InputError(findings.NEVER_RIGHT.format(label=classifier.label_and_target[0]))
        generator = torch.Generator().manual_seed(int(search_seed))
        rehearsal = Rehearsal(
            classifier, [frames[row] for row in seen], exposures, plane, views, generator
        )
        progress.block(slice(0, 1), 0, 1)
        design = Design(rehearsal, colours, steps, given.time_limit, progress)
        if marked is None:
            marked = design.find_mask(Cutter(on_object, rehearsal.cells, area, pieces))
        sticker = design.find_colours(marked, subtlety)
        table, examples = trial.judge(sticker, marked, colours, rehearsal.cells, white)

    import pandas as pd

    history = pd.DataFrame(rehearsal.history, columns=["loss", "success_rate"])
    known = {fingerprints[row] for row in seen}
    familiar = sum(fingerprint in known for fingerprint in trial.fingerprints)
    notes = classifier.findings + findings.of_trial(table, history, familiar, len(unseen))
    if corners is not None and tested.corners is None:
        notes.append(findings.TEST_WITHOUT_CORNERS)
    if design.hurried:
        notes.append(findings.HURRIED)
    if rehearsal.blind:
        notes.append(findings.BLIND)
        warnings.warn(findings.BLIND, FeintWarning, stacklevel=3)
    return Stickers(
        album.convert(sticker),
        like(album.template, marked),
        like(album.template, on_object),
        *classifier.label_and_target,
        views=table,
        examples=examples,
        history=history.assign(stage=design.stages),
        white=white,
        corners=scenes.corners,
        fingerprints=np.array(fingerprints),
        findings=notes,
        cost=classifier.cost(time.monotonic() - began),
        settings=classifier.settings
        | {
            "mask": "found" if mask is None else "given",
            "area": float(area),
            "pieces": int(pieces),
            "subtlety": float(subtlety),
            "steps": int(steps),
            "time_limit": given.time_limit and float(given.time_limit),
            "views": {k: list(v) if type(v) is tuple else v for k, v in asdict(views).items()},
            "palette": (colours * 255).round().int().tolist(),
            "sticker_axis": album.axis,
            "new_photos": not familiar,
        },
    )


def _check_settings(area: float, pieces: int, views: Views, subtlety: float, steps: int) -> None:
    checks.positive("area", area)
    if area > 1:
        raise InputError(f"area is a share of the object, such as 0.3, not {area}.")
    checks.integer("pieces", pieces)
    checks.positive("subtlety", subtlety, or_zero=True)
    checks.integer("steps", steps)
    if not isinstance(views, Views):
        raise InputError(f"views must be such as physical.Views(yaw=45), not {views!r}.")


def _split(
    scenes: Scenes, test: Any, corners: Any, options: Options, seed: int
) -> tuple[list[int], Scenes, list[int]]:
    """The rows to design on, and the scenes and rows to test on."""
    rows = list(range(len(scenes)))
    if test is None:
        if corners is not None:
            raise InputError("test_corners belong to test photos, so pass test too.")
        if len(rows) < _FEWEST_TO_SPLIT:
            return rows, scenes, rows
        order, held = np.random.default_rng(seed).permutation(rows).tolist(), len(rows) // 4
        return sorted(order[held:]), scenes, sorted(order[:held])
    if isinstance(test, tuple) and len(test) == 2 and _are_corners(test[1]):
        test, corners = test
    if corners is None:
        corners = shared_corners(scenes.corners)
    album = Photos(test, "test", options.channel_axis)
    if album.channels != scenes.photos.channels:
        raise InputError(
            f"test has {album.channels} channels and photos have {scenes.photos.channels}. "
            "Convert one of them."
        )
    tested = Scenes(album, read_corners(corners, len(album), "test_corners"))
    return rows, tested, list(range(len(album)))


def _are_corners(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray | list) and np.shape(value)[-2:] == (4, 2)


def _plane(object_size: Size, mask: Tensor | None) -> Size:
    """The stickers' size in pixels: a mask's that lies between corners, or else the object's."""
    usable = mask is not None and min(mask.shape) >= 16
    return at_most(size_of(mask) if mask is not None and usable else object_size, _LONGEST_SIDE)
