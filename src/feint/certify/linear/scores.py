"""A linear classifier's scores as linear functions of a perturbation, with their rounding."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.certify.base import block_of
from feint.certify.linear.halfspace import allowing_for, either_way, least_move
from feint.certify.linear.polytope import LatticeRow, Limits, Move, nearest
from feint.models.estimators.agreement import RoundedScores
from feint.models.estimators.copies import Copy
from feint.models.estimators.smooth import Linear
from feint.search.search import Search
from feint.threats.balls import Ball
from feint.threats.block import Lattice


@dataclass(frozen=True)
class Constraints:
    """Conditions rates @ delta >= needs on one sample.

    Rounding can move each by `noise`, and by `drift` @ |delta| more. An example that clears them by
    `tolerance` holds in any batch.
    """

    rates: np.ndarray
    needs: np.ndarray
    noise: np.ndarray
    drift: np.ndarray
    tolerance: float

    def __getitem__(self, some: Any) -> "Constraints":
        parts = (self.rates[some], self.needs[some], self.noise[some], self.drift[some])
        return Constraints(*parts, self.tolerance)

    def with_opposites(self) -> "Constraints":
        """These conditions, and then each one's reverse."""
        both = self[np.tile(np.arange(len(self.needs)), 2)]
        both.rates[len(self.needs) :] *= -1
        both.needs[len(self.needs) :] *= -1
        return both

    def nearest(
        self, p: float, box: LatticeRow, cutoff: float, limits: Limits, overshoot: float
    ) -> Move:
        """The least move that meets the conditions with room for the solver's tolerance."""
        room = overshoot * (self.tolerance + 1e-6 * abs(self.needs.max()))
        return nearest(p, self.rates, self.needs + room, box, cutoff, limits)

    def bound(self, p: float, box: LatticeRow, cutoff: float, limits: Limits) -> float:
        """No move that meets the conditions, however they are rounded, is smaller than this."""
        reach = cutoff * (1 + 1e-6)
        room = np.maximum(-box.low, box.high).clip(max=reach if p else np.inf)
        drift = self.drift * np.where(self.drift > 0, room, 0)
        needs = self.needs - self.noise - drift.sum(1)
        return min(reach, nearest(p, self.rates, needs, box, reach, limits)[1])


@dataclass(frozen=True)
class Overtaking:
    """Conditions rate @ delta >= need, one for each of some `rows` of a lattice."""

    rows: Tensor
    rate: Tensor
    need: Tensor
    lattice: Lattice
    reversible: Tensor | None = None

    def __getitem__(self, some: Tensor) -> "Overtaking":
        reversible = None if self.reversible is None else self.reversible[some]
        return Overtaking(
            self.rows[some], self.rate[some], self.need[some], self.lattice, reversible
        )

    def least_move(self, ball: Ball, cutoff: Tensor, work: float) -> tuple[Tensor, Tensor]:
        lattice = self.lattice.of(self.rows)
        if self.reversible is not None and self.reversible.any():
            lattice = either_way(lattice, self.reversible)
        return least_move(ball, self.rate, self.need, lattice, cutoff, work)


class LinearScores:
    """A block's samples before a linear model.

    Attributes:
        values: Each sample's score for each class, or for each one-vs-one duel.
        lattice, widest: Where examples lie, and where proofs must hold.
        gradients: Each score's gradient over a search's features.
    """

    def __init__(self, search: Search, copy: Copy[Linear]) -> None:
        linear, block = copy.classifier, block_of(search)
        self.count = len(linear.weights)
        self._block, self.lattice, self.widest = block, block.lattice, block.widest_lattice
        self._judges_tolerance, self._terms = search.judge.tolerance, linear.weights.shape[1] + 8
        self.gradients = torch.from_numpy(copy.preprocessor.gradients(linear.weights.numpy()))
        points = block.for_model(block.inputs).double().numpy()
        self._copied = RoundedScores(linear, copy.preprocessor, points)
        self.values = torch.from_numpy(self._copied.values).sub_(copy.shift)
        self._drift, self._shift_noise = torch.from_numpy(self._copied.drift), copy.shift_noise

    def overtake(self, rows: Tensor, winner: Tensor, loser: Tensor, overshoot: float) -> Overtaking:
        """What takes a class past another, by `overshoot` times the tolerance."""
        rate, need, noise, _ = self._gap(rows, winner, loser)
        return Overtaking(rows, rate, need + overshoot * self._tolerance(rows, noise), self.lattice)

    def may_overtake(self, rows: Tensor, winner: Tensor, loser: Tensor) -> Overtaking:
        """The same, with rounding on the attacker's side. Every move that succeeds meets it."""
        rate, need, noise, drift = self._gap(rows, winner, loser)
        rate, reversible = allowing_for(drift, rate)
        return Overtaking(rows, rate, need - noise, self.widest, reversible)

    def constraints(self, rows: Tensor, winner: Tensor, loser: Tensor | None) -> Constraints:
        """`rows` repeats one sample. Without a `loser`, the score must be positive."""
        gap = self._gap(rows, winner, loser)
        rates, needs, noise, drift = (part.numpy() for part in gap)
        return Constraints(rates, needs, noise, drift, float(self._tolerance(rows, gap[2]).max()))

    def may_overflow(self, rows: Tensor) -> bool:
        """Whether a score can reach infinity, where classes tie whichever was ahead.

        A column that neither eps nor a bound limits counts where it stands.
        """
        reach = self._block.radius if self._block.ball.p else math.inf
        moves = self.widest.high[rows].maximum(-self.widest.low[rows]).clamp_(max=reach)
        drift = self._block.rates(rows, self._drift.amax(0).expand(len(rows), -1)).abs()
        growth = torch.linalg.vecdot(drift, moves.nan_to_num_(0, 0))
        noise = torch.from_numpy(self._copied.most_noise)[rows] + growth
        return bool((noise >= self._copied.overflow_noise).any())

    def _tolerance(self, rows: Tensor, noise: Tensor) -> Tensor:
        """The judge's goes by the scores' size, which misses large terms that cancel."""
        return self._judges_tolerance[rows].maximum(noise / self._terms)

    def _noise(self, rows: Tensor, scores: Tensor) -> Tensor:
        noise = self._copied.noise_at(rows.numpy(), scores.numpy())
        return torch.from_numpy(noise) + self._shift_noise

    def _gap(self, rows: Tensor, winner: Tensor, loser: Tensor | None) -> tuple[Tensor, ...]:
        gradients, need = self.gradients[winner], -self.values[rows, winner]
        noise, drift = self._noise(rows, winner), self._drift[winner]
        if loser is not None:
            gradients, need = gradients - self.gradients[loser], need + self.values[rows, loser]
            noise, drift = noise + self._noise(rows, loser), drift + self._drift[loser]
        rates = self._block.rates(rows, gradients)
        return rates, need, noise, self._block.rates(rows, drift).abs()
