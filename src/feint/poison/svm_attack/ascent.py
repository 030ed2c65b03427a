"""Gradient ascent on an SVM's validation loss (Biggio, Nelson and Laskov, 2012)."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from feint.poison.svm_attack.loss import Labelled, ValidationLoss

_FIRST_STEP, _LAST_STEP = 0.08, 0.002
_PATIENCE, _HALVINGS, _PROGRESS = 10, 6, 0.003
_DRAWS = 8


@dataclass(frozen=True)
class Bounds:
    """Where poison may lie. `width` is the length that each feature's steps are measured in."""

    low: np.ndarray
    high: np.ndarray
    width: np.ndarray

    @classmethod
    def around(cls, x: np.ndarray, low: np.ndarray, high: np.ndarray) -> "Bounds":
        return cls(low, high, np.where(np.isfinite(high - low), high - low, np.ptp(x, axis=0)))

    def clip(self, x: np.ndarray) -> np.ndarray:
        return x.clip(self.low, self.high)


@dataclass
class Climb:
    """One start's steps up to its best: each one's loss and error, and in a plane its place."""

    best: Labelled
    history: list[tuple[float, float]] = field(default_factory=list)
    path: list[np.ndarray] = field(default_factory=list)


def start_signs(starts: int, points: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """The poison's classes at each start: all of one, all of the other, then half of each."""
    first = rng.choice([-1.0, 1.0])
    for start in range(starts):
        signs = np.full(points, first * (-1) ** start)
        if points > 1 and start % 4 >= 2:
            signs[::2] *= -1
        yield signs


def ascend(
    loss: ValidationLoss,
    known: Labelled,
    signs: np.ndarray,
    bounds: Bounds,
    steps: int,
    rng: np.random.Generator,
    advance: Callable[[float], None],
) -> Climb:
    """Climbs from `known` points with flipped labels: retrain, step along the gradient, clip.

    The start is the most harmful of a few draws, since the loss has many peaks.
    Unlike the paper's, steps are measured in the domain's widths, and leave out the features that
    are pressed against a bound. They shrink linearly, and halve when the loss stalls. A point that
    is no support vector has no gradient, and is drawn again.
    """

    def flipped(signs: np.ndarray) -> np.ndarray:
        rows = [rng.choice(np.flatnonzero(known.signs != sign)) for sign in signs]
        return bounds.clip(known.x[rows])

    loss.begin(signs)
    x = max((flipped(signs) for _ in range(_DRAWS)), key=lambda x: loss.retrain(x)[0])
    best, mark, waited, halvings = 0, -np.inf, 0, 0
    climb = Climb(Labelled(x, signs))
    lengths = np.linspace(_FIRST_STEP, _LAST_STEP, steps) * np.sqrt(np.count_nonzero(bounds.width))
    for step in range(steps + 1):
        climb.history.append(loss.retrain(x))
        if x.shape[1] == 2:
            climb.path.append(x)
        if climb.history[step][0] > climb.history[best][0]:
            best, climb.best = step, Labelled(x, signs)
        if step == steps or halvings == _HALVINGS:
            break
        if climb.history[step][0] > mark:
            mark, waited = climb.history[step][0] * (1 + _PROGRESS), 0
        elif (waited := waited + 1) % _PATIENCE == 0:
            halvings, lengths = halvings + 1, lengths / 2
        gradient = loss.gradient() * bounds.width
        idle = ~gradient.any(1)
        gradient[np.where(gradient > 0, x >= bounds.high, x <= bounds.low)] = 0
        if not (gradient.any() or idle.any()):
            break
        sizes = np.linalg.norm(gradient, axis=1, keepdims=True)
        x = bounds.clip(x + lengths[step] * bounds.width * gradient / np.where(sizes > 0, sizes, 1))
        if idle.any():
            x[idle] = flipped(signs[idle])
        advance(1 / steps)
    advance(1 - step / steps)
    del climb.history[best + 1 :], climb.path[best + 1 :]
    return climb
