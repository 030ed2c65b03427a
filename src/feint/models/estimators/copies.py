"""Feint's own copy of a pipeline, to differentiate or solve."""

from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from feint.models.estimators.caller import EstimatorCaller
from feint.models.estimators.forest import Forest
from feint.models.estimators.libraries import Unsupported
from feint.models.estimators.links import Link, smooth_link
from feint.models.estimators.pipeline import UnpackedPipeline
from feint.models.estimators.preprocessor import AffinePreprocessor
from feint.models.estimators.smooth import Linear, Neighbours, smooth_copy
from feint.threats.numeric import NumericSpace
from feint.threats.tabular.frames import is_frame

Kind = TypeVar("Kind")


@dataclass(frozen=True)
class Copy(Generic[Kind]):
    """A `Forest` on the user's own columns, or a smooth classifier of the preprocessor's features.

    Attributes:
        link: How the classifier's scores become probabilities, if that is modelled.
        shift: What `threshold` takes from the logits. A forest holds its own.
        shift_noise: How far the rounding of a probability can move that.
    """

    preprocessor: AffinePreprocessor
    classifier: Kind
    link: Link | None
    shift: Tensor = field(default_factory=lambda: torch.zeros((), dtype=torch.float64))
    shift_noise: float = 0.0

    def features(self, points: Tensor) -> Tensor:
        return torch.from_numpy(self.preprocessor.features(points.cpu().double().numpy()))


def is_solvable(classifier: object) -> bool:
    """Whether a copy's classifier is of a kind that proofs can rest on."""
    is_nearest = isinstance(classifier, Neighbours) and classifier.count == 1
    return is_nearest or isinstance(classifier, Forest | Linear)


def make_copy(
    pipeline: UnpackedPipeline, space: NumericSpace, threshold: float | None = None
) -> Copy[Any] | None:
    """`None` for an unknown classifier. Raises `Unsupported` if a known one cannot be copied."""
    if isinstance(trees := pipeline.ensemble, Unsupported):
        raise trees
    smooth = None if trees else smooth_copy(pipeline.core)
    if smooth is None and trees is None:
        return None
    if len(space.shape) != 1:
        raise Unsupported("samples that are not rows")
    # The user's own call gives the clearest error about data that does not fit.
    caller = EstimatorCaller(pipeline, space)
    caller.predict(space.first_rows())
    names = list(space.x.columns) if is_frame(space.x) else list(range(space.shape[0]))
    preprocessor = AffinePreprocessor(pipeline.steps, pipeline.lineage(names), space)
    if trees is not None or is_solvable(smooth):
        pipeline.check_parameters()
    if trees is not None:
        forest = Forest(trees, preprocessor, len(caller.classes), threshold)
        return Copy(preprocessor, forest, trees.link)
    preprocessor.measure()
    link = smooth_link(pipeline.core)
    if threshold is None:
        return Copy(preprocessor, smooth, link)
    if link is None:
        raise Unsupported("a threshold on its kind of probabilities")
    cut, steepness = link.cut(threshold)
    shift = torch.tensor([0, cut], dtype=torch.float64)
    return Copy(
        preprocessor, smooth, link, shift, 8 * float(preprocessor.narrowest.eps) / steepness
    )
