"""The kinds of work that a run can do on each block."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from feint.core.findings import Finding
from feint.errors import FeintWarning, InputError
from feint.evaluation import findings, harm
from feint.evaluation.effort import EFFORTS
from feint.evaluation.plan import DefaultSearch
from feint.evaluation.reliance import weigh_columns
from feint.evaluation.worker import Job
from feint.search.search import Attack, Search
from feint.threats.norms import NORMS
from feint.threats.space import Space, Threat


def default_search(
    threat: Threat, effort: str, also: Sequence[Attack] = (), harmful: Any = None
) -> Job:
    """The search that suits the model, and then any more methods on its survivors."""
    default = DefaultSearch(EFFORTS[effort])
    for method in also:
        check_fit(method, threat)

    def search(search: Search, _: slice) -> Tensor:
        if harmful is not None:
            harm.check(search, harmful)
        covered = default.run(search)
        with search.judge.only(~search.judge.certified):
            for method in also:
                check_offer(method, search)
                method.run(search)
        return covered

    def finish(search: Search, covered: Tensor) -> None:
        if harmful is not None:
            harm.find_crossings(search, covered, harmful, default)
        if search.region.is_table:
            weigh_columns(search)

    settings = [effort, harmful, *map(_described, also)]
    return Job(None, search, 100, finish, settings, is_default=True)


def named_attack(method: Attack, threat: Threat) -> Job:
    check_fit(method, threat)

    def search(search: Search, _: slice) -> Tensor:
        check_offer(method, search)
        covered = method.run(search)
        if not isinstance(covered, Tensor):  # A user's own attack need not say.
            return search.proposed | ~search.budget.starved
        note_without_gradient(search, method, search.judge.open & ~covered)
        return covered

    passes = getattr(method, "steps", None) or 100
    return Job(name_of(method), search, passes, settings=_described(method))


def note_without_gradient(search: Search, method: Attack, uncovered: Tensor) -> None:
    unexplained = uncovered & ~search.budget.starved & ~search.judge.gave_nan
    if getattr(method, "needs", None) == "gradients" and unexplained.any():
        search.findings.append(findings.USELESS_FOR_METHOD.format(method=name_of(method)))


def warn_if_without_gradient(notes: Sequence[Finding]) -> None:
    for note in notes:
        if note.code == findings.USELESS_FOR_METHOD.code:
            warnings.warn(note, FeintWarning, stacklevel=4)


def name_of(method: Any) -> str:
    return getattr(method, "name", type(method).__name__)


def _described(method: Any) -> list[Any]:
    return [type(method).__name__, *getattr(method, "__dict__", {}).items()]


def check_offer(method: Attack, search: Search) -> None:
    needs = getattr(method, "needs", None)
    if needs in ("gradients", "scores") and "scores" not in search.model.offers:
        raise InputError(
            f"{name_of(method)} needs {needs}, and the model returns labels. "
            "Use attacks.HopSkipJump(), or leave the method out."
        )


def check_fit(method: Any, threat: Threat) -> None:
    if isinstance(method, type):
        raise InputError(f"method is a class; pass an instance, such as {method.__name__}().")
    if not isinstance(method, Attack):
        raise InputError(
            f"method must be an attack, such as feint.attacks.PGD(), or an object with a "
            f"run(search) method, not {method!r}."
        )
    name = name_of(method)
    if threat.name not in (norms := getattr(method, "norms", NORMS)):
        raise InputError(f"{name} serves {' and '.join(norms)}, not {threat.name}.")
    if threat.eps is None and getattr(method, "needs_eps", False):
        raise InputError(
            f"{name} needs a budget: give the threat one, as in {threat.name}(eps=...)."
        )


def verification(space: Space, examples: Any) -> Job:
    """Judges examples that were made elsewhere."""
    examples = space.others(examples, "examples")

    def search(search: Search, span: slice) -> Tensor:
        block, rows = search.judge.block, search.open_rows()
        if len(rows):
            given = space.rows(examples, span)
            mended, valid = block.mend(rows, given[rows.to(given.device)])
            if not valid.all():
                search.findings.append(findings.INVALID_EXAMPLES)
            rows, mended = rows[valid.to(rows.device)], mended[valid]
            search.attempts.note(rows, search.as_delta(block.perturbations(rows, mended)))
            search.judge.submit_examples(rows, mended, "given")
        return torch.ones_like(search.judge.open)

    return Job("The given examples", search, passes=0)
