"""What Feint raises and warns of."""

from collections.abc import Callable

from feint.core.terminal import printable


class _Printable(Exception):
    def __str__(self) -> str:
        return printable(super().__str__())


class InputError(_Printable, ValueError):
    """Something the caller can fix. The message names the cause and the cure.

    Args:
        cure: The end of the message, if it names options. Each stands in backticks as Python
            spells it, so that the command can give its flag instead.

    >>> error = InputError("The file is not UTF-8.", cure='Try `encoding="cp1252"`.')
    >>> print(error)
    The file is not UTF-8. Try encoding="cp1252".
    >>> error.worded(lambda option: "--encoding")
    'The file is not UTF-8. Try --encoding.'
    """

    def __init__(self, cause: str, *, cure: str = "") -> None:
        self.cause, self.cure = cause, cure
        super().__init__(self.worded(str))

    def worded(self, spell: Callable[[str], str]) -> str:
        """The message, with each option as `spell` gives it."""
        parts = self.cure.split("`")
        parts[1::2] = map(spell, parts[1::2])
        return f"{self.cause} {''.join(parts)}" if self.cure else self.cause


class FeintWarning(_Printable, UserWarning):
    """A result may say less than it seems to."""
