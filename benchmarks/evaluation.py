"""Feint's default Linf evaluation beside AutoAttack: survivors, and seconds per sample.

Survivors are on the first 1,000 test samples, against AutoAttack's counts in reference.json.
Times are of whole calls in this run. On a CPU, AutoAttack is timed on fewer samples, and
Feint on both those and all 1,000.
"""

import json
from statistics import geometric_mean, mean

from cases import load, machine, parser, timed
from peers import autoattack_survivors

import feint


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--seeds", type=int, default=3)
    options = arguments.parse_args()
    reference = json.loads((options.folder / "models" / "reference.json").read_text())
    print(machine(options.device))
    print(
        "| Model | AutoAttack's survivors | Feint's | Gradients, forwards | AutoAttack ms | Feint ms | Ratio | On the same few |"
    )
    gain, ratios = 0, []
    for name, known in reference.items():
        if options.only not in name:
            continue
        model, x, y = load(options.folder, name, 1000, device=options.device)
        threat = feint.Linf(known["eps"])
        few = 1000 if options.device == "cuda" else 30 if name.startswith("cifar") else 200
        _, ours_on_few = timed(feint.evaluate, model, x[:few], y[:few], threat)
        runs = [timed(feint.evaluate, model, x, y, threat, seed=s) for s in range(options.seeds)]
        _, theirs = timed(autoattack_survivors, model, x[:few], y[:few], "Linf", known["eps"])

        survivors = [report.result.counts["survived"] for report, _ in runs]
        gradients, forwards = (
            mean(getattr(r.cost, kind) for r, _ in runs) / 1000
            for kind in ("gradients", "forwards")
        )
        ours_ms, theirs_ms = mean(seconds for _, seconds in runs), 1000 * theirs / few
        gain += known["survivors"] - mean(survivors)
        ratios.append((theirs_ms / ours_ms, theirs / ours_on_few))
        print(
            f"| {name} | {known['survivors']} | {', '.join(map(str, survivors))} | {gradients:.0f}, {forwards:.0f} "
            f"| {theirs_ms:.0f} | {ours_ms:.1f} | {ratios[-1][0]:.0f} | {ratios[-1][1]:.0f} |",
            flush=True,
        )
    per_sample, on_few = map(geometric_mean, zip(*ratios, strict=True))
    print(
        f"{gain:.1f} fewer survivors; {per_sample:.0f} times as fast, and {on_few:.0f} on the same few"
    )


if __name__ == "__main__":
    main()
