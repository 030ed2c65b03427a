"""Stickers that fool a classifier from many distances and angles, and tests of them on film."""

from feint.physical.attack import rp2
from feint.physical.drive import DriveBy
from feint.physical.driving import drive_by
from feint.physical.simulation import approach
from feint.physical.stickers import Stickers
from feint.physical.views import Views

__all__ = ["DriveBy", "Stickers", "Views", "approach", "drive_by", "rp2"]
