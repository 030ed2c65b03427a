"""Survivors beside AutoAttack's under L2, on other samples, and on a network without ReLUs."""

from cases import SMOOTH, load, machine, parser
from peers import stored_autoattack_survivors

import feint

# (model, norm, eps, first sample, samples)
CASES = [
    ("mnist_2conv_pgd", "L2", 2, 0, 200),
    ("mnist_2conv_fast_fgsm", "L2", 2, 0, 200),
    ("mnist_2conv_certified_eps0.1", "L2", 2, 0, 200),
    ("mnist_smallcnn_trades", "L2", 2, 0, 200),
    ("cifar10_resnet18_robust", "L2", 0.5, 0, 30),
    (SMOOTH, "L2", 2, 0, 200),
    (SMOOTH, "Linf", 0.3, 0, 500),
    ("mnist_2conv_pgd", "Linf", 0.3, 5000, 500),
    ("mnist_2conv_fast_fgsm", "Linf", 0.3, 5000, 500),
    ("mnist_2conv_certified_eps0.1", "Linf", 0.12, 5000, 400),
    ("mnist_smallcnn_standard", "Linf", 0.1, 0, 150),
]


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--effort", default="standard")
    options = arguments.parse_args()
    print(machine(options.device))
    print(
        "| Model | Threat | Samples | AutoAttack's survivors | Feint's | Broken only by AutoAttack |"
    )
    for name, norm, eps, start, count in CASES:
        if options.only not in name:
            continue
        theirs = stored_autoattack_survivors(
            options.folder, name, norm, eps, start, count, options.device
        )
        threat = getattr(feint, norm)(eps)
        report = feint.evaluate(
            *load(options.folder, name, count, start, options.device), threat, effort=options.effort
        )
        ours = set((~report.result.success).nonzero()[0])
        samples = f"{start} to {start + count - 1}"
        print(
            f"| {name} | {threat} | {samples} | {len(theirs)} | {len(ours)} | {len(ours - set(theirs))} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
