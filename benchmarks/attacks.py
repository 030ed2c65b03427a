"""The smallest perturbation and named attacks, beside Foolbox, adv-lib and torchattacks."""

import math
import sys
from functools import partial
from statistics import geometric_mean
from unittest.mock import MagicMock

import foolbox
import numpy as np
import torch
import torchattacks

import feint
from benchmarks.cases import load, predict
from benchmarks.harness import Table, in_new_process, timed
from feint import attacks

P = {"Linf": math.inf, "L2": 2, "L1": 1, "L0": 0}
STEPS = 1000  # of each peer on the smallest perturbation

# (model, samples, for each norm the peer of adv-lib that had the least median)
SMALLEST = [
    ("mnist_2conv_pgd", 100, ("PDPGD", "PDGD", "PDPGD", "sigma-zero")),
    ("mnist_smallcnn_standard", 32, ("FMN", "DDN", "ALMA", "sigma-zero")),
    ("mnist_smallcnn_trades", 24, ("PDPGD", "ALMA", "ALMA", "sigma-zero")),
    ("cifar10_resnet18_robust", 6, ("PDPGD", "ALMA", "ALMA", "sigma-zero")),
]
CURVES = [("mnist_2conv_pgd", 300), ("mnist_smallcnn_standard", 50)]
# (model, samples, eps, steps)
FIXED_BUDGET = [
    ("mnist_2conv_pgd", 1000, 0.3, 40),
    ("cifar10_resnet18_robust", 32, 8 / 255, 20),
    ("timm/resnet18.a1_in1k", 8, 16 / 255, 10),
]
# (model, samples, steps, rounds)
CARLINI_WAGNER = [("mnist_2conv_pgd", 100, 200, 6), ("cifar10_resnet18_robust", 8, 100, 4)]
LABELS_ONLY = [("mnist_smallcnn_standard", 20), ("mnist_2conv_pgd", 20)]


def _with_foolbox(attack):
    def run(model, x, y):
        wrapped = foolbox.PyTorchModel(model, bounds=(0, 1), device=x.device)
        return attack.run(wrapped, x, foolbox.criteria.Misclassification(y))

    return run


def _minimal_peers(norm):
    # adv-lib imports a plotting server that it does not need here.
    sys.modules.setdefault("visdom", MagicMock())
    from adv_lib import attacks as adv_lib

    pdpgd = partial(adv_lib.pdpgd, norm=P[norm], num_steps=STEPS)
    fmn = partial(adv_lib.fmn, norm=P[norm], steps=STEPS)
    alma = partial(adv_lib.alma, distance=norm.lower(), num_steps=STEPS)
    return {
        "Linf": {
            "adv-lib PDPGD": pdpgd,
            "adv-lib FMN": partial(fmn, α_init=10),
            "Foolbox FMN": _with_foolbox(foolbox.attacks.LInfFMNAttack(steps=STEPS)),
        },
        "L2": {
            "adv-lib ALMA": partial(alma, init_lr_distance=0.1),
            "adv-lib DDN": partial(adv_lib.ddn, steps=STEPS, levels=None),
            "adv-lib PDGD": partial(adv_lib.pdgd, num_steps=STEPS),
            "adv-lib FMN": fmn,
            "Foolbox DDN": _with_foolbox(foolbox.attacks.DDNAttack(steps=STEPS)),
        },
        "L1": {
            "adv-lib ALMA": partial(alma, init_lr_distance=0.5),
            "adv-lib PDPGD": pdpgd,
            "adv-lib FMN": fmn,
            "Foolbox FMN": _with_foolbox(foolbox.attacks.L1FMNAttack(steps=STEPS)),
        },
        # Foolbox's L0 FMN raises an IndexError once its radius reaches the feature count.
        "L0": {
            "adv-lib sigma-zero": partial(adv_lib.sigma_zero, num_steps=STEPS),
            "adv-lib FMN": fmn,
        },
    }[norm]


