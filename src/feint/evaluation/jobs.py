"""The kinds of work that a run can do on each block."""

from collections.abc import Sequence
from typing import Any

import torch

from feint.attacks.search import Attack, Search
from feint.errors import InputError
from feint.evaluation import findings
from feint.evaluation.engine import Engine
from feint.evaluation.minimal import MinimalEngine
from feint.evaluation.run import Job
from feint.threats.arrays import as_tensor, samples
from feint.threats.norms import NORMS, Threat
from feint.threats.space import Space


def default_search(threat: Threat, effort: str, also: Sequence[Attack] = ()) -> Job:
    """The engine, and then any more methods on its survivors."""
    engine = MinimalEngine(effort) if threat.eps is None else Engine(effort)
    for method in (engine, *also):
        _check_fit(method, threat)

    def search(search: Search, _: slice) -> None:
        engine.run(search)
        competent = search.searched.clone()
        for method in also:
            method.run(search)
        search.searched = competent

    return Job(None, search, passes=100)


def named_attack(method: Attack, threat: Threat) -> Job:
    _check_fit(method, threat)
    name = getattr(method, "name", type(method).__name__)

    def search(search: Search, _: slice) -> None:
        method.run(search)
        unsearched = search.judge.open & ~search.searched & ~search.budget.starved
        if getattr(method, "needs", None) != "gradients":
            search.searched |= unsearched
        elif (unsearched & ~search.judge.gave_nan).any():
            search.findings.append(findings.USELESS_FOR_METHOD.format(method=name))

    return Job(name, search, passes=getattr(method, "steps", None) or 100)


def _check_fit(method: Any, threat: Threat) -> None:
    if isinstance(method, type):
        raise InputError(f"method is a class; pass an instance, such as {method.__name__}().")
    if not isinstance(method, Attack):
        raise InputError(
            f"method must be an attack, such as feint.attacks.PGD(), or an object with a "
            f"run(search) method, not {method!r}."
        )
    name = getattr(method, "name", type(method).__name__)
    if threat.name not in (norms := getattr(method, "norms", NORMS)):
        raise InputError(f"{name} serves {' and '.join(norms)}, not {threat.name}.")
    if threat.eps is None and not getattr(method, "minimal", True):
        raise InputError(
            f"{name} needs a budget: give the threat one, as in {threat.name}(eps=...)."
        )


def verification(space: Space, examples: Any) -> Job:
    """Judges examples that were made elsewhere."""
    examples = samples(examples, "examples")
    if examples.shape != space.x.shape:
        raise InputError(
            f"examples has shape {tuple(examples.shape)}, but x has {tuple(space.x.shape)}."
        )
    dtype = as_tensor(examples[:1]).dtype
    if space.levels == 1 and dtype == torch.uint8 and space.dtype.is_floating_point:
        raise InputError(
            "examples is uint8 and x is not. Divide by 255, or use domain=feint.Pixels()."
        )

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
            search.attempt[rows] = (
                block.for_model(mended).to(search.attempt) - search.region.origin[rows]
            )
            search.judge.submit_examples(rows, mended, "given")

    return Job("The given examples", search, passes=0)
