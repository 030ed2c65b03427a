"""Papernot, McDaniel and Goodfellow's (2016) transfer matrices on MNIST.

    python examples/transfer_matrices.py [mnist.npz] [--out FOLDER]

The file holds `x_train`, `y_train`, `x_test` and `y_test`, with images as bytes. Without one,
MNIST comes from OpenML. Heat maps go to the folder, which must not exist yet.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import fetch_openml
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier
from torch import nn

import feint
from feint import attacks, transfer


def load(file):
    """Training images and labels, then the test set's, with images flattened and in [0, 1]."""
    if file is None:
        x, y = fetch_openml("mnist_784", version=1, return_X_y=True, as_frame=False)
        parts = x[:60_000], y[:60_000], x[60_000:], y[60_000:]
    else:
        with np.load(file) as data:
            parts = [data[name] for name in ("x_train", "y_train", "x_test", "y_test")]
    images = [part.reshape(len(part), -1).astype(np.float32) / 255 for part in parts[::2]]
    return images[0], parts[1].astype(int), images[1], parts[3].astype(int)


def train_network(x, y, epochs=3):
    network = nn.Sequential(
        nn.Unflatten(1, (1, 28, 28)),
        *(nn.Conv2d(1, 16, 5, 2, 2), nn.ReLU(), nn.Conv2d(16, 32, 5, 2, 2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(1568, 128), nn.ReLU(), nn.Linear(128, 10)),
    )
    optimizer = torch.optim.Adam(network.parameters(), 2e-3)
    x, y = torch.from_numpy(x), torch.from_numpy(y)
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).split(100):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(x[rows]), y[rows]).backward()
            optimizer.step()
    return network.eval()


FAMILIES = {
    "DNN": train_network,
    "LR": lambda x, y: LogisticRegression(max_iter=60).fit(x, y),
    "SVM": lambda x, y: LinearSVC(C=0.1, dual=True, max_iter=100, random_state=0).fit(x, y),
    "DT": lambda x, y: DecisionTreeClassifier(random_state=0).fit(x, y),
    "kNN": lambda x, y: KNeighborsClassifier(1).fit(x, y),
}


def papers_attack(family, eps, svm_eps):
    """FGSM, but a step along the weights for the SVM, and the nearest other leaf for the tree."""
    if family == "SVM":
        return feint.L2(svm_eps), attacks.FGSM()
    return feint.Linf(eps), attacks.Exact() if family == "DT" else attacks.FGSM()


def majority_vote(models):
    def predict(x):
        with torch.no_grad():
            votes = [
                model(torch.from_numpy(x)).argmax(1) if name == "DNN" else model.predict(x)
                for name, model in models.items()
            ]
        return np.eye(10)[np.stack(votes)].sum(0).argmax(1)

    return predict


def show(title, shares):
    print(f"\n{title}\n{(100 * shares).round(1).to_string()}", flush=True)


def within_families(x, y, test, out):
    """Five models of each family, trained on disjoint fifths."""
    fifths = dict(zip("ABCDE", np.array_split(np.arange(len(x)), 5), strict=True))
    for family, train in FAMILIES.items():
        models = {name: train(x[rows], y[rows]) for name, rows in fifths.items()}
        table = transfer.matrix(models, *test, *papers_attack(family, 0.3, 1.5))
        show(f"{family} to {family}: % misclassified", table.published_rates)
        table.plot(published=True).savefig(out / f"within-{family}.png")


def across_families(x, y, test, out):
    """One model of each family, and their majority vote as one more target."""
    models = {family: train(x, y) for family, train in FAMILIES.items()}
    targets = models | {"vote": majority_vote(models)}
    rows = [
        transfer.matrix(targets, *test, *papers_attack(family, 0.25, 5), sources=[family])
        for family in models
    ]
    show("The paper's attacks: % misclassified", pd.concat(row.published_rates for row in rows))

    table = transfer.matrix(targets, *test, feint.Linf(0.25), sources=list(models), steps=10)
    show("Feint's default: % fooled, of those right before", table.rates)
    show("Random noise", table.noise)
    show("Clean accuracy", table.targets["right"] / table.samples)
    table.plot().savefig(out / "across.png")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", type=Path)
    parser.add_argument("--out", type=Path, default=Path("transfer-matrices"))
    parser.add_argument("--train", type=int, default=60_000, help="how many training images")
    parser.add_argument("--test", type=int, default=500, help="how many test images")
    options = parser.parse_args()
    if options.out.exists():
        parser.error(f"{options.out} exists already; name a new folder with --out")

    began = time.monotonic()
    torch.manual_seed(0)
    warnings.simplefilter("ignore", ConvergenceWarning)
    x, y, *test = load(options.file)
    x, y, test = x[: options.train], y[: options.train], [part[: options.test] for part in test]
    options.out.mkdir(parents=True)
    within_families(x, y, test, options.out)
    across_families(x, y, test, options.out)
    print(f"\nThat took {time.monotonic() - began:.0f} s. The heat maps are in {options.out}.")


if __name__ == "__main__":
    main()
