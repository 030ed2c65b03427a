"""Poisons an SVM, and measures the damage on the user's own estimator."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from sklearn.svm import SVC, LinearSVC

from feint.core import checks
from feint.core.call import Call
from feint.core.findings import Finding
from feint.core.json_values import plain
from feint.core.options import Options
from feint.core.outcome import Cost
from feint.errors import InputError
from feint.poison.data import Rows, flat_labels, labels_like, pair
from feint.poison.implicit import TrainingObjective, unsupported
from feint.poison.retrain.estimators import Retrainer, quiet_fits, steps_and_learner
from feint.poison.svm_attack.ascent import Bounds, Climb, best_climb
from feint.poison.svm_attack.loss import Labelled, ValidationLoss
from feint.poison.svm_attack.outcome import PoisonedSVM
from feint.poison.svm_attack.solvers import KERNELS
from feint.threats.domains import Pixels
from feint.threats.norms import Linf
from feint.threats.tabular.columns import Columns

_SURFACE, _BOUNDARY = 21, 80
_OUTSIDE = Finding(
    "rows_outside_domain",
    "Most training rows lie outside the domain: they range from {low:.4g} to {high:.4g}. Check "
    "that the domain is in the data's units.",
)
_NOT_HELD_OUT = Finding(
    "not_held_out",
    "Errors are on the validation set, which the poison was fitted to, so they overstate the "
    "damage. Pass test=(x, y) for held-out figures.",
)
_NO_DAMAGE = Finding(
    "no_damage_found",
    "This search did no damage, which does not show that none can be done. Try more points, more "
    "starts or a wider domain.",
)


def svm(
    estimator: Any,
    *,
    train: tuple[Any, Any],
    validation: tuple[Any, Any],
    test: tuple[Any, Any] | None = None,
    points: int = 1,
    domain: Any = None,
    starts: int | None = None,
    steps: int = 150,
    seed: int = 0,
    progress: bool | None = None,
) -> PoisonedSVM:
    """Finds the training points that, once added, raise an SVM's hinge loss the most.

    Args:
        estimator: An `SVC` with a linear, RBF or polynomial kernel, a `LinearSVC`, or a pipeline
            that ends in one. Fitted or not, only its settings are used.
        train: The clean training set (x, y), with any two labels. x is an array, a tensor or a
            data frame of numbers.
        validation: The attacker's own samples, whose loss is raised.
        test: Samples that the attack never sees, on which errors are reported.
        points: How many points to add. They climb together.
        domain: `(low, high)`, as numbers or with an entry per feature. `None` keeps each feature
            within its range in the training set.
        starts: How many label-flipped starts to climb from, in both classes. By default 8, or
            4 above 1,000 training points.
        steps: The most steps from each start.
        seed: The same seed gives the same result.
        progress: Whether to show a bar. By default, for long work in a terminal or notebook.

    >>> from sklearn.datasets import load_digits
    >>> x, y = load_digits(n_class=2, return_X_y=True)
    >>> sets = {"train": (x[:30], y[:30]), "validation": (x[30:200], y[30:200])}
    >>> result = svm(SVC(kernel="linear"), **sets, test=(x[200:], y[200:]), starts=2, steps=40)
    >>> result.x.shape, result.error > result.flip_error
    ((1, 64), True)
    """
    _check_learner(steps_and_learner(estimator)[1])
    table = Rows(pair("train", train)[0], "train")
    if starts is None:
        starts = 8 if len(table.values) <= 1000 else 4
    for name, value in (("points", points), ("starts", starts), ("steps", steps)):
        checks.integer(name, value)
    classes = _two_classes(flat_labels("train", train[1], len(table.values)))
    clean_set = _labelled("train", train, table, classes)
    own_set = _labelled("validation", validation, table, classes)
    test_set = own_set if test is None else _labelled("test", test, table, classes)
    bounds = _bounds(table, domain)
    with Call(Options(seed=seed, progress=progress)) as call:
        retrainer, rng = Retrainer(estimator, seed), np.random.default_rng(seed)

        def retrain(rows: Labelled) -> Any:
            return retrainer(table.feed(rows.x), rows.labels(classes))

        def damage(model: Any, rows: Labelled = test_set) -> tuple[float, float]:
            return rows.damage(model.decision_function(table.feed(rows.x)))

        clean = retrain(clean_set)
        with quiet_fits():
            loss = ValidationLoss(clean, table, clean_set, own_set, points)
            climb = best_climb(loss, points, bounds, starts, steps, rng, call.progress(starts + 1))
            poison = climb.best
            model = retrain(clean_set + poison)
            plane = _plane(loss, climb, bounds, clean_set, clean, model) if climb.path else {}
        climb.history[-1] = damage(model, own_set)
        clean_error, error = damage(clean)[1], damage(model)[1]
        flip_errors = [damage(retrain(rows))[1] for rows in _random_flips(clean_set, points, rng)]

        findings = retrainer.findings
        if (bounds.clip(clean_set.x) != clean_set.x).any(1).mean() > 0.5:
            findings.append(_OUTSIDE.format(low=clean_set.x.min(), high=clean_set.x.max()))
        if test is None:
            findings.append(_NOT_HELD_OUT)
        if error <= clean_error:
            findings.append(_NO_DAMAGE)
        options = {"points": int(points), "starts": int(starts), "steps": int(steps)}
        return PoisonedSVM(
            x=table.like_x(poison.x),
            y=labels_like(train[1], poison.labels(classes)),
            history=pd.DataFrame(climb.history, columns=["loss", "error"]).rename_axis("step"),
            model=model,
            clean_error=clean_error,
            error=error,
            flip_errors=np.array(flip_errors),
            train_size=len(clean_set.x),
            test_size=len(test_set.x),
            held_out=test is not None,
            **plane,
            findings=findings,
            cost=Cost(0, loss.gradients, call.seconds, loss.fits + retrainer.fits),
            settings=retrainer.settings(**options, domain=plain([bounds.low, bounds.high])),
        )


def _check_learner(learner: Any) -> None:
    if type(learner) is LinearSVC:
        TrainingObjective.of(learner)
    elif type(learner) is not SVC:
        raise unsupported(learner, "scikit-learn's SVC or LinearSVC, alone or ending a pipeline")
    elif learner.kernel not in KERNELS:
        raise InputError(f"The SVC's kernel must be one of {KERNELS}, not {learner.kernel!r}.")


def _two_classes(labels: np.ndarray) -> np.ndarray:
    classes = np.unique(labels)
    if len(classes) != 2:
        raise InputError(
            f"poison.svm attacks a binary SVM, and the training set has {len(classes)} "
            f"{'class' if len(classes) == 1 else 'classes'}. Keep the rows of exactly two classes, "
            "or label one class against the rest."
        )
    return classes


def _labelled(name: str, data: Any, table: Rows, classes: np.ndarray) -> Labelled:
    x, y = pair(name, data)
    values = table.encode(x, name)
    signs = dict(zip(classes.tolist(), (-1.0, 1.0), strict=True))
    labels = flat_labels(name, y, len(values)).tolist()
    for row, label in enumerate(labels):
        if label not in signs:
            raise InputError(
                f"{name} holds the label {label!r}, first in row {row}, but the training set's two "
                f"classes are {classes.tolist()}. Leave those rows out."
            )
    return Labelled(values, np.array([signs[label] for label in labels]))


def _bounds(table: Rows, domain: Any) -> Bounds:
    x = table.values
    domain = Linf(domain=domain).domain
    if isinstance(domain, Pixels | Columns):
        raise InputError(
            "domain must be (low, high) here, as numbers or per feature: (0, 255) for uint8 images."
        )
    if not isinstance(domain, tuple):
        return Bounds(x.min(0), x.max(0), np.ptp(x, axis=0))
    shape = table.x.shape[1:]
    try:
        low, high = table.inwards(*(np.broadcast_to(end, shape).ravel() for end in domain))
    except ValueError:
        raise InputError(
            f"The domain's bounds must be numbers, or have a sample's shape, {tuple(shape)}."
        ) from None
    if (low > high).any():
        raise InputError(
            f"The domain holds no value that {table.names[(low > high).argmax()]} can take."
        )
    return Bounds(low, high, np.where(np.isfinite(high - low), high - low, np.ptp(x, axis=0)))


def _random_flips(train: Labelled, points: int, rng: np.random.Generator) -> list[Labelled]:
    """Training sets with as many labels flipped as there are poison points."""
    count, flips = len(train.x), []
    for _ in range(10 if count <= 1000 else 3):
        # One row of each class is spared, so that both remain.
        spared = [rng.choice(np.flatnonzero(train.signs == sign)) for sign in (-1, 1)]
        signs = train.signs.copy()
        signs[rng.permutation(np.delete(np.arange(count), spared))[:points]] *= -1
        flips.append(Labelled(train.x, signs))
    return flips


def _plane(
    loss: ValidationLoss, climb: Climb, bounds: Bounds, train: Labelled, clean: Any, model: Any
) -> dict[str, Any]:
    """What the picture of two features needs: the loss as the first point moves, and scores."""
    path, poison, table = np.array(climb.path), climb.best, loss.table
    seen = np.vstack([train.x, *path])
    low = np.where(np.isfinite(bounds.low), bounds.low, seen.min(0))
    high = np.where(np.isfinite(bounds.high), bounds.high, seen.max(0))

    def over(low: np.ndarray, high: np.ndarray, size: int, measure: Callable) -> pd.DataFrame:
        across, up = np.linspace(low, high, size).T
        places = np.stack(np.meshgrid(across, up), -1).reshape(-1, 2)
        index, columns = pd.Index(up, name=table.names[1]), pd.Index(across, name=table.names[0])
        return pd.DataFrame(np.reshape(measure(places), (size, size)), index, columns)

    def losses(places: np.ndarray) -> list[float]:
        loss.begin(poison.signs)
        return [loss.retrain(np.vstack([place, poison.x[1:]]))[0] for place in places]

    view = np.minimum(low, seen.min(0)), np.maximum(high, seen.max(0)), _BOUNDARY
    return {
        "path": path,
        "surface": over(low, high, _SURFACE, losses),
        "clean_boundary": over(*view, lambda x: clean.decision_function(table.feed(x))),
        "boundary": over(*view, lambda x: model.decision_function(table.feed(x))),
        "train_x": train.x,
        "train_y": train.labels(steps_and_learner(clean)[1].classes_),
    }
