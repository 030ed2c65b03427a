"""A private copy of the user's network, whose layers are read and whose copies are retrained."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from feint.core.arrays import Data, as_tensor
from feint.core.call import Call
from feint.core.outcome import Cost
from feint.errors import InputError
from feint.models import fast
from feint.models.backward.choose import STRAIGHT_THROUGH, try_gradients
from feint.models.base import Modes
from feint.models.batching import Batches
from feint.models.caller import first_weight
from feint.models.connect import recognise
from feint.models.features import Features, Layers
from feint.models.training import Trainee


class NetworkCopy:
    """Takes the user's samples, and converts them a batch at a time.

    Args:
        probe: A few samples.
        levels: What uint8 samples are divided by.

    Attributes:
        model: The copy, frozen and in eval mode.
        home: The device of the user's model.
        head: The last layer's name. It is `None` for a model that ends in its features.
        outputs: How many values the model gives per sample.
        retrained: The cost of training and asking retrained copies.
    """

    def __init__(self, model: Any, probe: Data, levels: int, call: Call) -> None:
        self.model, self._levels, self._call = _private_copy(model), levels, call
        self._probe, weight = self._floats(probe), first_weight([self.model])
        self.home = (self._probe if weight is None else weight).device
        self.layers = Layers(self.model, self._probe, call)
        self.head, self._whole = self.layers.head, self.layers.whole
        call.note(*self._whole.notes)
        self.caller, self.outputs = self._whole.caller, self._whole.output_format.columns
        self._features: dict[str | None, Features] = {}
        self.retrained = Cost()

    @property
    def cost(self) -> Cost:
        models = (self._whole, *self._features.values())
        return sum((Cost(model.forwards, model.gradients) for model in models), self.retrained)

    def features(self, layer: str | None = None) -> Features:
        """A layer's output as a model, or by default what the head takes."""
        if layer not in self._features:
            features = Features(self.layers.reader(layer), self._probe, self._call)
            if not features.first_answer.logits.isfinite().all():
                raise InputError("The model's features are NaN or infinite. Check its weights.")
            features.tune(self._probe.flatten(1), features.first_answer.logits, half=False)
            self._features[layer] = features
        return self._features[layer]

    def read(self, x: Data, layer: str | None = None, *, exact: bool = False) -> Tensor:
        """The samples' `features`, from their fastest copy unless `exact`."""
        features = self.features(layer)

        def run(batch: Data, _: slice) -> list[Tensor]:
            points = self._floats(batch).flatten(1)
            return [features.answer(points).logits if exact else features.logits(points)]

        return Batches(features.batch_size)(x, run)[0]

    def gradient_modes(self, layer: str | None) -> Modes:
        """What lets a gradient of the `features` reach the input."""
        features, points = self.features(layer), self.feed(self._probe).flatten(1)

        def gradient_under(modes: Modes) -> Tensor:
            return features.gradient(points, lambda found, _: found.square().sum(1), modes)[2]

        trials, failure = try_gradients(gradient_under)
        if failure is not None and not trials:
            raise failure
        if trials[0].straight_through:
            self._call.note(STRAIGHT_THROUGH)
        return trials[0].modes

    def head_is_plain(self) -> bool:
        """Whether the last layer gives its own weights times one row of features, and a bias."""
        head: Any = self.model.get_submodule(self.head or "")
        taken = self.features().first_answer.logits
        if not isinstance(head.weight, nn.Parameter) or head.weight[0].numel() != taken.shape[1]:
            return False
        given = Features(self.layers.reader(self.head), self._probe, self._call).first_answer.logits
        plain = taken @ head.weight.flatten(1).T.to(taken) + (0 if head.bias is None else head.bias)
        return bool((plain - given).norm() <= 0.02 * given.norm())

    def feed(self, x: Data) -> Tensor:
        """A copy of some values, in the model's float type and on its device."""
        return self._floats(x).to(self.caller.floats).to(self.caller.device)

    def trainee(self, retrained: nn.Module) -> Trainee:
        """A copy with other weights, or with a last layer added, called as the model is."""
        squashed = self.head is not None and self._whole.ending in ("softmax", "sigmoid")
        return Trainee(replace(self.caller, model=retrained, path=None), squashed)

    def logits(self, retrained: nn.Module, x: Data) -> Tensor:
        self.retrained += Cost(forwards=len(x))
        trainee, in_batches = self.trainee(retrained), Batches(self._whole.batch_size)
        return in_batches(x, lambda batch, _: [trainee.logits(self.feed(batch))])[0].cpu()

    def _floats(self, x: Data) -> Tensor:
        values = as_tensor(x)
        if values.dtype == torch.uint8:
            return values / self._levels
        return values if values.is_floating_point() else values.float()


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
