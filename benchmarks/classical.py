"""Classical models on tables, beside ART and Veritas."""

import warnings

import numpy as np
import pandas as pd
import veritas
from art.attacks.evasion import CarliniL2Method, DecisionTreeAttack, DeepFool, HopSkipJump
from art.estimators.classification import BlackBoxClassifier, SklearnClassifier, XGBoostClassifier
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

import feint
from benchmarks.cases import arrays
from benchmarks.harness import Table, timed

FAMILIES = {
    "logistic": lambda: LogisticRegression(C=10, max_iter=300),
    "svm": lambda: SVC(C=10),
    "mlp": lambda: MLPClassifier((64,), max_iter=40, learning_rate_init=0.01, random_state=0),
    "tree": lambda: DecisionTreeClassifier(random_state=0),
    "forest": lambda: RandomForestClassifier(random_state=0),
    "boosting": lambda: XGBClassifier(n_estimators=100, max_depth=6, n_jobs=1),
    "knn": lambda: KNeighborsClassifier(5),
}
ROWS = {"spambase": 5, "nsl-kdd": 3, "mnist": 2}  # few, since ART is slow
VERITAS_SECONDS = 0.1  # a row


def load_table(run, name):
    """Training rows, 1,000 test rows, and their labels. Numbers are scaled to [0, 1]."""
    tables = run.folder / "data" / "tables"
    if name == "mnist":
        x, y = arrays(run, "mnist", "train")
        x, y = x[:4000].reshape(-1, 784) / 255, y[:4000]
    elif name == "spambase":
        table = pd.read_csv(tables / "spambase.data", header=None).rename(columns=str)
        x, y = _scaled(table.iloc[:, :57]).to_numpy(), table["57"].to_numpy(int)
    else:
        table = pd.read_csv(tables / "nsl_kdd_train_5000.txt", header=None).rename(columns=str)
        x, y = _scaled(table.iloc[:, :41]), (table["41"] != "normal").to_numpy(int)
    return train_test_split(x, y, test_size=1000, random_state=0)


def _scaled(frame):
    numbers = frame.select_dtypes("number")
    return frame.assign(**(numbers - numbers.min()) / (numbers.max() - numbers.min()).replace(0, 1))


def fitted(family, x, y):
    """For a frame, a pipeline that puts its text columns first, one-hot."""
    model = FAMILIES[family]()
    if isinstance(x, pd.DataFrame):
        text = (OneHotEncoder(handle_unknown="ignore"), list(x.select_dtypes(exclude="number")))
        steps = make_column_transformer(text, remainder="passthrough", sparse_threshold=0)
        model = make_pipeline(steps, model)
    with warnings.catch_warnings(action="ignore"):
        return model.fit(x, y)


def _art_attacks(family, model, width):
    classes, box = len(model.classes_), {"clip_values": (0, 1)}
    if family == "boosting":
        wrapped = XGBoostClassifier(model, nb_features=width, nb_classes=classes, **box)
    elif family == "svm":  # ART's own wrapper needs probabilities.
        wrapped = BlackBoxClassifier(
            lambda x: np.eye(classes)[model.predict(x)], (width,), classes, **box
        )
    else:
        wrapped = SklearnClassifier(model, **box)
    yield HopSkipJump(wrapped, verbose=False)
    if family == "tree":
        yield DecisionTreeAttack(wrapped, offset=1e-6, verbose=False)
    if family == "logistic":
        yield DeepFool(wrapped, verbose=False)
        yield CarliniL2Method(wrapped, verbose=False)


def _by_art(family, model, x, free, others):
    """The attack with the least median, that median, its seconds, and each row's least distance.

    An example counts if it changes only the `free` columns.
    """
    labels, tried = model.predict(x), []
    # ART often finds no starting point in noise, so it gets a row of another class.
    mixed = [np.where(free, others, row) for row in x]
    starts = [
        rows[(model.predict(rows) != y).argmax()] for rows, y in zip(mixed, labels, strict=True)
    ]
    for attack in _art_attacks(family, model, x.shape[1]):
        np.random.seed(0)
        options = {}
        if isinstance(attack, HopSkipJump):
            options = {"mask": free.astype(np.float32), "x_adv_init": np.stack(starts)}
        with warnings.catch_warnings(action="ignore"):
            examples, seconds = timed(attack.generate, x, **options)
        examples = examples.clip(0, 1)
        valid = (model.predict(examples) != labels) & np.isclose(examples, x)[:, ~free].all(1)
        distances = np.where(valid, np.linalg.norm(examples - x, axis=1), np.inf)
        tried.append((np.median(distances), seconds, type(attack).__name__, distances))
    median, seconds, name, _ = min(tried, key=lambda each: each[:2])
    return name, median, seconds, np.min([each[3] for each in tried], 0)


