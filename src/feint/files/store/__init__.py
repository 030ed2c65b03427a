"""The stored format. docs/stored-format.md describes it."""

from feint.files.store.outcomes import read_outcome, write_outcome

__all__ = ["read_outcome", "write_outcome"]
