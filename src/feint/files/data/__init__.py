"""Data files, read as a model needs them, and examples written so that they read back the same."""

from feint.files.data.opening import open_data, read_images
from feint.files.data.pictures import read_image
from feint.files.data.records import Data
from feint.files.data.rules import read_columns
from feint.files.data.writing import write_examples, write_poison

__all__ = [
    "Data",
    "open_data",
    "read_columns",
    "read_image",
    "read_images",
    "write_examples",
    "write_poison",
]
