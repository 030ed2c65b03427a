"""What Feint raises and warns of."""

from feint.core.terminal import printable


class _Printable(Exception):
    def __str__(self) -> str:
        return printable(super().__str__())


class InputError(_Printable, ValueError):
    """Something the caller can fix. The message names the cause and the cure."""


class FeintWarning(_Printable, UserWarning):
    """A result may say less than it seems to."""
