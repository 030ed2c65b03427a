"""Checks of the numbers and names that users pass as settings."""

import math
from collections.abc import Collection
from numbers import Integral, Real

from feint.errors import InputError


def integer(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def positive(name: str, value: object, *, or_zero: bool = False) -> None:
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not (0 < number < math.inf or (or_zero and number == 0)):
        bound = "of at least 0" if or_zero else "above 0"
        raise InputError(f"{name} must be a finite number {bound}, not {value!r}.")


def share(name: str, value: float) -> None:
    positive(name, value, or_zero=True)
    if value > 1:
        raise InputError(f"{name} must be between 0 and 1, not {value!r}.")


def one_of(name: str, value: object, choices: Collection[object]) -> None:
    if not any(
        value is choice or (isinstance(value, str) and value == choice) for choice in choices
    ):
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
