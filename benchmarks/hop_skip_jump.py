"""HopSkipJump beside Foolbox's at equal queries, and its cost beyond the model's own calls."""

import time

import foolbox
import numpy as np
import torch
from cases import load, machine, parser, timed

import feint

SAMPLES, STEPS = 20, 10


class Metered(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.queries, self.seconds = model, 0, 0.0

    def forward(self, x):
        start = time.perf_counter()
        logits = self.model(x)
        self.queries, self.seconds = (
            self.queries + len(x),
            self.seconds + time.perf_counter() - start,
        )
        return logits


def compare(model, x, y, norm):
    theirs, ours = Metered(model).eval(), Metered(model).eval()
    torch.manual_seed(0)
    np.random.seed(0)
    attack = foolbox.attacks.HopSkipJumpAttack(steps=STEPS, constraint=norm.name.lower())
    with torch.no_grad():
        (examples, _, success), their_time = timed(
            attack, foolbox.PyTorchModel(theirs, (0, 1)), x, y, epsilons=None
        )
    sizes = (
        feint.norm(examples - x, 2 if norm is feint.L2 else np.inf)
        .where(success, torch.inf)
        .numpy()
    )
    queries = theirs.queries // len(x)
    result, own_time = timed(
        feint.attack,
        lambda batch: ours(batch).argmax(1),
        x,
        y,
        norm(),
        feint.attacks.HopSkipJump(1000),
        queries=queries,
    )
    extra = (
        f"{total / meter.seconds - 1:.0%}"
        for total, meter in ((their_time, theirs), (own_time, ours))
    )
    return f"{queries} | {np.median(sizes):.3g} | {np.median(result.distance):.3g} | {' | '.join(extra)} | {their_time / own_time:.1f}"


if __name__ == "__main__":
    arguments = parser(__doc__).parse_args()
    print(machine("cpu"))
    for name in ("mnist_smallcnn_standard", "mnist_2conv_pgd"):
        model, x, y = load(arguments.folder, name, SAMPLES, start=7000)
        right = model(x).argmax(1) == y
        feint.attack(model, x[:1], y[:1], feint.L2(), feint.attacks.HopSkipJump(1))
        for norm in (feint.L2, feint.Linf) if arguments.only in name else ():
            print(
                f"| {name} | {norm.name} | {compare(model, x[right], y[right], norm)} |", flush=True
            )
