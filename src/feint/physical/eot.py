"""Expectation over transformation (Athalye and others, 2018): stickers under random views.

The search sees fresh views at each step. The verdict rests on fixed ones that it never saw.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional

from feint.attacks.objectives import LogOdds
from feint.errors import InputError
from feint.models.backward.choose import STRAIGHT_THROUGH, try_gradients
from feint.models.base import Modes
from feint.physical import geometry
from feint.physical.camera import CameraParams, Views
from feint.physical.framing import FramedModel
from feint.physical.geometry import Size, as_layer
from feint.physical.photos import Photos, Scene, exposure_of
from feint.search.goal import Goal

_NEEDS_GRADIENTS = (
    "RP2 needs gradients, and this model gives none. Pass the PyTorch network itself, or make the "
    "stickers on a stand-in and test them on this model with "
    "physical.drive_by(model, photos, label, target, every=1, stickers=stickers)."
)
_CLEAN_MARGIN = 8.0  # Logits are scaled to this typical margin, so their own scale does not matter.
_CONFIDENCE = 2.0  # The log-odds at which a view counts as safely won.
_UNSHADED = 0.1  # The light on a sticker is only an estimate, so this share of views ignores it.
_SMALL_INPUT = 64**2  # Up to so many pixels, more views can be afforded.
_EXAMPLES = 6
_BATCH_VALUES = 2**19


class EOTLoss:
    """How far stickers are from their goal, on average over fresh views of the photos.

    Attributes:
        device: Where views are rendered.
        cells: The finest grid of colours that the model can tell apart.
        detail: The size of the layers to pass in.
        streak: How many views in a row have been safely won.
        history: The loss and the share of views won, at each step.
        blind: Whether every gradient so far has been zero.
    """

    def __init__(
        self,
        framed: FramedModel,
        frames: Sequence[Scene],
        exposures: Sequence[float],
        plane: Size,
        views: Views,
        seed: int,
    ) -> None:
        if "gradients" not in framed.model.offers:
            raise InputError(_NEEDS_GRADIENTS)
        self._framed, self._views = framed, views
        self._generator = torch.Generator().manual_seed(seed)
        # Not every supported PyTorch differentiates grid_sample on MPS.
        device = framed.model.device
        self.device = torch.device("cpu") if device.type == "mps" else device
        self._images = torch.stack([frame.image for frame in frames]).to(self.device)
        self._exposures = torch.tensor(exposures)
        self._seen, self._homographies = framed.framing.size, None
        if located := [frame.corners for frame in frames if frame.corners is not None]:
            self._seen = geometry.extent(torch.stack(located), self._seen)
            self._homographies = geometry.onto_square(torch.stack(located))
        self.cells = (min(plane[0], self._seen[0]), min(plane[1], self._seen[1]))
        self.detail = (min(plane[0], 4 * self.cells[0]), min(plane[1], 4 * self.cells[1]))
        self._count = 24 if math.prod(framed.framing.size) <= _SMALL_INPUT else 8
        label, target = framed.goal.label, framed.goal.target
        goal = Goal(label.to(device), None if target is None else target.to(device))
        self._goal = goal[torch.zeros(self._count, dtype=torch.long)]
        self.streak, self.blind = 0, True
        self.history: list[tuple[float, float]] = []
        self._calibrate(self._images[:: max(1, len(frames) // self._count)])

    def backward(self, layer: Tensor, subtlety: float = 0.0) -> None:
        """Adds the loss's gradient to the leaves of a layer, (C + 1, *detail)."""
        rows = torch.randint(len(self._images), (self._count,), generator=self._generator)
        unshaded = torch.rand(self._count, generator=self._generator) < _UNSHADED
        exposure = self._exposures[rows].masked_fill(unshaded, 1).to(self.device)
        placed = geometry.resize(layer[None], self._seen)
        if self._homographies is not None:
            placed = placed.expand(self._count, -1, -1, -1)
            size = self._framed.framing.size
            placed = geometry.warp(placed, self._homographies[rows], size, "zeros")
        clean = self._images[rows]
        stuck = geometry.stick(clean, placed, exposure[:, None, None, None])
        points = self._framed.points(self._views.draw(stuck.shape, self._generator).take(stuck))

        def loss(logits: Tensor, place: slice) -> Tensor:
            return functional.softplus(self._odds(logits, place) + _CONFIDENCE)

        model = self._framed.model
        logits, losses, gradient = model.gradient(points.detach(), loss, self._modes, half=True)
        # The model's gradient is known by now, and this carries it on through the camera.
        total = (points * gradient).sum() / self._count
        if subtlety:
            covered = placed[:, -1].detach().sum((1, 2)).mean().clamp(min=1)
            change = (stuck - clean).flatten(1).norm(dim=1).mean()
            total = total + (subtlety * change / covered**0.5).to(total.device)
        total.backward()

        self.blind = self.blind and not gradient.any()
        safely_won = (self._odds(logits, slice(None)) < -_CONFIDENCE).all()
        self.streak = self.streak + self._count if safely_won else 0
        won = self._goal.margin(logits) < 0
        self.history.append((float(losses.nanmean()), float(won.float().mean())))

    def _calibrate(self, images: Tensor) -> None:
        """Settles the scale of the logits, the model's fastest copy and the way to its gradient."""
        model, logits = self._framed.model, self._framed.predict(images)[1]
        first, second = logits.topk(2).values.unbind(1)
        margin = float((first - second).nanmedian())
        self._sharpness = _CLEAN_MARGIN / margin if 0 < margin < 1e20 else 1.0
        points = self._framed.points(images[:2])
        half = {"full": False, "fast": True, "auto": None}[self._framed.call.options.precision]
        model.tune(points, logits[:2].to(model.device), half=half)
        trials, failure = try_gradients(
            lambda modes: model.gradient(points, self._odds, modes, half=True)[2]
        )
        self.blind = not (trials and trials[0].alive)
        if self.blind and failure is not None:
            raise InputError(_NEEDS_GRADIENTS) from failure
        if trials[0].straight_through:
            self._framed.call.note(STRAIGHT_THROUGH)
        self._modes: Modes = trials[0].modes

    def _odds(self, logits: Tensor, _: slice) -> Tensor:
        """The log-odds against the goal, which is the same for every view."""
        shifted = logits - logits.detach().amax(1, keepdim=True)
        return LogOdds()(self._sharpness * shifted, self._goal[: len(logits)])


