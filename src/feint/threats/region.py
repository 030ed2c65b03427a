"""Where a search may go, in the search's own precision."""

from dataclasses import dataclass, replace

from torch import Generator, Tensor

from feint.threats.balls import Ball, LinfBall


@dataclass(frozen=True)
class Region:
    """The perturbations allowed for some samples, each flattened to a row.

    Attributes:
        width: How far a feature can move at most; without bounds, a length on the data's scale.
        origin: The clean inputs, as the model takes them.
        low, high: Bounds on the perturbation, from the domain and the mask. Under Linf
            they include eps.
        radius: eps, as a column. `None` when the smallest perturbation is sought.
        step: In a table, each feature's least move, or 0 if it is continuous.
        groups: In a table, the runs of features of which only one can move.
    """

    ball: Ball
    width: float
    origin: Tensor
    low: Tensor
    high: Tensor
    radius: Tensor | None
    step: Tensor | None = None
    groups: tuple[slice, ...] = ()

    @classmethod
    def around(cls, x: Tensor, ball: Ball, eps: float, bounds: tuple[float, float]) -> "Region":
        """For plain samples, with the same bounds on every feature."""
        origin, (low, high) = x.detach().flatten(1), bounds
        domain = cls(ball, high - low, origin, low - origin, high - origin, None)
        return domain.within(origin.new_full((len(origin), 1), eps))

    @property
    def eps(self) -> Tensor:
        """The radius, for methods that run only with one."""
        assert self.radius is not None
        return self.radius

    @property
    def is_table(self) -> bool:
        """Whether the features are a table's columns, which have no neighbours."""
        return self.step is not None

    @property
    def has_steps(self) -> bool:
        """Whether some column of a table cannot move smoothly."""
        return self.step is not None and bool(self.groups or self.step.any())

    def __getitem__(self, rows: Tensor) -> "Region":
        return replace(
            self,
            origin=self.origin.index_select(0, rows),
            low=self.low.index_select(0, rows),
            high=self.high.index_select(0, rows),
            radius=None if self.radius is None else self.radius[rows],
            step=None if self.step is None else self.step[rows],
        )

    def within(self, radius: Tensor | None) -> "Region":
        """This region, which must have no radius yet, cut down to a ball."""
        low, high = self.low, self.high
        if radius is not None and self.step is not None and not self.ball.counts:
            # A search would waste its budget on moves that it can never complete.
            low, high = (end.where(self.step <= radius, 0.0) for end in (low, high))
        if radius is not None and isinstance(self.ball, LinfBall):
            low, high = low.maximum(-radius), high.minimum(radius)
        return replace(self, low=low, high=high, radius=radius)

    def clip(self, delta: Tensor) -> Tensor:
        return delta.clamp(self.low, self.high)

    def project(self, delta: Tensor) -> Tensor:
        """The nearest allowed perturbation."""
        if self.radius is None or isinstance(self.ball, LinfBall):
            return self.clip(delta)
        return self.ball.project(delta, self.low, self.high, self.radius)

    def cheapest(self, gradient: Tensor, drop: Tensor) -> Tensor:
        """The smallest perturbation in the box that lowers a linear function by `drop`."""
        return self.ball.cheapest(gradient, drop, self.low, self.high)

    def sample(self, generator: Generator) -> Tensor:
        return self.project(self.ball.sample(self.origin, self.eps, generator))

    def diameter(self, limit: float) -> Tensor:
        """The box's size as a column, with no side counted as more than `limit` widths."""
        return self.ball.size((self.high - self.low).clamp(max=limit * self.width))[:, None]

    def pinned(self) -> Tensor:
        """Whether each sample is the only point of its region."""
        pinned = (self.low == self.high).all(1)
        return pinned if self.radius is None else pinned | (self.radius[:, 0] == 0)
