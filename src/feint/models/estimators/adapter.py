"""The adapter for fitted estimators. Their own `predict` is the judge."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.core.findings import Finding
from feint.core.options import Options
from feint.errors import InputError
from feint.models.base import Answer, Loss, Model, Modes, differentiate
from feint.models.batching import Batches
from feint.models.estimators import agreement, smooth
from feint.models.estimators.caller import EstimatorCaller
from feint.models.estimators.copies import Copy, is_solvable, make_copy
from feint.models.estimators.forest import Forest
from feint.models.estimators.libraries import Unsupported
from feint.models.estimators.pipeline import UnpackedPipeline
from feint.models.outputs import OutputFormat
from feint.threats.numeric import NumericSpace
from feint.threats.space import Space

_BATCH_VALUES = 2**22
# The copy's arithmetic differs from the library's by more than one rounding.
_LEAST_ROUNDING = 1e-10

NO_COPY = Finding(
    "no_exact_copy",
    "Feint has no exact copy of this {name}, because of {reason}. So it has no gradients and "
    "proves nothing.",
)
REFUTED = Finding(
    "audit_failed",
    "The audit found an input on which this {name} and Feint's copy of it disagree. All "
    "certificates are withdrawn, and their samples got a black-box search.",
)
OFF_GRID = Finding(
    "off_grid",
    "The floats in x are not exactly their levels divided by 255, and a split can fall between the "
    "two, so nothing is proven. For proofs, train and test on (x * 255).round() / 255.",
)


class Estimator(Model):
    """Calls an estimator, and keeps a copy to differentiate or solve if it knows the kind.

    Attributes:
        structure: The copy, if a certifier can read it.
        proves: Whether what is proven of the `structure` is true of the model.
        has_islands: Whether its kind of model gives a class many small, separate regions.
    """

    structure: Copy[Any] | None = None
    proves = has_islands = False
    _smooth: Copy[smooth.Smooth] | None = None

    def __init__(self, pipeline: UnpackedPipeline, space: Space, options: Options) -> None:
        assert isinstance(space, NumericSpace)
        self._pipeline, self._threshold = pipeline, options.threshold
        self._caller = EstimatorCaller(pipeline, space, options.threshold, options.outputs)
        self.classes, self._scoring = self._caller.classes, self._caller.scoring
        self._count = len(self._caller.classes)
        self.libraries = ("sklearn", *{"xgboost", "lightgbm"} & {pipeline.library})
        self.device, self.dtype = torch.device("cpu"), torch.float64
        floats = (float(np.finfo(kind).eps) for kind in space.float_types)
        self.rounding = max(_LEAST_ROUNDING, *floats)
        widest = max(math.prod(space.shape), self._count // 2)
        size = max(1, min(4096, _BATCH_VALUES // widest))
        self._in_batches = Batches(options.batch_size or size)
        probabilities = self._scoring == "predict_proba"
        self.output_format = OutputFormat(probabilities, self._count, self._threshold)
        self.offers = frozenset(["labels", "scores"] if self._scoring else ["labels"])

        self._is_checked = False
        try:
            if options.outputs != "labels":
                self._keep_copy(make_copy(pipeline, space, self._threshold))
        except Unsupported as reason:
            self._give_up_copy(str(reason))
        known = self._smooth is not None or self.proves
        # Without steps, whole numbers reach the classifier exactly, and a tie is a real one.
        exact = not pipeline.steps and space.levels == 1
        exact &= all(one.whole for one in space.precision)
        self.may_be_random = not known
        self.steady = known and (exact or self._smooth is None)
        self.calls = 1 + (not known and self._scoring is not None and self._threshold is None)

    def _keep_copy(self, copy: Copy[Any] | None) -> None:
        """A structure that proves nothing can still find examples."""
        if copy is None:
            return
        classifier = copy.classifier
        self.has_islands = isinstance(classifier, smooth.KernelSVM | smooth.Neighbours)
        if is_solvable(classifier):
            self.structure = copy
            self.offers |= {"structure"}
            if self._pipeline.refuted:
                self.notes = (REFUTED.format(name=type(self._pipeline.core).__name__),)
                return
            if isinstance(classifier, Forest) and copy.preprocessor.off_grid:
                self.notes = (OFF_GRID,)
                return
            self.proves = True
        if not isinstance(classifier, Forest):
            self._smooth = copy
            self.offers |= {"gradients"}
            # A linear copy has the audit, whatever the norm.
            self._is_checked = isinstance(classifier, smooth.Linear)

    def _give_up_copy(self, reason: str) -> None:
        self._smooth = self.structure = None
        self.offers -= {"gradients", "structure"}
        self.steady = self.proves = False
        self.notes = (NO_COPY.format(name=type(self._pipeline.core).__name__, reason=reason),)

    def answer(self, points: Tensor) -> Answer:
        self.forwards += self.calls * len(points)
        scores, prediction = self._in_batches(points, lambda batch, _: self._ask(batch))
        if self._smooth is not None and not self._is_checked:
            self._check_copy(self._copied_logits(self._smooth, points), prediction)
        if self._smooth is None:
            return Answer(scores, smooth.agree(self._as_logits(scores), prediction), prediction)
        linear = self._smooth.classifier
        is_plain = isinstance(linear, smooth.Linear) and linear.voting is None
        if is_plain and self._scoring == "decision_function" and self._count > 2:
            return Answer(scores, scores, prediction)  # The copy's logits would be the same.
        return Answer(scores, self._copied_logits(self._smooth, points), prediction)

    def logits(self, points: Tensor, *, half: bool = False) -> Tensor:
        if self._smooth is None:
            return self.answer(points).logits
        self.forwards += len(points)
        return self._copied_logits(self._smooth, points)

    def gradient(
        self, points: Tensor, loss: Loss, modes: Modes = (), *, half: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        if (copy := self._smooth) is None:
            raise InputError(
                "This attack needs gradients, which this kind of model does not "
                f"give. {' '.join(self.notes)} Leave the method out, and Feint picks one."
            )
        self.gradients += len(points)

        def logits_of(features: Tensor) -> Tensor:
            with ExitStack() as stack:
                for mode in modes:
                    stack.enter_context(mode())
                return copy.classifier(features) - copy.shift

        def run(batch: Tensor, place: slice) -> tuple[Tensor, Tensor, Tensor]:
            logits, losses, by_feature = differentiate(logits_of, copy.features(batch), loss, place)
            return logits, losses, torch.from_numpy(copy.preprocessor.gradients(by_feature.numpy()))

        logits, losses, gradients = self._in_small_batches(points, run)
        return logits, losses, gradients.nan_to_num(0, 1e18, -1e18)

    def compare(self, copy: Copy[Any], points: Tensor) -> tuple[Tensor, Tensor]:
        """The model's own predictions, and where a solvable copy fails to reproduce its answers."""
        by_margins = self._threshold is None and hasattr(self._pipeline.whole, "decision_function")
        by_margins &= not isinstance(copy.classifier, Forest)
        link = None if by_margins else copy.link

        def run(batch: Tensor, _: slice) -> tuple[Tensor, Tensor]:
            scores = None
            if by_margins or link is not None:
                method = "decision_function" if by_margins else "predict_proba"
                scores = self._caller.scores(batch, method)
            prediction = self._caller.decide(batch, scores)
            deciding, raw = agreement.copied(copy, batch)
            wrong = deciding.rule_out(prediction.numpy())
            if scores is not None and raw is not None:
                expected = raw if link is None else raw.through(link, scores.dtype)
                wrong |= expected.differ_from(scores)
            return prediction, torch.from_numpy(wrong)

        self.forwards += len(points)
        prediction, wrong = self._in_batches(points, run)
        return prediction, wrong

    def _in_small_batches(self, points: Tensor, work: Callable[..., Any]) -> list[Tensor]:
        # A copy holds a value for each pair of a sample and a training point.
        return Batches(min(self.batch_size, 256))(points, work)

    def _copied_logits(self, copy: Copy[smooth.Smooth], points: Tensor) -> Tensor:
        (logits,) = self._in_small_batches(
            points, lambda batch, _: [copy.classifier(copy.features(batch)) - copy.shift]
        )
        return logits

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
        core = self._pipeline.core
        duels = getattr(core, "decision_function_shape", "") == "ovo" and self._count > 2
        if duels and self._scoring == "decision_function":
            return smooth.OneVsOne(core)(scores)
        if scores.shape[1] == 1:
            return torch.cat([torch.zeros_like(scores), scores], 1)
        return self.output_format.logits(scores)

    def _check_copy(self, logits: Tensor, prediction: Tensor) -> None:
        """Drops a copy that would mislead a search from the start."""
        self._is_checked = True
        noise = 1e3 * self.rounding * float(logits.abs().max()) + 2e-3
        behind = logits.amax(1) - logits.gather(1, prediction[:, None])[:, 0]
        if not (behind <= noise).all():
            self._give_up_copy("predictions that the copy does not reproduce")
