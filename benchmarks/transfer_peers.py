"""Peers' transfer attacks at Linf 16/255, each set to spend a given number of gradients a photo."""

import torchattack
import torchattacks

EPS, STEP = 16 / 255, 2 / 255


def peers(model, gradients):
    """By name, a function that makes the attack. `model` is a normalisation, then a ResNet."""
    ours = {"model": model, "eps": EPS, "device": next(model.parameters()).device}
    momentum = {"model": model, "eps": EPS, "alpha": STEP, "steps": gradients, "decay": 1.0}
    copies = gradients // 10
    return {
        "torchattacks DIFGSM": lambda: torchattacks.DIFGSM(**momentum),
        "torchattacks TIFGSM": lambda: torchattacks.TIFGSM(**momentum),
        "torchattacks PIFGSM": lambda: torchattacks.PIFGSM(model, EPS, gradients),
        "torchattack DIFGSM": lambda: torchattack.DIFGSM(**ours, steps=gradients, alpha=STEP),
        "torchattack BSR": lambda: torchattack.BSR(**ours, num_scale=copies),
        "torchattack SSA": lambda: torchattack.SSA(**ours, num_spectrum=copies),
        "torchattack ILPD": lambda: torchattack.ILPD(
            **ours, steps=gradients, alpha=STEP, feature_layer_cfg="1.layer2"
        ),
        # A warp takes two gradients: one to choose it, and one for the image.
        "torchattack DeCoWA": lambda: torchattack.DeCoWA(
            **ours, steps=10 if copies > 1 else 5, num_warping=max(1, copies // 2)
        ),
    }
