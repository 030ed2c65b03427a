"""The user's model as a camera feeds it: at its own input size, layout and crop."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from feint import __version__
from feint.core import checks
from feint.core.arrays import as_array
from feint.core.eval_mode import EvalMode, seeded
from feint.core.findings import Finding
from feint.core.options import Options
from feint.errors import InputError
from feint.models import misreads
from feint.models.connect import adapt, recognise
from feint.physical.geometry import Size, at_most, eight_bit, read_size, size_of, typical
from feint.physical.photos import Photos, Scene
from feint.search.budget import Budget
from feint.search.goal import Goal, Labels
from feint.search.result import Cost
from feint.threats import Linf
from feint.threats.space import space_for

RESIZED = Finding(
    "photos_resized",
    "The model was given the images at {size[1]} by {size[0]} pixels. If it was trained on "
    "another size, pass size=(height, width).",
)
CROPPED = Finding(
    "photos_cropped",
    "The model was given the box round the corners (crop={margin}). Pass crop=False if it sees "
    "whole photos.",
)
SELDOM_RIGHT = Finding(
    "seldom_right_when_clean",
    "The model is right on only {share:.0%} of the clean images, and only those count. Check the "
    "label, the preprocessing and the model's input size.",
)
GAVE_NAN = Finding(
    "nan_for_images", "The model gave NaN for {count} images. None of them counts as a success."
)

_NO_ANSWER = -1  # the prediction where the model gives NaN
_PROBES, _PROBE_SIDE = 16, 1024
_USUAL_SIDES = (224, 32, 64, 28, 48, 96, 128, 256, 299, 384, 112, 40, 24, 16)
_LONGEST_GUESS = 640  # Larger photos reach the model unshrunk only if `size` says so.
_MARGINS = (0.0, 0.15)


@dataclass(frozen=True)
class Framing:
    """How a photo becomes the model's input.

    Attributes:
        margin: Around the object's box, as a share of it. `None` keeps the whole photo.
        axis: Where the model takes the channels: 0, -1, or `None` for no such axis.
        flat: Whether it takes each image as one row, as scikit-learn's estimators do.
    """

    size: Size
    margin: float | None
    axis: int | None
    flat: bool

    def apply(self, scene: Scene) -> Scene:
        return scene.framed(self.size, self.margin)

    def laid_out(self, images: Tensor) -> Tensor:
        images = images[:, 0] if self.axis is None else images.movedim(1, self.axis or 1)
        return images.flatten(1) if self.flat else images


class FramedModel:
    """A model with its framing and the goal. Images are float (N, C, H, W) throughout."""

    def __init__(
        self,
        model: Any,
        framing: Framing,
        photos: Photos,
        labels: Labels,
        loan: EvalMode,
        options: Options,
    ) -> None:
        self.framing, self.options, self._labels = framing, options, labels
        self.findings: list[str] = []
        blank = framing.laid_out(torch.zeros(1, photos.channels, *framing.size))
        if isinstance(photos.template, Tensor):
            exact = photos.dtype if photos.dtype.is_floating_point else blank.dtype
            space = space_for(blank.to(photos.template.device, exact), Linf())
        else:
            space = space_for(blank.numpy(), Linf())
        self.model = adapt(model, space, loan, options)
        self.model.expect(*labels.expected)

    def points(self, images: Tensor) -> Tensor:
        return self.framing.laid_out(images).flatten(1).to(self.model.device, self.model.dtype)

    def goal_on(self, device: torch.device, count: int) -> Goal:
        rows = torch.zeros(count, dtype=torch.long, device=device)
        return self._labels.goal(slice(1), rows)[rows]

    def tune(self, points: Tensor, logits: Tensor) -> None:
        precision = self.options.precision
        half = precision == "fast" or (precision == "auto" and self.model.is_wide)
        self.model.tune(points, logits.to(self.model.device), half=half)

    def predict(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The user's own model's class indices and logits, on the CPU."""
        scores, logits, prediction = self.model.answer(self.points(images))
        return prediction.masked_fill(scores.isnan().any(1), _NO_ANSWER).cpu(), logits.cpu()

    def aim(self) -> None:
        """Finds the label and target among the model's classes, once it has been called."""
        self._labels.bind(self.model.output_format.class_count, self.model.classes)
        self.goal = self._labels.goal(slice(1), torch.zeros(1))

    def check(self, images: Tensor, *, labelled: bool, uint8: bool) -> None:
        """Refuses a model that would be misread. `labelled` images show the object unchanged."""
        model, points = self.model, self.points(images)
        unlimited = Budget(len(points), model.device, None, None, 1)
        clean = model.answer(points)
        dimmed = self.points(eight_bit(images / 2))
        probe = misreads.Probe(model, points, clean, unlimited, dimmed.__getitem__)
        labels = self.goal.label.to(model.device).expand(len(points)) if labelled else None
        misreads.check(probe, labels, eight_bit=uint8)

    @property
    def classes(self) -> np.ndarray:
        """The label of each class. A model that gives only labels may show more as it goes."""
        named, own = self._labels.classes, self.model.classes
        return named if own is None else np.concatenate([named, own[len(named) :]])

    def fooled(self, prediction: Tensor) -> np.ndarray:
        return (self.goal.met_by(prediction) & (prediction != _NO_ANSWER)).numpy()

    def right(self, prediction: Tensor) -> np.ndarray:
        return (prediction == self.goal.label).numpy()

    def named(self, prediction: Tensor) -> np.ndarray:
        """The labels of class indices, with NaN where the model gave no answer."""
        return pd.Series(self.classes).reindex(prediction.numpy()).to_numpy()

    @property
    def label_and_target(self) -> tuple[Any, Any]:
        names, goal = self.classes.tolist(), self.goal
        return names[int(goal.label)], None if goal.target is None else names[int(goal.target)]

    def cost(self, seconds: float) -> Cost:
        return Cost(self.model.forwards, self.model.gradients, seconds)

    @property
    def settings(self) -> dict[str, Any]:
        margin, threshold = self.framing.margin, self.options.threshold
        outputs = "probabilities" if self.model.output_format.probabilities else "logits"
        return {
            "size": list(self.framing.size),
            "crop": False if margin is None else margin,
            "seed": int(self.options.seed),
            "device": str(self.model.device),
            "batch_size": int(self.model.batch_size),
            "precision": "fast" if self.model.has_half_copy else "full",
            "outputs": outputs if "scores" in self.model.offers else "labels",
            "threshold": threshold and float(threshold),
            "versions": {"feint": __version__, "torch": str(torch.__version__)},
        }


