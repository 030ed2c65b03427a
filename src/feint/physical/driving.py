"""The drive-by test: classify every k-th frame of a film."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from feint.core import checks
from feint.core.intervals import Rate
from feint.core.options import READING, RUNNING, Options
from feint.core.outcome import PageParts, stored
from feint.core.progress import Progress
from feint.errors import InputError
from feint.physical.framing import FramedModel, find_framing, new_call, prediction_findings
from feint.physical.geometry import as_bytes, at_most, eight_bit, resize
from feint.physical.photos import Photos, Scene
from feint.physical.stickers import Misreading, Stickers

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_BATCH = 32
_EXAMPLES, _EXAMPLE_SIDE = 8, 128


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DriveBy(Misreading):
    """What a model made of a film.

    Attributes:
        frames: One row for each frame classified: its place in the film, the `prediction`, its
            `confidence`, the probability of the label, and whether it is a `success`. Rates are
            over the `counted` ones: those that were right when clean, or all if that is unknown.
        examples: Evenly spaced frames as the model saw them, as uint8 (N, H, W, C).
        example_rows: Their rows in `frames`.
    """

    kind = "drive-by"

    frames: pd.DataFrame = stored("frames", shareable=True)
    examples: np.ndarray = stored("examples")
    example_rows: np.ndarray = stored("example_rows")

    @property
    def predictions(self) -> np.ndarray:
        return self.frames["prediction"].to_numpy()

    @property
    def longest_run(self) -> int:
        """The most successes in a row, which matters to a system that votes over time."""
        success = self.frames["success"] & self.frames["counted"]
        return int(success.groupby((~success).cumsum()).sum().max())

    @property
    def verdict(self) -> str:
        share, count = self._success.share, self._success.samples
        if not count:
            return f"The model reads no clean frame as {self.label!r}, so there is no rate."
        sentences = [
            f"The model {self._goal_in_words} in {share * count:.0f} of {count} frames "
            f"({share:.1%})."
        ]
        if self.settings["pasted"]:
            sentences.append("The stickers were pasted in: this is not a field result.")
        return " ".join(sentences)

    @property
    def key_figures(self) -> list[tuple[str, str]]:
        frames = self.frames
        figures = [
            ("Success", str(self._success)),
            ("Longest run", f"{self.longest_run} in a row"),
            ("Classified", f"{len(frames):,} frames, one in every {self.settings['every']}"),
        ]
        if "clean_prediction" in frames:
            figures.append(("Right when clean", f"{frames['counted'].mean():.1%}"))
        return figures

    def json_figures(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("interval", "success_rate", "longest_run")}

    def page_parts(self) -> PageParts:
        return PageParts(self.plot)

    def plot(self) -> "Figure":
        """Some frames, and the model's belief along the film."""
        from feint.physical.plots import plot_drive

        self.require_examples("the plot")
        return plot_drive(self.frames, self.examples, self.example_rows, self.label, self.target)

    @property
    def _success(self) -> Rate:
        """Its interval takes frames as independent, which those of one film are not."""
        return Rate.of(self.frames["success"][self.frames["counted"]])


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
        corners, size, crop, options: As in `rp2`, with corners for every frame of the film, and
            without `time_limit`.

    >>> film = torch.zeros(40, 3, 8, 8)
    >>> film[:10, 0] = film[10:, 2] = 1  # red, then blue
    >>> drive_by(lambda x: x.mean((2, 3)), film, label=0, target=2).success_rate
    0.75
    """
    given = Options.of(options, (*RUNNING, *READING, "precision"), "drive_by")
    checks.integer("every", every)
    if stickers is not None and (clean is not None or not isinstance(stickers, Stickers)):
        raise InputError(
            "stickers takes what rp2 returned, and pastes it on frames, which are then the clean "
            "film themselves. Pass either stickers or clean."
        )
    with new_call(given) as call:
        film = Photos(frames, "frames", corners, channel_axis=given.channel_axis, every=every)
        bare = None if stickers is None else film
        if clean is not None:
            bare = Photos(clean, "clean", corners, channel_axis=given.channel_axis, every=every)
            if (len(bare), bare.channels) != (len(film), film.channels):
                raise InputError("clean must have as many frames and channels as frames has.")
        call.note(*film.findings, *(bare or film).findings)
        goal, known = (label, target), bare is not None
        framed = find_framing(model, bare or film, goal, call, size=size, crop=crop, clean=known)
        layer = None if stickers is None else stickers.layer(film.channels)

        def attacked(row: int) -> Scene:
            if stickers is None or layer is None:
                return film[row]
            return stickers.paste(layer, film[row], shaded=True)[0]

        progress = call.progress(1)
        progress.stage("Classifying frames", 0.5 if known else 1)
        prediction, logits = _classify(framed, attacked, len(film), progress)
        before = None
        if bare is not None:
            before = _classify(framed, bare.__getitem__, len(film), progress)[0]
        rows = film.spaced(_EXAMPLES)
        examples = torch.stack([framed.framing.apply(attacked(row)).image for row in rows])

    table = _table(framed, prediction, logits, before, every)
    call.note(*prediction_findings(table))
    return DriveBy(
        label=framed.label,
        target=framed.target,
        frames=table,
        examples=as_bytes(resize(examples, at_most(framed.framing.size, _EXAMPLE_SIDE))),
        example_rows=rows,
        **framed.record(every=int(every), pasted=stickers is not None),
    )


def _classify(
    framed: FramedModel, scene_at: Callable[[int], Scene], count: int, progress: Progress
) -> tuple[Tensor, Tensor]:
    parts = []
    for start in range(0, count, _BATCH):
        rows = range(start, min(start + _BATCH, count))
        images = torch.stack([framed.framing.apply(scene_at(row)).image for row in rows])
        parts.append(framed.predict(eight_bit(images)))
        progress.advance(len(rows) / count)
    prediction, logits = (torch.cat(part) for part in zip(*parts, strict=True))
    return prediction, logits


def _table(
    framed: FramedModel, prediction: Tensor, logits: Tensor, before: Tensor | None, every: int
) -> pd.DataFrame:
    goal, scored = framed.goal, "scores" in framed.model.offers
    probabilities = (logits.softmax(1) if scored else logits).numpy()  # Labels come one-hot.
    columns = {
        "frame": np.arange(len(prediction)) * every,
        "prediction": framed.named(prediction),
        "confidence": probabilities.max(1),
        "label_probability": probabilities[:, int(goal.label)],
        "target_probability": None if goal.target is None else probabilities[:, int(goal.target)],
        "clean_prediction": None if before is None else framed.named(before),
        "counted": True if before is None else framed.right(before),
        "success": framed.fooled(prediction),
    }
    return pd.DataFrame({name: values for name, values in columns.items() if values is not None})
