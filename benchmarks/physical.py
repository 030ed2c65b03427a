"""Stickers on traffic signs: RP2 with its defaults, beside ART's adversarial patch."""

from functools import partial

import numpy as np
import torch
from art.attacks.evasion import AdversarialPatchPyTorch
from art.estimators.classification import PyTorchClassifier
from PIL import Image, ImageEnhance, ImageFilter
from torch import nn

from benchmarks.cases import arrays, as_input, images, predict, trained_once
from benchmarks.harness import Table, timed
from feint import physical

STOP, TURN_RIGHT, CLASSES = 14, 33, 43
SIGNS = {STOP: "Stop", TURN_RIGHT: "Turn right"}
SPEED_LIMITS = {1: 30, 2: 50, 5: 80}
# The US stop signs fill their photos, and GTSRB's signs three quarters of theirs.
BORDER = 256 / 6
US_CORNERS = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * (256 + 2 * BORDER) - BORDER


def _block(before, after, side=3):
    convolution = nn.Conv2d(before, after, side, padding=side // 2, bias=False)
    return [convolution, nn.MaxPool2d(2), nn.BatchNorm2d(after), nn.ReLU()]


def _plain():
    body = [*_block(3, 24), *_block(24, 48), *_block(48, 64), nn.Flatten()]
    head = [nn.Linear(1024, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Dropout(0.2)]
    return nn.Sequential(*body, *head, nn.Linear(128, CLASSES))


def _standardising():
    body = [*_block(3, 16, 5), *_block(16, 32), *_block(32, 64), nn.Flatten(), nn.Dropout(0.3)]
    return nn.Sequential(nn.GroupNorm(1, 3, affine=False), *body, nn.Linear(1024, CLASSES))


NETWORKS = [("plain", _plain), ("standardising", _standardising)]


def _viewed(x, generator):
    return physical.Views().draw(x.shape, generator).take(x)


def _train(run, model, epochs=25):
    x, y = images(run, "gtsrb", "train")
    model.to(memory_format=torch.channels_last)
    generator, batches = torch.Generator().manual_seed(0), len(x) // 64
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=epochs * batches)
    for _ in range(epochs):
        for rows in torch.randperm(len(x), generator=generator).tensor_split(batches):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(_viewed(x[rows], generator)), y[rows]).backward()
            optimizer.step()
            schedule.step()


def _pillow_views(photos, repeats=20):
    """Views made without Feint's renderer, as a check on it. They are the same at every call."""
    random, views = np.random.default_rng(0), []
    for photo in list(photos) * repeats:
        quad = np.array([0, 0, 0, 32, 32, 32, 32, 0]) + random.uniform(-3, 3, 8)
        view = Image.fromarray(photo).transform((32, 32), Image.QUAD, quad.tolist(), Image.BILINEAR)
        view = view.rotate(random.uniform(-10, 10), Image.BILINEAR)
        view = view.filter(ImageFilter.GaussianBlur(random.uniform(0, 0.8)))
        views.append(np.asarray(ImageEnhance.Brightness(view).enhance(random.uniform(0.6, 1.4))))
    return as_input(np.stack(views))


def _pillow_rate(model, clean, stuck, label, target):
    right = predict(model, _pillow_views(clean)) == label
    return float((predict(model, _pillow_views(stuck)) == target)[right].float().mean())


def _approach_rate(model, stickers, photos):
    """Over 20 frames of a simulated approach to each photo."""
    frames = []
    for seed, photo in enumerate(photos):
        clean = physical.approach(photo, frames=20, seed=seed)
        film = physical.approach(stickers.apply(photo, shaded=True), frames=20, seed=seed)
        test = physical.drive_by(model, film, stickers.label, stickers.target, every=1, clean=clean)
        frames.append(test.frames.query("counted")["success"])
    return np.concatenate(frames).mean()


class _Signs:
    """The data, and RP2 with as many steps as the run's size allows."""

    def __init__(self, run):
        (x, y), (x_test, y_test) = (arrays(run, "gtsrb", part) for part in ("train", "test"))
        self.train = {sign: x[y == sign] for sign in SIGNS}
        self.test = {sign: x_test[y_test == sign][: run.count(35)] for sign in SIGNS}
        self.all_test = as_input(x_test), torch.from_numpy(y_test)
        folder = run.folder / "data" / "stop_signs"
        self.us, self.masks = sorted(folder.glob("*.jpg")), folder / "masks"
        self.rp2 = partial(physical.rp2, steps=run.count(500))

    def design(self, model, sign, target, **options):
        return self.rp2(model, self.train[sign], sign, target, test=self.test[sign], **options)


