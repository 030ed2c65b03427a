"""Transforms and sampled gradients, against steps worked by hand."""

import pytest
import torch
from helpers import linear_case
from torch import nn
from torch.nn import functional

import feint
from feint import attacks, transfer
from feint.attacks.transforms import _grid, blurred, resized_and_padded


def draws(*shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


class Bowl(nn.Module):
    """Class 0 leads by sum(w x^2) / 2, whose gradient is w x. It notes where that is taken."""

    def __init__(self, *shape):
        super().__init__()
        self.w, self.seen = draws(*shape, seed=1) - 0.5, []

    def forward(self, x):
        if x.requires_grad:
            self.seen.append(x.detach().clone())
        lead = (self.w * x**2).flatten(1).sum(1) / 2 + 100
        return torch.stack([lead, 0 * lead], 1)


def crafted(model, x, method, eps=0.1, **options):
    threat = feint.Linf(eps, domain=None)
    return transfer.craft(model, x, [0] * len(x), threat, method, **options).adversarial


@pytest.mark.parametrize(
    ("method", "plain"),
    [
        (attacks.DIFGSM(4, probability=0), attacks.BIM(4)),
        (attacks.MDIFGSM(4, probability=0), attacks.MIFGSM(4)),
        (attacks.SmoothedGradient(4, sigma=0, draws=2), attacks.BIM(4)),
    ],
)
def test_without_their_randomness_they_are_the_plain_attacks(case, method, plain):
    model, x, _ = case
    assert torch.equal(crafted(model, x[:8], method), crafted(model, x[:8], plain))


@pytest.mark.parametrize("shape", [(3, 6, 9), (6, 9, 3), (6, 9)])
def test_the_gradient_comes_back_through_the_transform_and_the_iterate_stays(shape):
    model, x, axis = Bowl(*shape), draws(2, *shape), 1 + shape.index(9)
    part = attacks.Transformed(attacks.Backprop(), lambda pictures, _: pictures.roll(2, 3))
    method = attacks.Descent(attacks.Margin(), part, attacks.Steepest(0.1), steps=1)
    expected = x - 0.1 * (model.w * x.roll(2, axis)).roll(-2, axis).sign()
    assert torch.allclose(crafted(model, x, method), expected)


def test_input_diversity_shrinks_and_pads_in_half_of_the_steps():
    model = Bowl(1, 33, 66)
    crafted(model, torch.ones(1, 1, 33, 66).double(), attacks.MDIFGSM(100), eps=1e-6)
    frames = set()
    for picture in model.seen:
        rows, columns = (picture[0, 0] > 0.5).nonzero().T
        frames.add((int(rows.min()), len(rows.unique()), len(columns.unique())))
        assert len(rows) == len(rows.unique()) * len(columns.unique())
    assert 35 < sum(bool((picture > 0.5).all()) for picture in model.seen) < 65
    assert {height for _, height, _ in frames} == {29, 30, 31, 32, 33}
    assert {top for top, height, _ in frames if height == 30} == {0, 1, 2, 3}
    assert all(abs(width - 2 * height) <= 1 for _, height, width in frames)


def test_pictures_are_needed_to_move_pixels():
    with pytest.raises(feint.InputError, match="not pictures"):
        feint.attack(*linear_case(), feint.Linf(0.1), attacks.DIFGSM())


def test_the_smoothed_gradient_is_the_mean_over_gaussian_draws():
    model, x = Bowl(200), draws(2, 200) - 0.5
    found = crafted(model, x, attacks.SmoothedGradient(1, 0.1, sigma=0.3))
    seen = torch.stack(model.seen)
    assert len(seen) == 20 and float((seen - x).std()) == pytest.approx(0.3, rel=0.03)
    assert torch.allclose(found, x - 0.1 * (model.w * seen.mean(0)).sign())


def over_mean_size(g):
    return g / g.abs().mean(1, keepdim=True)


def test_pgn_blends_in_the_gradient_after_a_step_back():
    model, x = Bowl(200), draws(2, 200) - 0.5
    found = crafted(model, x, attacks.PGN(1, 0.05, draws=3))
    first, second = torch.stack(model.seen[::2]), torch.stack(model.seen[1::2])
    assert 0.29 < (first - x).abs().max() <= 0.3
    for near, stepped in zip(first, second, strict=True):
        # The paper's g, which raises the loss, is -w x.
        assert torch.allclose(stepped, near - 0.05 * over_mean_size(-model.w * near))
    assert torch.allclose(found, x - 0.05 * (model.w * (first + second).sum(0)).sign())


def test_mef_leads_each_sample_by_its_own_history():
    model, x = Bowl(50), draws(2, 50) - 0.5
    found = crafted(model, x, attacks.MEF(4, 0.02, draws=1, reach=0))
    h = velocity = 0
    for _ in range(4):
        g = over_mean_size(-model.w * (x + 0.15 * 0.1 * h))
        h, velocity = g - 0.9 * h, 0.5 * velocity + g
        x = x + 0.02 * velocity.sign()
    assert torch.allclose(found, x)


def test_partway_looks_at_a_share_of_the_perturbation():
    model, x = Bowl(9), draws(2, 9) + 1
    part = attacks.Partway(attacks.Backprop(), 0.25)
    step = attacks.Filled(attacks.Steepest(0.01))
    found = crafted(model, x, attacks.Descent(attacks.Margin(), part, step, steps=2))
    assert torch.allclose(model.seen[1], x - 0.0025 * model.w.sign())
    assert torch.allclose(found, x - 0.1 * model.w.sign())


def test_shuffled_blocks_keep_every_pixel_and_move_them():
    pictures, generator = draws(2, 3, 12, 15), torch.Generator().manual_seed(0)
    shuffled = attacks.ShuffleBlocks(degrees=0)(pictures, generator)
    assert torch.allclose(*(p.flatten(2).sort().values for p in (pictures, shuffled)), atol=1e-5)
    assert (shuffled - pictures).abs().mean() > 0.1


def test_a_turn_keeps_distances_in_a_picture_that_is_not_square():
    down, across = torch.meshgrid(torch.arange(21.0) - 10, torch.arange(41.0) - 20, indexing="ij")
    pictures = torch.stack([down, across])[None].expand(5, -1, -1, -1)
    turned = attacks.Warp(0, 40, 0, mirror=True)(pictures, torch.Generator().manual_seed(0))
    inner = down.hypot(across) < 9
    assert torch.allclose(turned.norm(dim=1)[:, inner], down.hypot(across)[inner], atol=1e-3)
    assert (turned - pictures)[..., inner].abs().max() > 2


def test_the_fast_grid_resizing_and_blur_agree_with_pytorch():
    maps, pictures = draws(2, 2, 3), draws(2, 1, 7, 9)
    assert torch.allclose(_grid(maps, 7, 9), functional.affine_grid(maps, (2, 1, 7, 9), False))
    resized = functional.pad(
        functional.interpolate(pictures, (5, 6), mode="bilinear"), [1, 2, 2, 0]
    )
    assert torch.allclose(resized_and_padded(pictures, [5, 6], [1, 2, 2, 0]), resized)
    kernel = (-(torch.arange(-3.0, 4) ** 2) / 2).exp().double()
    kernel = (kernel.outer(kernel) / kernel.sum() ** 2)[None, None]
    assert torch.allclose(blurred(pictures, 1), functional.conv2d(pictures, kernel, padding=3))


def test_the_default_treats_channels_last_as_channels_first():
    ramp = torch.linspace(0, 1, 96).double()
    x, first, last = (ramp * ramp[:, None] + draws(2, 3, 1, 1)), Bowl(3, 96, 96), Bowl(1)
    last.w = first.w.permute(1, 2, 0)
    found = crafted(last, x.permute(0, 2, 3, 1), None, steps=3).permute(0, 3, 1, 2)
    assert torch.allclose(found, crafted(first, x, None, steps=3))
    assert not torch.allclose(first.seen[0], x)


@pytest.mark.parametrize("shape", [(144,), (12, 12), (3, 12, 12)])
def test_the_default_does_not_warp_what_is_no_picture(shape):
    model, x = Bowl(*shape), draws(4, *shape) + 1
    assert torch.allclose(crafted(model, x, None, steps=5), x - 0.1 * model.w.sign())


@pytest.mark.parametrize(
    "make",
    [
        lambda: attacks.DIFGSM(probability=2),
        lambda: attacks.MDIFGSM(decay=-1),
        lambda: attacks.MDIFGSM(gradient=attacks.LinBP),
        lambda: attacks.SmoothedGradient(draws=0),
        lambda: attacks.SmoothBackprop(beta=0),
        lambda: attacks.LinBP(start=3),
        lambda: attacks.MEF(0),
        lambda: attacks.Transfer(1.5),
    ],
)
def test_bad_settings_are_refused(make):
    with pytest.raises(feint.InputError):
        make()
