"""AutoAttack, called as its own documentation does."""

import json

import torch
from cases import CACHE, load
from pyautoattack import AutoAttack


def autoattack_survivors(model, x, y, norm, eps):
    """The rows that the standard version leaves correctly classified."""
    attack = AutoAttack(model, norm=norm, eps=eps, seed=0, device=x.device)
    attack.verbose = False
    examples, _ = attack.run_standard_evaluation(x, y)
    with torch.no_grad():
        return (model(examples).argmax(1) == y).nonzero().flatten().tolist()


def stored_autoattack_survivors(folder, name, norm, eps, start, count, device="cpu"):
    """The same, run only once per case: counts, unlike times, need no rerun."""
    path = CACHE / f"autoattack-{name}-{norm}-{eps:.4f}-{start}-{count}.json"
    if not path.exists():
        survivors = autoattack_survivors(*load(folder, name, count, start, device), norm, eps)
        CACHE.mkdir(exist_ok=True)
        path.write_text(json.dumps(survivors))
    return json.loads(path.read_text())
