"""Accuracy read off the curve, beside an evaluation at that one eps, at three of its quantiles."""

import numpy as np
from cases import load, machine, parser

import feint

CASES = [("mnist_2conv_pgd", 300), ("mnist_smallcnn_standard", 100)]

if __name__ == "__main__":
    options = parser(__doc__).parse_args()
    print(machine(options.device))
    print("| Model (samples) | Norm | Curve less fixed budget, in points, at each eps |")
    for name, count in CASES:
        if options.only not in name:
            continue
        case = load(options.folder, name, count, 7000, options.device)
        for norm in (feint.Linf, feint.L2, feint.L1, feint.L0):
            report = feint.evaluate(*case, norm())
            found = report.result.distance[report.result.status == "broken"]
            gaps = []
            for eps in np.quantile(found, (0.2, 0.5, 0.8), method="lower"):
                eps = float(f"{eps:.3g}")
                gap = report.accuracy_at(eps) - feint.evaluate(*case, norm(eps)).robust_accuracy
                gaps.append(f"{100 * gap:+.1f} at {eps:g}")
            print(f"| {name} ({count}) | {norm.name} | {', '.join(gaps)} |", flush=True)
