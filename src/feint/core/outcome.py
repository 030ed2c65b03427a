"""What every call gives back: an answer that prints, stores, and has a page and JSON."""

import textwrap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import MISSING, dataclass, field, fields, replace
from html import escape
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from feint.core.findings import Finding, coded
from feint.core.json_values import SCHEMA, plain
from feint.core.redaction import redacted
from feint.core.terminal import printable
from feint.errors import InputError

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_WIDTH = 88
_PRIVATE_SETTINGS = ("sample_names", "domain")
# The JSON of every kind has these, as null where it lacks them.
_COMMON_FIGURES = (
    *("samples", "counts", "clean_accuracy", "robust_accuracy", "certified_accuracy", "interval"),
)
_MEANINGS = {
    "evasion": "inputs are changed when the model is used",
    "poisoning": "the training data is changed",
    "integrity": "the attacker's own inputs get a wrong answer",
    "availability": "ordinary users' inputs get a wrong answer",
    "integrity and availability": "harmful inputs pass, and benign ones are blocked",
    "targeted": "the attacker picks the answer",
    "untargeted": "any wrong answer will do",
    "white box": "the attacker sees inside the model",
    "black box": "the attacker does not see inside the model",
}


def stored(
    name: str, *, shareable: bool = False, per_sample: bool = False, default: Any = MISSING
) -> Any:
    """Declares a dataclass field that `feint.save` writes. Any other field is `None` when loaded.

    Args:
        name: Its name in the file. Unlike the attribute's, it must never change.
        shareable: Whether it holds no value of the inputs, and so stays under `examples=False`.
        per_sample: Whether it has a row for each sample of a `Result`, and is written in blocks.
    """
    declared = {"stored": name, "shareable": shareable, "per_sample": per_sample}
    return field(default=default, metadata=declared)


def stored_names(kind: Any) -> dict[str, str]:
    """The name in a file of each attribute that a dataclass declares as `stored`."""
    return {item.name: item.metadata["stored"] for item in fields(kind) if item.metadata}


@dataclass(frozen=True)
class Cost:
    """Model passes over one sample each, without and with a gradient, the time taken, and how
    often a model was fitted anew.

    >>> print(Cost(30, 1200, 0.5) + Cost(forwards=1), Cost(retrainings=40), sep="; ")
    1,200 gradients, 31 forwards, 0.5 s; 40 retrainings, 0.0 s
    """

    forwards: int = stored("forwards", default=0)
    gradients: int = stored("gradients", default=0)
    seconds: float = stored("seconds", default=0.0)
    retrainings: int = stored("retrainings", default=0)

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            self.forwards + other.forwards,
            self.gradients + other.gradients,
            self.seconds + other.seconds,
            self.retrainings + other.retrainings,
        )

    def __str__(self) -> str:
        counts = {"gradients": self.gradients, "forwards": self.forwards}
        if self.retrainings:
            passes = {name: count for name, count in counts.items() if count}
            counts = {"retrainings": self.retrainings} | passes
        work = ", ".join(f"{count:,} {name}" for name, count in counts.items())
        return f"{work}, {self.seconds:.1f} s"

    def to_json(self) -> dict[str, float]:
        return {name: getattr(self, own) for own, name in stored_names(self).items()}


class Terms(NamedTuple):
    """A threat in the field's terms: its influence, violation, specificity and knowledge."""

    influence: str = "evasion"
    violation: str = "integrity"
    targeted: bool = False
    white_box: bool = False

    @property
    def meanings(self) -> dict[str, str]:
        specificity = "targeted" if self.targeted else "untargeted"
        knowledge = "white box" if self.white_box else "black box"
        names = (self.influence, self.violation, specificity, knowledge)
        return {name: _MEANINGS[name] for name in names}


