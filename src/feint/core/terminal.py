"""Text that is safe to print. Names come from files, and a control code can rewrite a screen."""

import re

# C0, DEL and C1; the marks, embeddings, overrides and isolates of bidirectional text; and the
# separators of lines and paragraphs.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    r"""One line, with each control code spelled out.

    >>> print(printable("größe\x1b[2J\n"))
    größe\x1b[2J\n
    """
    return _CONTROLS.sub(lambda code: ascii(code[0])[1:-1], text)


def printable_lines(text: str) -> str:
    """The same for text that has line breaks of its own."""
    return "\n".join(map(printable, text.split("\n")))