@contextmanager
def borrowed(options: Options) -> Iterator[EvalMode]:
    """Leaves the model and the global random state as found, whatever the caller's grad mode."""
    if options.queries is not None:
        raise InputError("queries caps the passes of one sample's search, and has no meaning here.")
    seed = int(np.random.SeedSequence([options.seed, 1]).generate_state(1)[0])
    with torch.inference_mode(False), torch.no_grad(), EvalMode() as loan, seeded(seed):
        yield loan


def find_framing(
    model: Any,
    photos: Photos,
    goal: tuple[Any, Any],
    loan: EvalMode,
    options: Options,
    *,
    size: Any,
    crop: Any,
    clean: bool = True,
) -> FramedModel:
    """Finds how the model takes these photos.

    That is the first framing under which it gets most of them right, or else the first that it
    accepts. Photos that are not `clean` may well be misread, so only acceptance counts for them.
    """
    if goal[0] is None:
        raise InputError("label is the object's true class, and cannot be None.")
    model, probes, sizes = recognise(model), [], []
    for row in photos.spaced(_PROBES):
        scene = photos[row]
        sizes.append(size_of(scene.image))
        probes.append(scene.framed(at_most(sizes[-1], _PROBE_SIDE), None))
    native = typical(sizes)
    chosen, errors, spent = None, [], 0
    for framing in _framings(model, probes[0], photos.likely_axis, native, size, crop):
        if chosen is not None and not _worth_trying(framing.size, chosen.framing.size, len(probes)):
            continue
        labels = Labels(1, _one(goal[0]), _one(goal[1]), options.classes)
        images = torch.stack([framing.apply(probe).image for probe in probes])
        try:
            framed = FramedModel(model, framing, photos, labels, loan, options)
            prediction = framed.predict(images)[0]
        except Exception as error:  # A model may refuse a shape in any way.
            errors.append(error.__cause__ or error)
            continue
        spent += len(images)
        framed.aim()
        if not clean or framed.right(prediction).mean() >= 0.5:
            chosen = framed
            break
        chosen = chosen or framed
    if chosen is None:
        raise InputError(
            f"The model failed on {photos.name} in every size and layout tried. The first error "
            f"was: {errors[0]}",
            cure="If it takes an unusual size, pass `size=(height, width)`.",
        ) from errors[0]
    chosen.model.forwards = spent
    images = torch.stack([chosen.framing.apply(probe).image for probe in probes])
    chosen.check(images, labelled=clean, uint8=photos.dtype == torch.uint8)
    chosen.findings += chosen.model.notes
    if size is None and chosen.framing.size != native:
        chosen.findings.append(RESIZED.format(size=chosen.framing.size))
    if crop is None and chosen.framing.margin is not None:
        chosen.findings.append(CROPPED.format(margin=chosen.framing.margin))
    return chosen


