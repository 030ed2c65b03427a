"""One poison point against an SVM on MNIST: the damage, the time beside ART's, and large sets."""

import numpy as np
from cases import machine, parser, timed
from sklearn.svm import SVC, LinearSVC

from feint import poison

PAIRS = [(7, 1), (9, 8), (4, 0)]
ART_STEPS = 10


def split(data, pair, seed, size=100):
    """Random training and validation sets, and all of the pair's test images."""
    rows = np.random.default_rng(seed).permutation(np.flatnonzero(np.isin(data["y_train"], pair)))
    parts = {
        "train": ("train", rows[:size]),
        "validation": ("train", rows[size : size + 500]),
        "test": ("test", np.isin(data["y_test"], pair)),
    }
    return {
        name: (data[f"x_{part}"][rows].reshape(-1, 784) / 255, data[f"y_{part}"][rows])
        for name, (part, rows) in parts.items()
    }


def damage(data):
    print("| Digits | Clean error | One random flip | One poison point | Per split | Seconds |")
    for pair in PAIRS:
        results = [
            poison.svm(SVC(kernel="linear"), **split(data, pair, seed), domain=(0, 1))
            for seed in range(5)
        ]
        clean, flip, error, seconds = np.mean(
            [(r.clean_error, r.flip_error, r.error, r.cost.seconds) for r in results], 0
        )
        errors = [r.error for r in results]
        print(
            f"| {pair[0]} against {pair[1]} | {clean:.1%} | {flip:.1%} | {error:.1%} | {min(errors):.1%} to {max(errors):.1%} | {seconds:.1f} |",
            flush=True,
        )


def beside_art(data):
    from art.attacks.poisoning import PoisoningAttackSVM
    from art.estimators.classification import SklearnClassifier

    print("| Digits | Attack | Steps | Test error | ms per step | Seconds |")
    sets = split(data, pair := PAIRS[0], 0)
    (x, y), (x_own, y_own), (x_test, y_test) = (
        (x, (y == max(pair)).astype(int)) for x, y in sets.values()
    )
    for starts, steps in ((1, ART_STEPS), (None, 150)):
        ours, seconds = timed(
            poison.svm, SVC(kernel="linear"), **sets, domain=(0, 1), starts=starts, steps=steps
        )
        steps = ours.cost.gradients
        print(
            f"| {pair} | Feint | {steps} | {ours.error:.1%} | {1000 * seconds / steps:.1f} | {seconds:.1f} |"
        )
    for step in (0.5,):
        peer = SklearnClassifier(SVC(kernel="linear").fit(x, y), clip_values=(0, 1))
        hot = np.eye(2)
        attack = PoisoningAttackSVM(peer, step, 1e9, x, hot[y], x_own, hot[y_own], ART_STEPS, False)
        point, seconds = timed(attack.generate_attack_point, x[0].copy(), hot[1 - y[0]])
        model = SVC(kernel="linear").fit(np.vstack([x, point]), np.append(y, 1 - y[0]))
        print(
            f"| {pair} | ART, step {step} | {ART_STEPS} | {1 - model.score(x_test, y_test):.1%} | {1000 * seconds / ART_STEPS:.0f} | {seconds:.1f} |",
            flush=True,
        )


def large(data):
    print("| Estimator | Clean error | Poisoned | Retrainings | Seconds | Seconds for one fit |")
    sets = split(data, (9, 8), 0, 5000)
    for estimator in (SVC(kernel="linear"), SVC(), LinearSVC()):
        result = poison.svm(estimator, **sets, domain=(0, 1))
        print(
            f"| {estimator} | {result.clean_error:.2%} | {result.error:.2%} | {result.cost.forwards} | {result.cost.seconds:.0f} | {timed(estimator.fit, *sets['train'])[1]:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    options = parser(__doc__).parse_args()
    print(machine("cpu"))
    mnist = dict(np.load(options.folder / "data" / "mnist.npz"))
    for part in (damage, beside_art, large):
        if options.only in part.__name__:
            part(mnist)
