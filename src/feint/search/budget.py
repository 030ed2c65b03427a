"""The limits that the user set on queries and time."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class Budget:
    """Counts the model passes of each sample in a block. One pass may take several `calls`.

    Attributes:
        verdicts: How many verdicts each sample gets: one for each eps.
        reserve: Passes per sample that are held back for them.
        starved: Whether a sample has ever been refused.
        timed_out: Whether any work has found that time is up.
    """

    def __init__(
        self,
        count: int,
        device: torch.device,
        cap: int | None,
        deadline: float | None,
        verdicts: int,
        calls: int = 1,
    ) -> None:
        self._calls = calls
        self.cap, self._deadline, self.verdicts = cap, deadline, verdicts
        self.reserve, self.timed_out = 0, False
        self._ration: Tensor | None = None
        self._spent = torch.zeros(count, dtype=torch.long, device=device)
        # The steps of a descent charge the same rows again and again, and are booked at once.
        self._unbooked_rows, self._unbooked = self._spent[:0], 0
        self.starved = torch.zeros(count, dtype=torch.bool, device=device)

    @property
    def spent(self) -> Tensor:
        self._book()
        return self._spent

    @property
    def limited(self) -> bool:
        return self.cap is not None or self._deadline is not None

    @property
    def late(self) -> bool:
        self.timed_out = self.seconds_left <= 0
        return self.timed_out

    @property
    def seconds_left(self) -> float:
        return math.inf if self._deadline is None else self._deadline - time.monotonic()

    def set_aside(self, seconds: float) -> None:
        """Ends searches so much earlier, for the work that must follow them."""
        if self._deadline is not None:
            self._deadline -= seconds

    @contextmanager
    def at_most(self, passes: int | None) -> Iterator[None]:
        """Rations a method of Feint's own. A sample that runs out of its ration is not starved."""
        before = self._ration
        if passes is not None:
            ration = self.spent + passes * self._calls
            self._ration = ration if before is None else ration.minimum(before)
        yield
        self._ration = before

    def left(self, rows: Tensor) -> int:
        """The passes that each of these samples can still have."""
        ends = torch.full_like(self.spent, 2**60 if self.cap is None else self.cap - self.reserve)
        ends = ends if self._ration is None else ends.minimum(self._ration)
        left = (ends - self.spent)[rows.to(ends.device)]
        return int(left.min()) // self._calls if len(rows) else 0

    def charge(self, rows: Tensor, passes: int = 1) -> None:
        if rows is not self._unbooked_rows:
            self._book()
        self._unbooked_rows = rows
        self._unbooked += passes * self._calls

    def _book(self) -> None:
        if self._unbooked:
            rows = self._unbooked_rows.to(self._spent.device)
            self._spent.index_add_(0, rows, torch.full_like(rows, self._unbooked))
            self._unbooked = 0

    def cut_short(self, flagged: Tensor) -> None:
        """Notes that a limit took from these samples a search that they would have had."""
        self.starved |= flagged

    def allows(self, rows: Tensor, passes: int, *, verdict: bool = False) -> Tensor:
        """Whether each entry of `rows`, which may repeat, can have that many more passes.

        An example in hand still gets its verdict once time is up.
        """
        allowed = torch.full_like(rows, verdict or not self.late, dtype=torch.bool)
        if not self.limited and self._ration is None:
            return allowed
        spent = self.spent + torch.bincount(rows, minlength=len(self.spent)) * passes * self._calls
        if self.cap is not None:
            allowed &= (spent <= self.cap - (0 if verdict else self.reserve))[rows]
        self.starved[rows[~allowed]] = True
        return (
            allowed if verdict or self._ration is None else allowed & (spent <= self._ration)[rows]
        )
