"""Pictures show the samples that they claim to, whatever their layout."""

import base64
import io
import re

import numpy as np
import pytest
import torch
from PIL import Image

import feint
from feint.core import gallery
from feint.core.images import ImageLayout
from feint.core.plotting import blank_figure
from feint.report.gallery import draw_gallery
from feint.report.html import page

LEVELS = np.random.default_rng(0).integers(40, 200, (3, 5, 6, 3), dtype=np.uint8)


def brightened(x, **options):
    """Every sample is broken by a step up in each of its values."""

    def model(batch):
        mean = batch.flatten(1).mean(1)
        return torch.stack([1 - mean, mean], 1) * 10

    threat = feint.Linf(50 / 255)
    return feint.attack(model, x, [0] * len(x), threat, feint.attacks.FGSM(), **options)


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_a_page_shows_the_original_the_change_and_the_example(axes):
    text = page(brightened(torch.tensor(LEVELS / 255).float().permute(axes)))
    uris = re.findall(r'base64,([^"]+)', text)
    shown = np.array([Image.open(io.BytesIO(base64.b64decode(uri))) for uri in uris])
    assert np.array_equal(shown[0::3], LEVELS) and np.array_equal(shown[2::3], LEVELS + 50)
    assert (shown[1::3] == 255).all()


def test_the_demo_draws_each_sample_in_its_column():
    x = torch.tensor(LEVELS[..., 0] / 255).float()[:, None]
    result = brightened(x)
    rows = np.flatnonzero(result.status == "broken")
    inputs, changes, examples = np.reshape(draw_gallery(x, {"one": result}).axes, (3, len(rows)))
    for row, top, middle, bottom in zip(rows, inputs, changes, examples, strict=True):
        assert np.allclose(top.images[0].get_array()[..., 0], 1 - x[row, 0].numpy())
        assert np.allclose(middle.images[0].get_array(), [0.8, 0.2, 0.1], atol=1e-4)
        assert np.allclose(bottom.images[0].get_array()[..., 0], 1 - result.adversarial[row, 0])
        assert (top.get_title(), bottom.get_xlabel()) == ("seen as 0", "seen as 1")


def test_samples_that_are_no_images_are_curves_on_one_scale():
    low, high = gallery.pictures(ImageLayout.of((3,)), np.array([[-4.0, 0, 2]]), [[0.0, 2, 4]])
    figure = blank_figure(2, 2)
    gallery.draw_gallery(figure, {"low": low, "high": high}, titles=["$^$"])
    curves = [axes.lines[0].get_ydata().tolist() for axes in figure.axes]
    assert curves == [[0, 0.5, 0.75], [0.5, 0.75, 1]]
    figure.savefig(io.BytesIO())  # which fails on a title that is read as mathematics
