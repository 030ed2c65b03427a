"""The drive-by test: classify every k-th frame of a film."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from feint.core import checks
from feint.core.intervals import clopper_pearson
from feint.core.locking import synchronized
from feint.core.options import Options
from feint.core.outcome import Outcome
from feint.core.progress import Progress
from feint.errors import InputError
from feint.physical.framing import FramedModel, borrowed, find_framing, prediction_findings
from feint.physical.geometry import as_bytes, at_most, eight_bit, resize
from feint.physical.photos import Photos, Scene
from feint.physical.stickers import Stickers, misreading
from feint.search.privacy import keeping, require_examples

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_BATCH = 32
_EXAMPLES, _EXAMPLE_SIDE = 8, 128


@dataclass(frozen=True, eq=False, repr=False)
class DriveBy(Outcome):
    """What a model made of a film.

    Attributes:
        frames: One row for each frame classified: its place in the film, the `prediction`, its
            `confidence`, the probability of the label, and whether it is a `success`. Rates are
            over the `counted` ones: those that were right when clean, or all if that is unknown.
        examples: Evenly spaced frames as the model saw them, as uint8 (N, H, W, C).
        example_rows: Their rows in `frames`.
    """

    label: Any
    target: Any
    frames: pd.DataFrame
    examples: np.ndarray
    example_rows: np.ndarray

    @property
    def success_rate(self) -> float:
        """The share of counted frames that meet the goal. It is NaN if none counts."""
        return float(self._successes.mean())

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval if frames were independent. Those of one film are not."""
        return clopper_pearson(int(self._successes.sum()), len(self._successes))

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
        if self._successes.empty:
            return f"The model reads no clean frame as {self.label!r}, so there is no rate."
        verdict = (
            f"The model {misreading(self.label, self.target)} in {self._successes.sum()} of "
            f"{len(self._successes)} frames ({self.success_rate:.1%})."
        )
        if self.settings["pasted"]:
            verdict += " The stickers were pasted in: this is not a field result."
        return verdict

    @property
    def figures(self) -> list[tuple[str, str]]:
        (low, high), frames = self.interval, self.frames
        figures = [
            ("Success", f"{self.success_rate:.1%} (95% interval {low:.1%} to {high:.1%})"),
            ("Longest run", f"{self.longest_run} in a row"),
            ("Classified", f"{len(frames):,} frames, one in every {self.settings['every']}"),
        ]
        if "clean_prediction" in frames:
            figures.append(("Right when clean", f"{frames['counted'].mean():.1%}"))
        return [*figures, ("Cost", str(self.cost))]

    def without_examples(self) -> Self:
        return keeping(self, "label", "target", "frames")

    def plot(self) -> "Figure":
        """Some frames, and the model's belief along the film."""
        from feint.physical.plots import plot_drive

        require_examples(self, "the plot")
        return plot_drive(self.frames, self.examples, self.example_rows, self.label, self.target)

    @property
    def _successes(self) -> pd.Series:
        return self.frames["success"][self.frames["counted"]]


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
        film = Photos(frames, "frames", corners, channel_axis=given.channel_axis, every=every)
        bare = None if stickers is None else film
        if clean is not None:
            bare = Photos(clean, "clean", corners, channel_axis=given.channel_axis, every=every)
            if (len(bare), bare.channels) != (len(film), film.channels):
                raise InputError("clean must have as many frames and channels as frames has.")
        goal, known = (label, target), bare is not None
        framed = find_framing(
            model, bare or film, goal, loan, given, size=size, crop=crop, clean=known
        )
        layer = None if stickers is None else stickers.layer(film.channels)

        def attacked(row: int) -> Scene:
            if stickers is None or layer is None:
                return film[row]
            return stickers.paste(layer, film[row], shaded=True)[0]

        progress.block(slice(0, 1), 0, 1)
        progress.stage("Classifying frames", 0.5 if known else 1)
        prediction, logits = _classify(framed, attacked, len(film), progress)
        before = None
        if bare is not None:
            before = _classify(framed, bare.__getitem__, len(film), progress)[0]
        rows = film.spaced(_EXAMPLES)
        examples = torch.stack([framed.framing.apply(attacked(row)).image for row in rows])

    table = _table(framed, prediction, logits, before, every)
    return DriveBy(
        *framed.label_and_target,
        frames=table,
        examples=as_bytes(resize(examples, at_most(framed.framing.size, _EXAMPLE_SIDE))),
        example_rows=rows,
        findings=framed.findings + prediction_findings(table),
        cost=framed.cost(time.monotonic() - began),
        settings=framed.settings | {"every": int(every), "pasted": stickers is not None},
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
