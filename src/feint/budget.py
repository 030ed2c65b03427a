"""The limits that the user set on queries and time."""

import time

import torch
from torch import Tensor


class Budget:
    """Counts the model passes of each sample in a block.

    Attributes:
        verdicts: How many verdicts each sample gets: one for each eps.
        reserve: Passes per sample that are held back for them.
        starved: Whether a sample has ever been refused.
    """

    def __init__(
        self,
        count: int,
        device: torch.device,
        cap: int | None,
        deadline: float | None,
        verdicts: int,
    ) -> None:
        self.cap, self._deadline, self.verdicts = cap, deadline, verdicts
        self.reserve = 0
        self.spent = torch.zeros(count, dtype=torch.long, device=device)
        self.starved = torch.zeros(count, dtype=torch.bool, device=device)

    @property
    def limited(self) -> bool:
        return self.cap is not None or self._deadline is not None

    def charge(self, rows: Tensor, passes: int = 1) -> None:
        self.spent.index_add_(0, rows, torch.full_like(rows, passes))

    def allows(self, rows: Tensor, passes: int, *, verdict: bool = False) -> Tensor:
        """Whether each entry of `rows`, which may repeat, can have that many more passes.

        An example in hand still gets its verdict once time is up.
        """
        late = not verdict and self._deadline is not None and time.monotonic() > self._deadline
        allowed = torch.full_like(rows, not late, dtype=torch.bool)
        if self.cap is not None:
            wanted = torch.bincount(rows, minlength=len(self.spent)) * passes
            allowed &= (self.spent + wanted <= self.cap - (0 if verdict else self.reserve))[rows]
        if self.limited:
            self.starved[rows[~allowed]] = True
        return allowed
