"""`rp2`: from the user's photos to judged stickers."""

import warnings
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from feint.core import checks
from feint.core.arrays import like
from feint.core.findings import Finding
from feint.core.json_values import plain
from feint.core.options import READING, RUNNING, Options
from feint.errors import FeintWarning, InputError
from feint.physical import masks
from feint.physical.camera import Views
from feint.physical.design import Design
from feint.physical.eot import EOTLoss, FixedViews
from feint.physical.framing import find_framing, new_call, prediction_findings
from feint.physical.geometry import Size, at_most, size_of, typical
from feint.physical.photos import Photos, exposure_of, shared_corners
from feint.physical.printing import read_palette
from feint.physical.stickers import Stickers

SAME_PHOTOS = Finding(
    "test_photos_seen",
    "Test photos also shaped the stickers ({familiar} of {count}). Their views are new, but the "
    "rate on other photos may be lower: pass some as test.",
)
TEST_WITHOUT_CORNERS = Finding(
    "test_without_corners",
    "The test photos have no corners, so they were taken as aligned crops of the object. If they "
    "are not, pass test_corners.",
)
OVERFITTED = Finding(
    "stickers_overfitted",
    "The stickers worked on {seen:.0%} of the last views of their own photos, far more than on the "
    "test photos. More varied photos, or corners, should raise the rate.",
)
NOT_SAFE = Finding(
    "stickers_failed",
    "A low rate says only that these stickers failed, not that the model is robust. Try more "
    "steps, a larger area or another target.",
)
BLIND = Finding(
    "zero_gradients",
    "The model's gradients are zero, so the stickers could not be optimised, and their rate says "
    "nothing about the model's robustness.",
)