def _distances(model, x, y, examples, norm):
    """Each example's distance, or inf where the model gets it right."""
    sizes = (examples.detach() - x).flatten(1).norm(P[norm], 1)
    return sizes.where(predict(model, examples) != y, math.inf).numpy()


def _correctly_classified(run, name, count, start):
    count = run.count(count)
    model, x, y = load(run, name, 2 * count + 8, start)
    rows = (predict(model, x) == y).nonzero()[:count, 0]
    return model, x[rows], y[rows]


def smallest(run):
    table = Table(
        "smallest",
        *("Model (samples)", "Norm", "Peer", "Its median, seconds", "Feint's"),
        *("Distance ratio", "Feint broke"),
    )
    ratios = []
    for name, count, best in run.cases(SMALLEST):
        model, x, y = _correctly_classified(run, name, count, 1500)
        for norm, chosen in zip(P, best, strict=True):
            report, seconds = timed(feint.evaluate, model, x, y, getattr(feint, norm)())
            peers, tried = _minimal_peers(norm), []
            for peer in peers if run.all_peers else [f"adv-lib {chosen}"]:
                examples, their_seconds = timed(peers[peer], model, x.clone(), y)
                found = _distances(model, x, y, examples, norm)
                tried.append((np.median(found), their_seconds, peer, found))
            median, their_seconds, peer, found = min(tried, key=lambda each: each[:2])
            ratio = np.exp(np.log(report.result.distance / found)[np.isfinite(found)].mean())
            ratios.append((ratio, seconds / their_seconds))
            table.add(
                *(f"`{name}` ({len(x)})", norm, peer, f"{median:.4g}, {their_seconds:.1f}"),
                f"{report.median_distance:.4g}, {seconds:.1f}",
                *(f"{ratio:.3f}", f"{report.success_rate:.0%}"),
            )
    if ratios:
        distances, times = np.transpose(ratios)
        table.headline = (
            f"Distances {distances.min():.2f} to {distances.max():.2f} times the best peer's, in "
            f"at most {times.max():.0%} of its time"
        )
    yield table


def curve(run):
    table = Table("curve", "Model (samples)", "Norm", "Difference at each eps")
    for name, count in run.cases(CURVES):
        case = load(run, name, run.count(count), 7000)
        for norm in P:
            threat, gaps = getattr(feint, norm), []
            report = feint.evaluate(*case, threat())
            found = report.result.distance[report.result.status == "broken"]
            for eps in np.quantile(found, (0.2, 0.5, 0.8), method="lower"):
                eps = float(f"{eps:.3g}")
                gap = report.accuracy_at(eps) - feint.evaluate(*case, threat(eps)).robust_accuracy
                gaps.append(f"{100 * gap:+.1f} at {eps:g}")
            table.add(f"`{name}` ({len(case[1])})", norm, ", ".join(gaps))
    yield table


def _fixed_budget_seconds(run, ours, name, count, eps, steps):
    """PGD's seconds and M-DI-FGSM's, by Feint or by torchattacks, after one step of each."""
    model, x, _ = load(run, name, count)
    y = predict(model, x)  # The model's own labels, so that neither side can leave a sample out.
    case = (model, x, y, feint.Linf(eps))

    def pgd(steps):
        if not ours:
            return torchattacks.PGD(model, eps, eps / 4, steps)(x, y)
        return feint.attack(*case, attacks.PGD(steps, eps / 4, early_stop=False))

    def diverse(steps):
        if not ours:
            return torchattacks.DIFGSM(model, eps, eps / 8, steps, decay=1.0)(x, y)
        return feint.transfer.craft(*case, attacks.MDIFGSM(steps, eps / 8))

    pgd(1)
    diverse(1)
    return timed(pgd, steps)[1], timed(diverse, steps)[1]


