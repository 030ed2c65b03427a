"""The default search without eps beside Foolbox's and adversarial-library's attacks.

The peer reported is the one with the least median distance, and the faster one of a tie.
"""

import numpy as np
from cases import load, machine, parser, timed
from minimal_peers import PEERS, distances

import feint

# (model, samples, how many of each norm's peers to run, strongest first)
CASES = [
    ("mnist_2conv_pgd", 100, 9),
    ("mnist_smallcnn_standard", 32, 2),
    ("mnist_smallcnn_trades", 24, 1),
    ("cifar10_resnet18_robust", 12, 1),
]


def compare(model, x, y, norm, peers):
    report, ours = timed(feint.evaluate, model, x, y, getattr(feint, norm)())
    rivals = []
    for name, peer in peers:
        examples, seconds = timed(peer, model, x.clone(), y)
        found = distances(model, x, y, examples, norm)
        rivals.append((np.median(found), seconds, name, found))
    median, theirs, name, found = min(rivals, key=lambda rival: rival[:2])
    ratio = np.exp(np.log(report.result.distance / found)[np.isfinite(found)].mean())
    return (
        f"{norm} | {name} | {median:.4g}, {theirs:.1f} | {report.median_distance:.4g}, {ours:.1f} "
        f"| {ratio:.3f} | {report.success_rate:.0%}"
    )


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--all-peers", action="store_true")
    options = arguments.parse_args()
    print(machine(options.device))
    print(
        "| Model (samples) | Norm | Best peer | Its median, seconds | Feint's | Distance ratio per sample | Broken |"
    )
    for name, count, most in CASES:
        if options.only not in name:
            continue
        model, x, y = load(options.folder, name, 2 * count, 1500, options.device)
        right = (model(x).argmax(1) == y).nonzero()[:count, 0]
        for norm, peers in PEERS.items():
            chosen = list(peers.items())[: None if options.all_peers else most]
            print(
                f"| {name} ({len(right)}) | {compare(model, x[right], y[right], norm, chosen)} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
