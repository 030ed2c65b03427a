"""The adapter for PyTorch modules and plain functions."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from feint.core.arrays import is_sparse
from feint.core.eval_mode import EvalMode, seeded
from feint.core.options import Options
from feint.errors import InputError
from feint.models import fast
from feint.models.backward.bpda import BPDA
from feint.models.backward.smoothing import for_scripts
from feint.models.base import Answer, Loss, Model, Modes, differentiate
from feint.models.batching import Batches, is_out_of_memory
from feint.models.external import ExternalModule
from feint.models.labels import LabelFormat, are_labels
from feint.models.outputs import as_scores, infer_format, unwrap
from feint.models.watch import Watch
from feint.threats.space import Space
from feint.threats.tabular.frames import is_frame

_FIRST_BATCH = 4
_MISFIT = re.compile("shape|size|dimension|channels|dtype", re.IGNORECASE)
# Under this cap on queries, no passes can be spared to check that samples do not mix.
_FEW_QUERIES = 20
_NEEDS_A_BATCH = (
    "The model normalises by the statistics of its batch, so its samples affect each other, and "
    "even batch_size=1 cannot judge one alone. Give its batch norms running statistics "
    "(track_running_stats=True), and save or export it in eval mode."
)


@dataclass(frozen=True)
class _Route:
    """One way to call the model: itself or a copy, and what it is fed."""

    call: Callable[[Any], Any]
    dtype: torch.dtype
    numpy: bool = False


class Network(Model):
    """Calls a module or a function, and learns from its first outputs how to read them.

    Attributes:
        ending: The step that made its first outputs, if that could be seen.
        last_layer: Its last linear or squashing step that could be seen, whatever came after it.
    """

    ending: str | None = None
    last_layer: str | None = None

    def __init__(self, model: Any, space: Space, loan: EvalMode, options: Options) -> None:
        self.model, self.shape, self._loan, self._space = model, space.shape, loan, space
        self._options, device, batch_size = options, options.device, options.batch_size
        if options.queries is not None and options.queries < _FEW_QUERIES:
            batch_size = 1
        self.offers = frozenset(["labels", "scores", "gradients"])
        self._labels: LabelFormat | None = None
        self._expected: tuple[Sequence[Any], bool] = ((), False)
        self._wanted_batch = batch_size
        self._in_batches = Batches(min(batch_size or _FIRST_BATCH, _FIRST_BATCH))
        self._in_query_batches = self._in_batches

        as_floats = space.dtype if space.dtype.is_floating_point else torch.float32
        self.device = space.x.device if isinstance(space.x, Tensor) else torch.device("cpu")
        if isinstance(model, nn.Module):
            _check_numbers(space)
            loan.borrow(model)
            state = chain(model.parameters(), model.buffers())
            weights = next((tensor for tensor in state if tensor.is_floating_point()), None)
            self._own = _Route(model, as_floats if weights is None else weights.dtype)
            self.device = self.device if weights is None else weights.device
            if device is not None and device != self.device:
                loan.move(model, self.device, device)
        else:
            dtype = as_floats if space.levels > 1 else space.dtype
            self._own = _Route(model, dtype, numpy=not isinstance(space.x, Tensor))
            if isinstance(owner := getattr(model, "__self__", None), nn.Module):
                loan.borrow(owner)
        self.device = device or self.device
        if self.device.type == "cuda":
            loan.set(torch.backends.cudnn, "deterministic", True)
        self._floats = self._own.dtype if self._own.dtype.is_floating_point else as_floats
        self.dtype = torch.promote_types(self._floats, torch.float32)
        # A table's columns can differ in size by more than float32 spans.
        self.dtype = torch.float64 if space.table else self.dtype
        self.rounding = max(torch.finfo(self._floats).eps, torch.finfo(self.dtype).eps)

        self._copy: _Route | None = None
        self._half_copy: _Route | None = None
        self._widest = 32 * math.prod(self.shape)
        self._known = self.is_scripted = False

    @property
    def is_locked(self) -> bool:
        return any(weight.is_inference() for weight in self._loan.parameters())

    @property
    def has_half_copy(self) -> bool:
        return self._half_copy is not None

    @property
    def is_wide(self) -> bool:
        return self._widest >= 2**14

    @property
    def outputs_are_stated(self) -> bool:
        return self._options.outputs is not None or self._options.threshold is not None

    @property
    def modules(self) -> list[nn.Module]:
        """All that the model holds or has called."""
        return list(self._loan.modules.values())

    def answer_alone(self, drift: float, note: str) -> None:
        """Gives each sample a call of its own, since a batch moves the logits by `drift`.

        Queries of scores only guide a search, and stay in batches. The drift, a share of the
        largest logit, counts as rounding, so that examples clear it and hold in a batch too.
        """
        self._in_batches, self.answers_alone = Batches(1), True
        if "scores" in self.offers:
            self.rounding = max(self.rounding, drift)
        else:
            self._in_query_batches = self._in_batches
        self._note(note)

    def expect(self, labels: Sequence[Any], listed: bool) -> None:
        self._expected = (labels, listed)
        if self._labels is not None:
            self._labels.begin_block()

    def answer(self, points: Tensor) -> Answer:
        self.forwards += len(points)
        if not self._known:
            scores, logits = self._get_to_know(points)
        elif self._labels is None:
            scores, logits = self._in_batches(points, lambda batch, _: self._run(self._own, batch))
        else:
            (scores,) = self._in_batches(points, lambda batch, _: self._call(self._own, batch)[:1])
            logits = self.output_format.logits(scores).to(self.dtype)
        if self._labels is not None:
            self.classes = self._labels.labels
        return Answer(scores, logits, self.output_format.predict(scores))

    def logits(self, points: Tensor, *, half: bool = False) -> Tensor:
        self.forwards += len(points)

        def run(batch: Tensor, _: slice) -> tuple[Tensor]:
            return self._on_fastest(self._own, half, lambda route: self._run(route, batch)[1:])

        return self._in_query_batches(points, run)[0]

    def gradient(
        self, points: Tensor, loss: Loss, modes: Modes = (), *, half: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        if "scores" in self.offers and "gradients" not in self.offers:
            raise InputError(
                f"This attack needs gradients. {' '.join(self.notes)} Use attacks.Square(), or "
                "leave the method out."
            )
        self.gradients += len(points)

        def run(batch: Tensor, place: slice) -> tuple[Tensor, Tensor, Tensor]:
            def on(route: _Route) -> tuple[Tensor, Tensor, Tensor]:
                return differentiate(
                    lambda leaf: self._run(route, leaf, modes)[1], batch, loss, place
                )

            return self._on_fastest(_Route(self.model, self._floats), half, on)

        try:
            logits, losses, slopes = self._in_batches(points, run)
        except InputError as error:
            # The default search goes on without gradients, and its report should say why.
            self._note(str(error))
            raise
        except Exception as error:
            if not (self._own.numpy or "requires grad" in str(error)) or is_out_of_memory(error):
                raise
            raise InputError(
                f"This attack needs gradients, and the model fails on a tensor that requires them "
                f"({error}). Use attacks.Square(), or leave the method out."
            ) from error
        return logits, losses, slopes.nan_to_num(0, 1e18, -1e18)

    def tune(self, points: Tensor, expected: Tensor, *, half: bool) -> None:
        if not isinstance(self.model, nn.Module) or "gradients" not in self.offers:
            return
        half_dtype = fast.half_dtype(self.device) if half and self.rounding < 1e-6 else None
        if not (fast.worth_copying(self.model) or half_dtype or self.is_locked):
            return
        batch = self._feed(self._own, points)

        def fold(model: nn.Module) -> None:
            if any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in model.modules()):
                self.forwards += 1
                fast.fold_batch_norms(model, batch[:1].clone())

        layout, first = fast.use_channels_last, fast.speed_up_first_layers
        fastest = (fold, fast.activate_in_place, layout, first)
        for changes in (fastest, (fold, first), (layout, first), ()):
            self._copy = self._faithful_copy(self._own, changes, points, expected, 1e-3)
            if self._copy is not None:
                break
        if self._copy is not None and half_dtype is not None:
            half_route = _Route(self._copy.call, half_dtype)
            cast = [lambda model: model.to(half_dtype)]
            self._half_copy = self._faithful_copy(half_route, cast, points, expected, 0.1)

    def _faithful_copy(
        self,
        route: _Route,
        changes: Sequence[Callable[[nn.Module], Any]],
        points: Tensor,
        expected: Tensor,
        tolerance: float,
    ) -> _Route | None:
        # Whatever a model does to resist copying, the answer is the same: use the original.
        with suppress(Exception), seeded(0):
            assert isinstance(route.call, nn.Module)
            model = fast.frozen_copy(route.call)
            for change in changes:
                change(model)
            route = _Route(model, route.dtype)
            self.forwards += len(points)
            leaf = points.to(self.dtype).requires_grad_()
            with torch.enable_grad():
                (logits,) = Batches(self.batch_size)(leaf, lambda x, _: self._run(route, x)[1:])
            spread = expected.amax(1) - expected.amin(1)
            allowed = tolerance * spread.max() + 4 * self.rounding * expected.abs().max()
            if (logits.detach() - expected).abs().max() <= allowed:
                return route
        return None

    def _on_fastest(self, own: _Route, half: bool, work: Callable[[_Route], Any]) -> Any:
        for name in ("_half_copy", "_copy")[not half :]:
            if (route := getattr(self, name)) is not None:
                try:
                    return work(route)
                except RuntimeError as error:
                    if is_out_of_memory(error):
                        raise
                    setattr(self, name, None)
        return work(own)

    def _feed(self, route: _Route, points: Tensor) -> Any:
        if route.numpy and (is_frame(self._space.x) or is_sparse(self._space.x)):
            return self._space.present(points)
        if points.is_floating_point() and not route.dtype.is_floating_point:
            points = points.round()
        # A copy, since the model may write to its input.
        batch = points.to(self.device, route.dtype, copy=True).reshape(len(points), *self.shape)
        return batch.cpu().numpy() if route.numpy else batch

    def _call(
        self,
        route: _Route,
        points: Tensor,
        modes: Sequence[TorchFunctionMode] = (),
        watch: Watch | None = None,
    ) -> tuple[Tensor, str | None, Tensor | None]:
        """Scores, the model's last step, and what went into that step if it squashes."""
        batch = self._feed(route, points)
        with ExitStack() as stack:
            for mode in (*modes, watch) if watch else modes:
                stack.enter_context(for_scripts(mode) if self.is_scripted else mode)
            try:
                output = unwrap(route.call(batch))
            except (ValueError, RuntimeError, torch.jit.Error) as error:
                if len(points) == 1 and "more than 1 value per channel" in str(error):
                    raise InputError(_NEEDS_A_BATCH) from error
                raise
        ending, source = watch.ending(output) if watch else (None, None)
        if not self._known and self._labels is None and self._gives_labels(output, points, ending):
            self._labels = LabelFormat(*self._expected)
        if self._labels is not None:
            return self._labels.scores(output, len(points)).to(self.device), None, None
        scores = as_scores(output, len(points))
        for mode in modes:
            if isinstance(mode, BPDA):
                scores = mode.rejoin(scores)
        if source is not None:
            source = source.reshape(scores.shape).to(self.device, scores.dtype)
        return scores.to(self.device), ending, source

    def _gives_labels(self, output: Any, points: Tensor, ending: str | None) -> bool:
        if self._options.outputs is not None:
            return self._options.outputs == "labels"
        return ending is None and are_labels(output, len(points), self._expected[0])

    def _run(self, route: _Route, points: Tensor, modes: Modes = ()) -> tuple[Tensor, Tensor]:
        watch = Watch() if self.unsquashed else None
        scores, _, source = self._call(route, points, [mode() for mode in modes], watch)
        return scores, self.output_format.logits(scores, source).to(self.dtype)

    def _get_to_know(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The first scores, which also settle the batch size and how outputs are read."""
        endings = []

        def run(batch: Tensor, _: slice) -> tuple[Tensor, Tensor]:
            watch = Watch()
            with self._loan.borrowing_whatever_runs():
                scores, ending, source = self._call(self._own, batch, (), watch)
            endings.append((ending, watch.last_layer))
            self._widest = watch.widest // len(batch) or self._widest
            return scores, scores if source is None else source

        first_size = self.batch_size
        parts = [self._first_call(points[:_FIRST_BATCH], run)]
        self._hear_foreign_parts()
        fast.keep_freed_memory(self.device)
        if self.batch_size == first_size:  # Memory did not run out.
            weights = sum(weight.numel() for weight in self._loan.parameters())
            fastest = fast.fastest_batch(self.device, self._widest, weights)
            self._in_batches.size = self._wanted_batch or fastest
        self.is_scripted = any(isinstance(part, torch.jit.ScriptModule) for part in self.modules)
        if len(points) > _FIRST_BATCH:
            parts.append(self._in_batches(points[_FIRST_BATCH:], run))
        scores, sources = (torch.cat(part) for part in zip(*parts, strict=True))

        self._known = True
        self.ending, self.last_layer = endings[0]
        outputs, threshold = self._options.outputs, self._options.threshold
        if self._labels is not None:
            if threshold is not None:
                raise InputError("threshold is a probability, and the model gives only labels.")
            self.offers, self.steady = frozenset(["labels"]), True
        self.output_format = reading = self._labels or infer_format(
            scores, self.ending, outputs, threshold
        )
        if self.ending not in (None, "linear") and (reading.probabilities or not reading.threshold):
            plain = reading.logits(scores)
            chosen_logit = plain.gather(1, reading.logits(scores, sources).argmax(1, keepdim=True))
            self.unsquashed = not (chosen_logit[:, 0] < plain.amax(1)).any()
        return scores, reading.logits(scores, sources if self.unsquashed else None).to(self.dtype)

    def _hear_foreign_parts(self) -> None:
        for part in self.modules:
            if isinstance(part, ExternalModule):
                self._note(*part.notes)
                self.libraries += part.libraries
                self._widest = part.widest or self._widest
                self.rounding = max(self.rounding, part.rounding)
                self.offers -= set() if part.has_gradients else {"gradients"}

    def _note(self, *sentences: str) -> None:
        self.notes = tuple(dict.fromkeys((*self.notes, *sentences)))

    def _first_call(self, points: Tensor, run: Callable[[Tensor, slice], Any]) -> list[Tensor]:
        routes = [self._own]
        if self._own.numpy:  # A function written for tensors may come with an array.
            routes += [_Route(self.model, dtype) for dtype in {self._floats: 0, torch.float32: 0}]
        errors = []
        for self._own in routes:
            try:
                answer = self._in_batches(points, run)
            except InputError:
                raise
            except Exception as error:
                errors.append(error)
            else:
                self._floats = self._own.dtype if errors else self._floats
                return answer
        if not _MISFIT.search(str(errors[0])):
            raise errors[0]
        raise InputError(
            f"The model failed on samples shaped {self.shape}: {errors[0]} Give x the shape that "
            "the model takes. For images that is often (samples, channels, height, width)."
        ) from errors[0]


def _check_numbers(space: Space) -> None:
    if space.table and space.table.codes:
        name = space.table.columns[next(iter(space.table.codes))].name
        raise InputError(
            f"A PyTorch module takes numbers, and column {name!r} holds none. Encode it, with "
            "feint.Columns.of(x, one_hot=...) as the domain, or pass a function of the frame."
        )
