"""Named attacks beside their peers at equal settings, timed as whole calls."""

from statistics import geometric_mean

import foolbox
import numpy as np
import torch
import torchattacks
from cases import in_new_process, load, machine, parser, timed
from minimal_peers import distances, with_foolbox

import feint
from feint import attacks

# (model, samples, eps, steps)
PGD_CASES = [
    ("mnist_2conv_pgd", 1000, 0.3, 40),
    ("cifar10_resnet18_robust", 64, 8 / 255, 40),
    ("timm/resnet50.a1_in1k", 8, 4 / 255, 40),
]
# (model, samples, steps, rounds)
CARLINI_WAGNER_CASES = [("mnist_2conv_pgd", 100, 200, 6), ("cifar10_resnet18_robust", 8, 100, 4)]


def pgd_seconds(options, ours, name, count, eps, steps):
    model, x, _ = load(options.folder, name, count, device=options.device)
    with torch.no_grad():  # The model's own labels, so that neither side can leave a sample out.
        y = model(x).argmax(1)
    if not ours:
        return timed(torchattacks.PGD(model, eps, eps / 4, steps), x, y)[1]
    method = attacks.PGD(steps, eps / 4, early_stop=False)
    return timed(feint.attack, model, x, y, feint.Linf(eps), method, precision="fast")[1]


def pgd(options):
    print("| Model | Samples | torchattacks ms per step | Feint | Ratio |")
    ratios = []
    for name, count, eps, steps in PGD_CASES:
        if options.only not in name:
            continue
        count *= 8 if options.device == "cuda" else 1
        theirs, ours = (
            1000 / steps * in_new_process(pgd_seconds, options, side, name, count, eps, steps)
            for side in (False, True)
        )
        ratios.append(theirs / ours)
        print(f"| {name} | {count} | {theirs:.0f} | {ours:.0f} | {ratios[-1]:.2f} |", flush=True)
    print(f"PGD: {geometric_mean(ratios):.2f} times as fast")


def carlini_wagner(options):
    print("| Model | Samples | Foolbox's median L2, seconds | Feint's | Ratio |")
    for name, count, steps, rounds in CARLINI_WAGNER_CASES:
        if options.only not in name:
            continue
        model, x, _ = load(options.folder, name, count, 1500, options.device)
        y = model(x).argmax(1)
        method = attacks.CarliniWagner(steps, 0.05, rounds=rounds, c=0.1)
        result, ours = timed(feint.attack, model, x, y, feint.L2(), method, precision="fast")
        peer = with_foolbox(
            foolbox.attacks.L2CarliniWagnerAttack(rounds, steps, 0.05, initial_const=0.1)
        )
        examples, theirs = timed(peer, model, x, y)
        medians = np.median(
            [distances(model, x, y, found, "L2") for found in (examples, result.adversarial)], 1
        )
        print(
            f"| {name} | {count} | {medians[0]:.4f}, {theirs:.1f} | {medians[1]:.4f}, {ours:.1f} | {theirs / ours:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    options = parser(__doc__).parse_args()
    print(machine(options.device))
    pgd(options)
    carlini_wagner(options)
