"""Substitutes for an MNIST network that gives only labels: 150 seeds and 6,400 queries."""

import numpy as np
import torch
from cases import load, machine, parser

import feint
from feint import attacks, transfer

if __name__ == "__main__":
    options = parser(__doc__).parse_args()
    print(machine(options.device))
    model, x, y = load(options.folder, "mnist_smallcnn_standard", 3000, device=options.device)

    def oracle(batch):
        with torch.no_grad():
            return model(batch).argmax(1)

    print("| Seed | Agreement | Fooled by the default | By FGSM | Training seconds |")
    unseen, answers, rows = x[1000:], oracle(x[1000:]), []
    for seed in range(3):
        learnt = transfer.substitute(oracle, x[150 * seed : 150 * (seed + 1)], 6400, seed=seed)
        with torch.no_grad():
            agreement = (learnt.model(unseen).argmax(1) == answers).float().mean().item()
        case = (learnt, unseen[:500], y[1000:1500], feint.Linf(0.3))
        rates = [
            transfer.craft(*case, method, victim=oracle).transfer_rate
            for method in (None, attacks.FGSM())
        ]
        rows.append([agreement, *rates])
        print(
            f"| {seed} | {' | '.join(f'{share:.1%}' for share in rows[-1])} | {learnt.cost.seconds:.0f} |",
            flush=True,
        )
    print(f"| Mean | {' | '.join(f'{share:.1%}' for share in np.mean(rows, 0))} | |")
