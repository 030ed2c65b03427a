"""Feature collision on a pretrained ResNet-18: targets flipped, and the time beside ART's."""

import numpy as np
import torch
from cases import CACHE, machine, parser, timed
from sklearn.linear_model import LogisticRegression
from torch import nn

import feint

CLASSES = (0, 6)  # airplane and frog
TARGETS = 20
ART_RATES, ART_STEPS = (0.3, 1, 3), 120


def images(folder, part, each):
    """The first images of the two classes, in their order in the file, at 224 px."""
    with np.load(folder / "data" / "cifar10.npz") as data:
        x, y = data[f"x_{part}"], data[f"y_{part}"]
    rows = np.sort(np.concatenate([np.flatnonzero(y == label)[:each] for label in CLASSES]))
    x = torch.from_numpy(x[rows]).permute(0, 3, 1, 2).contiguous() / 255
    x = nn.functional.interpolate(x, 224, mode="bilinear").clamp(0, 1)
    return x, torch.from_numpy(y[rows] == CLASSES[1]).long()


def case(folder):
    """The model with a fitted last layer, the data, and each target with a base."""
    import timm

    network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0)
    body = feint.normalized(network, *(network.pretrained_cfg[key] for key in ("mean", "std")))
    train, test = images(folder, "train", 100), images(folder, "test", None)
    if not (cached := CACHE / "poison-features.pt").exists():
        CACHE.mkdir(exist_ok=True)
        with torch.no_grad():
            body.eval()
            torch.save([torch.cat([body(b) for b in x.split(8)]) for x, _ in (train, test)], cached)
    features = torch.load(cached)
    fitted = LogisticRegression(C=1e4, max_iter=5000, tol=1e-8).fit(features[0].double(), train[1])
    head = nn.Linear(512, 2).requires_grad_(False)
    head.weight.zero_()[1] = torch.tensor(fitted.coef_[0])
    head.bias.zero_()[1] = fitted.intercept_[0]
    right = (head(features[1]).argmax(1) == test[1]).nonzero()[:, 0]
    spare = {label: [i for i in right[TARGETS:] if test[1][i] == label] for label in (0, 1)}
    targets = right[:TARGETS]
    bases = torch.stack([spare[1 - int(test[1][i])].pop(0) for i in targets])
    return nn.Sequential(body, head).eval(), train, test, targets, bases, features


def flips(model, train, test, targets, bases, features):
    print(
        "| Bound | Flipped | With scikit-learn's own fit | Accuracy, clean and poisoned | Feature distance | Change: RMS, most | Seconds |"
    )

    def plain_fit(x, y):
        fitted = LogisticRegression(C=1e4, max_iter=5000).fit(x.double(), y)
        return fitted.predict(features[1].double()) == test[1].numpy()

    plain_clean = plain_fit(features[0], train[1]).mean()
    for threat, steps in ((feint.Linf(16 / 255), 100), (None, 50)):
        result, seconds = timed(
            feint.poison.feature_collision,
            *(model, test[0][targets], test[0][bases]),
            base_labels=test[1][bases],
            train=train,
            test=test,
            threat=threat,
            steps=steps,
        )
        with torch.no_grad():
            poisons = model[0](result.x)
        checked, drops = 0, []
        for poison, label, target in zip(poisons, result.y, targets, strict=True):
            x, y = torch.cat([features[0], poison[None]]), torch.cat([train[1], label[None]])
            right = plain_fit(x, y)
            checked += not right[target]
            drops.append(plain_clean - right.mean())
        change = 255 * (result.x - result.bases)
        print(
            f"| {threat}, {steps} steps | {result.flipped.sum()} of {TARGETS} ({result.success_rate:.0%}) | {checked}, {100 * np.mean(drops):.2f} points down | {result.clean_accuracy:.2%}, {result.accuracy:.2%} "
            f"| {result.base_distance.mean():.2f} to {result.distance.mean():.2f} | {change.square().mean().sqrt():.1f}, {change.abs().max():.0f} | {seconds:.0f} |",
            flush=True,
        )
        result.plot().savefig(CACHE / f"poison-collision-{'bounded' if threat else 'free'}.png")


def beside_art(model, target, base, rates):
    from art.attacks.poisoning import FeatureCollisionAttack
    from art.estimators.classification import PyTorchClassifier

    def distance(poison):
        with torch.no_grad():
            return float((model[0](torch.as_tensor(poison)) - model[0](target)).norm())

    print(f"The base is {distance(base):.2f} from the target.")
    print("| Attack | Feature distance | Change: RMS | Seconds |")

    def report(name, poison, seconds):
        change = 255 * (torch.as_tensor(poison) - base).square().mean().sqrt()
        print(f"| {name} | {distance(poison):.2f} | {change:.1f} | {seconds:.1f} |", flush=True)

    for steps in (10, 25, 100):
        result, seconds = timed(feint.poison.feature_collision, model, target, base, steps=steps)
        report(f"Feint, {steps} steps", result.x, seconds)
    model.requires_grad_(False)  # ART would otherwise compute the weights' gradients too.
    for rate in rates:
        peer = PyTorchClassifier(
            model, nn.CrossEntropyLoss(), base.shape[1:], 2, clip_values=(0, 1)
        )
        attack = FeatureCollisionAttack(
            peer, target.numpy(), 0, rate, max_iter=ART_STEPS, verbose=False
        )
        (poison, _), seconds = timed(attack.poison, base.numpy())
        report(f"ART, learning rate {rate:g}", poison.astype(np.float32), seconds)


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--rates", type=float, nargs="+", default=ART_RATES, help="ART's")
    options = arguments.parse_args()
    print(machine("cpu"))
    model, train, test, targets, bases, features = case(options.folder)
    print(f"{len(test[1])} test images")
    if options.only in "flips":
        flips(model, train, test, targets, bases, features)
    if options.only in "art":
        beside_art(model, test[0][targets[:1]], test[0][bases[:1]], options.rates)
