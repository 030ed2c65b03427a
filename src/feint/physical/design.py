"""The three stages of RP2: where stickers go, what shape they have, and their colours."""

import time
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from feint.core.call import Call
from feint.core.findings import Finding
from feint.physical.eot import EOTLoss
from feint.physical.geometry import as_layer, enlarge, fit, size_of
from feint.physical.masks import MaskBuilder
from feint.physical.printing import nearest

HURRIED = Finding(
    "time_limit", "The time limit cut the search short, so better stickers may exist."
)

_COLOUR_STEP, _OPACITY_STEP, _EDGE_STEP = 0.2, 0.1, 0.3
_PRINTABLE_AT = 0.8  # the share of the work after which every colour shown is the palette's
_EASY_STREAK, _EASY_PACE = 200, 4


class _Adam:
    """Adam's direction, with one second moment along `axes`, where steps must not be skewed."""

    def __init__(self, *axes: int) -> None:
        self._axes, self._steps = axes, 0
        self._first: Tensor | float = 0.0
        self._second: Tensor | float = 0.0

    def __call__(self, gradient: Tensor | None) -> Tensor:
        assert gradient is not None
        self._steps += 1
        first = 0.8 * self._first + 0.2 * gradient
        second = 0.98 * self._second + 0.02 * gradient.square().mean(self._axes, keepdim=True)
        self._first, self._second = first, second
        spread = (second / (1 - 0.98**self._steps)).sqrt()
        return first / (1 - 0.8**self._steps) / (spread + 1e-15)


class Design:
    """Robust physical perturbations (Eykholt and others, 2018).

        minimise  lambda |M d|_p + NPS(M d) + mean over views v of CE(f(x_v + T_v(M d)), target)

    Deviations from the paper:

    - Stickers are opaque: their colours replace the object's and are not added to them.
    - The L1 stage bounds the norm of the mask's opacity by the area, so it needs no weight.
      Its strongest regions become rectangles, whose edges then descend the same loss.
    - NPS is a product of distances to the printable colours, which underflows for a large
      palette. Its least factor has the same zeros. That takes proximal steps, with a weight that
      rises until every colour is the palette's.

    Attributes:
        stages: The stage of each step so far.
    """

    def __init__(self, loss: EOTLoss, palette: Tensor, steps: int, call: Call) -> None:
        self._loss, self._palette = loss, palette.to(loss.device)
        self._steps, self._call, self._progress = steps, call, call.progress(1)
        self._colours = self._palette.mean(0)[:, None, None].repeat(1, *loss.cells)
        self._colour_direction = _Adam(0)
        self._began, self._done = time.monotonic(), 0.0
        self.stages: list[str] = []

    def find_mask(self, builder: MaskBuilder) -> Tensor:
        opacity, direction = builder.thinned(builder.allowed.float()), _Adam(0, 1)
        for _ in self._stage("regions", until=0.2):
            self._step(opacity.requires_grad_(), exploring=True)
            assert opacity.grad is not None
            # Blurring the gradient favours solid regions over scattered pixels.
            gradient = functional.avg_pool2d(opacity.grad[None], 3, 1, 1)[0] * builder.allowed
            opacity = builder.thinned(opacity - _OPACITY_STEP * direction(gradient))

        boxes, direction = builder.strongest(opacity), _Adam(0, 1)
        for left in self._stage("edges", until=0.55):
            with torch.enable_grad():
                opacity = builder.cover(boxes.requires_grad_())
            self._step(opacity, exploring=True)
            assert boxes.grad is not None
            gradient = builder.at_equal_area(boxes, boxes.grad)
            boxes = builder.balanced(boxes - _EDGE_STEP * left * direction(gradient))
        return builder.cut(boxes)

    def find_colours(self, mask: Tensor, subtlety: float) -> Tensor:
        """The palette's colours, in the mask's size."""
        opacity = fit(mask[None, None].float(), self._loss.detail)[0, 0]
        for left in self._stage("colours", until=1.0):
            self._step(opacity, pace=left, subtlety=subtlety)
        colours = nearest(self._colours, self._palette).cpu()
        return enlarge(colours[None], size_of(mask))[0] * mask

    def _step(
        self, opacity: Tensor, *, pace: float = 1.0, subtlety: float = 0.0, exploring: bool = False
    ) -> None:
        """Moves the colours, and leaves the gradient of whatever made the opacity."""
        loss, printable = self._loss, min(1.0, 0.5 + 0.5 * self._done / _PRINTABLE_AT)
        shown = self._colours.lerp(nearest(self._colours, self._palette), printable)
        with torch.enable_grad():
            colours = enlarge(shown.requires_grad_()[None], loss.detail)[0]
            opacity = enlarge(opacity[None, None], loss.detail)[0, 0].to(loss.device)
            layer = as_layer(colours, opacity)
            if exploring:
                # Bare places learn their best colour too, or the mask could not tell their worth.
                layer[:-1] += (colours - colours.detach()) * (1 - opacity.detach())
            loss.backward(layer, subtlety)
        self._colours -= _COLOUR_STEP * pace * self._colour_direction(shown.grad)
        self._colours.clamp_(*(end[:, None, None] for end in self._palette.aminmax(dim=0)))

    def _stage(self, name: str, until: float) -> Iterator[float]:
        """Yields the share of the stage that is left. Work that is going easily is cut short."""
        start, seconds = self._done, self._call.options.time_limit
        self._progress.stage(f"Finding {name}", (until - start) / (1 - start))
        while (before := self._done) < until - 1e-9:
            self.stages.append(name)
            yield (until - before) / (until - start)
            pace = _EASY_PACE if self._loss.streak >= _EASY_STREAK else 1
            elapsed = (time.monotonic() - self._began) / seconds if seconds else 0
            if elapsed > before + pace / self._steps:
                self._call.note(HURRIED)
            self._done = min(until, max(before + pace / self._steps, elapsed))
            self._progress.advance((self._done - before) / (until - start))
