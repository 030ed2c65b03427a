"""The stored format. docs/stored-format.md describes it."""

from feint.files.store.results import read_result, write_result

__all__ = ["read_result", "write_result"]
