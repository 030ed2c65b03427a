"""What Feint raises and warns of."""


class InputError(ValueError):
    """Something the caller can fix. The message names the cause and the cure."""


class FeintWarning(UserWarning):
    """A result may say less than it seems to."""