class FixedViews:
    """Views of the test photos, which the user's own model sees in 8 bits, bare and with stickers.

    Attributes:
        right: For each view, whether the model reads it rightly without stickers.
    """

    def __init__(
        self, framed: FramedModel, photos: Photos, rows: Sequence[int], views: Views, seed: int
    ) -> None:
        self._framed, self._photos, self._rows = framed, photos, rows
        self._views, self._seed = views, seed
        wanted = 1000 if math.prod(framed.framing.size) <= _SMALL_INPUT else 200
        self._photo = torch.arange(len(rows)).repeat(math.ceil(wanted / len(rows)))
        frames, self.fingerprints = [], []
        for row in rows:
            scene = photos[row]
            frames.append(framed.framing.apply(scene).image)
            self.fingerprints.append(scene.fingerprint)
        self._clean = self._predict(torch.stack(frames))
        self.right = framed.right(self._clean)

    def assess(
        self, colours: Tensor, mask: Tensor, palette: Tensor, cells: Size, white: float
    ) -> tuple[pd.DataFrame, np.ndarray]:
        """One row for each view, and the first that were right when clean, with the stickers."""
        framed, layer = self._framed, as_layer(colours, mask)
        generator = torch.Generator().manual_seed(self._seed + 1)
        variants = []
        for row in self._rows:
            scene = self._photos[row]
            random = palette[torch.randint(len(palette), cells, generator=generator)].movedim(2, 0)
            control = as_layer(geometry.enlarge(random[None], geometry.size_of(mask))[0], mask)
            exposure = exposure_of(scene.whiteness, white)
            cases = ((layer, exposure), (control, exposure), (layer, 1.0))
            variants.append([framed.framing.apply(scene.with_stickers(*c)[0]).image for c in cases])
        stuck, with_random, unshaded = map(torch.stack, zip(*variants, strict=True))

        prediction = self._predict(stuck)
        in_full_light = prediction if torch.equal(stuck, unshaded) else self._predict(unshaded)
        settings = []
        examples: list[Tensor] = []
        for place, camera in self._batches():
            columns = [camera.distance, camera.angles, camera.gain.mean(1), camera.blur]
            settings.append(torch.column_stack(columns))
            if len(examples) < _EXAMPLES:
                examples += camera.take(stuck[self._photo[place]])[self.right[place]]
        names = ["distance", "yaw", "pitch", "roll", "light", "blur"]
        table = {
            "photo": np.asarray(self._rows)[self._photo.numpy()],
            **dict(zip(names, torch.cat(settings).T.numpy(), strict=True)),
            "clean_prediction": framed.named(self._clean),
            "prediction": framed.named(prediction),
            "counted": self.right,
            "success": framed.fooled(prediction),
            "random_success": framed.fooled(self._predict(with_random)),
            "unshaded_success": framed.fooled(in_full_light),
        }
        return pd.DataFrame(table), geometry.as_bytes(torch.stack(examples[:_EXAMPLES]))

    def _batches(self) -> Iterator[tuple[slice, CameraParams]]:
        """The same views at every call."""
        generator = torch.Generator().manual_seed(self._seed)
        shape = (self._photos.channels, *self._framed.framing.size)
        size = max(4, _BATCH_VALUES // math.prod(shape))
        for start in range(0, len(self._photo), size):
            place = slice(start, min(start + size, len(self._photo)))
            yield place, self._views.draw((place.stop - start, *shape), generator)

    def _predict(self, frames: Tensor) -> Tensor:
        views = (camera.take(frames[self._photo[place]]) for place, camera in self._batches())
        return torch.cat([self._framed.predict(geometry.eight_bit(batch))[0] for batch in views])
