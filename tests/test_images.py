"""The one image layout."""

import math

import numpy as np
import pytest
import torch

from feint import InputError
from feint.core.images import ImageLayout


@pytest.mark.parametrize(
    ("shape", "stated", "axis", "basis", "images"),
    [
        ((), None, None, "absent", (1, 1, 1)),
        ((7,), None, None, "absent", (1, 1, 7)),
        ((5, 6), None, None, "absent", (1, 5, 6)),
        ((5, 6), -1, 1, "stated", (6, 1, 5)),
        ((3, 5, 6), None, 0, "inferred", (3, 5, 6)),
        ((5, 6, 3), None, 2, "inferred", (3, 5, 6)),
        ((1, 6, 1), None, 0, "inferred", (1, 6, 1)),
        ((3, 6, 3), None, None, "ambiguous", (3, 6, 3)),
        ((3, 6, 3), -1, 2, "stated", (3, 3, 6)),
        ((5, 2, 6), 2, 1, "stated", (2, 5, 6)),
        ((4, 5, 6, 3), None, 3, "inferred", (12, 5, 6)),
    ],
)
@pytest.mark.parametrize("library", [np, torch])
def test_samples_become_images_and_come_back(shape, stated, axis, basis, images, library):
    layout = ImageLayout.of(shape, stated)
    assert (layout.channel_axis, layout.basis) == (axis, basis)
    assert ImageLayout.of(shape, layout.batch_axis).channel_axis == axis
    rows = library.arange(2 * math.prod(shape)).reshape(2, -1)
    samples, turned = rows.reshape(2, *shape), layout.images(rows)
    assert turned.shape == (2, *images) and layout.rows(turned[:0]).shape == (0, rows.shape[1])
    assert (layout.rows(turned) == rows).all() and (layout.samples(turned) == samples).all()
    if axis is not None:
        assert (
            turned[0].flatten().tolist()
            == np.moveaxis(np.asarray(samples[0]), axis, 0).ravel().tolist()
        )
    assert np.shares_memory(np.asarray(turned), np.asarray(rows)) or len(shape) > 3


@pytest.mark.parametrize("stated", [0, 4, -4, 1.0])
def test_an_axis_that_a_sample_lacks_is_refused(stated):
    with pytest.raises(InputError, match="channel_axis"):
        ImageLayout.of((3, 5, 6), stated)


def test_pictures_share_one_scale():
    layout = ImageLayout.of((3, 4, 5))
    pictures = layout.pictures(np.full((2, 60), 51, np.uint8))
    assert pictures.shape == (2, 4, 5, 3) and (pictures == 0.2).all()
    standardised = torch.tensor([-2.0, 0, 6])[:, None].expand(3, 40)
    grey = ImageLayout.of((2, 4, 5)).pictures(standardised)
    assert grey.shape == (3, 4, 5, 1) and grey[:, 0, 0, 0].tolist() == [0, 0.25, 1]
