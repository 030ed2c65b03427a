"""Takes the data's values out of a finding or an error."""

import re
from collections.abc import Iterable
from typing import Any

_BLANK = "[withheld]"
# Messages give cells and file names by their repr. An apostrophe, a keyword argument and the name
# after "Column" are none of those.
_QUOTED = re.compile(r"""(?<!\w)(=|[Cc]olumn )?(b?'(?:[^'\\]|\\.)*'|b?"(?:[^"\\]|\\.)*")""")
_NUMBER = r"-?(?:\d+(?:\.\d+)?(?:e[-+]?\d+)?|inf|nan)"
_RANGE = re.compile(rf"\b(from|bounds,) {_NUMBER} to {_NUMBER}")
_CELL = re.compile(rf"\bholds {_NUMBER} in ")


def redacted(text: str, names: Iterable[Any] = ()) -> str:
    """The text without cells, ranges of numbers, and whatever it quotes but for `names`.

    >>> redacted("Column 'town' holds 'Ulm', unlike the model's 'city'.", ["city"])
    "Column 'town' holds [withheld], unlike the model's 'city'."
    >>> redacted("x ranges from -1.5 to 2e+07.")
    'x ranges from [withheld] to [withheld].'
    """
    known = {repr(str(name)) for name in names}
    text = _QUOTED.sub(lambda quote: quote[0] if quote[1] or quote[2] in known else _BLANK, text)
    text = _RANGE.sub(rf"\1 {_BLANK} to {_BLANK}", text)
    return _CELL.sub(f"holds {_BLANK} in ", text)
