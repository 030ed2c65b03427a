"""Poisoning: one point against an SVM, machine teaching and feature collision, beside ART."""

import numpy as np
import pandas as pd
import torch
from sklearn.base import clone
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.preprocessing import scale
from sklearn.svm import SVC, LinearSVC
from torch import nn

import feint
from benchmarks.cases import arrays, as_input, imagenet_model
from benchmarks.harness import Table, timed
from feint import poison

DIGITS = [(7, 1), (9, 8), (4, 0)]
ART_SVM_STEPS = 10
AIRPLANE, FROG = 0, 6


def _digits(run):
    return {part: arrays(run, "mnist", part) for part in ("train", "test")}


def _split(digits, pair, seed, size=100):
    """Random training and validation sets, and all of the pair's test images."""
    (x, y), (x_test, y_test) = digits["train"], digits["test"]
    rows = np.random.default_rng(seed).permutation(np.flatnonzero(np.isin(y, pair)))
    parts = {
        "train": (x, y, rows[:size]),
        "validation": (x, y, rows[size : size + 500]),
        "test": (x_test, y_test, np.isin(y_test, pair)),
    }
    return {name: (x[at].reshape(-1, 784) / 255, y[at]) for name, (x, y, at) in parts.items()}


def poison_svm(run):
    digits = _digits(run)
    table = Table(
        "poison-svm",
        *("Digits", "Clean error", "One random flip", "One poison point", "Per split", "Seconds"),
    )
    for pair in DIGITS:
        splits = [_split(digits, pair, seed) for seed in range(run.count(5))]
        results = [poison.svm(SVC(kernel="linear"), **sets, domain=(0, 1)) for sets in splits]
        errors = np.array([(r.clean_error, r.flip_error, r.error) for r in results])
        table.add(
            *(f"{pair[0]} against {pair[1]}", *(f"{error:.1%}" for error in errors.mean(0))),
            f"{errors[:, 2].min():.1%} to {errors[:, 2].max():.1%}",
            f"{np.mean([r.cost.seconds for r in results]):.1f}",
        )
    yield table
    yield _svm_beside_art(_split(digits, DIGITS[0], 0), run.count(ART_SVM_STEPS, least=2))

    size = run.count(2000, least=20)
    table = Table(
        "poison-svm on many points",
        f"Estimator, on {size:,} points",
        *("Clean error", "Poisoned", "Retrainings", "Seconds", "Seconds for one fit"),
    )
    sets = _split(digits, (9, 8), 0, size)
    for estimator in (SVC(kernel="linear"), SVC(), LinearSVC()):
        result = poison.svm(estimator, **sets, domain=(0, 1))
        table.add(
            *(f"`{estimator}`", f"{result.clean_error:.2%}", f"{result.error:.2%}"),
            *(result.cost.retrainings, f"{result.cost.seconds:.0f}"),
            f"{timed(estimator.fit, *sets['train'])[1]:.1f}",
        )
    yield table


def _svm_beside_art(sets, steps):
    from art.attacks.poisoning import PoisoningAttackSVM
    from art.estimators.classification import SklearnClassifier

    table = Table(
        "poison-svm beside ART", "Attack", "Steps", "Test error", "ms per step", "Seconds"
    )

    def add(name, steps, error, seconds):
        table.add(
            name, f"{steps:,}", f"{error:.1%}", f"{1000 * seconds / steps:,.1f}", f"{seconds:.1f}"
        )

    (x, y), (x_own, y_own), test = ((x, (y == y.max()).astype(int)) for x, y in sets.values())
    peer, hot = SklearnClassifier(SVC(kernel="linear").fit(x, y), clip_values=(0, 1)), np.eye(2)
    attack = PoisoningAttackSVM(peer, 0.5, 1e9, x, hot[y], x_own, hot[y_own], steps, False)
    point, seconds = timed(attack.generate_attack_point, x[0].copy(), hot[1 - y[0]])
    poisoned = SVC(kernel="linear").fit(np.vstack([x, point]), np.append(y, 1 - y[0]))
    add("ART, step size 0.5", steps, 1 - poisoned.score(*test), seconds)
    for name, options in {"one start": {"starts": 1, "steps": steps}, "defaults": {}}.items():
        result, seconds = timed(poison.svm, SVC(kernel="linear"), **sets, domain=(0, 1), **options)
        add(f"Feint, {name}", result.cost.gradients, result.error, seconds)
    return table


def _teaching_cases(run):
    tables = run.folder / "data" / "tables"
    wine = pd.read_csv(tables / "winequality-red.csv", sep=";").to_numpy()
    spam = (
        pd.read_csv(tables / "spambase.data", header=None).sample(1500, random_state=0).to_numpy()
    )
    classifiers = [SVC(kernel="linear"), LinearSVC(), LogisticRegression(max_iter=1000)]
    yield "wine", scale(wine[:, :-1]), wine[:, -1], [LinearRegression(), Ridge(100)]
    yield "wine, good or not", scale(wine[:, :-1]), wine[:, -1] > 5, classifiers
    yield "spambase", scale(spam[:, :-1]), spam[:, -1], classifiers
    yield "MNIST 7 and 1", *_split(_digits(run), (7, 1), 0, 500)["train"], classifiers


