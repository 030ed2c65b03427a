"""The default evaluation at a fixed budget, beside AutoAttack and beside another Feint.

Feint is imported inside the functions, so that `against` can choose whose.
"""

import json
import sys
from functools import cache
from pathlib import Path
from statistics import geometric_mean, mean
from typing import NamedTuple

from benchmarks.cases import SMOOTH, load, predict
from benchmarks.harness import Table, in_new_process, new_process, timed

# (model, Linf eps, samples that AutoAttack gets on a CPU, samples that `against` takes)
REFERENCE = [
    ("cifar10_resnet18_robust", 8 / 255, 30, 300),
    ("mnist_smallcnn_trades", 0.3, 64, 1000),
    ("mnist_2conv_fast_fgsm", 0.3, 200, 1000),
    ("mnist_2conv_pgd", 0.3, 200, 1000),
    ("mnist_2conv_certified_eps0.1", 0.1, 200, 1000),
]
KNOWN_SAMPLES = 1000  # of reference.json
# (model, norm, eps, first sample, samples)
OTHER_CASES = [
    ("mnist_2conv_pgd", "L2", 2, 0, 200),
    ("mnist_2conv_fast_fgsm", "L2", 2, 0, 200),
    ("mnist_2conv_certified_eps0.1", "L2", 2, 0, 200),
    ("mnist_smallcnn_trades", "L2", 2, 0, 60),
    ("cifar10_resnet18_robust", "L2", 0.5, 0, 10),
    (SMOOTH, "L2", 2, 0, 100),
    (SMOOTH, "Linf", 0.3, 0, 100),
    ("mnist_2conv_pgd", "Linf", 0.3, 5000, 100),
    ("mnist_2conv_fast_fgsm", "Linf", 0.3, 5000, 100),
    ("mnist_2conv_certified_eps0.1", "Linf", 0.12, 5000, 100),
    ("mnist_smallcnn_standard", "Linf", 0.1, 0, 40),
]

_load = cache(load)


class Measured(NamedTuple):
    survivors: frozenset[int]
    seconds: float
    gradients: float = 0  # per sample
    forwards: float = 0


def by_feint(run, name, count, eps, seed=0, norm="Linf", start=0):
    """Whatever is not broken counts as a survivor, so that giving up gains nothing."""
    import feint

    case = (*_load(run, name, count, start), getattr(feint, norm)(eps))
    report, seconds = timed(feint.evaluate, *case, seed=seed, progress=False)
    survivors = frozenset((~report.result.success).nonzero()[0].tolist())
    return Measured(survivors, seconds, report.cost.gradients / count, report.cost.forwards / count)


def by_autoattack(run, name, count, eps, norm="Linf", start=0):
    """The standard version, on all samples as one batch."""
    from pyautoattack import AutoAttack

    model, x, y = _load(run, name, count, start)
    attack = AutoAttack(model, norm=norm, eps=eps, seed=0, device=x.device)
    attack.verbose = False
    (examples, _), seconds = timed(attack.run_standard_evaluation, x, y, batch_size=count)
    right = predict(model, examples) == y
    return Measured(frozenset(right.nonzero()[:, 0].tolist()), seconds)


def warm_up(run):
    """Keeps Feint's imports out of the first time."""
    by_feint(run, "mnist_2conv_pgd", 2, 0.3)


def evaluation(run):
    return _on_a_gpu(run) if run.device == "cuda" else _on_a_cpu(run)


def _on_a_cpu(run):
    known = json.loads((run.folder / "models" / "reference.json").read_text())
    count = run.count(KNOWN_SAMPLES)
    table = Table(
        "evaluation",
        *("Model", f"AutoAttack's survivors, of {KNOWN_SAMPLES:,}", f"Feint's, of {count:,}"),
        *(
            "Gradients, forwards",
            "AutoAttack, ms",
            "Feint, ms",
            "Ratio",
            "Few",
            "Ratio on the same few",
        ),
    )
    warm_up(run)
    totals, ratios = [], []
    for name, eps, few, _ in run.cases(REFERENCE):
        few = run.count(few)
        runs = [by_feint(run, name, count, eps, seed) for seed in range(run.seeds)]
        on_few, theirs = by_feint(run, name, few, eps), by_autoattack(run, name, few, eps)
        own_ms, their_ms = 1000 * _seconds(runs) / count, 1000 * theirs.seconds / few
        left = known[name]["survivors"]
        totals.append((left, mean(len(each.survivors) for each in runs)))
        ratios.append((their_ms / own_ms, theirs.seconds / on_few.seconds))
        table.add(
            *(f"`{name}`", left, _survivors(runs), _passes(runs)),
            *(f"{their_ms:,.0f}", f"{own_ms:.1f}", f"{ratios[-1][0]:.0f}"),
            *(few, f"{ratios[-1][1]:.0f}"),
        )
    if not ratios:
        return
    theirs, ours = map(sum, zip(*totals, strict=True))
    per_sample, same = map(geometric_mean, zip(*ratios, strict=True))
    table.add(
        *("Sum, or geometric mean", f"{theirs:,}", f"{ours:,.1f}", "", "", ""),
        *(f"{per_sample:.0f}", "", f"{same:.0f}"),
    )
    table.headline = (
        f"{per_sample:.0f} times AutoAttack's speed per sample, and {same:.0f} times on the same "
        f"few"
    )
    if count == KNOWN_SAMPLES:
        table.headline += f". {ours:,.1f} survivors against its {theirs:,}"
    yield table


