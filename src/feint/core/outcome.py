"""An outcome in words, for terminals, notebooks and pages."""

import textwrap
from html import escape
from typing import Self

from feint.core.terminal import printable

_WIDTH = 88


class Outcome:
    """Prints as a verdict, the figures behind it, and what Feint noticed."""

    @property
    def verdict(self) -> str:
        """The answer in one sentence."""
        raise NotImplementedError

    @property
    def figures(self) -> list[tuple[str, str]]:
        """The figures behind the verdict, each with its name."""
        raise NotImplementedError

    def without_examples(self) -> Self:
        """A copy with the same figures, and no value of the inputs."""
        raise NotImplementedError

    def __repr__(self) -> str:
        def wrap(head: str, text: str) -> str:
            indent = " " * len(head)
            return textwrap.fill(
                printable(text), _WIDTH, initial_indent=head, subsequent_indent=indent
            )

        figures = [(printable(name), value) for name, value in self.figures]
        findings = getattr(self, "findings", [])
        width = max([15, *(len(name) for name, _ in figures)]) + 2
        lines = [wrap("", self.verdict), ""]
        lines += [wrap(f"  {name:<{width}}", value) for name, value in figures]
        if findings:
            lines += ["", "Findings", *(wrap("  - ", finding) for finding in findings)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        left = 'style="text-align: left"'
        table = "".join(
            f"<tr><th {left}>{escape(name)}</th><td {left}>{escape(value)}</td></tr>"
            for name, value in self.figures
        )
        findings = "".join(f"<li>{escape(text)}</li>" for text in getattr(self, "findings", []))
        return (
            f"<div><p><strong>{escape(self.verdict)}</strong></p><table>{table}</table>"
            + (f"<p>Findings</p><ul>{findings}</ul>" if findings else "")
            + "</div>"
        )
