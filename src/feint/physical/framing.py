"""The user's model as a camera feeds it: at its own input size, layout and crop."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from feint.core import checks
from feint.core.arrays import as_array, like
from feint.core.call import Call, versions
from feint.core.findings import Finding
from feint.core.options import Options
from feint.core.outcome import Cost
from feint.errors import InputError
from feint.models import misreads
from feint.models.base import Answer, Model
from feint.models.connect import connect, recognise
from feint.models.network import Network
from feint.physical.geometry import Size, at_most, eight_bit, read_size, size_of, typical
from feint.physical.photos import Photos, Scene
from feint.search.goal import Labels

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
    """A model with its framing and the goal. Images are float (N, C, H, W) throughout.

    Attributes:
        label, target: As the user names them.
    """

    def __init__(self, model: Model, framing: Framing, labels: Labels, call: Call) -> None:
        self.model, self.framing, self.call = model, framing, call
        labels.bind(model.output_format.class_count, model.classes)
        self._named, self.goal = labels.classes, labels.goal(slice(1), torch.zeros(1))
        names, target = self._named.tolist(), self.goal.target
        self.label = names[int(self.goal.label)]
        self.target = None if target is None else names[int(target)]

    def points(self, images: Tensor) -> Tensor:
        return self.framing.laid_out(images).flatten(1).to(self.model.device, self.model.dtype)

    def predict(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The user's own model's class indices and logits, on the CPU."""
        answer = self.model.answer(self.points(images))
        return _prediction(answer), answer.logits.cpu()

    def check(self, images: Tensor, *, labelled: bool, uint8: bool) -> None:
        """Refuses a model that would be misread. `labelled` images show the object unchanged."""
        model, points = self.model, self.points(images)
        dimmed = self.points(eight_bit(images / 2))
        probe = misreads.Probe(model, points, model.first_answer, None, dimmed.__getitem__)
        labels = self.goal.label.to(model.device).expand(len(points)) if labelled else None
        misreads.check(probe, labels, eight_bit=uint8)

    def fooled(self, prediction: Tensor) -> np.ndarray:
        return (self.goal.met_by(prediction) & (prediction != _NO_ANSWER)).numpy()

    def right(self, prediction: Tensor) -> np.ndarray:
        return (prediction == self.goal.label).numpy()

    def named(self, prediction: Tensor) -> np.ndarray:
        """The labels of class indices, with NaN where the model gave no answer."""
        named, own = self._named, self.model.classes
        if own is not None:  # A model that gives only labels may show more as it goes.
            named = np.concatenate([named, own[len(named) :]])
        return pd.Series(named).reindex(prediction.numpy()).to_numpy()

    def record(self, **settings: Any) -> dict[str, Any]:
        """What every outcome holds: the call's findings, its cost and its settings."""
        model, call, margin = self.model, self.call, self.framing.margin
        settings |= {
            "size": list(self.framing.size),
            "crop": False if margin is None else margin,
            "seed": int(call.options.seed),
            "versions": versions(*model.libraries),
        }
        cost = Cost(model.forwards, model.gradients, call.seconds)
        return {"findings": call.findings, "cost": cost, "settings": model.settings | settings}


def _prediction(answer: Answer) -> Tensor:
    return answer.prediction.masked_fill(answer.scores.isnan().any(1), _NO_ANSWER).cpu()


def new_call(options: Options) -> Call:
    """A call in which a random model draws other numbers than the camera does."""
    return Call(options, seed=int(np.random.SeedSequence([options.seed, 1]).generate_state(1)[0]))


def find_framing(
    model: Any,
    photos: Photos,
    goal: tuple[Any, Any],
    call: Call,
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
    exact = isinstance(photos.template, Tensor) and photos.dtype.is_floating_point
    floats = photos.dtype if exact else torch.float32
    if len(probes) == 1:  # One image would not show whether the model takes batches.
        probes *= 2
    chosen: FramedModel | None = None
    best, errors, spent = (False, False), [], 0
    for framing in _framings(model, probes[0], photos.likely_axis, native, size, crop):
        if chosen and not _worth_trying(framing.size, chosen.framing.size, best[0], len(probes)):
            continue
        labels = Labels(1, _one(goal[0]), _one(goal[1]), call.options.classes)
        images = torch.stack([framing.apply(probe).image for probe in probes])
        sample = like(photos.template, framing.laid_out(images).to(floats))
        try:
            connected = connect(model, sample, call, labels=labels.expected)
        except Exception as error:  # A model may refuse a shape in any way.
            errors.append(error.__cause__ or error)
            continue
        spent += len(images)
        framed = FramedModel(connected, framing, labels, call)
        reads = not clean or framed.right(_prediction(connected.first_answer)).mean() >= 0.5
        # A convolution takes a batch of one that lacks its channel axis for a bare image.
        rank = (bool(reads), not (isinstance(connected, Network) and connected.fails_on_batches))
        if chosen is None or rank > best:
            chosen, best = framed, rank
        if all(best):
            break
    if chosen is None:
        raise InputError(
            f"The model failed on {photos.name} in every size and layout tried. The first error "
            f"was: {errors[0]}",
            cure="If it takes an unusual size, pass `size=(height, width)`.",
        ) from errors[0]
    chosen.model.forwards = spent
    images = torch.stack([chosen.framing.apply(probe).image for probe in probes])
    chosen.check(images, labelled=clean, uint8=photos.dtype == torch.uint8)
    call.note(*chosen.model.notes)
    if size is None and chosen.framing.size != native:
        call.note(RESIZED.format(size=chosen.framing.size))
    if crop is None and chosen.framing.margin is not None:
        call.note(CROPPED.format(margin=chosen.framing.margin))
    return chosen


def prediction_findings(table: pd.DataFrame) -> list[Finding]:
    """What a table with a row for each image says of the model."""
    findings = []
    if (share := table["counted"].mean()) < 0.5:
        findings.append(SELDOM_RIGHT.format(share=share))
    if count := table.filter(like="prediction").isna().any(axis=1).sum():
        findings.append(GAVE_NAN.format(count=count))
    return findings


def _worth_trying(size: Size, accepted: Size, reads: bool, probes: int) -> bool:
    """Whether to look past a size that the model accepts, which is only if it misreads that.

    A photo or two would be right at some size by luck, and large sizes are costly to try.
    """
    return size == accepted or (not reads and probes >= 4 and max(size) <= max(*accepted, 224))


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
