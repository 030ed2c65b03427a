"""The kinds of work that a run can do on each block."""

from collections.abc import Sequence
from typing import Any

from feint.errors import InputError
from feint.evaluation import findings, harm
from feint.evaluation.default import DefaultSearch
from feint.evaluation.reliance import weigh_columns
from feint.evaluation.worker import Job
from feint.search.search import Attack, Search
from feint.threats.norms import NORMS, Threat
from feint.threats.space import Space


def default_search(
    threat: Threat, effort: str, also: Sequence[Attack] = (), harmful: Any = None
) -> Job:
    """The search that suits the model, and then any more methods on its survivors."""
    engine = DefaultSearch(effort)
    for method in also:
        _check_fit(method, threat)

    def search(search: Search, _: slice) -> None:
        if harmful is not None:
            harm.check(search, harmful)
        engine.run(search)
        competent = search.searched.clone()
        with search.without(search.judge.certified):
            for method in also:
                _check_offer(method, search)
                method.run(search)
        search.searched = competent

    def finish(search: Search) -> None:
        if harmful is not None:
            harm.find_crossings(search, harmful, engine)
        if search.region.step is not None:
            weigh_columns(search)

    return Job(None, search, 100, finish, settings=[effort, harmful, *map(_described, also)])


def named_attack(method: Attack, threat: Threat) -> Job:
    _check_fit(method, threat)
    name = _name(method)

    def search(search: Search, _: slice) -> None:
        _check_offer(method, search)
        method.run(search)
        unsearched = search.judge.open & ~search.searched & ~search.budget.starved
        needs = getattr(method, "needs", None)
        if needs != "gradients":
            # Without a start or a proof, these methods have not searched at all.
            search.searched |= unsearched & (needs not in ("labels", "structure"))
        elif (unsearched & ~search.judge.gave_nan).any():
            search.findings.append(findings.USELESS_FOR_METHOD.format(method=name))

    return Job(name, search, getattr(method, "steps", None) or 100, settings=_described(method))


def _name(method: Any) -> str:
    return getattr(method, "name", type(method).__name__)


def _described(method: Any) -> list[Any]:
    return [type(method).__name__, *getattr(method, "__dict__", {}).items()]


def _check_offer(method: Attack, search: Search) -> None:
    needs = getattr(method, "needs", None)
    if needs in ("gradients", "scores") and "scores" not in search.model.offers:
        raise InputError(
            f"{_name(method)} needs {needs}, and the model returns labels. "
            "Use attacks.HopSkipJump(), or leave the method out."
        )


def _check_fit(method: Any, threat: Threat) -> None:
    if isinstance(method, type):
        raise InputError(f"method is a class; pass an instance, such as {method.__name__}().")
    if not isinstance(method, Attack):
        raise InputError(
            f"method must be an attack, such as feint.attacks.PGD(), or an object with a "
            f"run(search) method, not {method!r}."
        )
    name = _name(method)
    if threat.name not in (norms := getattr(method, "norms", NORMS)):
        raise InputError(f"{name} serves {' and '.join(norms)}, not {threat.name}.")
    if threat.eps is None and not getattr(method, "minimal", True):
        raise InputError(
            f"{name} needs a budget: give the threat one, as in {threat.name}(eps=...)."
        )


def verification(space: Space, examples: Any) -> Job:
    """Judges examples that were made elsewhere."""
    examples = space.others(examples, "examples")

    def search(search: Search, span: slice) -> None:
        block, rows = search.judge.block, search.open_rows()
        if not len(rows):
            return
        here = rows.to(block.inputs.device)
        given = space.rows(examples, span).to(here.device)[here]
        mended, valid = block.mend(here, given)
        valid = valid.to(rows.device)
        if not valid.all():
            search.findings.append(findings.INVALID_EXAMPLES)
        search.searched[rows] = True
        rows, mended = rows[valid], mended[valid.to(here.device)]
        if len(rows):
            search.attempt[rows] = block.perturbations(rows.to(here.device), mended).to(
                search.attempt
            )
            search.judge.submit_examples(rows, mended, "given")

    return Job("The given examples", search, passes=0)