_LONGEST_SIDE = 1024  # of `.sticker` and `.mask`
_FEWEST_TO_SPLIT = 8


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

    >>> import torch
    >>> red = torch.tensor([0.6, 0.5, 0.55]).reshape(3, 1, 1).expand(3, 16, 16)
    >>> stickers = rp2(lambda x: x.mean((2, 3)), red, 0, 2, steps=20, views=Views(tint=0))
    >>> stickers.success_rate, stickers.coverage <= 0.3
    (1.0, True)
    """
    given = Options.of(options, (*RUNNING, *READING, "precision", "time_limit"), "rp2")
    views = Views() if views is None else views
    _check_settings(area, pieces, views, subtlety, steps)
    with new_call(given) as call:
        album = Photos(photos, "photos", corners, channel_axis=given.channel_axis)
        colours = read_palette(palette, album.channels)
        marked = None if mask is None else masks.read_mask(mask, "mask")
        seeds = np.random.SeedSequence(given.seed).generate_state(3).tolist()
        seen, tested, unseen = _split(album, test, test_corners, given.channel_axis, seeds[0])
        call.note(*album.findings, *tested.findings)
        framed = find_framing(model, album, (label, target), call, size=size, crop=crop)

        frames, whiteness, sizes, fingerprints = [], [], [], []
        for scene in (album[row] for row in range(len(album))):
            frames.append(framed.framing.apply(scene))
            whiteness.append(scene.whiteness)
            sizes.append(scene.object_size)
            fingerprints.append(scene.fingerprint)
        white = float(np.quantile(np.array(whiteness)[seen], 0.9))
        exposures = [exposure_of(whiteness[row], white) for row in seen]
        on_object, marked = _on_object(marked, outline, typical(sizes), corners is not None)

        fixed = FixedViews(framed, tested, unseen, views, seeds[2])
        if not fixed.right.any():
            raise InputError(
                "The model reads no clean view of the test photos as "
                f"{framed.label!r}, so there is nothing to attack.",
                cure="Check the label, and pass the model's input size as `size=(height, width)`. "
                "It gets floats in [0, 1]: move any standardisation into it with "
                "`feint.normalized(model, mean, std)`.",
            )
        plane = size_of(on_object)
        loss = EOTLoss(framed, [frames[row] for row in seen], exposures, plane, views, seeds[1])
        design = Design(loss, colours, steps, call)
        if marked is None:
            marked = design.find_mask(masks.MaskBuilder(on_object, loss.cells, area, pieces))
        sticker = design.find_colours(marked, subtlety)
        table, examples = fixed.assess(sticker, marked, colours, loss.cells, white)

    history = pd.DataFrame(loss.history, columns=["loss", "success_rate"])
    known = {fingerprints[row] for row in seen}
    familiar = sum(fingerprint in known for fingerprint in fixed.fingerprints)
    call.note(*_rate_findings(table, history, familiar, len(unseen)))
    if corners is not None and tested.corners is None:
        call.note(TEST_WITHOUT_CORNERS)
    if loss.blind:
        call.note(BLIND)
        warnings.warn(BLIND, FeintWarning, stacklevel=2)
    return Stickers(
        sticker=album.convert(sticker),
        mask=like(album.template, marked),
        outline=like(album.template, on_object),
        label=framed.label,
        target=framed.target,
        views=table,
        examples=examples,
        history=history.assign(stage=design.stages),
        white=white,
        corners=album.corners,
        fingerprints=np.array(fingerprints),
        **framed.record(
            mask="found" if mask is None else "given",
            area=float(area),
            pieces=int(pieces),
            subtlety=float(subtlety),
            steps=int(steps),
            time_limit=given.time_limit and float(given.time_limit),
            views=plain(asdict(views)),
            palette=(colours * 255).round().int().tolist(),
            sticker_axis=album.axis,
            new_photos=not familiar,
        ),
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
    album: Photos, test: Any, corners: Any, channel_axis: int | None, seed: int
) -> tuple[list[int], Photos, list[int]]:
    """The rows to design on, and the photos and rows to test on."""
    rows = list(range(len(album)))
    if test is None:
        if corners is not None:
            raise InputError("test_corners belong to test photos, so pass test too.")
        if len(rows) < _FEWEST_TO_SPLIT:
            return rows, album, rows
        order, held = np.random.default_rng(seed).permutation(rows).tolist(), len(rows) // 4
        return sorted(order[held:]), album, sorted(order[:held])
    if isinstance(test, tuple) and len(test) == 2 and _are_corners(test[1]):
        test, corners = test
    if corners is None:
        corners = shared_corners(album.corners)
    tested = Photos(test, "test", corners, channel_axis=channel_axis)
    if tested.channels != album.channels:
        raise InputError(
            f"test has {tested.channels} channels and photos have {album.channels}. "
            "Convert one of them."
        )
    return rows, tested, list(range(len(tested)))


def _are_corners(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray | list) and np.shape(value)[-2:] == (4, 2)


def _on_object(
    mask: Tensor | None, outline: Any, size: Size, cornered: bool
) -> tuple[Tensor, Tensor | None]:
    """The outline and the given mask in the stickers' pixels, for an object of that size."""
    if cornered and mask is not None and min(mask.shape) >= 16:
        size = size_of(mask)  # It lies between the corners, so it has the object's true shape.
    size = at_most(size, _LONGEST_SIDE)
    if mask is None:
        return masks.read_outline(outline, size, cornered=cornered), None
    whole = masks.read_outline("full" if outline is None else outline, size, cornered=cornered)
    return whole, masks.resized(masks.resized(mask, size, "mask") & whole, size, "mask")


def _rate_findings(
    table: pd.DataFrame, history: pd.DataFrame, familiar: int, count: int
) -> list[Finding]:
    findings = prediction_findings(table)
    rate, seen = table["success"][table["counted"]].mean(), history["success_rate"].tail(10).mean()
    if familiar:
        findings.append(SAME_PHOTOS.format(familiar=familiar, count=count))
    elif seen > rate + 0.25:
        findings.append(OVERFITTED.format(seen=seen))
    if rate < 0.5:
        findings.append(NOT_SAFE)
    return findings
