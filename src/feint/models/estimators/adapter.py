"""The adapter for fitted estimators. Their own `predict` is the judge."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.core.options import Options
from feint.errors import InputError
from feint.models.base import Answer, Loss, Model, Modes, differentiate
from feint.models.batching import Batches
from feint.models.estimators import agreement, smooth
from feint.models.estimators.caller import Caller
from feint.models.estimators.forest import Forest
from feint.models.estimators.links import Link, smooth_link
from feint.models.estimators.names import Unsupported
from feint.models.estimators.pipeline import UnpackedPipeline
from feint.models.estimators.preprocessor import AffinePreprocessor
from feint.models.outputs import OutputFormat
from feint.threats.space import Space
from feint.threats.tabular.frames import is_frame

_BATCH_VALUES = 2**22
# The copy's arithmetic differs from the library's by more than one rounding.
_LEAST_ROUNDING = 1e-10

UNMODELLED = (
    "Feint has no exact copy of this {name}, because of {reason}. So it has no gradients and "
    "proves nothing."
)
REFUTED = (
    "The audit found an input on which this {name} and Feint's copy of it disagree. All "
    "certificates are withdrawn, and their samples got a black-box search."
)
OFF_GRID = (
    "The floats in x are not exactly their levels divided by 255, and a split can fall between the "
    "two, so nothing is proven. For proofs, train and test on (x * 255).round() / 255."
)


class Estimator(Model):
    """Calls an estimator, and keeps a copy to differentiate or solve if it knows the kind.

    Attributes:
        front: The preprocessing, if there is a copy.
        structure: A `Forest`, or a copy that is `Linear` or one-nearest-`Neighbours`.
        link: How the copy's scores become probabilities, if that is modelled.
        shift: What `threshold` takes from each class's logit.
        shift_noise: How far the rounding of a probability can move that.
    """

    front: AffinePreprocessor
    link: Link | None = None
    shift_noise = 0.0

    def __init__(self, parts: UnpackedPipeline, space: Space, options: Options) -> None:
        assert parts.classes is not None
        self._parts, self._space, self._threshold = parts, space, options.threshold
        self.classes = parts.classes
        boosting = {"xgboost", "lightgbm"} & {parts.library}
        self.libraries = ("sklearn", *boosting)
        self._count = len(parts.classes)
        if is_frame(space.x):
            parts.check_columns(list(space.x.columns))
        self.device, self.dtype = torch.device("cpu"), torch.float64
        floats = (float(np.finfo(kind).eps) for kind in space.float_types)
        self.rounding = max(_LEAST_ROUNDING, *floats)
        widest = max(math.prod(space.shape), self._count // 2)
        size = max(1, min(4096, _BATCH_VALUES // widest))
        self._in_batches = Batches(options.batch_size or size)

        self._caller = Caller(parts.whole, parts.classes, space, options)
        self._scoring = self._caller.scoring
        self.output_format = OutputFormat(
            self._scoring == "predict_proba", self._count, self._threshold
        )
        self.shift = torch.zeros(self._count, dtype=self.dtype)
        self._copy: smooth.Copy | None = None
        self._checked = False
        self.offers = frozenset(["labels", "scores"] if self._scoring else ["labels"])
        try:
            if options.outputs != "labels":
                self._take_apart()
        except Unsupported as reason:
            self._give_up_copy(str(reason))
        if self.structure is not None:
            self._decide_on_proofs()
        known = self._copy is not None or self.proves
        # Without steps, whole numbers reach the classifier exactly, and a tie is a real one.
        exact = not parts.steps and space.levels == 1 and all(one.whole for one in space.precision)
        self.may_be_random = not known
        self.steady = known and (exact or isinstance(self.structure, Forest))
        self.calls = 1 + (not known and self._scoring is not None and self._threshold is None)

    def _take_apart(self) -> None:
        parts, space = self._parts, self._space
        if isinstance(trees := parts.ensemble, Unsupported):
            raise trees
        copy = None if trees else smooth.smooth_copy(parts.core)
        if copy is None and trees is None:
            return
        if len(space.shape) != 1:
            raise Unsupported("samples that are not rows")
        # The user's own call gives the clearest error about data that does not fit.
        self._caller.predict(space.first_rows())
        names = list(space.x.columns) if is_frame(space.x) else list(range(space.shape[0]))
        self.front = AffinePreprocessor(parts.steps, parts.flow(names), space)
        nearest = isinstance(copy, smooth.Neighbours) and copy.count == 1
        if trees is not None or nearest or isinstance(copy, smooth.Linear):
            parts.check_parameters()
        if trees is not None:
            self.structure = Forest(trees, self.front, self._count, self._threshold)
            self.link = trees.link
        else:
            self.front.measure()
            self._follow_link(smooth_link(parts.core))
            if nearest or isinstance(copy, smooth.Linear):
                self.structure = copy
        self._copy, self.has_islands = (
            copy,
            isinstance(copy, smooth.KernelMachine | smooth.Neighbours),
        )
        self.offers |= {"gradients"} if copy else set()
        self.offers |= {"structure"} if self.structure is not None else set()

    def _follow_link(self, link: Link | None) -> None:
        self.link = link
        if self._threshold is None:
            return
        if link is None:
            raise Unsupported("a threshold on its kind of probabilities")
        self.shift[1], steepness = link.cut(self._threshold)
        self.shift_noise = 8 * float(self.front.narrowest.eps) / steepness

    def _decide_on_proofs(self) -> None:
        """A structure that proves nothing can still find examples."""
        if self._parts.refuted:
            self._copy, self.offers = None, self.offers - {"gradients"}
            self.notes = (REFUTED.format(name=type(self._parts.core).__name__),)
        elif isinstance(self.structure, Forest) and self.front.off_grid:
            self.notes = (OFF_GRID,)
        else:
            self.proves = True

    def _give_up_copy(self, reason: str) -> None:
        self._copy = self.structure = None
        self.offers -= {"gradients", "structure"}
        self.steady = self.proves = False
        self.notes = (UNMODELLED.format(name=type(self._parts.core).__name__, reason=reason),)

    def answer(self, points: Tensor) -> Answer:
        self.forwards += self.calls * len(points)
        scores, prediction = self._in_batches(points, lambda batch, _: self._ask(batch))
        # A linear copy has the audit, whatever the norm.
        if not (self._checked or self._copy is None or isinstance(self._copy, smooth.Linear)):
            self._check_copy(points, prediction)
        if self._scores_are_logits:
            return Answer(scores, scores, prediction)
        if self._copy is not None:
            return Answer(scores, self._copied_logits(points), prediction)
        return Answer(scores, smooth.agree(self._as_logits(scores), prediction), prediction)

    @property
    def _scores_are_logits(self) -> bool:
        """Whether the model's own scores are those of its copy, with a column for each class."""
        is_plain = isinstance(self._copy, smooth.Linear) and self._copy.duels is None
        return is_plain and self._scoring == "decision_function" and self._count > 2

    def logits(self, points: Tensor, *, half: bool = False) -> Tensor:
        if self._copy is None:
            return self.answer(points).logits
        self.forwards += len(points)
        return self._copied_logits(points)

    def gradient(
        self, points: Tensor, loss: Loss, modes: Modes = (), *, half: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        if (copy := self._copy) is None:
            raise InputError(
                "This attack needs gradients, which this kind of model does not "
                f"give. {' '.join(self.notes)} Leave the method out, and Feint picks one."
            )
        self.gradients += len(points)

        def logits_of(features: Tensor) -> Tensor:
            with ExitStack() as stack:
                for mode in modes:
                    stack.enter_context(mode())
                return copy(features) - self.shift

        def run(batch: Tensor, place: slice) -> tuple[Tensor, Tensor, Tensor]:
            logits, losses, slopes = differentiate(logits_of, self.features(batch), loss, place)
            return logits, losses, torch.from_numpy(self.front.slopes(slopes.numpy()))

        logits, losses, slopes = self._in_small_batches(points, run)
        return logits, losses, slopes.nan_to_num(0, 1e18, -1e18)

    def compare(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The model's own predictions, and where its structure fails to reproduce its answers."""
        by_margins = self._threshold is None and hasattr(self._parts.whole, "decision_function")
        by_margins &= not isinstance(self.structure, Forest)
        link = None if by_margins else self.link
        shift = agreement.Scores(self.shift.numpy(), np.asarray(self.shift_noise))

        def run(batch: Tensor, _: slice) -> tuple[Tensor, Tensor]:
            scores = None
            if by_margins or link is not None:
                method = "decision_function" if by_margins else "predict_proba"
                scores = self._caller.scores(batch, method)
            prediction = self._caller.decide(batch, scores)
            deciding, raw = agreement.copied(self.structure, self.front, batch, shift)
            wrong = deciding.rule_out(prediction.numpy())
            if scores is not None and raw is not None:
                expected = raw if link is None else raw.through(link, scores.dtype)
                wrong |= expected.differ_from(scores)
            return prediction, torch.from_numpy(wrong)

        self.forwards += len(points)
        prediction, wrong = self._in_batches(points, run)
        return prediction, wrong

    def features(self, points: Tensor) -> Tensor:
        """What the preprocessing makes of points, by the copy."""
        return torch.from_numpy(self.front.features(points.cpu().double().numpy()))

    def _in_small_batches(self, points: Tensor, work: Callable[..., Any]) -> list[Tensor]:
        # A copy holds a value for each pair of a sample and a training point.
        return Batches(min(self.batch_size, 256))(points, work)

    def _copied_logits(self, points: Tensor) -> Tensor:
        copy = self._copy
        assert copy is not None
        (logits,) = self._in_small_batches(points, lambda batch, _: [copy(self.features(batch))])
        return logits if self._threshold is None else logits - self.shift

    def _ask(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        if self._scoring is None:
            prediction = self._caller.predict(batch)
            return torch.eye(self._count, dtype=self.dtype)[prediction], prediction
        scores = self._caller.scores(batch, self._scoring)
        if scores.dtype == np.float32:
            self.rounding = max(self.rounding, 2**-23)
        prediction = self._caller.decide(batch, scores)
        # A model that Feint does not know may write to the same array again.
        scores = np.array(scores, float, copy=None if self.proves else True).reshape(len(batch), -1)
        return torch.from_numpy(scores), prediction

    def _as_logits(self, scores: Tensor) -> Tensor:
        core = self._parts.core
        duels = getattr(core, "decision_function_shape", "") == "ovo" and self._count > 2
        if duels and self._scoring == "decision_function":
            return smooth.Duels(core)(scores)
        if scores.shape[1] == 1:
            return torch.cat([torch.zeros_like(scores), scores], 1)
        return self.output_format.logits(scores)

    def _check_copy(self, points: Tensor, prediction: Tensor) -> None:
        """Drops a copy that would mislead a search from the start."""
        self._checked = True
        logits = self._copied_logits(points)
        noise = 1e3 * self.rounding * float(logits.abs().max()) + 2e-3
        behind = logits.amax(1) - logits.gather(1, prediction[:, None])[:, 0]
        if not (behind <= noise).all():
            self._give_up_copy("predictions that the copy does not reproduce")