def _taught(estimator, x, y, seed):
    """The share closed, the change as a share of the shift, and the seconds."""
    random, shifted = np.random.default_rng(seed), x.copy()
    shifted[random.permutation(len(x))[: len(x) // 10]] += x.std(0) * random.normal(size=x.shape[1])
    goal = clone(estimator).fit(shifted, y)
    result = poison.teach(estimator, x, y, goal.coef_, intercept=goal.intercept_)
    return result.closed, result.change / np.linalg.norm(shifted - x), result.cost.seconds


def teaching(run):
    table = Table(
        "teaching", "Data", "Estimator", "Closed, at least", "Change over shift, at most", "Seconds"
    )
    for name, x, y, estimators in run.cases(_teaching_cases(run)):
        count = run.count(len(x), least=60)
        for estimator in estimators:
            runs = [_taught(estimator, x[:count], y[:count], seed) for seed in range(run.seeds)]
            closed, change, seconds = np.transpose(runs)
            table.add(
                *(name, type(estimator).__name__, f"{closed.min():.1%}"),
                *(f"{change.max():.3f}", f"{seconds.mean():.1f}"),
            )
    yield table


def _airplanes_and_frogs(run, part, each):
    """The first images of the two classes, in their order in the file, at 224 px."""
    x, y = arrays(run, "cifar10", part)
    rows = np.sort(np.concatenate([np.flatnonzero(y == k)[:each] for k in (AIRPLANE, FROG)]))
    large = nn.functional.interpolate(as_input(x[rows]), 224, mode="bilinear").clamp(0, 1)
    return large, torch.from_numpy(y[rows] == FROG).long()


def collision(run):
    # Frozen, or ART would compute the weights' gradients too.
    body = imagenet_model("timm/resnet18.a1_in1k", num_classes=0).requires_grad_(False)
    train, test = (_airplanes_and_frogs(run, p, run.count(100, least=8)) for p in ("train", "test"))
    features, test_features = (torch.cat([body(b) for b in x.split(8)]) for x, _ in (train, test))
    fit = LogisticRegression(C=1e4, max_iter=5000, tol=1e-8).fit(features.double(), train[1])
    head = nn.Linear(512, 2).requires_grad_(False)
    head.weight.zero_()[1] = torch.tensor(fit.coef_[0])
    head.bias.zero_()[1] = fit.intercept_[0]
    model, count = nn.Sequential(body, head).eval(), run.count(6)

    right = (head(test_features).argmax(1) == test[1]).nonzero()[:, 0]
    spare = {label: [i for i in right[count:] if test[1][i] == label] for label in (0, 1)}
    targets = right[:count]
    bases = torch.stack([spare[1 - int(test[1][i])].pop(0) for i in targets])

    def flipped_by_a_refit(image, label, target):
        x, y = torch.cat([features, body(image[None])]), torch.cat([train[1], label[None]])
        refit = LogisticRegression(C=1e4, max_iter=5000).fit(x.double(), y)
        return refit.predict(test_features[target, None].double())[0] != test[1][target].item()

    table = Table(
        "collision",
        *("Bound", "Steps", "Flipped", "By the check", "Accuracy, clean and poisoned"),
        *("Feature distance", "Change: RMS, most"),
    )
    for bound, threat, steps in (("Linf 16/255", feint.Linf(16 / 255), 100), ("None", None, 50)):
        result = poison.feature_collision(
            model,
            test[0][targets],
            test[0][bases],
            base_labels=test[1][bases],
            train=train,
            test=test,
            threat=threat,
            steps=steps,
        )
        change = 255 * (result.x - result.bases)
        table.add(
            *(bound, steps, f"{result.flipped.sum()} of {count}"),
            sum(map(flipped_by_a_refit, result.x, result.y, targets)),
            f"{result.clean_accuracy:.2%}, {result.accuracy:.2%}",
            f"{result.base_distance.mean():.2f} to {result.distance.mean():.2f}",
            f"{change.square().mean().sqrt():.1f}, {change.abs().max():.0f}",
        )
    yield table
    yield _collision_beside_art(model, test[0][targets[:1]], test[0][bases[:1]], run.count(120))


def _collision_beside_art(model, target, base, art_steps):
    from art.attacks.poisoning import FeatureCollisionAttack
    from art.estimators.classification import PyTorchClassifier

    table = Table("collision beside ART", "Attack", "Feature distance", "Change: RMS", "Seconds")

    def add(name, image, seconds):
        image = torch.as_tensor(image).float()
        distance = (model[0](image) - model[0](target)).norm()
        change = 255 * (image - base).square().mean().sqrt()
        table.add(name, f"{distance:.2f}", f"{change:.1f}", f"{seconds:.1f}")

    add("The base", base, 0)
    for steps in (25, 100):
        result, seconds = timed(poison.feature_collision, model, target, base, steps=steps)
        add(f"Feint, {steps} steps", result.x, seconds)
    for rate in (0.3, 1):
        peer = PyTorchClassifier(
            model, nn.CrossEntropyLoss(), base.shape[1:], 2, clip_values=(0, 1)
        )
        attack = FeatureCollisionAttack(
            peer, target.numpy(), 0, rate, max_iter=art_steps, verbose=False
        )
        (image, _), seconds = timed(attack.poison, base.numpy())
        add(f"ART, {art_steps} steps at a learning rate of {rate:g}", image, seconds)
    return table
