"""Attacks that read a model's structure, and prove what they do not find."""

from dataclasses import dataclass

from torch import Tensor

from feint.certify import certifier_for, certify
from feint.core import checks
from feint.core.findings import Finding
from feint.errors import InputError
from feint.search.search import Method, Search
from feint.threats.norms import NORMS

UNPROVEN = Finding(
    "unproven",
    "The exact search left some samples open between an example and a lower bound: it reached its "
    'limit of work, which effort="thorough" or Exact(work=...) raises, or rounding decides them, '
    "or a bound that was inferred from the rows under test.",
)


@dataclass(frozen=True)
class Exact(Method):
    """The smallest perturbation, or a proof that there is none within eps.

    It serves linear classifiers, trees and tree ensembles in every norm, and 1-NN under L2. Proofs
    allow for the model's rounding and its tie rule, and are audited through its own `predict`. At
    the limit of work, a sample keeps the best example and the best `lower_bound` so far.

    Args:
        work: A factor on the limit of work for ensembles and for integer columns. Work is
            counted, not timed, so results repeat.

    >>> import feint
    >>> from sklearn.tree import DecisionTreeClassifier
    >>> tree = DecisionTreeClassifier().fit([[0.0], [1.0]], ["ham", "spam"])
    >>> feint.attack(tree, [[0.9], [0.6]], None, feint.Linf(0.25), Exact()).status.tolist()
    ['certified', 'broken']
    """

    work: float = 1.0

    needs = "structure"
    norms = tuple(NORMS)
    needs_eps = False

    def __post_init__(self) -> None:
        checks.positive("work", self.work)

    def run(self, search: Search) -> Tensor:
        """Flags the samples on which no other search could do better."""
        if (certifier := certifier_for(search)) is None:
            raise InputError(
                "Exact serves fitted linear classifiers, trees and tree ensembles, and 1-NN under "
                f"L2. {' '.join(search.model.notes)} Leave the method out, and Feint picks one."
            )
        search.progress.stage("Exact search", 0.95)
        coverage = certify(certifier, search, self.work)
        search.read_structure = True
        if search.budget.timed_out:
            search.budget.cut_short(search.judge.open & ~coverage.settled)
        elif coverage.has_proofs:
            search.findings.append(UNPROVEN)
        return coverage.settled
