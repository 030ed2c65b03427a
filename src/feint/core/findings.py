"""What Feint noticed during a call."""

from typing import Any, Self


class Finding(str):
    """A sentence for people, with a `code` for programs. The wording may change; the code does not.

    >>> finding = Finding("few_rows", "Only {count} rows.").format(count=3)
    >>> finding, finding.code
    ('Only 3 rows.', 'few_rows')
    """

    code: str

    def __new__(cls, code: str, text: str) -> Self:
        finding = super().__new__(cls, text)
        finding.code = code
        return finding

    def __getnewargs__(self) -> tuple[str, str]:  # type: ignore[override]
        return self.code, str(self)

    def format(self, *args: Any, **values: Any) -> "Finding":
        return Finding(self.code, super().format(*args, **values))


def coded(text: str) -> Finding:
    """The finding itself. Plain text, from a user's attack or an old file, is `"uncoded"`."""
    return text if isinstance(text, Finding) else Finding("uncoded", text)
