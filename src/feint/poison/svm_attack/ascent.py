"""Gradient ascent on an SVM's validation loss (Biggio, Nelson and Laskov, 2012)."""

from dataclasses import dataclass, field

import numpy as np

from feint.core.progress import Progress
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

    def clip(self, x: np.ndarray) -> np.ndarray:
        return x.clip(self.low, self.high)


@dataclass
class Climb:
    """One start's steps up to its best: each one's loss and error, and in a plane its place."""

    best: Labelled
    history: list[tuple[float, float]] = field(default_factory=list)
    path: list[np.ndarray] = field(default_factory=list)


def best_climb(
    loss: ValidationLoss,
    points: int,
    bounds: Bounds,
    starts: int,
    steps: int,
    rng: np.random.Generator,
    bar: Progress,
) -> Climb:
    """The climb that ends highest, once its poison is rounded to the training set's dtypes.

    The poison is all of one class, then all of the other, then twice half of each.
    """
    first, climbs = rng.choice([-1.0, 1.0]), []
    for start in range(starts):
        bar.block(slice(start, start + 1), 0, 1)
        bar.stage(f"Start {start + 1} of {starts}", 1)
        signs = np.full(points, first * (-1) ** start)
        if points > 1 and start % 4 >= 2:
            signs[::2] *= -1
        climb = ascend(loss, signs, bounds, steps, rng, bar)
        climb.best = Labelled(loss.table.rounded(climb.best.x), signs)
        climbs.append((loss.retrain(climb.best.x)[0], climb))
    return max(climbs, key=lambda entry: entry[0])[1]


def ascend(
    loss: ValidationLoss,
    signs: np.ndarray,
    bounds: Bounds,
    steps: int,
    rng: np.random.Generator,
    bar: Progress,
) -> Climb:
    """Climbs from known points with flipped labels: retrain, step along the gradient, clip.

    The start is the most harmful of a few draws, since the loss has many peaks.
    Unlike the paper's, steps are measured in the domain's widths, and leave out the features that
    are pressed against a bound. They shrink linearly, and halve when the loss stalls. A point that
    is no support vector has no gradient, and is drawn again.
    """
    known = loss.known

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
        bar.advance(1 / steps)
    bar.advance(1 - step / steps)
    del climb.history[best + 1 :], climb.path[best + 1 :]
    return climb
