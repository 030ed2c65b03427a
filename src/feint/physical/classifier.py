"""The user's model as a camera feeds it: at its own input size, layout and framing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint import __version__
from feint.core.arrays import as_array
from feint.core.eval_mode import EvalMode, seeded
from feint.core.options import Options
from feint.errors import InputError
from feint.models import misreads
from feint.models.connect import adapt, recognise
from feint.physical.framing import Framing, framings
from feint.physical.geometry import Size, at_most, eight_bit, size_of, typical
from feint.physical.photos import Photos
from feint.physical.scene import Scene, Scenes
from feint.search.budget import Budget
from feint.search.goal import Labels
from feint.search.result import Cost
from feint.threats import Linf
from feint.threats.space import Space

NO_ANSWER = -1  # the prediction where the model gives NaN

_PROBES, _PROBE_SIDE = 16, 1024


class Classifier:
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
        blank = self.laid_out(torch.zeros(1, photos.channels, *framing.size))
        if isinstance(photos.template, Tensor):
            exact = photos.dtype if photos.dtype.is_floating_point else blank.dtype
            space = Space(blank.to(photos.template.device, exact), Linf())
        else:
            space = Space(blank.numpy(), Linf())
        self.network = adapt(model, space, loan, options)
        self.network.expect(*labels.expected)

    def frame(self, scene: Scene) -> Scene:
        return scene.framed(self.framing.size, self.framing.margin)

    def laid_out(self, images: Tensor) -> Tensor:
        axis = self.framing.axis
        images = images[:, 0] if axis is None else images.movedim(1, -1) if axis else images
        return images.flatten(1) if self.framing.flat else images

    def points(self, images: Tensor) -> Tensor:
        return self.laid_out(images).flatten(1).to(self.network.device, self.network.dtype)

    def predict(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The user's own model's class indices and logits, on the CPU."""
        scores, logits, prediction = self.network.answer(self.points(images))
        return prediction.masked_fill(scores.isnan().any(1), NO_ANSWER).cpu(), logits.cpu()

    def aim(self) -> None:
        """Finds the label and target among the model's classes, once it has been called."""
        self._labels.bind(self.network.output_format.class_count, self.network.classes)
        self.goal = self._labels.goal(slice(1), torch.zeros(1))

    def check(self, images: Tensor, *, labelled: bool, uint8: bool) -> None:
        """Refuses a model that would be misread. `labelled` images show the object unchanged."""
        network, points = self.network, self.points(images)
        unlimited = Budget(len(points), network.device, None, None, 1)
        clean = network.answer(points)
        dimmed = self.points(eight_bit(images / 2))
        probe = misreads.Probe(network, points, clean, unlimited, dimmed.__getitem__)
        labels = self.goal.label.to(network.device).expand(len(points)) if labelled else None
        misreads.check(probe, labels, eight_bit=uint8)

    @property
    def classes(self) -> np.ndarray:
        """The label of each class. A model that gives only labels may show more as it goes."""
        named, own = self._labels.classes, self.network.classes
        return named if own is None else np.concatenate([named, own[len(named) :]])

    def fooled(self, prediction: Tensor) -> np.ndarray:
        return (self.goal.met_by(prediction) & (prediction != NO_ANSWER)).numpy()

    def right(self, prediction: Tensor) -> np.ndarray:
        return (prediction == self.goal.label).numpy()

    def named(self, prediction: Tensor) -> np.ndarray:
        """The labels of class indices, with NaN where the model gave no answer."""
        import pandas as pd

        return pd.Series(self.classes).reindex(prediction.numpy()).to_numpy()

    @property
    def label_and_target(self) -> tuple[Any, Any]:
        names, goal = self.classes.tolist(), self.goal
        return names[int(goal.label)], None if goal.target is None else names[int(goal.target)]

    def cost(self, seconds: float) -> Cost:
        return Cost(self.network.forwards, self.network.gradients, seconds)

    @property
    def settings(self) -> dict[str, Any]:
        margin, threshold = self.framing.margin, self.options.threshold
        outputs = "probabilities" if self.network.output_format.probabilities else "logits"
        return {
            "size": list(self.framing.size),
            "crop": False if margin is None else margin,
            "seed": int(self.options.seed),
            "device": str(self.network.device),
            "batch_size": int(self.network.batch_size),
            "precision": "fast" if self.network.has_half_copy else "full",
            "outputs": outputs if "scores" in self.network.offers else "labels",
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


def connect(
    model: Any,
    scenes: Scenes,
    goal: tuple[Any, Any],
    loan: EvalMode,
    options: Options,
    *,
    size: Any,
    crop: Any,
    clean: bool = True,
) -> Classifier:
    """Finds how the model takes these photos.

    That is the first framing under which it gets most of them right, or else the first that it
    accepts. Photos that are not `clean` may well be misread, so only acceptance counts for them.
    """
    if goal[0] is None:
        raise InputError("label is the object's true class, and cannot be None.")
    model, labels = recognise(model), Labels(1, _one(goal[0]), _one(goal[1]), options.classes)
    rows = np.unique(np.linspace(0, len(scenes) - 1, _PROBES).round().astype(int))
    probes, sizes = [], []
    for scene in (scenes[row] for row in rows):
        sizes.append(size_of(scene.image))
        probes.append(scene.framed(at_most(sizes[-1], _PROBE_SIDE), None))
    native = typical(sizes)
    chosen, errors, spent = None, [], 0
    for framing in framings(model, probes[0], scenes.photos.likely_axis, native, size, crop):
        if chosen is not None and not _worth_trying(framing.size, chosen.framing.size, len(probes)):
            continue
        images = torch.stack([probe.framed(framing.size, framing.margin).image for probe in probes])
        try:
            classifier = Classifier(model, framing, scenes.photos, labels, loan, options)
            prediction = classifier.predict(images)[0]
        except Exception as error:  # A model may refuse a shape in any way.
            errors.append(error.__cause__ or error)
            continue
        spent += len(images)
        classifier.aim()
        if not clean or classifier.right(prediction).mean() >= 0.5:
            chosen = classifier
            break
        chosen = chosen or classifier
    if chosen is None:
        raise InputError(
            f"The model failed on {scenes.photos.name} in every size and layout tried. If it takes "
            f"an unusual size, pass size=(height, width). The first error was: {errors[0]}"
        ) from errors[0]
    chosen.aim()  # A later framing may have bound the labels otherwise.
    chosen.network.forwards = spent
    images = torch.stack([chosen.frame(probe).image for probe in probes])
    chosen.check(images, labelled=clean, uint8=scenes.photos.dtype == torch.uint8)
    chosen.findings += chosen.network.notes
    height, width = chosen.framing.size
    if size is None and (height, width) != native:
        chosen.findings.append(
            f"The model was given the images at {width} by {height} pixels. If it was trained on "
            "another size, pass size=(height, width)."
        )
    if crop is None and chosen.framing.margin is not None:
        chosen.findings.append(
            f"The model was given the box round the corners (crop={chosen.framing.margin}). Pass "
            "crop=False if it sees whole photos."
        )
    return chosen


def _worth_trying(size: Size, accepted: Size, probes: int) -> bool:
    """Whether to look past a size that the model accepts but misreads.

    A photo or two would be right at some size by luck, and large sizes are costly to try.
    """
    return size == accepted or (probes >= 4 and max(size) <= max(*accepted, 224))


def _one(label: Any) -> Any:
    """A label, which may come repeated for each photo."""
    values = as_array(label).ravel()
    return values[0] if len(values) > 1 and (values == values[0]).all() else label
