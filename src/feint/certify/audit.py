"""Challenges proofs through the user's own model, with code that shares nothing with the solvers.

Two things are checked at each input: that it is no example within a proven bound, and that the
copy which the solvers read answers as the model does. No limit on queries or time applies.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.core.arrays import Precision
from feint.errors import InputError
from feint.models.estimators import Estimator
from feint.models.estimators.copies import Copy
from feint.models.estimators.forest import Forest
from feint.search.judge import Disagreement
from feint.search.search import Search
from feint.threats.block import LatticeBlock
from feint.threats.tabular.block import TableBlock

METHOD = "Audit"
_MOST_REFUSED = 1000
_CORNERS = _MIXTURES = _SPLITS = 128
_ENDS = _OPTIONS = 1024
# Wide samples get fewer inputs of each kind, down to the floor.
_MOST_VALUES, _FLOOR = 2**21, 64
# An open end is stood in for by this many times the column's magnitude.
_FAR = 2.0**20

Batch = tuple[Tensor, Tensor]  # the rows that some inputs come from, and the inputs


def audit(
    search: Search,
    block: LatticeBlock,
    model: Estimator,
    copy: Copy[Any],
    rows: Tensor,
    worst: Tensor,
    refused: Sequence[Batch],
) -> None:
    """Raises `Disagreement`. If the model gets no proofs anyway, it submits what it finds.

    Args:
        rows: The samples that the solver worked on.
        worst, refused: As in `Solved`.
    """
    judge = search.judge
    seed = torch.randint(2**62, (), generator=search.generator)
    challenges = Challenges(block, copy, np.random.default_rng(int(seed)))
    radius = (judge.lower_bound * (1 - 1e-8)).where(~judge.certified, block.radius)
    proven = rows[judge.certified[rows] | ((radius[rows] > 0) & (block.eps is None))]
    # Without a certificate, the worst point within a bound lies on the way to the example.
    worst = worst.where(judge.certified[:, None], judge.examples)[proven]
    batches = [
        (proven, challenges.within(proven, worst, radius[proven])),
        challenges.corners(proven, radius[proven]),
        challenges.single_changes(rows),
        challenges.mixtures(rows),
    ]
    if refused:
        owners, inputs = (torch.cat(part)[:_MOST_REFUSED] for part in zip(*refused, strict=True))
        batches.append((owners, inputs))
    owners, inputs = map(torch.cat, zip(*batches, strict=True))
    possible = block.at(None).admits(owners, inputs)
    owners, inputs = owners[possible], inputs[possible]

    try:
        prediction, differs = model.compare(copy, block.for_model(inputs))
    except InputError as error:
        if model.proves:
            raise Disagreement("The model refuses an input that its copy answers.") from error
        return  # There is no proof to withdraw, and the model's finding says why.
    size = block.distance(owners, inputs)
    succeeds = judge.goal[owners].met_by(prediction) & (size > 0)
    if not model.proves:
        succeeds &= size <= block.radius
        if succeeds.any():
            judge.submit_examples(owners[succeeds], inputs[succeeds], METHOD)
    elif differs.any():
        raise Disagreement("The model and its copy give different answers.")
    else:
        beats_bound = size < judge.lower_bound[owners] * (1 - 1e-9)
        beats_certificate = judge.certified[owners] & (size <= block.radius)
        if (succeeds & (beats_bound | beats_certificate)).any():
            raise Disagreement("An example lies within a proven bound.")


class Challenges:
    """Makes the audit's inputs: as exact values in float64, rounded to inputs that can exist.

    This rounding repeats the solvers' and the block's on purpose, so that it checks theirs.
    """

    def __init__(self, block: LatticeBlock, copy: Copy[Any], random: np.random.Generator) -> None:
        self._block, self._random = block, random
        self._values = block.exact(block.inputs).numpy()
        self._choices = block.choices if isinstance(block, TableBlock) else []
        self._numbers = copy.preprocessor.plain
        self._by_precision: dict[Precision, list[int]] = defaultdict(list)
        for column in np.flatnonzero(self._numbers).tolist():
            self._by_precision[copy.preprocessor.precision[column]].append(column)
        # How far one unit of eps moves each column.
        self._unit = np.full(len(self._numbers), float(block.levels))
        if isinstance(block, TableBlock):
            self._unit = (block.scale / block.cost).numpy()
        self._split_columns, self._split_values = _sides_of_splits(copy.classifier)
        magnitude = np.nan_to_num(np.abs(self._values)).max(0)
        # The square of this does not overflow in the model's precision.
        largest = min(float(copy.preprocessor.narrowest.max) ** 0.45, 1e30)
        self._far = np.minimum(_FAR * np.where(magnitude > 0, magnitude, 1), largest)
        self._far = np.maximum(self._far, magnitude)

    def within(self, rows: Tensor, inputs: Tensor, radius: Tensor) -> Tensor:
        """The inputs, drawn in towards their samples where they lie beyond the radius."""
        values, size = self._block.exact(inputs).numpy(), self._block.distance(rows, inputs)
        outside = np.flatnonzero((size > radius).numpy())
        origin, limit = self._values[rows.numpy()[outside]], radius.numpy()[outside, None]
        move, p = (values[outside] - origin) * self._numbers, self._block.ball.p
        if p:
            limit = limit * (1 - 1e-13)
        if p == math.inf:
            move = move.clip(-limit * self._unit, limit * self._unit)
        elif p:
            move *= limit / size.numpy()[outside, None]
        else:
            move *= (np.nan_to_num(move) != 0).cumsum(1) <= limit
        values = np.where(self._numbers, origin + move, values[outside])
        inputs = inputs.clone()
        inputs[outside] = self._inputs(rows[outside], values)
        return inputs

    def corners(self, rows: Tensor, radius: Tensor) -> Batch:
        """Random corners of the regions that are proven."""
        chosen = self._random.integers(max(1, len(rows)), size=self._count(_CORNERS, len(rows)))
        rows, radius = rows[chosen], radius[chosen]
        values = self._ends(rows.numpy(), self._random.random((len(rows), len(self._unit))) < 0.5)
        changed = self._some_columns(len(rows))
        if self._block.ball.p == math.inf:
            changed |= self._numbers
        return rows, self.within(rows, self._changed(rows, values, changed), radius)

    def single_changes(self, rows: Tensor) -> Batch:
        """Samples with one column at an end, on one side of a split, or in another category."""
        ends = self._some(2 * np.flatnonzero(self._numbers)[:, None] + [0, 1], _ENDS)
        splits = self._some(np.arange(len(self._split_values)), _SPLITS)
        options = [(one.columns, row) for one in self._choices for row in one.options[one.offered]]
        options = [options[at] for at in self._some(np.arange(len(options)), _OPTIONS)]
        rows = rows[self._random.integers(len(rows), size=len(ends) + len(splits) + len(options))]
        values, (column, upper) = self._values[rows.numpy()], np.divmod(ends, 2)
        place = np.arange(len(ends))
        values[place, column] = self._ends(rows.numpy()[place], upper[:, None] > 0)[place, column]
        place = len(ends) + np.arange(len(splits))
        values[place, self._split_columns[splits]] = self._split_values[splits]
        for row, (columns, option) in zip(values[len(ends) + len(splits) :], options, strict=True):
            row[columns] = option
        return rows, self._inputs(rows, values)

    def mixtures(self, rows: Tensor) -> Batch:
        """Samples with many columns at once at ends, at splits, or as other samples have them."""
        random = self._random
        rows = rows[random.integers(len(rows), size=self._count(_MIXTURES, len(rows)))]
        shape = (len(rows), len(self._unit))
        others = self._values[random.integers(len(self._values), size=shape), np.arange(shape[1])]
        ends = self._ends(rows.numpy(), random.random(shape) < 0.5)
        values = np.where(random.random(shape) < 0.3, ends, others)
        if len(self._split_values):
            splits = random.integers(len(self._split_values), size=shape)
            place = np.arange(len(rows))[:, None]
            values[place, self._split_columns[splits]] = self._split_values[splits]
            values = np.where(random.random(shape) < 0.3, ends, values)
        return rows, self._changed(rows, values, self._some_columns(len(rows)))

    def _count(self, wanted: int, samples: int) -> int:
        return min(wanted, max(_FLOOR, _MOST_VALUES // len(self._unit))) if samples else 0

    def _some(self, entries: np.ndarray, wanted: int) -> np.ndarray:
        return self._random.permutation(entries.reshape(-1))[: self._count(wanted, 1)]

    def _some_columns(self, count: int) -> np.ndarray:
        """From about one column of each row to all of them."""
        share = len(self._unit) ** -self._random.random((count, 1))
        return self._random.random((count, len(self._unit))) < share

    def _ends(self, rows: np.ndarray, upper: np.ndarray) -> np.ndarray:
        ends = np.where(upper, self._block.high.numpy()[rows], self._block.low.numpy()[rows])
        return np.where(np.abs(ends) < _FAR * self._far, ends, ends.clip(-self._far, self._far))

    def _changed(self, rows: Tensor, values: np.ndarray, changed: np.ndarray) -> Tensor:
        """The samples, with `values` in the changed numbers and random options in the others."""
        values = np.where(changed & self._numbers, values, self._values[rows.numpy()])
        for choice in self._choices:
            offered, some = choice.options[choice.offered], changed[:, choice.columns[0]]
            drawn = offered[self._random.integers(len(offered), size=some.sum())]
            values[np.ix_(some, np.array(choice.columns))] = drawn
        return self._inputs(rows, values)

    def _inputs(self, rows: Tensor, values: np.ndarray) -> Tensor:
        """Rounds towards each sample, and leaves it as it is wherever it cannot go."""
        block, origin = self._block, self._values[rows.numpy()]
        low, high = block.low[rows].numpy(), block.high[rows].numpy()
        values = np.where(np.isnan(origin) | np.isnan(values), origin, values)
        for choice in self._choices:
            own = np.array(choice.columns)
            barred = ((values[:, own] < low[:, own]) | (values[:, own] > high[:, own])).any(1)
            barred |= np.isnan(origin[:, own]).any(1)
            values[np.ix_(barred, own)] = origin[np.ix_(barred, own)]
        values = values.clip(low, high)
        for kind, same in self._by_precision.items():
            values[:, same] = _rounded_towards(values[:, same], origin[:, same], kind)
        inputs, made = block.inputs[rows], torch.from_numpy(values)
        if inputs.is_floating_point():
            made = made / block.levels
        return made.to(inputs.dtype).where(torch.from_numpy(values != origin), inputs)


def _rounded_towards(values: np.ndarray, origin: np.ndarray, precision: Precision) -> np.ndarray:
    if precision.whole:
        values = np.where(values > origin, np.floor(values + 1e-9), np.ceil(values - 1e-9))
    kind, largest = precision.floats, np.finfo(precision.floats).max
    held = values.clip(-largest, largest).astype(kind)
    beyond = np.where(values > origin, held > values, held < values)
    return np.where(beyond, np.nextafter(held, origin.astype(kind)), held)


def _sides_of_splits(structure: object) -> tuple[np.ndarray, np.ndarray]:
    """The columns and values that lie just to the left and right of each split of a number."""
    if not isinstance(structure, Forest):
        return np.empty(0, int), np.empty(0)
    columns = np.tile(structure.cell_columns, 2)
    values = np.append(structure.least[:-1], structure.most[:-1])
    return columns[np.isfinite(values)], values[np.isfinite(values)]
