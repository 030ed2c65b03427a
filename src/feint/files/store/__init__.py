"""The stored format. docs/stored-format.md describes it."""

from feint.files.store.outcomes import read_outcome, write_outcome
from feint.search.result import Result

__all__ = ["read_outcome", "read_result", "write_outcome", "write_result"]

write_result = write_outcome  # BRIDGE


def read_result(path):  # type: ignore  # BRIDGE
    return None, read_outcome(path, Result)
