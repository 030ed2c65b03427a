"""What an attack gives back."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from feint.core.arrays import Data, is_sparse
from feint.core.memmaps import empty_or_memmap, release
from feint.core.terminal import printable
from feint.threats.norms import Threat
from feint.threats.tabular.frames import is_frame

if TYPE_CHECKING:
    import pandas as pd

STATUSES = ("misclassified", "broken", "survived", "certified", "undecided", "skipped")
_PER_SAMPLE = {"per_sample": True}


@dataclass(frozen=True)
class Cost:
    """Model passes over one sample each, without and with a gradient, and the time taken."""

    forwards: int = 0
    gradients: int = 0
    seconds: float = 0.0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            self.forwards + other.forwards,
            self.gradients + other.gradients,
            self.seconds + other.seconds,
        )

    def __str__(self) -> str:
        return f"{self.gradients:,} gradients, {self.forwards:,} forwards, {self.seconds:.1f} s"


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """The judged outcome for each sample.

    `adversarial` and `attempt` have the type, dtype and device of the inputs. The other
    per-sample fields are NumPy arrays. With `examples=False`, those two and `originals` are
    `None`, and the scores have no columns.

    Attributes:
        adversarial: The example found, or the input itself where there is none.
        attempt: The search's last valid iterate, successful or not.
        status: One of `STATUSES`.
        distance: The example's size, in the units of eps. It is 0 for a misclassified sample,
            infinite for a survivor, and NaN for one that is undecided or skipped.
        lower_bound: No example is smaller than this. It is 0 unless proven.
        label: The label that the sample was attacked away from.
        target: The label that it was attacked towards; `None` for an untargeted attack.
        prediction: The model's label for `adversarial`.
        clean_prediction: The model's label for the input.
        scores, clean_scores: The model's outputs for `adversarial` and for the input. They have
            no columns if it gives only labels.
        correct, clean_correct: The share of calls in which the model gets `adversarial`, or
            the input, right. It is 0 or 1 unless the model is random.
        method: What found the example; empty where there is none.
        queries: The model passes spent on the sample.
        details: More that a method has to say, by name, with one entry per sample.
        classes: The label of each class, in the order of the model's outputs.
        findings: What Feint noticed, in sentences.
        settings: The options, precision, batch size and versions that reproduce the run.
        originals: The `rows` of a few examples and their `inputs`, for a gallery.
    """

    adversarial: Data = field(metadata=_PER_SAMPLE)
    attempt: Data = field(metadata=_PER_SAMPLE)
    status: np.ndarray = field(metadata=_PER_SAMPLE)
    distance: np.ndarray = field(metadata=_PER_SAMPLE)
    lower_bound: np.ndarray = field(metadata=_PER_SAMPLE)
    label: np.ndarray = field(metadata=_PER_SAMPLE)
    target: np.ndarray | None = field(metadata=_PER_SAMPLE)
    prediction: np.ndarray = field(metadata=_PER_SAMPLE)
    clean_prediction: np.ndarray = field(metadata=_PER_SAMPLE)
    scores: np.ndarray = field(metadata=_PER_SAMPLE)
    clean_scores: np.ndarray = field(metadata=_PER_SAMPLE)
    correct: np.ndarray = field(metadata=_PER_SAMPLE)
    clean_correct: np.ndarray = field(metadata=_PER_SAMPLE)
    method: np.ndarray = field(metadata=_PER_SAMPLE)
    queries: np.ndarray = field(metadata=_PER_SAMPLE)
    details: dict[str, np.ndarray]
    threat: Threat
    classes: np.ndarray
    cost: Cost
    findings: list[str]
    settings: dict[str, Any]
    originals: dict[str, Any] | None = field(default=None, kw_only=True)

    def __len__(self) -> int:
        return len(self.status)

    @property
    def success(self) -> np.ndarray:
        """Whether the returned example meets the goal, as a misclassified input does."""
        return np.isin(self.status, ("misclassified", "broken"))

    @property
    def optimal(self) -> np.ndarray:
        """Whether the distance is proven to be the least."""
        return self.success & (self.distance <= self.lower_bound * (1 + 1e-4))

    @property
    def counted(self) -> np.ndarray:
        """Whether the sample counts in rates, as all but the skipped ones do."""
        return self.status != "skipped"

    @property
    def success_rate(self) -> float:
        return float(self.success[self.counted].mean())

    @property
    def counts(self) -> dict[str, int]:
        return {status: int((self.status == status).sum()) for status in STATUSES}

    def to_frame(self) -> "pd.DataFrame":
        """One row per sample, without the inputs and scores."""
        import pandas as pd

        names = ["label", "target", "clean_prediction", "prediction", "status", "success"]
        names += ["distance", "lower_bound", "optimal", "method", "queries"]
        columns = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        flat = {name: values for name, values in self.details.items() if values.ndim == 1}
        return pd.DataFrame(columns | flat)

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} {status}" for status, count in self.counts.items() if count)
        method = self.settings["method"]
        lines = [
            f"{method or 'The default search'} under {self.threat}: "
            f"success on {self.success_rate:.1%} of {self.counted.sum()} samples ({counts})."
        ]
        if (broken := self.status == "broken").any():
            lines.append(
                f"The examples' median distance is {np.median(self.distance[broken]):.4g}."
            )
        if method and self.counts["survived"]:
            lines.append(
                "'Survived' says only that this method failed, not that the model is robust: "
                "use feint.evaluate for that."
            )
        return "\n".join(map(printable, [*lines, *self.findings, f"Cost: {self.cost}."]))


PER_SAMPLE = tuple(item.name for item in fields(Result) if item.metadata)


def concatenate(blocks: Iterable[Result], count: int) -> Result:
    """The results of consecutive blocks, of `count` samples in all, as one."""
    columns: dict[Any, _Column] = defaultdict(lambda: _Column(count))
    cost, findings, classes, white_box = Cost(), dict[str, None](), dict[Any, None](), False
    for block in blocks:
        for name in PER_SAMPLE:
            columns[name].add(getattr(block, name))
        for name, values in block.details.items():
            columns["details", name].add(values)
        cost += block.cost
        findings |= dict.fromkeys(block.findings)
        # A model that gives only labels may show other ones in each block.
        classes |= dict.fromkeys(block.classes.tolist())
        white_box |= block.settings.get("knowledge") == "white box"
        release()
    return replace(
        block,
        **{name: columns[name].whole() for name in PER_SAMPLE},
        details={name: columns["details", name].whole() for name in block.details},
        classes=block.classes
        if list(classes) == block.classes.tolist()
        else np.array(list(classes)),
        cost=cost,
        findings=list(findings),
        settings=block.settings | {"knowledge": "white box"} if white_box else block.settings,
    )


class _Column:
    """One field of all blocks. Numbers go straight into an array that may live on disk."""

    def __init__(self, count: int) -> None:
        self._count, self._filled = count, 0
        self._parts: list[Any] = []
        self._array: Any = None

    def add(self, part: Any) -> None:
        is_tensor = isinstance(part, torch.Tensor) and part.is_cpu and part.dtype != torch.bfloat16
        values = part.numpy() if is_tensor else part
        large = isinstance(values, np.ndarray) and values.ndim > 1 and values.dtype.kind in "fiub"
        if not large or len(values) == self._count:
            self._parts.append(part)
            return
        if self._array is None:
            self._array = empty_or_memmap((self._count, *values.shape[1:]), values.dtype)
            self._parts = [torch.from_numpy(self._array) if is_tensor else self._array]
        self._array[self._filled : self._filled + len(part)] = values
        self._filled += len(part)

    def whole(self) -> Any:
        parts = self._parts
        if self._array is not None:
            return parts[0][: self._filled]
        if parts[0] is None or len(parts) == 1:
            return parts[0]
        if is_sparse(parts[0]):
            from scipy import sparse

            return sparse.vstack(parts, "csr")
        if is_frame(parts[0]):
            import pandas as pd

            return pd.concat(parts)
        return torch.cat(parts) if isinstance(parts[0], torch.Tensor) else np.concatenate(parts)
