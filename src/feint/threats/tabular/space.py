"""A threat applied to a table."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.core.arrays import Data, Precision, as_stored, like, samples, tensor_dtype
from feint.core.findings import Finding
from feint.core.images import ImageLayout
from feint.errors import InputError
from feint.threats.balls import BALLS
from feint.threats.domains import Pixels, spread
from feint.threats.numeric import NumericSpace
from feint.threats.space import Encoder, Threat, block_spans
from feint.threats.tabular import frames
from feint.threats.tabular.block import TableBlock
from feint.threats.tabular.columns import Column, Columns
from feint.threats.tabular.grid import Grid
from feint.threats.tabular.origin import Origin
from feint.threats.tabular.table import Table

CONSTANT = Finding(
    "constant_columns",
    "These columns never vary in the reference data, so they are frozen: {names}. To let them "
    "move, give feint.Columns.of more rows, or bounds.",
)
NARROWED = Finding(
    "narrowed_categories",
    "The dtypes of these columns cannot hold all the categories that can exist, so attacks used "
    "only those that they can, and nothing is proven: {names}.",
)


class TableSpace(NumericSpace):
    """A data frame, or a matrix whose domain is `Columns`.

    Attributes:
        origin: What the rules were inferred from, if they were.
    """

    levels = 1

    def __init__(self, x: Any, threat: Threat, encoded: Encoder | None) -> None:
        frame, named = frames.as_frame(x, "x"), frames.is_frame(x)
        self.x = x if named else samples(x)
        self.layout = ImageLayout.of(frame.shape[1:])
        self.dtype = torch.float64 if named else tensor_dtype(self.x)
        if named:
            threat = _by_name(threat, list(frame.columns))
        if isinstance(threat.domain, str):
            threat = replace(threat, domain=Columns.of(frame).sourced(under_test=True))
        self.threat = threat
        self.origin: Origin | None = getattr(threat.domain, "origin", None)
        columns = rules_of(threat.domain, frame, named)
        self.table = Table(frame, columns, threat.name, encoded(list(frame)) if encoded else {})
        self._mask = spread(
            "mask", np.array(True) if threat.mask is None else threat.mask, frame.shape
        )
        self.spans = block_spans(frame.shape)

    @property
    def findings(self) -> list[Finding]:
        constant = [column.name for column in self.table.columns if column.moves == "constant"]
        found = self.origin.findings if self.origin else []
        for finding, names in ((CONSTANT, constant), (NARROWED, self.table.narrowed)):
            if names:
                found.append(finding.format(names=frames.listing(names)))
        return found

    def block(
        self, span: slice, eps: float | None, device: torch.device | None = None
    ) -> TableBlock:
        table, origin = self.table, self.origin
        inputs = torch.from_numpy(table.values[span].copy())
        falls, rises = (
            self._mask[span] & torch.tensor([one.moves in ("any", way) for one in table.columns])
            for way in ("fall", "rise")
        )

        def within(low: np.ndarray, high: np.ndarray) -> Grid:
            least, most = inputs.minimum(torch.tensor(low)), inputs.maximum(torch.tensor(high))
            return Grid(table, inputs, least.where(falls, inputs), most.where(rises, inputs))

        grid = within(table.low, table.high)
        widest = within(*self._widest_bounds()) if origin and origin.under_test else grid
        certifiable = not (table.narrowed or (origin and (origin.guessed or origin.hides_splits)))
        ball = BALLS[self.threat.name]
        return TableBlock(ball, eps, inputs, grid.low, grid.high, grid, widest, certifiable)

    def _widest_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Real rows may go past those under test, except that a count stays a count."""
        low, high = self.table.low.copy(), self.table.high.copy()
        for place, column in enumerate(self.table.columns):
            if not (column.is_quantity and self.table.plain[place]):
                continue
            if not column.stated[0]:
                low[place] = 0 if low[place] >= 0 else -math.inf
            if not column.stated[1]:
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
        return self.table.encode(frame, name)

    def present(self, points: Tensor, *, wide: bool = False) -> Data:
        points = points.cpu()
        if frames.is_frame(self.x):
            widened = np.flatnonzero(self.table.plain).tolist() if wide else []
            return self.table.decode(points.numpy(), widened)
        return as_stored(
            self.x, points.to(torch.float64 if wide else self.dtype, copy=True).numpy()
        )

    def restore(self, rows: Tensor, span: slice) -> Data:
        if frames.is_frame(self.x):
            return self.table.restore(rows.cpu().numpy(), span)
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
        place = {name: at for at, name in enumerate(own)}
        return values[..., [place[name] for name in names]]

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