def _cold_warm_and_peer(run, name, count, eps):
    cold = by_feint(run, name, count, eps)
    warm = [by_feint(run, name, count, eps, seed) for seed in range(run.seeds)]
    return cold, warm, by_autoattack(run, name, count, eps)


def _on_a_gpu(run):
    table = Table(
        "evaluation on a GPU",
        *("Model", "Samples", "AutoAttack's survivors", "Feint's", "Gradients, forwards"),
        *("AutoAttack, s", "Feint cold, s", "Warm, s", "Ratio, cold", "Warm"),
    )
    count, ratios = run.count(KNOWN_SAMPLES), []
    for name, eps, *_ in run.cases(REFERENCE):
        cold, warm, theirs = in_new_process(_cold_warm_and_peer, run, name, count, eps)
        ratios.append((theirs.seconds / cold.seconds, theirs.seconds / _seconds(warm)))
        table.add(
            *(f"`{name}`", f"{count:,}", len(theirs.survivors), _survivors(warm), _passes(warm)),
            *(f"{theirs.seconds:.1f}", f"{cold.seconds:.2f}", f"{_seconds(warm):.2f}"),
            *(f"{ratio:.1f}" for ratio in ratios[-1]),
        )
    if not ratios:
        return
    cold, warm = map(geometric_mean, zip(*ratios, strict=True))
    table.add("Geometric mean", *[""] * 7, f"{cold:.1f}", f"{warm:.1f}")
    table.headline = (
        f"{warm:.0f} times AutoAttack's speed, and {cold:.0f} times in a process's first call"
    )
    yield table


def _use_source(run, checkout):
    source = checkout.resolve() / "src"
    sys.path.insert(0, str(source))
    import feint

    if not Path(feint.__file__).is_relative_to(source):
        raise RuntimeError(f"Feint came from {feint.__file__}, and not from {source}.")
    warm_up(run)


def against(run):
    """This checkout and the baseline take turns, each in a process of its own."""
    with new_process() as old, new_process() as new:
        old.submit(_use_source, run, run.baseline).result()
        new.submit(_use_source, run, Path(__file__).parent.parent).result()
        yield _in_turns(run, old, new, "against", None)
        yield _in_turns(run, old, new, "against on 30 samples", 30)


def _in_turns(run, old, new, title, samples):
    table = Table(
        title,
        *("Model", "Samples", "Baseline's survivors", "Today's"),
        *("Baseline's gradients, forwards", "Today's", "Baseline, s", "Today, s", "Speed-up"),
    )
    totals, gains = {old: 0, new: 0}, []
    for name, eps, _, many in run.cases(REFERENCE):
        count, runs = run.count(samples or many), {old: [], new: []}
        for seed in range(run.seeds):
            for side in (new, old) if seed % 2 else (old, new):
                runs[side].append(side.submit(by_feint, run, name, count, eps, seed).result())
                totals[side] += len(runs[side][-1].survivors)
        gains.append(_seconds(runs[old]) / _seconds(runs[new]))
        table.add(
            *(f"`{name}`", f"{count:,}", *map(_survivors, runs.values())),
            *map(_passes, runs.values()),
            *(f"{_seconds(side):.2f}" for side in runs.values()),
            f"{gains[-1]:.2f}",
        )
    if gains:
        sums = (f"{total:,}" for total in totals.values())
        table.add("Sum, or geometric mean", "", *sums, *[""] * 4, f"{geometric_mean(gains):.2f}")
    return table


def strength(run):
    table = Table(
        "strength",
        *("Model", "Threat", "Samples", "AutoAttack's survivors", "Feint's"),
        *("Broken only by AutoAttack", "AutoAttack, s", "Feint, s"),
    )
    warm_up(run)
    for name, norm, eps, start, count in run.cases(OTHER_CASES):
        count = run.count(count)
        ours = by_feint(run, name, count, eps, norm=norm, start=start)
        theirs = by_autoattack(run, name, count, eps, norm, start)
        table.add(
            *(f"`{name}`", f"{norm}({eps})", f"{start} to {start + count - 1}"),
            *(len(theirs.survivors), len(ours.survivors), len(ours.survivors - theirs.survivors)),
            *(f"{theirs.seconds:.1f}", f"{ours.seconds:.1f}"),
        )
    yield table


def _seconds(runs):
    return mean(each.seconds for each in runs)


def _survivors(runs):
    return ", ".join(str(len(each.survivors)) for each in runs)


def _passes(runs):
    gradients, forwards = mean(r.gradients for r in runs), mean(r.forwards for r in runs)
    return f"{gradients:.0f}, {forwards:.0f}"
