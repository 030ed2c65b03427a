"""Where a table's rules were inferred from."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from feint.core.findings import Finding
from feint.errors import InputError
from feint.threats.tabular.frames import listing

FEW_ROWS = Finding(
    "few_rows",
    "The columns' bounds and scales were inferred from just these {count} rows. Real attackers "
    "probably have more room, and a certificate holds only within those bounds. Give the threat "
    "domain=feint.Columns.of(training_data).",
)
GUESSED = Finding(
    "guessed_ranges",
    "These columns never vary in the rows under test, but the model may depend on them: {names}. "
    "They moved within a guessed range, so nothing is proven. Give the threat "
    "domain=feint.Columns.of(training_data).",
)
HIDDEN_SPLITS = Finding(
    "hidden_splits",
    "The model may have splits beyond the range of the rows under test, which Feint cannot read, "
    "so nothing is proven. Give the threat domain=feint.Columns.of(training_data).",
)

_ENOUGH_ROWS = 200


@dataclass(frozen=True)
class Origin:
    """What `Columns.of` saw and was told.

    Attributes:
        scaled: The columns whose scale was inferred, or would be if they could move.
        listed: The columns that the user called categories, each with any list of them.
        moves: What the user said of which way columns may move.
        file: The name of the file that the rows are from.
        under_test: Whether they are the rows to be attacked, and not a reference of their own.
        labels_checked: Whether their labels have been checked, as a sample of them cannot be.
        guessed: The columns that never vary in the rows, and move on a guess at their range.
        hides_splits: Whether the model has trees whose splits beyond the rows could not be read.
    """

    rows: int
    scaled: frozenset[Hashable] = frozenset()
    listed: Mapping[Hashable, Any] = field(default_factory=dict)
    moves: Mapping[Hashable, str] = field(default_factory=dict)
    file: str | None = None
    under_test: bool = False
    labels_checked: bool = False
    guessed: tuple[Hashable, ...] = ()
    hides_splits: bool = False

    @property
    def findings(self) -> list[Finding]:
        """Why these rules may flatter the model."""
        found = []
        if self.rows < _ENOUGH_ROWS and (self.under_test or self.file):
            found.append(FEW_ROWS.format(count=self.rows))
        if self.hides_splits:
            found.append(HIDDEN_SPLITS)
        if self.guessed:
            found.append(GUESSED.format(names=listing(self.guessed)))
        return found

    def __str__(self) -> str:
        if self.under_test:
            return f"the {self.rows:,} rows under test"
        if self.file is not None:
            return f"the {self.rows:,} rows of {self.file}"
        return f"the {self.rows:,} reference rows"


def check_several_classes(labels: Any) -> None:
    """Rows of one class span less than real ones do, which makes eps buy too little."""
    if labels is not None and len(labels) and (labels == labels[0]).all():
        raise InputError(
            "The rows under test are all of one class, so their ranges would understate what an "
            "attacker can write.",
            cure="Use `domain=feint.Columns.of(training_data)`.",
        )
