"""Transfer from a ResNet-18 to a ResNet-50 and a ViT-B, and substitutes learnt from labels."""

from functools import partial

import numpy as np
import torch

import feint
from benchmarks.cases import imagenet_model, load, predict
from benchmarks.harness import Table, timed
from feint import attacks

EPS, STEP = 16 / 255, 2 / 255
BATCH = 5
DEFAULT = "Feint's default"
# The peers that do best at 10 gradients, and the same algorithm as the first in Feint.
SHORT_LIST = (
    DEFAULT,
    "`MDIFGSM`",
    "torchattacks DIFGSM",
    "torchattacks TIFGSM",
    "torchattacks PIFGSM",
    "torchattack BSR",
    "torchattack ILPD",
)
LONG_LIST = (DEFAULT, "`MDIFGSM`", "torchattack BSR", "torchattack ILPD")


def _methods(gradients):
    """By name, a function that makes Feint's attack for that many gradients a photo."""
    copies, steps = gradients // 10, {"steps": gradients, "step_size": STEP}
    plain = ("BIM", "MIFGSM", "DIFGSM", "MDIFGSM", "SmoothBackprop", "LinBP")
    averaged = ("SmoothedGradient", "BSR", "MEF")
    return {
        DEFAULT: partial(attacks.Transfer, gradients),
        **{f"`{name}`": partial(getattr(attacks, name), **steps) for name in plain},
        **{
            f"`{name}`": partial(getattr(attacks, name), 10, STEP, draws=copies)
            for name in averaged
        },
        "`PGN`": partial(attacks.PGN, 10 if copies > 1 else 5, draws=max(1, copies // 2)),
    }


def _peers(model, gradients):
    """The same for the peers. `model` is a normalisation, then a ResNet."""
    import torchattack
    import torchattacks

    common = {"model": model, "eps": EPS, "device": torch.device("cpu")}
    steps, copies = {"steps": gradients, "alpha": STEP}, gradients // 10
    return {
        "torchattacks DIFGSM": partial(torchattacks.DIFGSM, model, EPS, **steps, decay=1.0),
        "torchattacks TIFGSM": partial(torchattacks.TIFGSM, model, EPS, **steps, decay=1.0),
        "torchattacks PIFGSM": partial(torchattacks.PIFGSM, model, EPS, gradients),
        "torchattack DIFGSM": partial(torchattack.DIFGSM, **common, **steps),
        "torchattack BSR": partial(torchattack.BSR, **common, num_scale=copies),
        "torchattack SSA": partial(torchattack.SSA, **common, num_spectrum=copies),
        "torchattack ILPD": partial(
            torchattack.ILPD, **common, **steps, feature_layer_cfg="1.layer2"
        ),
        # A warp takes two gradients: one to choose it, and one for the image.
        "torchattack DeCoWA": partial(
            torchattack.DeCoWA,
            **common,
            steps=10 if copies > 1 else 5,
            num_warping=max(1, copies // 2),
        ),
    }


def _victims():
    from transformers import ViTForImageClassification

    vit = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224").eval()
    return imagenet_model("timm/resnet50.a1_in1k"), lambda x: vit(2 * x - 1).logits


def _rates(run, title, gradients, photos, names=None):
    """The table, and for each method in it the share of photos on which the ViT was fooled."""
    model, x, y = load(run, "timm/resnet18.a1_in1k", run.count(photos))
    methods, peers = _methods(gradients), _peers(model.requires_grad_(False), gradients)
    victims = _victims()

    def right(images):
        answers = [torch.cat([predict(v, batch) for batch in images.split(BATCH)]) for v in victims]
        return torch.stack(answers) == y

    def examples(name, start):
        batch = (x[start : start + BATCH], y[start : start + BATCH])
        if name in methods:
            case = (model, *batch, feint.Linf(EPS), methods[name]())
            return feint.transfer.craft(*case, seed=start).adversarial
        torch.manual_seed(start)
        np.random.seed(start)
        return peers[name]()(*batch).detach()

    before, on_the_vit = right(x), {}
    table = Table(
        title,
        f"{gradients} gradients, {len(x)} photos",
        *("ResNet-50 fooled", "ViT-B fooled", f"Left, of {before.sum()}", "Seconds"),
    )
    for name in names or [*methods, *peers]:
        if run.only not in name:
            continue
        batches = [timed(examples, name, start) for start in range(0, len(x), BATCH)]
        found = torch.cat([batch for batch, _ in batches])
        if (found - x).abs().max() > EPS + 1e-6 or found.min() < 0 or found.max() > 1:
            raise RuntimeError(f"The examples of {name} are outside the threat.")
        left = (right(found) & before).sum(1)
        resnet, on_the_vit[name] = (1 - left / before.sum(1)).tolist()
        table.add(
            *(name, f"{resnet:.0%}", f"{on_the_vit[name]:.0%}", int(left.sum())),
            f"{sum(seconds for _, seconds in batches):.1f}",
        )
    return table, on_the_vit


def transfer(run):
    table, rates = _rates(run, "transfer", 10, 25, SHORT_LIST)
    if len(rates) == len(SHORT_LIST):
        best = max(rate for name, rate in rates.items() if name not in _methods(10))
        table.headline = (
            f"With 10 gradients a photo, a ViT-B is fooled {rates[DEFAULT]:.0%} of the time. The "
            f"best peer reaches {best:.0%}"
        )
    yield table


def transfer_long(run):
    yield _rates(run, "transfer by every method", 10, 50)[0]
    yield _rates(run, "transfer at 200 gradients", 200, 30, LONG_LIST)[0]


def substitute(run):
    model, x, y = load(run, "mnist_smallcnn_standard", 3000)
    oracle, unseen, count = partial(predict, model), x[1000:], run.count(500)
    table = Table(
        "substitute", "Seed", "Agreement", "Fooled by the default", "By FGSM", "Training, s"
    )
    rows = []
    for seed in range(run.seeds):
        known = x[150 * seed : 150 * seed + 150]
        learnt = feint.transfer.substitute(oracle, known, run.count(6400, least=300), seed=seed)
        rows.append([(predict(learnt.model, unseen) == oracle(unseen)).float().mean().item()])
        case = (learnt, unseen[:count], y[1000:][:count], feint.Linf(0.3))
        for method in (None, attacks.FGSM()):
            rows[-1].append(feint.transfer.craft(*case, method, victim=oracle).transfer_rate)
        table.add(seed, *(f"{share:.1%}" for share in rows[-1]), f"{learnt.cost.seconds:.0f}")
    table.add("Mean", *(f"{share:.1%}" for share in np.mean(rows, 0)))
    yield table
