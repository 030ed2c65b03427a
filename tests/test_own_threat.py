"""A threat that is no ball about the input needs only a Threat, a Space and a Block."""

import math
from dataclasses import dataclass

import pytest
import torch
from torch import Tensor

import feint
from feint.core.images import ImageLayout
from feint.threats.balls import LinfBall
from feint.threats.block import Block
from feint.threats.region import Region
from feint.threats.space import Space, Threat, block_spans


class Rotation(Threat):
    """Points of the plane may turn about the origin by up to eps radians."""

    name = "Rotation"

    def space(self, x, channel_axis, encoded):
        return Plane(x, self)


class Plane(Space):
    levels = 1

    def __init__(self, x, threat):
        self.x, self.threat, self.dtype = x, threat, x.dtype
        self.layout, self.spans = ImageLayout.of((2,)), block_spans(x.shape)

    def block(self, span, eps, device=None):
        return Angles(eps, self.x[span].clone())

    def others(self, data, name):
        return data

    def rows(self, data, span):
        return data[span]

    def present(self, points, *, wide=False):
        return points.numpy()

    def restore(self, rows, span):
        return rows


@dataclass(frozen=True)
class Angles(Block):
    """A search sees one feature, the angle."""

    eps: float | None
    inputs: Tensor

    def region(self, device, dtype):
        zero = torch.zeros(len(self), 1, dtype=dtype)
        return Region(LinfBall(), math.tau, zero, zero - math.pi, zero + math.pi, None)

    def points(self, rows, points):
        turn = torch.polar(torch.ones_like(points[:, 0]), points[:, 0])
        return torch.view_as_real(torch.view_as_complex(self.inputs[rows]) * turn)

    def pull_back(self, rows, slopes):
        """At the input, which gives the right sign for small turns."""
        x, y = self.inputs[rows].T
        return (slopes[:, 1] * x - slopes[:, 0] * y)[:, None]

    def realize(self, rows, delta):
        return self.points(rows, delta * (1 - 1e-9))

    def perturbations(self, rows, examples):
        after, before = map(torch.view_as_complex, (examples, self.inputs[rows]))
        return (after / before).angle()[:, None]

    def distance(self, rows, examples):
        return self.perturbations(rows, examples)[:, 0].abs()

    def admits(self, rows, examples):
        kept = torch.isclose(examples.norm(dim=1), self.inputs[rows].norm(dim=1))
        return kept & (self.distance(rows, examples) <= self.radius)

    def mend(self, rows, given):
        return given, self.admits(rows, given)

    def for_model(self, data):
        return data


def test_exactly_the_points_within_the_angle_of_the_boundary_are_broken():
    angles = torch.linspace(0.05, 1.45, 15, dtype=torch.float64)
    x = torch.stack([angles.cos(), angles.sin()], 1)

    def above_or_below(points):
        return torch.stack([points[:, 1], -points[:, 1]], 1)

    result = feint.evaluate(above_or_below, x, None, Rotation(0.5)).result
    assert (result.status == "broken").tolist() == (angles < 0.5).tolist()
    assert (result.status[5:] == "survived").all() and (result.distance[:5] <= 0.5).all()
    assert result.adversarial.norm(dim=1) == pytest.approx(1)
