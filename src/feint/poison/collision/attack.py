"""Clean-label poison: images that look like their bases and have a target's features."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from feint.core.arrays import Data, as_array, as_tensor, like
from feint.core.call import Call, versions
from feint.core.findings import Finding
from feint.core.json_values import plain
from feint.core.options import Options
from feint.core.outcome import Cost
from feint.errors import InputError
from feint.poison.collision.forward_backward import Aims, Collider
from feint.poison.collision.judge import RetrainingJudge
from feint.poison.collision.outcome import Collision
from feint.poison.collision.places import places
from feint.poison.data import class_indices, dense_samples, labels_like, shaped_like
from feint.poison.retrain.network_copy import NetworkCopy
from feint.poison.retrain.networks import Examples, Recipe
from feint.threats.norms import Linf
from feint.threats.space import Threat, space_for
from feint.threats.tabular.columns import Columns

_OPTIONS = ("seed", "device", "batch_size", "progress", "classes", "channel_axis")
_NO_HEAD = Finding(
    "no_last_layer", "The model has no last linear layer, so its output served as the features."
)
_FAR = Finding(
    "features_not_reached",
    "{far} of {count} poisons closed under half their distance in feature space. Raise eps or "
    "steps, and check that gradients reach the input: a target that holds against these is not "
    "shown to be safe.",
)
_NOT_RETRAINED = Finding(
    "not_retrained", "Nothing was retrained. Pass train=(x, y) to see whether targets flip."
)
_WRONG_ANYWAY = Finding(
    "targets_wrong_without_poison",
    "{count} of the targets get their bases' label without any poison, and are left out of the "
    "success rate.",
)
_NOT_LEARNED = Finding(
    "poison_not_learned",
    "The retrained model gives {count} of the poisons another label than their own. More poisons "
    "per target, or longer training, would do more damage.",
)
_NOT_HELD_OUT = Finding(
    "not_held_out", "Accuracy is on the training set. Pass test=(x, y) for held-out figures."
)


def feature_collision(
    model: Any,
    targets: Any,
    bases: Any,
    *,
    base_labels: Any = None,
    train: tuple[Any, Any] | None = None,
    test: tuple[Any, Any] | None = None,
    layer: Any = None,
    threat: Threat | None = None,
    watermark: float = 0,
    retrain: str | Callable[..., Any] = "last",
    steps: int = 100,
    beta: float | None = None,
    epochs: int = 10,
    learning_rate: float = 1e-3,
    **options: Any,
) -> Collision:
    """Changes each base so that a model trained on it gives a target the base's label.

    Args:
        model: A `torch.nn.Module`, which is only copied. It may end in its features.
        targets: The samples to have misclassified, as a tensor or array.
        bases: The samples to turn into poison: one per target, the same number for each (the
            first target's come first), or one for all.
        base_labels: The bases' true labels, which the poison keeps. By default, predictions.
        train: The clean training set (x, y). With it, a copy of the model is retrained.
        test: The samples (x, y) on which accuracy is measured. By default, the training set.
        layer: The name of the layer whose output should collide. By default, the last layer's
            input.
        threat: How far poison may lie from its base, such as `feint.Linf(16 / 255)`, with its
            domain and mask. By default, anywhere in [0, 1].
        watermark: The target's opacity in the image that the poison starts from and stays near.
        retrain: `"last"` refits the last layer, for each target apart. `"all"` fine-tunes every
            layer with all the poison. A function `(model, x, y)` trains a copy in your own way.
        steps: The gradients per poison.
        beta: The weight of ||poison - base||^2 against the squared feature distance. By default
            0 under an eps, and otherwise such that turning into the target would cost 2% of the
            first squared feature distance.
        epochs, learning_rate: Adam's, for `retrain="all"`.
        options: `seed`, `device`, `batch_size`, `progress`, `classes` and `channel_axis`, as in
            `feint.attack`.

    >>> from torch import nn
    >>> _ = torch.manual_seed(0)
    >>> model = nn.Sequential(nn.Linear(50, 4), nn.Tanh(), nn.Linear(4, 2))
    >>> target, base = torch.full((1, 50), 0.7), torch.full((1, 50), 0.4)
    >>> result = feature_collision(model, target, base, threat=Linf(0.2))
    >>> result.x.shape, bool(result.distance[0] < 0.1 * result.base_distance[0])
    (torch.Size([1, 50]), True)
    """
    method = Collider(steps, beta, watermark)
    _check_threat(threat)
    if train is None and test is not None:
        raise InputError("test measures a retrained model, so it needs train=(x, y) too.")
    chosen = Options.of(options, _OPTIONS, "feature_collision")
    recipe = Recipe(retrain, epochs, learning_rate, chosen.seed)
    with Call(chosen) as call:
        targets, bases, base_labels = _paired(targets, bases, base_labels)
        space = space_for(bases, Linf() if threat is None else threat, chosen.channel_axis)
        # uint8 bases under a domain such as (0, 255) go to the model as they are.
        raw = space.dtype == torch.uint8 and space.levels == 1
        network = NetworkCopy(model, bases[[0, -1]], 1 if raw else 255, call)
        layer, where = _colliding_layer(model, network, layer)
        if network.head is None and layer is None:
            call.note(_NO_HEAD)
        bar = call.progress(1)
        judge, judged = None, {}
        if train is None:
            labels = _labels_without_training(network, bases, base_labels, chosen.classes)
        else:
            bar.stage("Training without poison", 0.1)
            judge = RetrainingJudge(network, recipe, targets, train, test, chosen.classes, bar)
            classes = judge.poison_classes(base_labels, bases)
            labels = judge.classes[classes.numpy()]

        bar.stage("Colliding", 1 if judge is None else 0.9)
        goals, origins = network.read(targets, layer), network.read(bases, layer)
        aims = np.arange(len(bases)) // (len(bases) // len(targets))
        aimed = Aims(targets[aims], goals[aims], origins)
        x, sizes, history = method.craft(network, layer, space, aimed, bar)
        reached = network.read(x, layer)
        if judge is not None:
            bar.stage("Training with poison", 1)
            judged = judge.judge(Examples(x, classes))
        before, after = (as_array((at - aimed.goals).norm(dim=1)) for at in (origins, reached))
        history[-1] = after.mean()
        result = Collision(
            x=x,
            y=labels if labels is None else labels_like(base_labels, labels),
            history=pd.DataFrame({"distance": history}).rename_axis("step"),
            bases=bases,
            targets=targets,
            target_index=aims,
            base_distance=before,
            distance=after,
            size=sizes,
            places=places(goals, origins, reached, aims, judge.shown(layer) if judge else None),
            **judged,
            findings=[],
            cost=network.cost + Cost(seconds=call.seconds),
            settings={
                **plain(asdict(method)),
                **recipe.settings,
                "threat": repr(space.threat),
                "norm": space.threat.name,
                "features": where,
                "channel_axis": space.channel_axis,
                "held_out": test is not None,
                "seed": int(chosen.seed),
                "batch_size": int(network.features(layer).batch_size),
                "versions": versions(),
            },
        )
    return replace(result, findings=[*call.findings, *_findings(result)])


def _check_threat(threat: Any) -> None:
    if isinstance(getattr(threat, "eps", None), tuple):
        raise InputError("feature_collision takes one eps, not a list. Call it once for each.")
    if isinstance(getattr(threat, "domain", None), Columns):
        raise InputError("feature_collision takes (low, high) or Pixels() as its domain.")


def _colliding_layer(model: nn.Module, network: NetworkCopy, layer: Any) -> tuple[str | None, str]:
    """The name of the layer whose output collides, if one is wanted, and the place in words."""
    if isinstance(layer, nn.Module):
        layer = next((name for name, own in model.named_modules() if own is layer), layer)
    if layer is not None:
        name = network.layers.name_of(layer)
        return name, f"the output of {name!r}"
    if network.head == "":
        raise InputError(
            "The model is one layer, so its features are its inputs and there is nothing to "
            "collide. Use poison.svm or poison.teach on a linear model."
        )
    return None, f"the input of {network.head!r}" if network.head else "the model's output"


def _paired(targets: Any, bases: Any, labels: Any) -> tuple[Data, Data, Any]:
    """Copies of the samples, with the same number of bases for every target, and their labels."""
    targets, bases = dense_samples(targets, "targets"), dense_samples(bases, "bases")
    targets = targets[None] if targets.shape == bases.shape[1:] else targets
    bases = bases[None] if bases.shape == targets.shape[1:] else bases
    targets = shaped_like("targets", targets, tuple(bases.shape[1:]))
    if len(bases) == 1:
        bases = bases[np.zeros(len(targets), int)]
    if len(bases) % len(targets):
        raise InputError(
            f"{len(bases)} bases cannot be shared evenly among {len(targets)} targets. Give each "
            "target the same number, or give one for all."
        )
    if labels is not None and as_array(labels).size == 1:
        labels = labels_like(labels, np.repeat(as_array(labels), len(bases)))
    return like(targets, as_tensor(targets)), like(bases, as_tensor(bases)), labels


def _labels_without_training(network: NetworkCopy, bases: Data, labels: Any, classes: Any) -> Any:
    if labels is not None:
        if len(labels) != len(bases):
            raise InputError(f"There are {len(bases)} bases, but {len(labels)} base_labels.")
        return as_array(labels).copy()
    if network.head is None:
        return None
    predictions = network.logits(network.model, bases).argmax(1).numpy()
    if classes is None:
        return predictions
    return class_indices("classes", classes[:1], 1, classes, network.outputs)[1][predictions]


def _findings(result: Collision) -> Iterator[Finding]:
    if far := int((result.distance > 0.5 * result.base_distance).sum()):
        yield _FAR.format(far=far, count=len(result.distance))
    if result.prediction is None:
        yield _NOT_RETRAINED
        return
    if wrong := len(result.prediction) - result.exposed:
        yield _WRONG_ANYWAY.format(count=wrong)
    if ignored := int((~result.learned).sum()):
        yield _NOT_LEARNED.format(count=ignored)
    if not result.settings["held_out"]:
        yield _NOT_HELD_OUT
