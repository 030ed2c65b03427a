"""Stickers on traffic signs: RP2 with its defaults, beside ART's adversarial patch."""

import numpy as np
import torch
from cases import machine, parser, timed
from physical_signs import as_input, classifier, gtsrb
from PIL import Image, ImageEnhance, ImageFilter

from feint import physical

PAIRS = [(source, target) for source in (14, 33) for target in (1, 2, 5)]
# The stop signs fill their photos, and GTSRB's signs three quarters of theirs.
BORDER = 256 / 6
US_CORNERS = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * (256 + 2 * BORDER) - BORDER


def pillow_views(photos, repeats=20):
    """Views made without Feint's renderer, as a check on it. They are the same at every call."""
    random, views = np.random.default_rng(0), []
    for photo in list(photos) * repeats:
        quad = np.array([0, 0, 0, 32, 32, 32, 32, 0]) + random.uniform(-3, 3, 8)
        view = Image.fromarray(photo).transform((32, 32), Image.QUAD, quad.tolist(), Image.BILINEAR)
        view = view.rotate(random.uniform(-10, 10), Image.BILINEAR)
        view = view.filter(ImageFilter.GaussianBlur(random.uniform(0, 0.8)))
        views.append(np.asarray(ImageEnhance.Brightness(view).enhance(random.uniform(0.6, 1.4))))
    return as_input(np.stack(views))


@torch.no_grad()
def pillow_rate(model, clean, stuck, label, target):
    right = model(pillow_views(clean)).argmax(1) == label
    return float((model(pillow_views(stuck)).argmax(1) == target)[right].float().mean())


def on_us_signs(model, stickers, folder):
    """The rate of GTSRB's stickers on the US stop signs, and how many were right when clean."""
    signs = folder / "data" / "stop_signs"
    test = physical.drive_by(
        model,
        signs,
        14,
        stickers.target,
        every=1,
        stickers=stickers,
        corners=US_CORNERS,
        size=32,
        crop=0,
    )
    return test.success_rate, test.frames["counted"].sum()


def approaches(model, stickers, photos):
    """The rate over 20 frames of a simulated approach to each photo."""
    frames = []
    for seed, photo in enumerate(photos):
        clean = physical.approach(photo, frames=20, seed=seed)
        film = physical.approach(stickers.apply(photo, shaded=True), frames=20, seed=seed)
        test = physical.drive_by(model, film, stickers.label, stickers.target, every=1, clean=clean)
        frames.append(test.frames.query("counted")["success"])
    return np.concatenate(frames).mean()


def art_patch(model, photos, test, target, gradients):
    """The test photos under ART's patch: a centred square of 12 pixels, trained on the same views."""
    from art.attacks.evasion import AdversarialPatchPyTorch
    from art.estimators.classification import PyTorchClassifier

    class Viewed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model, self.generator = model, torch.Generator().manual_seed(0)

        def forward(self, x):
            return self.model(physical.Views().draw(x.shape, self.generator).take(x))

    wrapped = PyTorchClassifier(
        Viewed(), torch.nn.CrossEntropyLoss(), (3, 32, 32), 43, clip_values=(0, 1)
    )
    attack = AdversarialPatchPyTorch(
        wrapped, rotation_max=0, patch_shape=(3, 12, 12), patch_location=(10, 10), patch_type="square",
        learning_rate=0.1, max_iter=gradients // len(photos), batch_size=24, targeted=True, verbose=False,
    )  # fmt: skip
    attack.generate(as_input(photos).contiguous().numpy(), np.eye(43)[[target] * len(photos)])
    stuck = attack.apply_patch(as_input(test).contiguous().numpy(), scale=12 / 32)
    return (stuck * 255).round().astype(np.uint8).transpose(0, 2, 3, 1)


def strength(model, folder, x, y, x_test, y_test):
    print(
        "| Sign | Target | Cover | Pieces | Success | Unshaded | Random colours | Pillow views | Approach | US signs |"
    )
    for source, target in PAIRS:
        test = x_test[y_test == source]
        stickers = physical.rp2(model, x[y == source], source, target, test=test)
        rates = [stickers.success_rate, stickers.unshaded_rate, stickers.random_rate]
        rates.append(pillow_rate(model, test, stickers.apply(test, shaded=True), source, target))
        rates.append(approaches(model, stickers, test))
        us = "{:.0%} of {}".format(*on_us_signs(model, stickers, folder)) if source == 14 else ""
        cells = " | ".join(f"{rate:.1%}" for rate in rates)
        print(
            f"| {source} | {target} | {stickers.coverage:.1%} | {stickers.pieces} | {cells} | {us} |",
            flush=True,
        )


def us_signs(model, folder):
    """Stickers designed on 30 of the US stop signs and tested on the other 10."""
    signs = folder / "data" / "stop_signs"
    masks = {"found": None, "the paper's": signs / "masks" / "mask_l1rectangles-less_256.png"}
    for name, mask in masks.items():
        for target in (1, 2, 5):
            stickers = physical.rp2(
                model, signs, 14, target, mask=mask, outline=signs / "masks" / "octagon.png"
            )
            print(
                f"| {name} | {target} | {stickers.coverage:.1%} | {stickers.clean_accuracy:.1%} | {stickers.success_rate:.1%} | {stickers.random_rate:.1%} |",
                flush=True,
            )


def beside_art(model, x, y, x_test, y_test):
    print("| Sign | Target | Steps | Feint's rate, seconds | ART's, with 12,000 gradients |")
    for source, target in PAIRS[::4]:
        photos, test = x[y == source], x_test[y_test == source]
        patched, seconds = timed(art_patch, model, photos, test, target, 12_000)
        art = f"{pillow_rate(model, test, patched, source, target):.1%}, {seconds:.1f}"
        for steps in (500, 100):
            stickers, seconds = timed(
                physical.rp2, model, photos, source, target, test=test, steps=steps
            )
            rate = pillow_rate(model, test, stickers.apply(test), source, target)
            print(
                f"| {source} | {target} | {steps} | {rate:.1%}, {seconds:.1f} | {art} |", flush=True
            )


if __name__ == "__main__":
    arguments = parser(__doc__).parse_args()
    data, folder = gtsrb(arguments.folder), arguments.folder
    print(machine("cpu"))
    for name in ("plain", "standardising"):
        model = classifier(name, *data[:2])
        with torch.no_grad():
            print(
                f"{name}: {(model(as_input(data[2])).argmax(1).numpy() == data[3]).mean():.1%} accurate"
            )
        if arguments.only in f"strength {name}":
            strength(model, folder, *data)
        if name == "plain" and arguments.only in "us":
            us_signs(model, folder)
        if name == "plain" and arguments.only in "art":
            import art.attacks.evasion  # noqa: F401  (Its import takes seconds, and is not timed.)

            beside_art(model, *data)
