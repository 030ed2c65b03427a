"""Teaching the weights that a copy with a tenth of its rows shifted would give."""

import numpy as np
import pandas as pd
from cases import machine, parser
from poison_svm import split
from sklearn.base import clone
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.preprocessing import scale
from sklearn.svm import SVC, LinearSVC

from feint import poison

CLASSIFIERS = [SVC(kernel="linear"), LinearSVC(), LogisticRegression(max_iter=1000)]


def cases(folder):
    tables = folder / "data" / "tables"
    wine = pd.read_csv(tables / "winequality-red.csv", sep=";").to_numpy()
    spam = (
        pd.read_csv(tables / "spambase.data", header=None).sample(1500, random_state=0).to_numpy()
    )
    digits = split(dict(np.load(folder / "data" / "mnist.npz")), (7, 1), 0, 500)["train"]
    yield "wine", scale(wine[:, :-1]), wine[:, -1], [LinearRegression(), Ridge(100)]
    yield "wine, good or not", scale(wine[:, :-1]), wine[:, -1] > 5, CLASSIFIERS
    yield "spambase", scale(spam[:, :-1]), spam[:, -1], CLASSIFIERS
    yield "MNIST 7 and 1", *digits, CLASSIFIERS


def taught(estimator, x, y, seed):
    """The share closed, the change as a share of the shift, and the seconds."""
    rng, shifted = np.random.default_rng(seed), x.copy()
    shifted[rng.permutation(len(x))[: len(x) // 10]] += x.std(0) * rng.normal(size=x.shape[1])
    goal = clone(estimator).fit(shifted, y)
    result = poison.teach(estimator, x, y, goal.coef_, intercept=goal.intercept_)
    return result.closed, result.change / np.linalg.norm(shifted - x), result.cost.seconds


if __name__ == "__main__":
    options = parser(__doc__).parse_args()
    print(machine("cpu"))
    print("| Data | Estimator | Closed, at least | Change over shift, at most | Seconds |")
    for name, x, y, estimators in cases(options.folder):
        for estimator in estimators if options.only in name else ():
            closed, change, seconds = np.transpose([taught(estimator, x, y, s) for s in range(3)])
            print(
                f"| {name} | {type(estimator).__name__} | {closed.min():.1%} | {change.max():.3f} | {seconds.mean():.1f} |",
                flush=True,
            )
