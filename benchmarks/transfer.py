"""Transfer from a ResNet-18 to a ResNet-50 and a ViT-B, at Linf 16/255.

Rows are cached five photos at a time. Delete benchmarks/.cache/transfer to measure them again.
"""

import json
from functools import cache

import numpy as np
import torch
from cases import CACHE, load, machine, parser
from transfer_peers import EPS, STEP, peers

import feint
from feint import attacks

SURROGATE = "timm/resnet18.a1_in1k"
CHUNK = 5


def methods(gradients):
    """By name, a function that makes Feint's attack."""
    copies = gradients // 10
    steps = {"steps": gradients, "step_size": STEP}
    return {
        "default": lambda: attacks.Transfer(gradients),
        "FGSM": attacks.FGSM,
        "BIM": lambda: attacks.BIM(**steps),
        "MIFGSM": lambda: attacks.MIFGSM(**steps),
        "DIFGSM": lambda: attacks.DIFGSM(**steps),
        "MDIFGSM": lambda: attacks.MDIFGSM(**steps),
        "SmoothedGradient": lambda: attacks.SmoothedGradient(10, STEP, draws=copies),
        "SmoothBackprop": lambda: attacks.SmoothBackprop(**steps),
        "LinBP": lambda: attacks.LinBP(**steps),
        "BSR": lambda: attacks.BSR(10, STEP, draws=copies),
        "PGN": lambda: attacks.PGN(10 if copies > 1 else 5, draws=max(1, copies // 2)),
        "MEF": lambda: attacks.MEF(10, STEP, draws=copies),
    }


@cache
def surrogate(folder, device):
    return load(folder, SURROGATE, 200, device=device)


@cache
def victims(folder, device):
    from transformers import ViTForImageClassification

    vit = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    vit = vit.to(device).eval()
    resnet = load(folder, "timm/resnet50.a1_in1k", 1, device=device)[0]
    return resnet, lambda x: vit(2 * x - 1).logits


def examples(name, gradients, model, x, y, seed):
    if name == "clean":
        return x
    if name in methods(gradients):
        method = methods(gradients)[name]()
        return feint.transfer.craft(model, x, y, feint.Linf(EPS), method, seed=seed).adversarial
    torch.manual_seed(seed)
    np.random.seed(seed)
    return peers(model, gradients)[name]()(x, y).detach()


def right(options, name, gradients, photos):
    """Whether each victim labels each photo's example correctly, shaped (photos, victims)."""
    model, every_x, every_y = surrogate(options.folder, options.device)
    parts = []
    for start in range(0, photos, CHUNK):
        file = CACHE / "transfer" / f"{name} {gradients} {start}.json"
        if not file.exists():
            x, y = every_x[start : start + CHUNK], every_y[start : start + CHUNK]
            found = examples(name, gradients, model.requires_grad_(False), x, y, start)
            assert (found - x).abs().max() <= EPS + 1e-6 and 0 <= found.min() <= found.max() <= 1
            with torch.no_grad():
                answers = [v(found).argmax(1) == y for v in victims(options.folder, options.device)]
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(torch.stack(answers, 1).tolist()))
        parts += json.loads(file.read_text())
    return np.array(parts)


def row(options, name, gradients, photos):
    before = right(options, "clean", 0, photos)
    left = (right(options, name, gradients, photos) & before).sum(0)
    rates = " | ".join(f"{share:.0%}" for share in 1 - left / before.sum(0))
    return f"| {name} | {gradients} | {photos} | {rates} | {left.sum()} of {before.sum()} |"


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--gradients", type=int, default=10, help="a photo; a multiple of 10")
    arguments.add_argument("--photos", type=int, default=50, help="a multiple of 5")
    options = arguments.parse_args()
    print(machine(options.device))
    print("| Method | Gradients | Photos | ResNet-50 fooled | ViT-B fooled | Left unfooled |")
    network = surrogate(options.folder, options.device)[0]
    for name in [*methods(options.gradients), *peers(network, options.gradients)]:
        if options.only in name:
            print(row(options, name, options.gradients, options.photos), flush=True)
