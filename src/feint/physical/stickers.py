"""What `rp2` gives back."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from feint.core.arrays import Data, as_array, as_tensor, like
from feint.core.intervals import Rate
from feint.core.outcome import Outcome, PageParts, Terms, stored
from feint.errors import InputError
from feint.physical import printing
from feint.physical.geometry import as_layer
from feint.physical.photos import (
    Photos,
    Scene,
    exposure_of,
    from_planes,
    locate,
    shared_corners,
    to_planes,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Misreading(Outcome):
    """How often a model misread one object, whose true class is `label`."""

    label: Any = stored("label", shareable=True)
    target: Any = stored("target", shareable=True)

    @property
    def success_rate(self) -> float:
        """The share of the counted images that meet the goal. It is NaN if none counts."""
        return self._success.share

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of the success rate."""
        return self._success.interval

    @property
    def terms(self) -> Terms:
        return Terms(targeted=self.target is not None, white_box=True)

    @property
    def _success(self) -> Rate:
        raise NotImplementedError

    @property
    def _goal_in_words(self) -> str:
        label, target = self.label, self.target
        return f"misreads {label!r}" if target is None else f"reads {label!r} as {target!r}"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Stickers(Misreading):
    """Stickers for an object, and how they did on simulated views that the search never saw.

    Attributes:
        sticker: The colours on the object seen from the front, in the type, layout and dtype of
            one photo. They are the palette's, and 0 outside the mask.
        mask, outline: Where the stickers and the object are, as booleans (H, W).
        views: One row for each test view: its photo, the camera's settings, and the predictions
            without and with stickers. Rates are over the `counted` ones, which were right when
            clean.
        examples: The first counted views with the stickers, as uint8 (N, H, W, C).
        history: The loss, success rate and stage of each step, on the search's own views.
        white: The level of the object's brightest parts in a well-lit photo. Stickers are shaded
            in proportion in darker ones.
        corners, fingerprints: Of the photos given, so that `apply` knows them again.
    """

    kind = "stickers"

    sticker: Data = stored("sticker")
    mask: Data = stored("mask")
    outline: Data = stored("outline")
    views: pd.DataFrame = stored("views", shareable=True)
    examples: np.ndarray = stored("examples")
    history: pd.DataFrame = stored("history", shareable=True)
    white: float = stored("white")
    corners: np.ndarray | None = stored("corners")
    fingerprints: np.ndarray = stored("fingerprints")

    @property
    def random_rate(self) -> float:
        """The success rate with the mask filled in random colours of the palette."""
        return self._rate("random_success")

    @property
    def unshaded_rate(self) -> float:
        """The success rate with the stickers at full brightness even in dark photos."""
        return self._rate("unshaded_success")

    @property
    def clean_accuracy(self) -> float:
        return float(self.views["counted"].mean())

    @property
    def coverage(self) -> float:
        """The share of the outline under stickers."""
        if not self.has_examples:
            return self.settings["coverage"]
        return int(self.mask.sum()) / int(self.outline.sum())

    @property
    def pieces(self) -> int:
        if not self.has_examples:
            return self.settings["piece_count"]
        from scipy import ndimage

        return int(ndimage.label(as_array(self.mask))[1])

    @property
    def verdict(self) -> str:
        return (
            f"With stickers on {self.coverage:.0%} of the object, the model "
            f"{self._goal_in_words} in {self.success_rate:.1%} of unseen views. "
            "The views are simulated: this is not a field result."
        )

    @property
    def key_figures(self) -> list[tuple[str, str]]:
        photos = self.views["photo"].nunique()
        tested = f"{len(self.views):,} views of {photos:,} {'photos' if photos > 1 else 'photo'}"
        return [
            ("Success", str(self._success)),
            ("Random colours", f"{self.random_rate:.1%}, in the same mask"),
            ("Unshaded", f"{self.unshaded_rate:.1%}, at full brightness in dark photos too"),
            ("Right when clean", f"{self.clean_accuracy:.1%} of {tested}"),
            ("Pieces", f"{self.pieces}, on {self.coverage:.1%} of the object"),
        ]

    def json_figures(self) -> dict[str, Any]:
        names = ("clean_accuracy", "interval", "success_rate", "random_rate", "coverage", "pieces")
        return {name: getattr(self, name) for name in names}

    def page_parts(self) -> PageParts:
        return PageParts(self.plot)

    def apply(self, photos: Any, corners: Any = None, *, shaded: bool = False) -> Any:
        """The photos with the stickers on, in the form that they came in. The rest is untouched.

        Args:
            photos: Of any size, in any form that `rp2` takes.
            corners: As in `rp2`. Without them, photos that `rp2` was given keep their corners,
                and others are aligned crops.
            shaded: Darkens the stickers in dark photos, as `success_rate` does.
        """
        album = Photos(photos, "photos", corners)
        layer, changed = self.layer(album.channels), []
        for index in range(len(album)):
            stuck, touched = self.paste(layer, album[index], shaded=shaded)
            raw = album.raw(index)
            old = as_tensor(raw).cpu()
            new = from_planes(stuck.image, album.axis, old.dtype)
            where = touched[0] if album.axis is None else touched.movedim(0, album.axis)
            changed.append(like(raw, torch.where(where, new, old)))
        return album.gather(changed)

    def export(
        self, path: str | os.PathLike[str], width: str, *, dpi: int = 150, overwrite: bool = False
    ) -> Path:
        """Writes a PNG, transparent between the stickers, that prints at the stated size.

        Args:
            width: The real width of what an aligned crop shows, or from the left corners to the
                right, with its unit: such as `"90 cm"`, `"750 mm"`, `"0.9 m"` or `"30 in"`.
            overwrite: Replaces an earlier export, and no other file.
        """
        return printing.export(self.layer(3), Path(path), width, dpi, overwrite)

    def without_examples(self) -> Self:
        # The stickers and their shapes are drawn from the photos.
        return self.annotated(coverage=self.coverage, piece_count=self.pieces)._shareable()

    def plot(self) -> "Figure":
        """The stickers, some unseen views of them, and the success rate by angle and light."""
        from feint.physical.plots import plot_stickers

        self.require_examples("the plot")
        return plot_stickers(self.views, self.examples, self.layer(3), self.outline, self.coverage)

    def layer(self, channels: int) -> Tensor:
        """The colours and then the mask, as floats (channels + 1, H, W)."""
        self.require_examples("pasting or printing the stickers")
        colours = to_planes(as_tensor(self.sticker).cpu(), self.settings["sticker_axis"])
        if len(colours) > channels:
            raise InputError("The stickers are in colour and the photos grey. Convert them to RGB.")
        return as_layer(colours.expand(channels, -1, -1), as_tensor(self.mask).cpu())

    def paste(self, layer: Tensor, scene: Scene, *, shaded: bool) -> tuple[Scene, Tensor]:
        """The scene with `layer` on, and where that changed it.

        One without corners gets those that `rp2` was given for that photo, or for all alike.
        """
        if self.corners is not None and scene.corners is None:
            rows = np.flatnonzero(self.fingerprints == scene.fingerprint)
            corners = self.corners[rows[0]] if len(rows) else shared_corners(self.corners)
            scene = scene if corners is None else locate(scene.image, corners)
        return scene.with_stickers(layer, exposure_of(scene.whiteness, self.white) if shaded else 1)

    @property
    def _success(self) -> Rate:
        """Views of one photo are alike, so each test photo counts as one sample.

        Where the search saw the test photos, the rate speaks of those only, and each view counts.
        """
        photos = self.views["photo"][self.views["counted"]]
        count = photos.nunique() if self.settings["new_photos"] else len(photos)
        return Rate(self._rate("success"), count)

    def _rate(self, column: str) -> float:
        return float(self.views[column][self.views["counted"]].mean())