class PageParts(NamedTuple):
    """What a kind of outcome adds to its page.

    Attributes:
        plot: Draws the picture. One that `plot_shows_samples` is left out along with them.
        tables: Frames by title. A column whose name ends as a share's does is shown in percent.
        tables_show_samples: Whether those hold values of the inputs.
    """

    plot: "Callable[[], Figure] | None" = None
    plot_shows_samples: bool = True
    plot_title: str = "Picture"
    tables: "Mapping[str, pd.DataFrame]" = MappingProxyType({})
    tables_show_samples: bool = False


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Outcome:
    """Prints as a verdict, the figures behind it, and what Feint noticed.

    A kind of outcome is a dataclass like this one, whose fields are declared with `stored`. It
    gives its `kind`, `verdict`, `key_figures` and `terms`, and may add `json_figures`,
    `page_parts` and `caveats`. `feint.load` knows it once its topic exports it.

    Attributes:
        kind: Names it in files and in JSON, and never changes.
        findings: What Feint noticed, in sentences. Each has a `code` for programs.
        settings: The options and versions that reproduce the run.
    """

    kind: ClassVar[str]

    findings: list[Finding]
    cost: Cost
    settings: dict[str, Any]

    def __post_init__(self) -> None:
        # A user's own attack may have noted plain text.
        object.__setattr__(self, "findings", list(map(coded, self.findings)))

    @property
    def verdict(self) -> str:
        """The answer in one sentence."""
        raise NotImplementedError

    @property
    def key_figures(self) -> list[tuple[str, str]]:
        """The figures behind the verdict, each with its name."""
        raise NotImplementedError

    @property
    def figures(self) -> list[tuple[str, str]]:
        """`key_figures`, and the cost."""
        return [*self.key_figures, ("Cost", str(self.cost))]

    @property
    def terms(self) -> Terms:
        raise NotImplementedError

    @property
    def caveats(self) -> list[Finding]:
        """What this kind of run cannot show. They are printed ahead of the findings."""
        return []

    @property
    def shown_findings(self) -> list[Finding]:
        return [*self.caveats, *map(coded, self.findings)]

    def json_figures(self) -> dict[str, Any]:
        """The kind's own entries in `to_json`."""
        return {}

    def page_parts(self) -> PageParts:
        return PageParts()

    def to_json(self) -> dict[str, Any]:
        """What `--json` prints, as strict JSON values."""
        head = {"schema": SCHEMA, "kind": self.kind, "verdict": self.verdict}
        common = dict.fromkeys(_COMMON_FIGURES) | {"threat": self.settings.get("threat")}
        tail = {
            "terms": list(self.terms.meanings),
            "findings": self.shown_findings,
            "finding_codes": [finding.code for finding in self.shown_findings],
            "figures": self.figures,
            "cost": self.cost.to_json(),
            "settings": self.settings,
        }
        return plain(head | common | self.json_figures() | tail)

    def annotated(self, findings: Iterable[Finding] = (), **settings: Any) -> Self:
        """A copy with these findings ahead of its own, and with more settings."""
        findings = list(dict.fromkeys([*findings, *self.findings]))
        return replace(self, findings=findings, settings=self.settings | settings)

    @property
    def has_examples(self) -> bool:
        return self.settings.get("examples", True)

    def require_examples(self, use: str) -> None:
        if not self.has_examples:
            raise InputError(f"This run was kept without its examples, and {use} needs them.")

    def without_examples(self) -> Self:
        """A copy with the same figures, and no value of the inputs."""
        return self._shareable()

    def _shareable(self, names: Iterable[Any] = (), **changes: Any) -> Self:
        """A copy with these changes, in which fields that are not declared shareable are `None`.

        Findings lose whatever they quote, but for `names` and those of classes.
        """
        names = [*names, *(self.settings.get("class_names") or ())]
        settings = {
            name: value for name, value in self.settings.items() if name not in _PRIVATE_SETTINGS
        }
        findings = [Finding(each.code, redacted(each, names)) for each in map(coded, self.findings)]
        values: dict[str, Any] = {
            item.name: None for item in fields(self) if not item.metadata.get("shareable")
        }
        values["findings"] = list(dict.fromkeys(findings))
        values["cost"], values["settings"] = self.cost, settings | {"examples": False}
        return replace(self, **values | changes)

    def __repr__(self) -> str:
        def wrap(head: str, text: str) -> str:
            indent = " " * len(head)
            return textwrap.fill(
                printable(text), _WIDTH, initial_indent=head, subsequent_indent=indent
            )

        figures = [(printable(name), value) for name, value in self.figures]
        width = max([15, *(len(name) for name, _ in figures)]) + 2
        lines = [wrap("", self.verdict), ""]
        lines += [wrap(f"  {name:<{width}}", value) for name, value in figures]
        if self.shown_findings:
            lines += ["", "Findings", *(wrap("  - ", finding) for finding in self.shown_findings)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        left = 'style="text-align: left"'
        table = "".join(
            f"<tr><th {left}>{escape(name)}</th><td {left}>{escape(value)}</td></tr>"
            for name, value in self.figures
        )
        body = f"<p><strong>{escape(self.verdict)}</strong></p><table>{table}</table>"
        if findings := "".join(f"<li>{escape(text)}</li>" for text in self.shown_findings):
            body += f"<p>Findings</p><ul>{findings}</ul>"
        return f"<div>{body}</div>"
