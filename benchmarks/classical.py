"""L2 distances and times on classical models, beside ART's attacks for each family."""

import warnings

import numpy as np
import pandas as pd
from art.attacks.evasion import CarliniL2Method, DecisionTreeAttack, DeepFool, HopSkipJump
from art.estimators.classification import BlackBoxClassifier, SklearnClassifier, XGBoostClassifier
from cases import machine, parser, timed
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from tables import FAMILIES, fitted, load_table

import feint


def art_attacks(family, model, width):
    if family == "boosting":
        wrapped = XGBoostClassifier(
            model, clip_values=(0, 1), nb_features=width, nb_classes=model.n_classes_
        )
    elif family == "svm":  # ART's own wrapper needs probabilities.
        count = len(model.classes_)
        wrapped = BlackBoxClassifier(
            lambda x: np.eye(count)[model.predict(x)], (width,), count, clip_values=(0, 1)
        )
    else:
        wrapped = SklearnClassifier(model, clip_values=(0, 1))
    yield "HopSkipJump", HopSkipJump(wrapped, verbose=False)
    if family == "tree":
        yield "DecisionTreeAttack", DecisionTreeAttack(wrapped, offset=1e-6, verbose=False)
    if family == "logistic":
        yield "DeepFool", DeepFool(wrapped, verbose=False)
        yield "CarliniL2", CarliniL2Method(wrapped, verbose=False)


def starts(model, x, free, others):
    """For each row, another that the model labels differently. ART often finds none in noise."""
    candidates = (np.where(free, others, row) for row in x)
    return np.stack(
        [
            rows[(model.predict(rows) != label).argmax()]
            for rows, label in zip(candidates, model.predict(x), strict=True)
        ]
    )


def art_best(family, model, x, free, others):
    """The attack with the least median distance. An example counts if it could exist."""
    runs = []
    for name, attack in art_attacks(family, model, x.shape[1]):
        np.random.seed(0)
        mask = (
            {"mask": free.astype(np.float32), "x_adv_init": starts(model, x, free, others)}
            if name == "HopSkipJump"
            else {}
        )
        with warnings.catch_warnings(action="ignore"):
            examples, seconds = timed(attack.generate, x, **mask)
        examples = examples.clip(0, 1)
        valid = (model.predict(examples) != model.predict(x)) & np.isclose(examples, x)[
            :, ~free
        ].all(1)
        distances = np.where(valid, np.linalg.norm(examples - x, axis=1), np.inf)
        runs.append((np.median(distances), seconds, name, distances))
    median, seconds, name, _ = min(runs, key=lambda run: run[:2])
    return name, median, seconds, np.min([run[3] for run in runs], 0)


def compare(folder, data, family, count):
    train, test, y_train, y_test = load_table(folder, data)
    model = core = FAMILIES[family]()
    threat, encode = feint.L2(), np.asarray
    if isinstance(train, pd.DataFrame):
        text = list(train.select_dtypes(exclude="number"))
        numbers = [name for name in train if name not in text]
        steps = make_column_transformer(
            (OneHotEncoder(handle_unknown="ignore"), text),
            remainder="passthrough",
            sparse_threshold=0,
        )
        model, encode = make_pipeline(steps, core), steps.transform
        columns = feint.Columns.of(
            train, bounds=dict.fromkeys(numbers, (0, 1)), scale=1, continuous=numbers
        )
        threat = feint.L2(domain=columns)
    fitted(model, train, y_train)
    rows = test[model.predict(test) == y_test][:count]
    matrix = encode(rows)
    free = np.arange(matrix.shape[1]) >= matrix.shape[1] - (
        len(numbers) if model is not core else matrix.shape[1]
    )
    name, median, seconds, least = art_best(family, core, matrix, free, encode(test[-200:]))
    result, own = timed(feint.attack, model, rows, None, threat)
    larger = (result.distance > least * (1 + 1e-4)).sum()
    print(
        f"| {data} | {family} | {name} | {median:.4g} | {np.median(result.distance):.4g} | {larger} | {seconds:.1f} | {own:.2f} | {seconds / own:.0f} |",
        flush=True,
    )


def thousand_rows(folder, data, family):
    train, test, y_train, y_test = load_table(folder, data)
    model = FAMILIES[family]()
    if isinstance(train, pd.DataFrame):
        text = list(train.select_dtypes(exclude="number"))
        model = make_pipeline(
            make_column_transformer(
                (OneHotEncoder(handle_unknown="ignore"), text), remainder="passthrough"
            ),
            model,
        )
    fitted(model, train, y_train)
    norms = (feint.Linf, feint.L2, feint.L1, feint.L0)
    times = [timed(feint.evaluate, model, test, y_test, norm())[1] for norm in norms]
    print(
        f"| {data} | {family} | " + " | ".join(f"{seconds:.1f}" for seconds in times) + " |",
        flush=True,
    )


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument(
        "--rows",
        type=int,
        default=4,
        help="rows per case, since ART is slow; 0 times Feint alone on 1,000",
    )
    arguments = options.parse_args()
    print(machine("cpu"))
    feint.attack(fitted(FAMILIES["tree"](), [[0], [1]], [0, 1]), [[0.0]], None, feint.L2())
    for data in ("spambase", "nsl-kdd", "mnist"):
        for family in FAMILIES if arguments.rows else ("logistic", "tree"):
            if arguments.only in f"{data} {family}" and arguments.rows:
                compare(arguments.folder, data, family, arguments.rows)
            elif arguments.only in f"{data} {family}":
                thousand_rows(arguments.folder, data, family)