def prediction_findings(table: pd.DataFrame) -> list[Finding]:
    """What a table with a row for each image says of the model."""
    findings = []
    if (share := table["counted"].mean()) < 0.5:
        findings.append(SELDOM_RIGHT.format(share=share))
    if count := table.filter(like="prediction").isna().any(axis=1).sum():
        findings.append(GAVE_NAN.format(count=count))
    return findings


def _worth_trying(size: Size, accepted: Size, probes: int) -> bool:
    """Whether to look past a size that the model accepts but misreads.

    A photo or two would be right at some size by luck, and large sizes are costly to try.
    """
    return size == accepted or (probes >= 4 and max(size) <= max(*accepted, 224))


def _one(label: Any) -> Any:
    """A label, which may come repeated for each photo."""
    values = as_array(label).ravel()
    return values[0] if len(values) > 1 and (values == values[0]).all() else label


def _framings(
    model: Any, scene: Scene, axis: int | None, native: Size, size: Any, crop: Any
) -> list[Framing]:
    """Every framing that the user's `size` and `crop` leave open, the likeliest first."""
    sizes = _likely_sizes(model, native) if size is None else [read_size(size)]
    axes = dict.fromkeys([axis, 0, -1])
    margins = _likely_margins(scene) if crop is None else [_read_margin(crop, scene)]
    choices = product(sizes, (False, True), axes, margins)
    return [Framing(size, margin, axis, flat) for size, flat, axis, margin in choices]


def _likely_sizes(model: Any, native: Size) -> list[Size]:
    sizes = [(side, side) for side in _USUAL_SIDES]
    sizes.sort(key=lambda size: size[0] > max(native))
    if max(native) <= _LONGEST_GUESS:
        sizes.insert(0, native)
    if (declared := _declared_size(model)) is not None:
        sizes.insert(0 if max(declared) < max(native) else 1, declared)
    return list(dict.fromkeys(sizes))


def _declared_size(model: Any) -> Size | None:
    """The input size that a timm or Hugging Face model states."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        stated = getattr(module, "pretrained_cfg", None)
        if isinstance(stated, dict) and "input_size" in stated:
            return read_size(stated["input_size"][-2:])
        if stated := getattr(getattr(module, "config", None), "image_size", None):
            return read_size(stated)
    return None


def _likely_margins(scene: Scene) -> list[float | None]:
    if scene.corners is None:
        return [None]
    small = max(scene.object_size) < 0.4 * max(size_of(scene.image))
    return [*_MARGINS, None] if small else [None, *_MARGINS]


def _read_margin(crop: Any, scene: Scene) -> float | None:
    if crop is False:
        return None
    if scene.corners is None:
        raise InputError("crop cuts out the box round the object's corners, so pass corners too.")
    margin = 0.0 if crop is True else crop
    checks.positive("crop", margin, or_zero=True)
    if margin > 2:
        raise InputError(f"crop is a margin as a share of the object, such as 0.1, not {crop}.")
    return float(margin)
