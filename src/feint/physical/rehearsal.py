"""RP2's loss: how far stickers are from their goal, on average over fresh views."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from feint.attacks.objectives import LogOdds
from feint.errors import InputError
from feint.models.backward.bpda import BPDA
from feint.models.base import Modes
from feint.physical import findings, geometry
from feint.physical.classifier import Classifier
from feint.physical.geometry import Size
from feint.physical.scene import Scene, stick
from feint.physical.views import Views
from feint.search.goal import Goal

_CLEAN_MARGIN = 8.0  # Logits are scaled to this typical margin, so their own scale does not matter.
_CONFIDENCE = 2.0  # The log-odds at which a view counts as safely won.
_UNSHADED = 0.1  # The light on a sticker is only an estimate, so this share of views ignores it.


class Rehearsal:
    """Shows the model views of the photos with a layer stuck on.

    Attributes:
        cells: The finest grid of colours that the model can tell apart.
        detail: The size of the layers to pass in.
        streak: How many views in a row have been safely won.
        history: The loss and the share of views won, at each step.
        blind: Whether every gradient so far has been zero.
    """

    def __init__(
        self,
        classifier: Classifier,
        frames: Sequence[Scene],
        exposures: Sequence[float],
        plane: Size,
        views: Views,
        generator: torch.Generator,
    ) -> None:
        self._classifier, self._views, self._generator = classifier, views, generator
        self.device = classifier.network.device
        self._images = torch.stack([frame.image for frame in frames]).to(self.device)
        self._exposures = torch.tensor(exposures)
        self._seen, self._homographies = classifier.framing.size, None
        if located := [frame.corners for frame in frames if frame.corners is not None]:
            self._seen = geometry.extent(torch.stack(located), self._seen)
            self._homographies = geometry.onto_square(torch.stack(located))
        self.cells = (min(plane[0], self._seen[0]), min(plane[1], self._seen[1]))
        self.detail = (min(plane[0], 4 * self.cells[0]), min(plane[1], 4 * self.cells[1]))
        self.count = 24 if math.prod(classifier.framing.size) <= 64**2 else 8
        self.streak, self.blind = 0, True
        self.history: list[tuple[float, float]] = []
        self._modes: Modes = ()
        self._prepare()

    def backward(self, layer: Tensor, subtlety: float = 0.0) -> None:
        """Adds the loss's gradient to the leaves of a layer, (C + 1, *detail)."""
        rows = torch.randint(len(self._images), (self.count,), generator=self._generator)
        unshaded = torch.rand(self.count, generator=self._generator) < _UNSHADED
        exposure = self._exposures[rows].masked_fill(unshaded, 1).to(self.device)
        placed = geometry.resize(layer[None], self._seen)
        if self._homographies is not None:
            placed = placed.expand(self.count, -1, -1, -1)
            size = self._classifier.framing.size
            placed = geometry.warp(placed, self._homographies[rows], size, "zeros")
        clean = self._images[rows]
        stuck = stick(clean, placed, exposure[:, None, None, None])
        points = self._classifier.points(self._views.draw(stuck.shape, self._generator).take(stuck))

        logits, losses, slopes = self._gradient(points.detach())
        stand_in = (points * slopes).sum() / self.count
        if subtlety:
            covered = placed[:, -1].detach().sum((1, 2)).mean().clamp(min=1)
            stand_in = (
                stand_in + subtlety * (stuck - clean).flatten(1).norm(dim=1).mean() / covered**0.5
            )
        stand_in.backward()

        odds = self._odds(logits)
        self.streak = self.streak + self.count if (odds < -_CONFIDENCE).all() else 0
        won = self._goal(len(logits)).margin(logits) < 0
        self.history.append((float(losses.nanmean()), float(won.float().mean())))

    def _prepare(self) -> None:
        classifier, network = self._classifier, self._classifier.network
        if "gradients" not in network.offers:
            raise InputError(findings.NEEDS_GRADIENTS)
        images = self._images[:: max(1, len(self._images) // self.count)]
        logits = classifier.predict(images)[1].to(self.device)
        first, second = logits.topk(2).values.unbind(1)
        margin = float((first - second).nanmedian())
        self._sharpness = _CLEAN_MARGIN / margin if 0 < margin < 1e20 else 1.0
        precision = classifier.options.precision
        half = precision == "fast" or (precision == "auto" and network.is_wide)
        points = classifier.points(images[:2])
        network.tune(points, logits[:2], half=half)

        # Rounding, `detach` or NumPy inside the model would leave nothing to follow.
        refusal = None
        for self._modes in ((), (BPDA,)):
            try:
                if self._gradient(points, saturating=False)[2].any():
                    return
            except InputError as error:
                refusal = error
        if refusal is not None:
            raise InputError(findings.NEEDS_GRADIENTS) from refusal
        self._modes = ()

    def _gradient(self, points: Tensor, saturating: bool = True) -> tuple[Tensor, Tensor, Tensor]:
        def loss(logits: Tensor, _: slice) -> Tensor:
            odds = self._odds(logits)
            return functional.softplus(odds + _CONFIDENCE) if saturating else odds

        found = self._classifier.network.gradient(points, loss, self._modes, half=True)
        self.blind = self.blind and not found[2].any()
        return found

    def _odds(self, logits: Tensor) -> Tensor:
        """The log-odds against the goal."""
        shifted = logits - logits.detach().amax(1, keepdim=True)
        return LogOdds()(self._sharpness * shifted, self._goal(len(logits)))

    def _goal(self, count: int) -> Goal:
        label, target = self._classifier.goal.label, self._classifier.goal.target
        return Goal(
            label.to(self.device).expand(count),
            None if target is None else target.to(self.device).expand(count),
        )
