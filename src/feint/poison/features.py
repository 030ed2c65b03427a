"""A network's features, read from a private copy of it."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from difflib import get_close_matches
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from feint.core.arrays import Data, as_tensor
from feint.core.eval_mode import EvalMode
from feint.core.options import Options
from feint.errors import InputError
from feint.models import fast
from feint.models.batching import Batches, is_out_of_memory
from feint.models.connect import recognise
from feint.models.outputs import OutputFormat, as_scores, unwrap
from feint.models.watch import Watch

_HEADS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


class _Reached(BaseException):
    """Ends a forward pass at the layer that was wanted, past the model's own handlers."""


class Features:
    """Finds the last layer by watching one call, and reads what enters it or leaves another.

    Args:
        probe: A few samples.
        levels: What uint8 samples are divided by.

    Attributes:
        model: A frozen copy of the user's model, in inference mode.
        head: The last layer's name. It is `None` for a model that ends in its features.
        name: Where the colliding features are read, in words.
        outputs: How many values the model gives per sample.
    """

    def __init__(
        self, model: Any, probe: Data, layer: Any, options: Options, levels: int, loan: EvalMode
    ) -> None:
        self.model, self._levels, probe = _private_copy(model), levels, as_tensor(probe)
        state = chain(self.model.parameters(), self.model.buffers())
        like = next((tensor for tensor in state if tensor.is_floating_point()), probe * 1.0)
        self.home, self.device, self._dtype = like.device, options.device or like.device, like.dtype
        self.dtype = torch.promote_types(like.dtype, torch.float32)
        self._fast = self.model.to(self.device)
        self.forwards = self.gradients = 0
        loan.borrow(self.model)
        if self.device.type == "cuda":
            loan.set(torch.backends.cudnn, "deterministic", True)

        order, widest = self._watch(probe)
        weighted = [name for name in order if _has_weights(self.model.get_submodule(name))]
        last: Any = self.model.get_submodule(weighted[-1]) if weighted else None
        is_head = isinstance(last, _HEADS) and len(last.weight) == self.outputs
        self.head = weighted[-1] if is_head else None
        self.layer = None if layer is None else _layer_name(model, layer, order)
        self._calls = Counter(order)
        self.name = f"the input of {self.head!r}" if self.head else "the model's output"
        if self.layer is not None:
            self.name = f"the output of {self.layer!r}"
        elif self.head == "":
            raise InputError(
                "The model is one layer, so its features are its inputs and there is nothing to "
                "collide. Use poison.svm or poison.teach on a linear model."
            )
        weights = sum(weight.numel() for weight in self.model.parameters())
        self.batches = Batches(
            options.batch_size or fast.fastest_batch(self.device, widest, weights)
        )
        self._tune(probe)

    def feed(self, x: Data) -> Tensor:
        """Samples as the model takes them, in a copy that it may write to."""
        if not (isinstance(x, Tensor) and x.requires_grad):
            x = as_tensor(x)
        x = x.to(self.device) / self._levels if x.dtype == torch.uint8 else x
        return x.to(self.device, self._dtype, copy=True)

    def colliding(self, x: Data) -> Tensor:
        """The features that poison collides in, a row per sample."""
        return self._each(x, lambda batch: self._read(self._fast, batch, self.layer))

    def penultimate(self, x: Data, *, exact: bool = False) -> Tensor:
        model = self.model if exact else self._fast
        return self._each(x, lambda batch: self._read(model, batch, None))

    def head_is_plain(self, x: Data) -> bool:
        """Whether the last layer gives its own weights times one row of features, and a bias."""
        head: Any = self.model.get_submodule(self.head or "")
        taken, given = (self._read(self.model, x, layer) for layer in (None, self.head))
        if not isinstance(head.weight, nn.Parameter) or head.weight[0].numel() != taken.shape[1]:
            return False
        plain = taken @ head.weight.flatten(1).T.to(taken) + (0 if head.bias is None else head.bias)
        return bool((plain - given).norm() <= 0.02 * given.norm())

    def logits(self, model: nn.Module, batch: Data) -> Tensor:
        """A retrained model's logits, with a column per class."""
        scores = as_scores(unwrap(model(self.feed(batch))), len(batch))
        return OutputFormat(self._squashed and self.head is not None, scores.shape[1]).logits(
            scores
        )

    def all_logits(self, model: nn.Module, x: Data) -> Tensor:
        return self._each(x, lambda batch: self.logits(model, batch)).cpu()

    def _each(self, x: Data, work: Callable[[Data], Tensor]) -> Tensor:
        self.forwards += len(x)
        return self.batches(x, lambda batch, _: [work(batch)])[0]

    def gradient(self, x: Tensor, goals: Tensor) -> list[Tensor]:
        """Each sample's squared distance from its goal in feature space, and its gradient."""
        self.gradients += len(x)

        def run(batch: Tensor, place: slice) -> tuple[Tensor, Tensor]:
            with torch.enable_grad():
                leaf = batch.detach().requires_grad_()
                losses = (self._read(self._fast, leaf, self.layer) - goals[place]).square().sum(1)
                if not losses.requires_grad:
                    return losses, torch.zeros_like(batch)
                (slope,) = torch.autograd.grad(losses.sum(), leaf, materialize_grads=True)
            return losses.detach(), slope.nan_to_num(0, 0, 0)

        return self.batches(x, run)

    def _read(self, model: nn.Module, batch: Data, layer: str | None) -> Tensor:
        """What `layer` gives at its last call, or else what the head takes."""
        entering = layer is None and self.head is not None
        name, seen = (self.head if entering else layer) or "", []

        def take(_: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            seen.append(next(chain(args, kwargs.values())) if entering else output)
            if len(seen) == self._calls[name]:
                raise _Reached

        hook = model.get_submodule(name).register_forward_hook(take, with_kwargs=True)
        with hook, suppress(_Reached):
            model(self.feed(batch))
        values = _first_tensor(seen[-1])
        if values is None or values.numel() % len(batch) or len(batch) not in (1, len(values)):
            raise InputError(f"Layer {name!r} gives no row of features per sample. Name another.")
        return values.reshape(len(batch), -1).to(self.dtype)

    def _watch(self, probe: Tensor) -> tuple[list[str], int]:
        """The layers in the order that they finish, and the widest activation of a sample."""
        order: list[str] = []
        with ExitStack() as hooks, Watch() as watch:
            for name, layer in self.model.named_modules():
                hooks.enter_context(layer.register_forward_hook(_noting(order, name)))
            try:
                output = _first_tensor(self.model(self.feed(probe)))
            except (RuntimeError, ValueError, AssertionError) as error:
                if is_out_of_memory(error):
                    raise
                raise InputError(
                    f"The model failed on samples shaped {tuple(probe.shape[1:])}: {error} Give "
                    "targets and bases the shape that it takes, with a first axis over samples."
                ) from error
        if output is None:
            raise InputError("The model must return a tensor with one row per sample.")
        self.forwards += len(probe)
        self._squashed = watch.ending(output)[0] in ("softmax", "sigmoid")
        self.outputs = output.numel() // len(probe)
        return order, max(watch.widest // len(probe), math.prod(probe.shape[1:]))

    def _tune(self, probe: Tensor) -> None:
        """Searches on the fastest copy that gives the same features."""
        layers = {self.layer, None}
        expected = [self._read(self.model, probe, layer) for layer in layers]
        if not all(values.isfinite().all() for values in expected):
            raise InputError("The model's features are NaN or infinite. Check its weights.")
        if not fast.worth_copying(self.model):
            return

        def fold(model: nn.Module) -> None:
            fast.fold_batch_norms(model, self.feed(probe[:1]))

        layout: Sequence[Callable] = (fast.use_channels_last, fast.speed_up_first_layers)
        for changes in ((fold, *layout), layout):
            # Whatever a model does to resist tuning, the plain copy still serves.
            with suppress(Exception), torch.enable_grad():
                clone = fast.frozen_copy(self.model)
                for change in changes:
                    change(clone)
                for layer, wanted in zip(layers, expected, strict=True):
                    found = self._read(clone, probe, layer)
                    if not (found - wanted).norm() <= 1e-3 * wanted.norm():
                        break
                else:
                    self._fast = clone
                    return


def _private_copy(model: Any) -> nn.Module:
    if not callable(model) and hasattr(model, "fit"):
        raise InputError("feature_collision attacks networks. For an estimator, use poison.svm.")
    recognise(model)
    if not isinstance(model, nn.Module) or any(
        isinstance(layer, torch.jit.ScriptModule) for layer in model.modules()
    ):
        raise InputError(
            "feature_collision reads a layer of the model, so it needs an ordinary "
            "torch.nn.Module, not a function or TorchScript. For preprocessing, use "
            "feint.normalized or nn.Sequential."
        )
    try:
        return fast.frozen_copy(model)
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"feature_collision works on a copy, and copying the model failed: {error} Load its "
            "weights into a network that copy.deepcopy can copy."
        ) from error


def _noting(order: list[str], name: str) -> Callable[..., None]:
    return lambda *_: order.append(name)


def _has_weights(layer: nn.Module) -> bool:
    """Containers do not count, though they may hold weights such as a class token."""
    return isinstance(layer, _HEADS) or bool(
        not list(layer.children()) and list(layer.parameters())
    )


def _first_tensor(output: Any) -> Tensor | None:
    output = unwrap(output)
    if isinstance(output, dict):
        output = next(iter(output.values()), None)
    return output if isinstance(output, Tensor) else None


def _layer_name(model: nn.Module, layer: Any, order: list[str]) -> str:
    """The full name of a layer that runs. Wrappers' prefixes may be left out."""
    if isinstance(layer, nn.Module):
        layer = next((name for name, own in model.named_modules() if own is layer), None)
    wanted, names = str(layer), [name for name in dict.fromkeys(order) if name]
    endings = [name for name in names if name == wanted or name.endswith(f".{wanted}")]
    depth = min((name.count(".") for name in endings), default=0)
    matches = [name for name in endings if name.count(".") == depth]
    if len(matches) != 1:
        hints = matches or get_close_matches(wanted, names, 3) or names[-6:]
        raise InputError(
            f"layer={wanted!r} names {'several' if matches else 'none'} of the layers that the "
            f"model runs. Did you mean one of {', '.join(map(repr, hints))}?"
        )
    return matches[0]