def named(run):
    table = Table(
        "named",
        *("Model", "Samples, steps", "PGD: torchattacks' seconds, Feint's", "Ratio"),
        *("M-DI-FGSM", "Ratio"),
    )
    ratios = []
    for name, count, eps, steps in run.cases(FIXED_BUDGET):
        count, cells = run.count(count), []
        theirs, ours = (
            in_new_process(_fixed_budget_seconds, run, side, name, count, eps, steps)
            for side in (False, True)
        )
        ratios.append(np.divide(theirs, ours))
        for their_seconds, seconds, ratio in zip(theirs, ours, ratios[-1], strict=True):
            cells += [f"{their_seconds:.2f}, {seconds:.2f}", f"{ratio:.2f}"]
        table.add(f"`{name}`", f"{count:,}, {steps}", *cells)
    if ratios:
        pgd, diverse = map(geometric_mean, np.transpose(ratios))
        table.add("Geometric mean", "", "", f"{pgd:.2f}", "", f"{diverse:.2f}")
    yield table

    table = Table(
        "Carlini-Wagner",
        *("Model", "Samples", "Steps, rounds", "Foolbox's median, seconds", "Feint's", "Ratio"),
    )
    for name, count, steps, rounds in run.cases(CARLINI_WAGNER):
        model, x, _ = load(run, name, run.count(count), 1500)
        y, method = predict(model, x), attacks.CarliniWagner(steps, 0.05, rounds=rounds, c=0.1)
        result, seconds = timed(feint.attack, model, x, y, feint.L2(), method)
        peer = foolbox.attacks.L2CarliniWagnerAttack(rounds, steps, 0.05, initial_const=0.1)
        examples, their_seconds = timed(_with_foolbox(peer), model, x, y)
        theirs, ours = (
            np.median(_distances(model, x, y, found, "L2"))
            for found in (examples, result.adversarial)
        )
        table.add(
            *(f"`{name}`", len(x), f"{steps}, {rounds}", f"{theirs:.4f}, {their_seconds:.1f}"),
            *(f"{ours:.4f}, {seconds:.1f}", f"{their_seconds / seconds:.2f}"),
        )
    yield table


class Metered(torch.nn.Module):
    """Counts a model's queries and the seconds that they take."""

    def __init__(self, model):
        super().__init__()
        self.model, self.queries, self.seconds = model, 0, 0.0
        self.eval()

    def forward(self, x):
        logits, seconds = timed(self.model, x)
        self.queries += len(x)
        self.seconds += seconds
        return logits


def hop_skip_jump(run):
    table = Table(
        "hop-skip-jump",
        *("Model (samples)", "Norm", "Queries", "Foolbox's median", "Feint's"),
        *("Foolbox adds", "Feint adds", "Speed ratio"),
    )
    for name, count in run.cases(LABELS_ONLY):
        model, x, y = _correctly_classified(run, name, count, 7000)
        feint.attack(model, x[:1], y[:1], feint.L2(), attacks.HopSkipJump(1))
        for norm in ("L2", "Linf"):
            theirs, ours = Metered(model), Metered(model)
            torch.manual_seed(0)
            np.random.seed(0)
            peer = foolbox.attacks.HopSkipJumpAttack(steps=10, constraint=norm.lower())
            with torch.no_grad():
                examples, their_seconds = timed(_with_foolbox(peer), theirs, x, y)
            queries = theirs.queries // len(x)
            case = (partial(predict, ours), x, y, getattr(feint, norm)(), attacks.HopSkipJump(1000))
            result, seconds = timed(feint.attack, *case, queries=queries)
            medians = np.median([_distances(model, x, y, examples, norm), result.distance], 1)
            table.add(
                *(f"`{name}` ({len(x)})", norm, queries, *(f"{size:.3g}" for size in medians)),
                *(f"{their_seconds / theirs.seconds - 1:.0%}", f"{seconds / ours.seconds - 1:.0%}"),
                f"{their_seconds / seconds:.1f}",
            )
    yield table
