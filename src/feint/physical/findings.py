"""What `rp2` and `drive_by` notice, in sentences."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

NEVER_RIGHT = (
    "The model reads no clean view of the test photos as {label!r}, so there is nothing to attack. "
    "Check the label, and pass the model's input size as size. It gets floats in [0, 1]: move any "
    "standardisation into it with feint.normalized(model, mean, std)."
)
NEEDS_GRADIENTS = (
    "RP2 needs gradients, and this model gives none. Pass the PyTorch network itself, or make the "
    "stickers on a stand-in and test them on this model with "
    "physical.drive_by(model, photos, label, target, every=1, stickers=stickers)."
)
SELDOM_RIGHT = (
    "The model is right on only {share:.0%} of the clean images, and only those count. Check the "
    "label, the preprocessing and the model's input size."
)
SAME_PHOTOS = (
    "Test photos also shaped the stickers ({familiar} of {count}). Their views are new, but the "
    "rate on other photos may be lower: pass some as test."
)
TEST_WITHOUT_CORNERS = (
    "The test photos have no corners, so they were taken as aligned crops of the object. If they "
    "are not, pass test_corners."
)
OVERFITTED = (
    "The stickers worked on {seen:.0%} of the last views of their own photos, far more than on the "
    "test photos. More varied photos, or corners, should raise the rate."
)
NOT_SAFE = (
    "A low rate says only that these stickers failed, not that the model is robust. Try more "
    "steps, a larger area or another target."
)
NO_ANSWER = "The model gave NaN for {count} images. None of them counts as a success."
HURRIED = "The time limit cut the search short, so better stickers may exist."
BLIND = (
    "The model's gradients are zero, so the stickers could not be optimised, and their rate says "
    "nothing about the model's robustness."
)


def of_predictions(table: "pd.DataFrame") -> list[str]:
    notes = []
    if (share := table["counted"].mean()) < 0.5:
        notes.append(SELDOM_RIGHT.format(share=share))
    if count := table.filter(like="prediction").isna().any(axis=1).sum():
        notes.append(NO_ANSWER.format(count=count))
    return notes


def of_trial(
    table: "pd.DataFrame", history: "pd.DataFrame", familiar: int, count: int
) -> list[str]:
    notes = of_predictions(table)
    if familiar:
        notes.append(SAME_PHOTOS.format(familiar=familiar, count=count))
    rate, seen = table["success"][table["counted"]].mean(), history["success_rate"].tail(10).mean()
    if not familiar and seen > rate + 0.25:
        notes.append(OVERFITTED.format(seen=seen))
    if rate < 0.5:
        notes.append(NOT_SAFE)
    return notes
