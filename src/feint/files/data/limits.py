"""How large data may be. Each limit is checked before the work that it bounds."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from feint.errors import InputError

TABLE_BYTES = 10**9
TABLE_CELLS = 250_000_000
TABLE_COLUMNS = 50_000
IMAGE_PIXELS = 80_000_000
FOLDER_FILES = 5_000_000
SAMPLES = 100_000_000
SAMPLE_VALUES = 250_000_000
ARRAY_BYTES = 10**12
LABEL_BYTES = 2 * 10**9
RULES_BYTES = 10**7
# Past this size, an array may unpack to only so many times its size in the file.
PACKED_BYTES = 4 * 10**9
PACKING_RATIO = 500


def check(subject: object, count: int, limit: int, unit: str, cure: str) -> None:
    if count > limit:
        raise InputError(f"{subject} has {count:,} {unit}, and the limit is {limit:,}.", cure=cure)


@contextmanager
def reading(path: Path | str, kind: str) -> Iterator[None]:
    """Names the file in whatever a decoder raises, which for damaged input can be anything."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(
            f"{path} cannot be read as {kind}: {str(error).rstrip('.') or type(error).__name__}. "
            "If it is damaged or cut short, replace it."
        ) from error
