"""A layer of a network, as a model whose logits are that layer's values."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from difflib import get_close_matches
from itertools import chain
from typing import Any

from torch import Tensor, nn

from feint.core.arrays import Data
from feint.core.call import Call
from feint.errors import InputError
from feint.models.base import Answer
from feint.models.caller import InputFormat, as_points
from feint.models.first_call import FirstCall
from feint.models.labels import Expected
from feint.models.network import Network
from feint.models.outputs import OutputFormat, unwrap

_HEADS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


class Features(Network):
    """A function's or a `Layers.reader`'s values, flattened, in place of scores and logits.

    It has a network's batches, gradient and checked copies.

    >>> import torch
    >>> net = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3))
    >>> with Call() as call:
    ...     layers = Layers(net, torch.rand(2, 4), call)
    ...     features = Features(layers.reader(), torch.rand(2, 4), call)
    >>> layers.head, features.first_answer.logits.shape
    ('2', torch.Size([2, 6]))
    """

    def __init__(self, function: Callable[[Any], Any], sample: Data, call: Call) -> None:
        inputs, points = InputFormat.of(sample), as_points(sample)
        super().__init__(function, inputs, points, call, call.options, ((), False))

    def _learn_to_read(self, first: FirstCall, points: Tensor, labels: Expected) -> Answer:
        self.output_format = _Flattened(probabilities=False, columns=0)
        found = [self._read(first.output, first.count, None)[0]]
        self.output_format.columns = found[0].shape[1]
        return self._answer(*self._with_the_rest(found, points, self._own_scores))


class _Flattened(OutputFormat):
    def scores(self, output: Any, count: int) -> Tensor:
        if not isinstance(output, Tensor) or (count > 1 and output.shape[:1] != (count,)):
            raise InputError("The model must return a tensor with one row per sample.")
        return super().scores(output.reshape(count, -1), count)

    def logits(self, scores: Tensor, before_squashing: Tensor | None = None) -> Tensor:
        return scores


class Layers:
    """The layers of a module, found by watching one call.

    Attributes:
        whole: The module's own output, as features. Its `ending` says if that is squashed.
        order: The layers' names, each time that one finishes.
        head: The name of the linear or convolutional layer that makes the output, if one does.
    """

    def __init__(self, model: nn.Module, sample: Data, call: Call) -> None:
        self.model = model
        finished: list[str] = []
        with ExitStack() as hooks:
            hooks.enter_context(model.register_forward_pre_hook(lambda *_: finished.clear()))
            for name, layer in model.named_modules():
                hooks.enter_context(layer.register_forward_hook(_noting(finished, name)))
            self.whole = Features(model, sample, call)
        self.order = finished
        weighted = [name for name in self.order if _has_weights(model.get_submodule(name))]
        last: Any = model.get_submodule(weighted[-1]) if weighted else None
        is_head = isinstance(last, _HEADS) and len(last.weight) == self.whole.output_format.columns
        self.head = weighted[-1] if is_head else None

    def name_of(self, layer: str | nn.Module) -> str:
        """The full name of a layer that runs. Wrappers' prefixes may be left out."""
        named = (name for name, own in self.model.named_modules() if own is layer)
        wanted = str(next(named, None) if isinstance(layer, nn.Module) else layer)
        names = [name for name in dict.fromkeys(self.order) if name]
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

    def reader(self, name: str | None = None) -> nn.Module:
        """Gives the output of a layer at its last call; by default, what the head takes."""
        entering = name is None
        if (name := self.head if name is None else name) is None:
            return self.model
        return _UpTo(self.model, name, self.order.count(name), entering)


class _Reached(BaseException):
    """Ends a forward pass at the layer that was wanted, past the model's own handlers."""


class _UpTo(nn.Module):
    def __init__(self, model: nn.Module, name: str, calls: int, entering: bool) -> None:
        super().__init__()
        self.model, self._name, self._calls, self._entering = model, name, calls, entering

    def forward(self, x: Tensor) -> Tensor:
        seen = []

        def take(_: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            seen.append(next(chain(args, kwargs.values())) if self._entering else output)
            if len(seen) == self._calls:
                raise _Reached

        layer = self.model.get_submodule(self._name)
        with layer.register_forward_hook(take, with_kwargs=True), suppress(_Reached):
            self.model(x)
        values = unwrap(seen[-1])
        if not isinstance(values, Tensor) or (len(x) > 1 and values.shape[:1] != x.shape[:1]):
            raise InputError(
                f"Layer {self._name!r} gives no row of features per sample. Name another."
            )
        return values.reshape(len(x), -1)


def _noting(order: list[str], name: str) -> Callable[..., None]:
    return lambda *_: order.append(name)


def _has_weights(layer: nn.Module) -> bool:
    """Containers do not count, though they may hold weights such as a class token."""
    return isinstance(layer, _HEADS) or bool(
        not list(layer.children()) and list(layer.parameters())
    )
