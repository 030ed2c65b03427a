"""Stickers that fool a classifier from many distances and angles, and tests of them on film."""

from feint.physical.attack import rp2
from feint.physical.camera import Views, approach
from feint.physical.driving import DriveBy, drive_by
from feint.physical.stickers import Stickers

__all__ = ["DriveBy", "Stickers", "Views", "approach", "drive_by", "rp2"]
