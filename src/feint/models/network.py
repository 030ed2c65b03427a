"""The adapter for PyTorch modules and plain functions."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from feint.core.call import Call
from feint.core.findings import Finding
from feint.core.options import Options
from feint.errors import InputError
from feint.models import fast
from feint.models.backward.bpda import BPDA
from feint.models.backward.smoothing import for_scripts
from feint.models.base import Answer, Loss, Model, Modes, differentiate, input_gradient
from feint.models.batching import Batches, is_out_of_memory
from feint.models.caller import Caller, InputFormat, modules_in
from feint.models.copies import Copies, Copy, error_share, has_batch_norms
from feint.models.exported import fixed_batch, other_than, within_limits
from feint.models.external import ExternalModule
from feint.models.first_call import FirstCall, first_call
from feint.models.labels import Expected, LabelFormat, are_labels
from feint.models.outputs import OutputFormat, infer_format
from feint.models.reentrant import gradient_through_blocks, has_reentrant_blocks
from feint.models.watch import Watch

_FIRST_BATCH = 4
# Under this cap on queries, no passes can be spared to check that samples do not mix.
_FEW_QUERIES = 20
# Half precision pays from this many values in a sample's widest activation.
_WIDE = 2**14

ONE_AT_A_TIME = Finding(
    "one_sample_at_a_time",
    "The model fails on a batch, so Feint called it on one sample at a time, which is slow.",
)
TAKES_INTEGERS = Finding(
    "integer_inputs",
    "The model takes only integers, so it has no gradient. Feint treats them as quantities: to "
    "let an attacker swap any token for any other, use feint.L0.",
)
_WITHOUT_GRADIENTS = "Use attacks.Square(), or leave the method out."


class Network(Model):
    """Calls a module or a function. It is made by asking that about some points.

    Attributes:
        caller: How the user's own model is called.
        copies: The faster copies that searches use, and why others were refused.
        fails_on_batches: Whether it takes only one sample at a time, without having said so.
        ending: The step that made its first outputs, if that could be seen.
        last_layer: Its last linear or squashing step that could be seen, whatever came after it.
    """

    may_be_cut = True

    def __init__(
        self,
        model: Any,
        inputs: InputFormat,
        points: Tensor,
        call: Call,
        options: Options,
        labels: Expected,
    ) -> None:
        self.options, self._call, self.copies = options, call, Copies()
        self._reentrant: bool | None = None  # It shows only in a gradient's graph.
        few_queries = options.queries is not None and options.queries < _FEW_QUERIES
        wanted_batch = 1 if few_queries else options.batch_size
        count, may_repeat = len(points), options.queries is None
        if count == 1 and wanted_batch != 1 and may_repeat:
            points = points.expand(2, -1)  # Searches will need to know if it takes a batch.
        opening = points[: min(wanted_batch or _FIRST_BATCH, _FIRST_BATCH)]

        likeliest = Caller.of(model, inputs, call, options.device)
        call.use(likeliest.device)
        self._modules = {id(module): module for module in modules_in(model)}
        with call.eval_mode.borrowing_whatever_runs(self._modules):
            first = first_call(likeliest, opening, self._modules.values(), may_repeat)
            self._adopt(first)
            ran_out_of_memory = first.count < len(opening[: self.caller.batch])
            self._size_batches(first.count if ran_out_of_memory else wanted_batch)
            answer = self._learn_to_read(first, points, labels)
        self.first_answer = Answer(*(part[:count] for part in answer))
        self.forwards = len(points)
        if isinstance(model, nn.Module) and any(w.is_inference() for w in self._weights()):
            # Autograd refuses weights that were made under inference_mode.
            self.copies.add_plain(self.caller)

    def _adopt(self, first: FirstCall) -> None:
        """Takes what the first call showed, and what parts from files say of themselves."""
        self.caller = caller = first.caller
        self.device = caller.device
        self._call.use(self.device)
        scripts = [part for part in self.modules if isinstance(part, torch.jit.ScriptModule)]
        self.is_scripted = bool(scripts)
        for script in scripts:
            _forget_plan(script)
        self.dtype = torch.promote_types(caller.floats, torch.float32)
        if caller.inputs.is_table and self.device.type != "mps":
            self.dtype = torch.float64  # Columns can differ in size by more than float32 spans.
        self.rounding = torch.finfo(caller.floats).eps
        self.offers = frozenset(["labels", "scores", "gradients"])
        self.ending, self.last_layer = first.watch.ending(first.output)[0], first.watch.last_layer
        seen = first.watch.widest // (caller.batch or first.count)
        self._widest = seen or 32 * math.prod(caller.inputs.shape)
        self.fails_on_batches = caller.batch == 1 and fixed_batch(self.modules) is None
        if self.fails_on_batches:
            self._note(ONE_AT_A_TIME)
        if isinstance(caller.model, nn.Module) and not caller.dtype.is_floating_point:
            self.offers -= {"gradients"}
            self._note(TAKES_INTEGERS)
        for part in self.modules:
            if isinstance(part, ExternalModule):
                self._note(*part.notes)
                self.libraries += part.libraries
                self._widest = part.widest or self._widest
                self.rounding = max(self.rounding, part.rounding)
                if not part.has_gradients:
                    self.offers -= {"gradients"}

    def _size_batches(self, size: int | None) -> None:
        fast.keep_freed_memory(self.device)
        weights = sum(weight.numel() for weight in self._weights())
        size = size or fast.fastest_batch(self.device, self._widest, weights)
        self._in_free_batches = Batches(size)  # For a copy that is rid of a fixed batch size
        size = within_limits(self.modules, min(size, self.caller.batch or size))
        self._in_batches = self._in_query_batches = Batches(size)

    def _weights(self) -> Iterator[Tensor]:
        for module in self.modules:
            yield from module.parameters(recurse=False)

    def _learn_to_read(self, first: FirstCall, points: Tensor, labels: Expected) -> Answer:
        """Settles `output_format` from the outputs for all the points."""
        outputs, threshold = self.options.outputs, self.options.threshold
        unstated = outputs is None and self.ending is None
        if outputs == "labels" or (unstated and are_labels(first.output, first.count, labels[0])):
            if threshold is not None:
                raise InputError("threshold is a probability, and the model gives only labels.")
            self.offers, self.steady = frozenset(["labels"]), True
            self.output_format = LabelFormat(*labels)
        else:
            self.output_format = OutputFormat(probabilities=False, columns=0)
        squashes = self.ending not in (None, "linear")

        def both(output: Any, count: int, watch: Watch | None) -> list[Tensor]:
            scores, source = self._read(output, count, watch)
            return [scores, scores if source is None else source] if squashes else [scores]

        def run(batch: Tensor, _: slice) -> list[Tensor]:
            watch = Watch() if squashes else None
            return both(self._output(self.caller, batch, [], watch), len(batch), watch)

        found = self._with_the_rest(both(first.output, first.count, first.watch), points, run)
        if "scores" in self.offers:
            self.output_format = infer_format(found[0], self.ending, outputs, threshold)
            if squashes:
                self.output_format = self.output_format.looking_behind(*found)
        return self._answer(*found)

    def _with_the_rest(
        self, found: list[Tensor], points: Tensor, run: Callable[[Tensor, slice], list[Tensor]]
    ) -> list[Tensor]:
        if len(found[0]) == len(points):
            return found
        rest = self._in_batches(points[len(found[0]) :], run)
        return [torch.cat(pair) for pair in zip(found, rest, strict=True)]

    @property
    def modules(self) -> list[nn.Module]:
        """All that the model holds or has called."""
        return list(self._modules.values())

    @property
    def batch_size(self) -> int:
        """That of searches."""
        freed = self._is_freed(self.copies.full)
        return (self._in_free_batches if freed else self._in_batches).size

    @property
    def has_half_copy(self) -> bool:
        return self.copies.half is not None

    @property
    def settings(self) -> dict[str, Any]:
        copy = self.copies.full and self.copies.full.name
        return super().settings | {"copy": copy, "refused_copies": dict(self.copies.refused)}

    def answer_alone(self, drift: float, note: Finding) -> None:
        """Gives each sample a call of its own, since a batch moves the logits by `drift`.

        Queries of scores only guide a search, and stay in batches. The drift, a share of the
        largest logit, counts as rounding, so that examples clear it and hold in a batch too.
        """
        self._in_batches = Batches(1)
        if "scores" in self.offers:
            self.rounding = max(self.rounding, drift)
        else:
            self._in_query_batches = self._in_batches
        self._note(note)

    def answer(self, points: Tensor) -> Answer:
        self.forwards += len(points)
        return self._answer(*self._in_batches(points, self._own_scores))

    def _own_scores(self, batch: Tensor, _: slice) -> list[Tensor]:
        return self._scores(self.caller, batch)

    def _answer(self, scores: Tensor, source: Tensor | None = None) -> Answer:
        prediction = self.output_format.predict(scores)
        if isinstance(self.output_format, LabelFormat):
            self.classes = self.output_format.labels
        return Answer(scores, self._logits(scores, source), prediction)

    def logits(self, points: Tensor, *, half: bool = False) -> Tensor:
        self.forwards += len(points)

        def run(caller: Caller, batch: Tensor, _: slice) -> list[Tensor]:
            return [self._logits(*self._scores(caller, batch))]

        return self._on_fastest(self.caller, half, self._in_query_batches, points, run)[0]

    def gradient(
        self, points: Tensor, loss: Loss, modes: Modes = (), *, half: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        if "scores" in self.offers and "gradients" not in self.offers:
            notes = " ".join(self.notes)
            raise InputError(f"This attack needs gradients. {notes} {_WITHOUT_GRADIENTS}")
        self.gradients += len(points)
        own, run = self.caller.differentiable(), partial(self._differentiate, loss, modes)
        try:
            logits, losses, gradients = self._on_fastest(own, half, self._in_batches, points, run)
        except InputError as error:
            # The default search goes on without gradients, and its report should say why.
            self._note(Finding("gradient_refused", str(error)))
            raise
        except Exception as error:
            fed_otherwise = self.caller.as_data or own.dtype != self.caller.dtype
            if not (fed_otherwise or "requires grad" in str(error)) or is_out_of_memory(error):
                raise
            raise InputError(
                f"This attack needs gradients, and the model fails on a tensor that requires them "
                f"({error}). {_WITHOUT_GRADIENTS}"
            ) from error
        return logits, losses, gradients.nan_to_num(0, 1e18, -1e18)

    def _differentiate(
        self, loss: Loss, modes: Modes, caller: Caller, batch: Tensor, place: slice
    ) -> tuple[Tensor, Tensor, Tensor]:
        made = [mode() for mode in modes]

        def backward(total: Tensor, leaf: Tensor) -> Tensor:
            if self._reentrant is None:
                self._reentrant = has_reentrant_blocks(total)
            if self._reentrant:
                return gradient_through_blocks(total, leaf, self._weights(), self._under(made))
            return input_gradient(total, leaf)

        def logits_of(leaf: Tensor) -> Tensor:
            return self._logits(*self._scores(caller, leaf, made))

        return differentiate(logits_of, batch, loss, place, backward)

    def tune(self, points: Tensor, expected: Tensor, *, half: bool | None) -> None:
        model = self.caller.model
        if not isinstance(model, nn.Module) or "gradients" not in self.offers:
            return
        half = self._widest >= _WIDE if half is None else half
        half_dtype = fast.half_dtype(self.device) if half and self.rounding < 1e-6 else None
        if exported_with := fixed_batch(self.modules):
            # A copy for any batch size is checked on another one.
            rows = torch.arange(other_than(exported_with)) % len(points)
            points, expected = points[rows], expected[rows]

        def fold(copy: nn.Module) -> None:
            if has_batch_norms(copy):
                self.forwards += 1
                fast.fold_batch_norms(copy, self.caller.feed(points[:1]))

        def error_of(caller: Caller) -> float:
            self.forwards += len(points)
            # A model may take another path for a gradient. For TorchScript, see `_forget_plan`.
            with torch.set_grad_enabled(not self.is_scripted):
                (logits,) = Batches(caller.batch or self._in_free_batches.size)(
                    points.to(self.dtype, copy=True).requires_grad_(),
                    lambda batch, _: [self._logits(*self._scores(caller, batch))],
                )
            return error_share(logits.detach(), expected, self.rounding)

        if half_dtype or exported_with or fast.worth_copying(model):
            self.copies.tune(self.caller, error_of, fold, half_dtype)

    def _on_fastest(
        self,
        own: Caller,
        half: bool,
        in_batches: Batches,
        points: Tensor,
        work: Callable[[Caller, Tensor, slice], Sequence[Tensor]],
    ) -> list[Tensor]:
        """A copy that fails is dropped, unless the model itself fails at this work too."""
        failed: list[tuple[Copy, Exception]] = []
        with self._call.searching() if self.device.type == "cuda" else nullcontext():
            for copy in self.copies.fastest_first(half):
                batches = self._in_free_batches if self._is_freed(copy) else in_batches
                try:
                    found = batches(points, partial(work, copy.caller))
                    break
                except RuntimeError as error:
                    if is_out_of_memory(error):
                        raise
                    failed.append((copy, error))
            else:
                found = in_batches(points, partial(work, own))
        for failure in failed:
            self.copies.drop(*failure)
        return found

    def _is_freed(self, copy: Copy | None) -> bool:
        return copy is not None and copy.caller.batch != self.caller.batch

    def _logits(self, scores: Tensor, source: Tensor | None = None) -> Tensor:
        source = source if self.output_format.unsquashed else None
        return self.output_format.logits(scores, source).to(self.dtype)

    def _scores(
        self, caller: Caller, points: Tensor, modes: Sequence[TorchFunctionMode] = ()
    ) -> list[Tensor]:
        """The scores, and the logits behind them if those are picked up."""
        watch = Watch() if self.output_format.unsquashed else None
        output = self._output(caller, points, modes, watch)
        scores, source = self._read(output, len(points), watch)
        for mode in modes:
            if isinstance(mode, BPDA):
                scores = mode.rejoin(scores)
        if watch is None:
            return [scores]
        # Inside a reentrant block, a step's input has no gradient although its output gets one.
        if source is None or (scores.requires_grad and not source.requires_grad):
            source = self.output_format.behind(scores)
        return [scores, source]

    def _output(
        self,
        caller: Caller,
        points: Tensor,
        modes: Sequence[TorchFunctionMode],
        watch: Watch | None,
    ) -> Any:
        batch = caller.feed(points)
        with self._under(modes), watch or nullcontext():
            return caller.scores_in(caller.run(batch, len(points)), len(points))

    @contextmanager
    def _under(self, modes: Sequence[TorchFunctionMode]) -> Iterator[None]:
        with ExitStack() as stack:
            for mode in modes:
                stack.enter_context(for_scripts(mode) if self.is_scripted else mode)
            yield

    def _read(self, output: Any, count: int, watch: Watch | None) -> tuple[Tensor, Tensor | None]:
        """The scores, and what went into the model's last step if that squashes."""
        scores = self.output_format.scores(output, count)
        scores = (scores.float() if self.device.type == "mps" else scores).to(self.device)
        source = watch.ending(output)[1] if watch and "scores" in self.offers else None
        return scores, None if source is None else source.reshape(scores.shape).to(scores)

    def _note(self, *notes: Finding) -> None:
        self.notes = tuple(dict.fromkeys((*self.notes, *notes)))


def _forget_plan(script: torch.jit.ScriptModule) -> None:
    """Makes TorchScript plan anew, from its next call.

    A plan from a call with gradients fuses the backward pass, which then cannot be smoothed.
    """
    try:
        script.forward._debug_flush_compilation_cache()  # type: ignore[attr-defined]
    except (AttributeError, RuntimeError):  # It has no `forward`, or runs on the legacy executor.
        logging.getLogger("feint").debug("TorchScript kept its plan.", exc_info=True)
