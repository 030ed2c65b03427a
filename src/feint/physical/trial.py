"""The verdict on stickers: the user's own model, on 8-bit views that no search has seen."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from feint.physical.classifier import Classifier
from feint.physical.geometry import eight_bit, enlarge, size_of
from feint.physical.scene import Scenes, as_layer
from feint.physical.views import Shots, Views

if TYPE_CHECKING:
    import pandas as pd

_EXAMPLES = 6
_BATCH_VALUES = 2**19


class Trial:
    """Fixed views of the test photos, each seen bare and under several layers."""

    def __init__(
        self,
        classifier: Classifier,
        scenes: Scenes,
        rows: Sequence[int],
        views: Views,
        seed: int,
    ) -> None:
        self._classifier, self._scenes, self._rows = classifier, scenes, rows
        self._views, self._seed = views, seed
        wanted = 1000 if math.prod(classifier.framing.size) <= 64**2 else 200
        self._photo = torch.arange(len(rows)).repeat(math.ceil(wanted / len(rows)))
        frames, self.fingerprints = [], []
        for row in rows:
            scene = scenes[row]
            frames.append(classifier.frame(scene).image)
            self.fingerprints.append(scene.fingerprint)
        self._bare = torch.stack(frames)
        self._clean = self._predict(self._bare)
        self.right = classifier.right(self._clean)

    def judge(
        self, colours: Tensor, mask: Tensor, palette: Tensor, cells: tuple[int, int], white: float
    ) -> tuple["pd.DataFrame", np.ndarray]:
        """One row for each view, and the first that were right when clean, with the stickers."""
        import pandas as pd

        classifier, layer = self._classifier, as_layer(colours, mask)
        generator = torch.Generator().manual_seed(self._seed + 1)
        variants: list[list[Tensor]] = [[], [], []]
        for row in self._rows:
            scene = self._scenes[row]
            random = palette[torch.randint(len(palette), cells, generator=generator)].movedim(2, 0)
            control = as_layer(enlarge(random[None], size_of(mask))[0], mask)
            exposure = scene.exposure(white)
            cases = ((layer, exposure), (control, exposure), (layer, 1.0))
            for frames, case in zip(variants, cases, strict=True):
                frames.append(classifier.frame(scene.with_stickers(*case)[0]).image)
        stuck, with_random, unshaded = (torch.stack(frames) for frames in variants)

        prediction = self._predict(stuck)
        in_full_light = prediction if torch.equal(stuck, unshaded) else self._predict(unshaded)
        settings = []
        examples: list[Tensor] = []
        for place, shots in self._batches():
            settings.append(
                torch.column_stack([shots.distance, shots.angles, shots.gain.mean(1), shots.blur])
            )
            if len(examples) < _EXAMPLES:
                examples += shots.take(stuck[self._photo[place]])[self.right[place]]
        names = ["distance", "yaw", "pitch", "roll", "light", "blur"]
        table = pd.DataFrame(
            {
                "photo": np.asarray(self._rows)[self._photo.numpy()],
                **dict(zip(names, torch.cat(settings).T.numpy(), strict=True)),
                "clean_prediction": classifier.named(self._clean),
                "prediction": classifier.named(prediction),
                "counted": self.right,
                "success": classifier.fooled(prediction),
                "random_success": classifier.fooled(self._predict(with_random)),
                "unshaded_success": classifier.fooled(in_full_light),
            }
        )
        return table, (torch.stack(examples[:_EXAMPLES]) * 255).round().byte().movedim(1, 3).numpy()

    def _batches(self) -> Iterator[tuple[slice, Shots]]:
        """The same shots at every call."""
        generator, shape = torch.Generator().manual_seed(self._seed), self._bare.shape[1:]
        size = max(4, _BATCH_VALUES // math.prod(shape))
        for start in range(0, len(self._photo), size):
            place = slice(start, min(start + size, len(self._photo)))
            yield place, self._views.draw((place.stop - start, *shape), generator)

    def _predict(self, frames: Tensor) -> Tensor:
        views = (shots.take(frames[self._photo[place]]) for place, shots in self._batches())
        return torch.cat([self._classifier.predict(eight_bit(batch))[0] for batch in views])