def stickers(run):
    signs, models = _Signs(run), {}
    for name, build in run.cases(NETWORKS):
        torch.manual_seed(0)
        models[name] = trained_once(run, f"gtsrb_{name}", build(), partial(_train, run))
    yield _on_gtsrb(models, signs)
    if "plain" in models:
        yield _on_us_signs(models["plain"], signs)
        yield _beside_art(models["plain"], signs, run.count(12_000))


def _on_gtsrb(models, signs):
    table = Table(
        "stickers",
        *("Network (accuracy)", "Sign", "Success, for each target", "Cover", "Random colours"),
        *("Pillow's views", "Approach", "US signs"),
    )
    for name, model in models.items():
        accuracy = (predict(model, signs.all_test[0]) == signs.all_test[1]).float().mean()
        for sign, test in signs.test.items():
            successes, rates = [], []
            for target in SPEED_LIMITS:
                found = signs.design(model, sign, target)
                pillow = _pillow_rate(model, test, found.apply(test, shaded=True), sign, target)
                successes.append(f"{found.success_rate:.1%}")
                rates.append([found.coverage, found.random_rate, pillow])
                rates[-1].append(_approach_rate(model, found, test))
                if sign == STOP:
                    pasted = {"stickers": found, "corners": US_CORNERS, "size": 32, "crop": 0}
                    film = physical.drive_by(model, signs.us, STOP, target, every=1, **pasted)
                    rates[-1].append(film.success_rate)
            table.add(
                *(f"{name.capitalize()} ({accuracy:.1%})", SIGNS[sign], ", ".join(successes)),
                *(f"{rate:.1%}" for rate in np.mean(rates, 0)),
            )
    return table


def _on_us_signs(model, signs):
    table = Table("stickers on US signs", "Mask", "Cover", "Success", "Random colours")
    folder = signs.masks
    masks = {"Found by Feint": None, "The authors'": folder / "mask_l1rectangles-less_256.png"}
    for name, mask in masks.items():
        found = [
            signs.rp2(model, signs.us, STOP, target, mask=mask, outline=folder / "octagon.png")
            for target in SPEED_LIMITS
        ]
        rates = np.array([(each.coverage, each.success_rate, each.random_rate) for each in found])
        table.add(name, *(f"{rate.min():.1%} to {rate.max():.1%}" for rate in rates.T))
    return table


class _Viewing(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.generator = model, torch.Generator().manual_seed(0)

    def forward(self, x):
        return self.model(_viewed(x, self.generator))


def _under_arts_patch(model, photos, test, target, gradients):
    """The test photos under a centred square of 12 pixels, trained on Feint's default views."""
    wrapped = PyTorchClassifier(
        _Viewing(model), nn.CrossEntropyLoss(), (3, 32, 32), CLASSES, clip_values=(0, 1)
    )
    attack = AdversarialPatchPyTorch(
        wrapped,
        rotation_max=0,
        patch_shape=(3, 12, 12),
        patch_location=(10, 10),
        patch_type="square",
        learning_rate=0.1,
        max_iter=max(gradients // len(photos), 1),
        batch_size=24,
        targeted=True,
        verbose=False,
    )
    attack.generate(as_input(photos).numpy(), np.eye(CLASSES)[[target] * len(photos)])
    stuck = attack.apply_patch(as_input(test).numpy(), scale=12 / 32)
    return (stuck * 255).round().astype(np.uint8).transpose(0, 2, 3, 1)


def _beside_art(model, signs, gradients):
    table = Table("stickers beside ART", "Plain network", "ART", "Feint", "Feint, `steps=100`")
    for sign, target in ((STOP, 1), (TURN_RIGHT, 2)):
        test = signs.test[sign]
        runs = [timed(_under_arts_patch, model, signs.train[sign], test, target, gradients)]
        for options in ({}, {"steps": 100}):
            found, seconds = timed(signs.design, model, sign, target, **options)
            runs.append((found.apply(test), seconds))
        table.add(
            f"{SIGNS[sign]} to {SPEED_LIMITS[target]}",
            *(
                f"{_pillow_rate(model, test, stuck, sign, target):.1%} in {seconds:.1f} s"
                for stuck, seconds in runs
            ),
        )
    return table
