"""M-DI-FGSM and PGD beside torchattacks at equal settings, timed as whole calls."""

import torch
import torchattacks
from cases import in_new_process, load, machine, parser, timed

import feint
from feint import attacks, transfer

# (model, samples, eps, steps)
CASES = [
    ("mnist_2conv_pgd", 1000, 0.3, 20),
    ("cifar10_resnet18_robust", 32, 8 / 255, 20),
    ("timm/resnet18.a1_in1k", 8, 16 / 255, 10),
]


def seconds(options, ours, diverse, name, count, eps, steps):
    model, x, _ = load(options.folder, name, count, device=options.device)
    with torch.no_grad():
        y = model(x).argmax(1)
    settings, case = (model, eps, eps / 8, steps), (model, x, y, feint.Linf(eps))
    if not ours:
        peer = torchattacks.DIFGSM(*settings, decay=1.0) if diverse else torchattacks.PGD(*settings)
        return timed(peer, x, y)[1]
    if diverse:
        return timed(transfer.craft, *case, attacks.MDIFGSM(steps, eps / 8))[1]
    return timed(feint.attack, *case, attacks.PGD(steps, eps / 8, early_stop=False))[1]


if __name__ == "__main__":
    options = parser(__doc__).parse_args()
    print(machine(options.device))
    print("| Model | Samples, steps | M-DI-FGSM: torchattacks' seconds, Feint's, ratio | PGD |")
    for case in CASES:
        if options.only in case[0]:
            cells = []
            for diverse in (True, False):
                theirs, ours = (
                    in_new_process(seconds, options, side, diverse, *case) for side in (False, True)
                )
                cells.append(f"{theirs:.2f}, {ours:.2f}, {theirs / ours:.2f}")
            print(f"| {case[0]} | {case[1]}, {case[3]} | {' | '.join(cells)} |", flush=True)
