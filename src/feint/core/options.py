"""The keyword options that the public calls share."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

import torch

from feint.core import checks
from feint.errors import InputError

# Groups of options, from which each call declares the ones that it takes
RUNNING = ("seed", "device", "batch_size", "progress")
READING = ("outputs", "classes", "threshold", "channel_axis")
SEARCHING = (*RUNNING, *READING, "target", "precision", "queries", "time_limit")
EVERY = (*SEARCHING, "trust", "checkpoint", "ray", "examples")


@dataclass(frozen=True)
class Options:
    """Options of the public calls, each of which takes some. The defaults need no tuning.

    Attributes:
        target: The label to reach: one for all samples, or one each.
        seed: The same seed gives the same result.
        device: Where the model runs. By default, where it already is.
        batch_size: The most samples in one call of the model. By default, what runs fastest.
        progress: Whether to show a bar. By default, for long work in a terminal or notebook.
        precision: `"full"`; `"fast"`, which searches in half precision where the hardware has
            it; or `"auto"`, which does so only in the default search. The judge never does.
        outputs: `"logits"`, `"probabilities"` or `"labels"`, where that cannot be inferred.
        classes: The label of each of the model's outputs, if not 0, 1, 2 and so on.
        threshold: The probability above which a binary model predicts its second class.
        queries: A hard cap on the model passes per sample, with all counted but the audit.
        time_limit: Seconds after which searches stop. Results then depend on the machine.
        channel_axis: The axis of x that holds an image's channels, where that is unclear.
        trust: Allows a model file in a format that can run code when it is loaded.
        checkpoint: A folder that keeps each finished block. The same call goes on from there.
        ray: The address of a Ray cluster to share the blocks among, or `"local"`.
        examples: `False` keeps every value of the inputs out of the result and the checkpoint.
    """

    target: Any = None
    seed: int = 0
    device: Any = None
    batch_size: int | None = None
    progress: bool | None = None
    precision: str = "auto"
    outputs: str | None = None
    classes: Any = None
    threshold: float | None = None
    queries: int | None = None
    time_limit: float | None = None
    channel_axis: int | None = None
    trust: bool = False
    checkpoint: Any = None
    ray: str | None = None
    examples: bool = True

    @classmethod
    def of(
        cls, given: Mapping[str, Any], takes: Collection[str], call: str = "This call"
    ) -> "Options":
        """The options of a call that `takes` only some.

        >>> Options.of({"ray": "local"}, ("seed", "device"), "substitute")
        Traceback (most recent call last):
        feint.errors.InputError: substitute has no option 'ray'; it takes seed, device.
        """
        for name in given:
            if name not in takes:
                near = [] if name in EVERY else get_close_matches(name, takes, 1)
                hint = f". Did you mean: {near[0]}?" if near else f"; it takes {', '.join(takes)}."
                raise InputError(f"{call} has no option {name!r}{hint}")
        return cls(**given)

    def __post_init__(self) -> None:
        checks.integer("seed", self.seed, least=0)
        checks.one_of("precision", self.precision, ("auto", "full", "fast"))
        checks.one_of("outputs", self.outputs, (None, "logits", "probabilities", "labels"))
        checks.one_of("progress", self.progress, (None, True, False))
        checks.one_of("trust", self.trust, (True, False))
        checks.one_of("examples", self.examples, (True, False))
        for name, kinds in (("checkpoint", str | os.PathLike), ("ray", str)):
            if not isinstance(value := getattr(self, name), kinds | None):
                raise InputError(f"{name} must be a path or an address as text, not {value!r}.")
        for name in ("batch_size", "queries"):
            if getattr(self, name) is not None:
                checks.integer(name, getattr(self, name))
        if self.time_limit is not None:
            checks.positive("time_limit", self.time_limit)
        if self.threshold is not None:
            checks.positive("threshold", self.threshold)
            if self.threshold >= 1:
                raise InputError(f"threshold is a probability below 1, not {self.threshold}.")
        if self.device is not None:
            try:
                object.__setattr__(self, "device", torch.empty(0, device=self.device).device)
            except (RuntimeError, AssertionError, TypeError) as error:
                raise InputError(f"device {self.device!r} cannot be used: {error}") from None