def classical(run):
    cases = run.cases([(f"{data} {family}", data, family) for data in ROWS for family in FAMILIES])
    tables = {data: load_table(run, data) for data in {data for _, data, _ in cases}}
    feint.attack(fitted("tree", [[0], [1]], [0, 1]), [[0.0]], None, feint.L2())  # Imports.
    table = Table(
        "classical",
        *("Data, rows", "Model", "ART's best", "Its median", "Feint's", "Rows where ART is nearer"),
        *("ART, s", "Feint, s", "Ratio"),
    )
    for _, data, family in cases:
        train, test, y_train, y_test = tables[data]
        model = fitted(family, train, y_train)
        rows = test[model.predict(test) == y_test][: run.count(ROWS[data])]
        core, encode, threat, numbers = model, np.asarray, feint.L2(), range(train.shape[1])
        if isinstance(train, pd.DataFrame):
            core, encode, numbers = (
                model[-1],
                model[0].transform,
                list(train.select_dtypes("number")),
            )
            bounds = dict.fromkeys(numbers, (0, 1))
            columns = feint.Columns.of(train, bounds=bounds, scale=1, continuous=numbers)
            threat = feint.L2(domain=columns)
        matrix = encode(rows)
        free = np.arange(matrix.shape[1]) >= matrix.shape[1] - len(numbers)
        peer, median, theirs, least = _by_art(family, core, matrix, free, encode(test[-200:]))
        result, ours = timed(feint.attack, model, rows, None, threat)
        table.add(
            *(f"{data}, {len(rows)}", family, peer, f"{median:.4g}"),
            *(f"{np.median(result.distance):.4g}", (result.distance > least * (1 + 1e-4)).sum()),
            *(f"{theirs:.1f}", f"{ours:.2f}", f"{theirs / ours:.1f}"),
        )
    yield table

    norms, count = ("Linf", "L2", "L1", "L0"), min(run.count(1000), 1000)
    table = Table("classical on many rows", "Data, rows", "Model", *norms)
    for _, data, family in cases:
        if family in ("logistic", "tree"):
            train, test, y_train, y_test = tables[data]
            case = (fitted(family, train, y_train), test[:count], y_test[:count])
            times = [timed(feint.evaluate, *case, getattr(feint, norm)())[1] for norm in norms]
            table.add(f"{data}, {count:,}", family, *(f"{seconds:.1f}" for seconds in times))
    yield table


def _by_veritas(model, x, y, eps):
    """Per row: 1 if there is an example, 0 if there is none, and NaN if time ran out."""
    ensemble = veritas.get_addtree(model, silent=True)
    towards, answers = {0: ensemble, 1: ensemble.negate_leaf_values()}, []
    for row, label in zip(x, y, strict=True):
        config = veritas.Config(veritas.HeuristicType.MAX_OUTPUT)
        config.ignore_state_when_worse_than, config.stop_when_atleast_bound_better_than = 0.0, 0.0
        config.stop_when_optimal, config.stop_when_num_solutions_exceeds = True, 1
        box = [veritas.Interval(max(v - eps, 0) - 1e-9, min(v + eps, 1) + 1e-9) for v in row]
        search = config.get_search(towards[label], box)
        reason = search.step_for(VERITAS_SECONDS, 100)
        found = search.num_solutions() > 0
        answers.append(found if found or reason != veritas.StopReason.OUT_OF_TIME else np.nan)
    return np.array(answers, float)


def trees(run):
    train, x, y_train, y = load_table(run, "spambase")
    model, x, y = fitted("boosting", train, y_train), x[: run.count(1000)], y[: run.count(1000)]
    table = Table(
        "trees",
        *("Multiple", "eps", "Robust accuracy", "Feint decides", "Seconds"),
        *("Veritas decides", "Seconds", "Ratio", "Disagreements"),
    )
    report, seconds = timed(feint.evaluate, model, x, y, feint.Linf())
    table.add("", "None", "", report.result.optimal.sum(), f"{seconds:.2f}")
    ratios, fewest = [], len(x)
    for factor in (0.5, 1, 2, 5):
        eps = factor * report.median_distance * 1.001
        result, ours = timed(feint.attack, model, x, y, feint.Linf(eps))
        answers, theirs = timed(_by_veritas, model, x, y, eps)
        decided = np.isin(result.status, ("misclassified", "broken", "certified"))
        answered = ~np.isnan(answers)
        ratios.append(theirs / ours)
        fewest = min(fewest, decided.sum())
        table.add(
            *(factor, f"{eps:.5f}", f"{1 - result.success_rate:.1%}", decided.sum(), f"{ours:.2f}"),
            *(answered.sum(), f"{theirs:.2f}", f"{ratios[-1]:.1f}"),
            (result.success != answers)[answered & decided].sum(),
        )
    table.headline = (
        f"{fewest:,} of {len(x):,} rows broken or proven robust, at {min(ratios):.1f} to "
        f"{max(ratios):.0f} times Veritas's speed"
    )
    yield table
