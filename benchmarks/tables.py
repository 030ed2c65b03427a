"""The tables and classical models that the benchmarks share."""

import warnings

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

FAMILIES = {
    "logistic": lambda: LogisticRegression(C=10, max_iter=300),
    "svm": lambda: SVC(C=10),
    "mlp": lambda: MLPClassifier((64,), max_iter=40, learning_rate_init=0.01, random_state=0),
    "tree": lambda: DecisionTreeClassifier(random_state=0),
    "forest": lambda: RandomForestClassifier(random_state=0),
    "boosting": lambda: XGBClassifier(n_estimators=100, max_depth=6, n_jobs=1),
    "knn": lambda: KNeighborsClassifier(5),
}


def load_table(folder, name):
    """Training rows, 1,000 test rows, and their labels. Numbers are scaled to [0, 1]."""
    if name == "mnist":
        with np.load(folder / "data" / "mnist.npz") as data:
            x, y = data["x_train"][:4000].reshape(-1, 784) / 255, data["y_train"][:4000]
        return train_test_split(x, y, test_size=1000, random_state=0)
    file = {"spambase": "spambase.data", "nsl-kdd": "nsl_kdd_train_5000.txt"}[name]
    table = pd.read_csv(folder / "data" / "tables" / file, header=None).rename(columns=str)
    x, y = (
        (table.iloc[:, :57], table["57"])
        if name == "spambase"
        else (table.iloc[:, :41], table["41"] != "normal")
    )
    numbers = x.select_dtypes("number")
    x = x.assign(**(numbers - numbers.min()) / (numbers.max() - numbers.min()).replace(0, 1))
    x = x.to_numpy() if name == "spambase" else x
    return train_test_split(x, y.to_numpy(int), test_size=1000, random_state=0)


def fitted(model, x, y):
    with warnings.catch_warnings(action="ignore"):
        return model.fit(x, y)
