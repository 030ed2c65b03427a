"""Foolbox's and adversarial-library's attacks on the smallest perturbation, at 1,000 steps."""

import math
import sys
from functools import partial
from unittest.mock import MagicMock

import foolbox

# adversarial-library imports a plotting server that it does not need here.
sys.modules.setdefault("visdom", MagicMock())
from adv_lib import attacks as adv_lib  # noqa: E402

STEPS = 1000
P = {"Linf": math.inf, "L2": 2, "L1": 1, "L0": 0}


def with_foolbox(attack):
    def run(model, x, y):
        wrapped = foolbox.PyTorchModel(model, bounds=(0, 1), device=x.device)
        return attack.run(wrapped, x, foolbox.criteria.Misclassification(y))

    return run


def distances(model, x, y, examples, norm):
    """Each example's distance, or inf where the model gets it right."""
    sizes = (examples - x).flatten(1).norm(P[norm], 1)
    return sizes.where(model(examples).argmax(1) != y, math.inf).detach().cpu().numpy()


def _pdpgd(p, **settings):
    return partial(adv_lib.pdpgd, norm=p, num_steps=STEPS, **settings)


def _fmn(p, **settings):
    return partial(adv_lib.fmn, norm=p, steps=STEPS, **settings)


PEERS = {
    "Linf": {
        "adv-lib PDPGD": _pdpgd(math.inf),
        "adv-lib FMN": _fmn(math.inf, α_init=10),
        "Foolbox FMN": with_foolbox(foolbox.attacks.LInfFMNAttack(steps=STEPS)),
    },
    "L2": {
        "adv-lib ALMA": partial(adv_lib.alma, distance="l2", num_steps=STEPS, init_lr_distance=0.1),
        "adv-lib DDN": partial(adv_lib.ddn, steps=STEPS, levels=None),
        "adv-lib PDGD": partial(adv_lib.pdgd, num_steps=STEPS),
        "adv-lib FMN": _fmn(2),
        "Foolbox DDN": with_foolbox(foolbox.attacks.DDNAttack(steps=STEPS)),
    },
    "L1": {
        "adv-lib ALMA": partial(adv_lib.alma, distance="l1", num_steps=STEPS, init_lr_distance=0.5),
        "adv-lib PDPGD": _pdpgd(1),
        "adv-lib FMN": _fmn(1),
        "Foolbox FMN": with_foolbox(foolbox.attacks.L1FMNAttack(steps=STEPS)),
    },
    "L0": {
        "adv-lib sigma-zero": partial(adv_lib.sigma_zero, num_steps=STEPS),
        "adv-lib FMN": _fmn(0),
        # Foolbox's L0 FMN raises an IndexError once its radius reaches the feature count.
    },
}
