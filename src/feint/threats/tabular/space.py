"""A threat applied to a table."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.core.arrays import Data, Precision, as_stored, as_tensor, like, samples
from feint.core.images import ImageLayout
from feint.errors import InputError
from feint.threats.balls import BALLS
from feint.threats.norms import Pixels, Threat
from feint.threats.space import Space, block_spans
from feint.threats.tabular import frames
from feint.threats.tabular.block import TableBlock
from feint.threats.tabular.columns import Column, Columns, change_cost
from feint.threats.tabular.encoding import Encoded, Table

Encoder = Callable[[list[Any]], Encoded]


def space_for(
    x: Any,
    threat: Threat,
    channel_axis: int | None = None,
    encoded: Encoder | None = None,
) -> Space:
    """The space that suits the data. `encoded` finds the model's categories, given column names."""
    if isinstance(threat, Threat) and (frames.is_frame(x) or isinstance(threat.domain, Columns)):
        return TableSpace(x, threat, encoded)
    return Space(x, threat, channel_axis)


class TableSpace(Space):
    """A data frame, or a matrix whose domain is `Columns`."""

    table: Table

    def __init__(self, x: Any, threat: Threat, encoded: Encoder | None) -> None:
        frame = frames.as_frame(x, "x")
        self.x = x if frames.is_frame(x) else samples(x)
        self.shape, self.channel_axis = frame.shape[1:], None
        self.layout = ImageLayout.of(self.shape)
        self.dtype = torch.float64 if frames.is_frame(x) else as_tensor(self.x[:1]).dtype
        self.levels, self.whole, self.ball = 1, False, BALLS[threat.name]
        if frames.is_frame(x):
            threat = _by_name(threat, list(frame.columns))
        if isinstance(threat.domain, str):
            threat = replace(threat, domain=Columns.of(frame).sourced(under_test=True))
        self.threat = threat
        self.origin = getattr(threat.domain, "origin", None)
        columns = rules_of(self.threat.domain, frame, named=frames.is_frame(x))
        self.table = Table(frame, columns, threat.name, encoded(list(frame)) if encoded else {})
        mask = threat.mask
        self._mask = None if mask is None else self._spread("mask", mask)
        self.spans = block_spans(frame.shape)

    def block(self, span: slice, eps: float | None) -> TableBlock:
        table, inputs = self.table, torch.from_numpy(self.table.values[span].copy())
        free = torch.ones_like(inputs, dtype=torch.bool) if self._mask is None else self._mask[span]
        falls, rises = (
            free & torch.tensor([column.moves in ("any", way) for column in table.columns])
            for way in ("fall", "rise")
        )
        scale, cost = torch.tensor(
            [
                (column.scale, 1)
                if column.is_quantity
                else (1, change_cost(column, self.threat.name))
                for column in table.columns
            ],
            dtype=torch.float64,
        ).T

        def bounds(low: np.ndarray, high: np.ndarray) -> tuple[Tensor, Tensor]:
            least, most = inputs.minimum(torch.tensor(low)), inputs.maximum(torch.tensor(high))
            return least.where(falls, inputs), most.where(rises, inputs)

        limits, widest = bounds(table.low, table.high), None
        if self.origin is not None and self.origin.under_test:
            widest = bounds(*self._widest_bounds())
        guesses = bool(self.origin and (self.origin.guessed or self.origin.hides_splits))
        return TableBlock(
            self.ball, eps, inputs, *limits, 1, False, table, scale, cost, widest, guesses
        )

    def _widest_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Real rows may go past those under test, except that a count stays a count."""
        low, high = self.table.low.copy(), self.table.high.copy()
        for place, column in enumerate(self.table.columns):
            if column.is_quantity and not column.stated[0]:
                low[place] = 0 if low[place] >= 0 else -math.inf
            if column.is_quantity and not column.stated[1]:
                high[place] = math.inf
        return low, high

    @property
    def precision(self) -> list[Precision]:
        pairs = zip(self.table.precision, self.table.whole.tolist(), strict=True)
        return [Precision.of(np.dtype(kind.type), whole) for kind, whole in pairs]

    def others(self, data: Any, name: str) -> Data:
        frame = frames.as_frame(data, name)
        self._check_shape(frame, name)
        if not (frames.is_frame(data) and frames.is_frame(self.x)):
            frame = frame.set_axis(self.table.frame.columns, axis=1)
        if missing := [label for label in self.table.frame if label not in frame]:
            raise InputError(f"{name} lacks the columns {frames.listing(missing)}.")
        return self.table.encode(frame, name)

    def present(self, points: Tensor, *, wide: bool = False) -> Data:
        if frames.is_frame(self.x):
            return self.table.decode(points.cpu().numpy(), wide=wide)
        return as_stored(
            self.x, points.cpu().to(torch.float64 if wide else self.dtype, copy=True).numpy()
        )

    def restore(self, rows: Tensor, span: slice) -> Data:
        if frames.is_frame(self.x):
            return self.table.restore(rows.numpy(), span)
        return like(self.x, rows.to(self.dtype))


def _by_name(threat: Threat, names: list[Any]) -> Threat:
    """The threat, with a mask or bounds that came with column names put in the order of x."""

    def ordered(values: Any) -> Any:
        own = getattr(values, "names", None)
        if own is None or own == list(range(len(own))):
            return values
        if sorted(own, key=str) != sorted(names, key=str):
            raise InputError(
                f"The threat names the columns {frames.listing(own)}, which are not x's."
            )
        return values[..., [own.index(name) for name in names]]

    domain = (
        tuple(map(ordered, threat.domain)) if isinstance(threat.domain, tuple) else threat.domain
    )
    return replace(threat, domain=domain, mask=ordered(threat.mask))


def rules_of(domain: Any, frame: Any, named: bool) -> list[Column]:
    """The rules of each column, in the order of x."""
    if isinstance(domain, Pixels):
        raise InputError("Pixels() is for images; pass x.to_numpy(), or use feint.Columns.of(x).")
    if not isinstance(domain, Columns):
        return _in_raw_units(domain, frame)
    known = {column.name: column for column in domain.columns}
    by_position = list(known) == list(range(len(known))) and set(known) != set(frame.columns)
    if by_position or not named:
        if len(known) != frame.shape[1]:
            raise InputError(f"x has {frame.shape[1]} columns, but its domain has {len(known)}.")
        return list(domain.columns)
    if missing := [name for name in known if name not in frame]:
        raise InputError(f"x lacks the columns {frames.listing(missing)}, which its domain has.")
    if extra := [name for name in frame if name not in known]:
        raise InputError(f"x has the columns {frames.listing(extra)}, which its domain lacks.")
    return [known[name] for name in frame]


def _in_raw_units(bounds: Any, frame: Any) -> list[Column]:
    """Plain bounds mean for a frame what they mean for an array."""
    try:
        low, high = (
            np.broadcast_to(end, frame.shape[1]) for end in bounds or (-math.inf, math.inf)
        )
    except ValueError:
        raise InputError(
            f"The domain's bounds must be numbers, or one for each of x's {frame.shape[1]} columns."
        ) from None
    return [
        Column(name, "number", low=float(least), high=float(most), stated=(True, True))
        for name, least, most in zip(frame.columns, low, high, strict=True)
    ]
