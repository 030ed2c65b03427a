"""Goes once every call runs in a `Call`."""

from feint.core.call import synchronized

__all__ = ["synchronized"]
