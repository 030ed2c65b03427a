"""Crafts on each model in turn, and tries the examples on all of them."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from feint.core.arrays import as_array
from feint.core.locking import synchronized
from feint.core.options import Options
from feint.core.progress import Progress
from feint.errors import InputError
from feint.evaluation.run import Job, Run
from feint.search.result import Cost, Result
from feint.search.search import Attack, Search
from feint.threats.norms import Threat
from feint.transfer.crafting import check_one_eps, craft, run_on
from feint.transfer.judging import hand_in, rows_of, scratch_copy
from feint.transfer.perturbing import full_noise
from feint.transfer.rates import Matrix


@synchronized
def matrix(
    models: Mapping[Any, Any],
    x: Any,
    y: Any,
    threat: Threat,
    method: Attack | Mapping[Any, Attack | None] | None = None,
    *,
    sources: Sequence[Any] | None = None,
    steps: int | None = None,
    **options: Any,
) -> Matrix:
    """Measures how often examples made on each model fool each of the others.

    Args:
        models: Models of any kinds, by name.
        x, y, threat: As for `craft`. With `y=None`, the first source's predictions stand in.
        method: One attack for all sources, or some by name. The rest get `craft`'s default,
            which goes by what a model offers.
        sources: The names of the models to attack. By default, all. Every model is a target.
        steps, **options: As for `craft`.

    >>> import torch, feint
    >>> models = {"plain": torch.nn.Identity(), "biased": lambda x: x + torch.tensor([0.4, 0])}
    >>> table = matrix(models, torch.tensor([[0.6, 0.4]]), [0], feint.Linf(0.2))
    >>> table.rates.loc["plain"].to_dict()
    {'plain': 1.0, 'biased': 0.0}
    """
    began, chosen = time.monotonic(), Options.of(options)
    methods = _methods(models, method, sources)
    judging = replace(chosen, queries=None, time_limit=None, progress=False)
    for model in models.values():
        run_on(model, x, y, threat, judging)
    check_one_eps(threat)

    sets, used, notes, cost, labelled = [], [], [], Cost(), y is not None
    quiet: dict[str, Any] = options | {"progress": False}
    with Progress(len(methods) + 1, chosen.progress) as progress:
        for done, (name, own) in enumerate(methods.items()):
            progress.block(slice(done, done + 1), 0, 1)
            progress.stage(f"Attacking {name}", 1)
            progress.advance(0)
            crafted = craft(models[name], x, y, threat, own, steps=None if own else steps, **quiet)
            y = crafted.label if y is None else y
            sets.append(crafted.adversarial)
            used.append(crafted.settings["method"])
            notes += [f"{name}: {note}" for note in crafted.findings]
            cost += crafted.cost
        progress.block(slice(len(methods), len(methods) + 1), 0, 1)
        progress.stage("Judging", 1)
        verdicts = {}
        for name, model in models.items():
            verdicts[name] = _judge_all(run_on(model, x, y, threat, judging), sets)
            notes += [f"{name}: {note}" for note in verdicts[name].findings]
            cost += verdicts[name].cost
            progress.advance(1 / len(models))

    right = {
        name: result.counted & (result.clean_correct > 0.5) for name, result in verdicts.items()
    }
    met = {name: result.details["met"] for name, result in verdicts.items()}
    targets = pd.Index(list(models), name="target", tupleize_cols=False)
    rows = pd.Index(list(methods), name="source", tupleize_cols=False)
    fooled = np.stack([met[name][right[name]].sum(0) for name in models], 1)
    wrong = np.stack([met[name][verdicts[name].counted].sum(0) for name in models], 1)
    notes += [
        f"{name} gets no sample right, so it has no rates."
        for name in models
        if not right[name].any()
    ]
    return Matrix(
        fooled=pd.DataFrame(fooled[:-1], rows, targets),
        wrong=pd.DataFrame(wrong[:-1], rows, targets),
        targets=pd.DataFrame(
            {
                "right": [flags.sum() for flags in right.values()],
                "fooled by noise": fooled[-1],
                "wrong under noise": wrong[-1],
            },
            targets,
        ),
        samples=int(crafted.counted.sum()),
        methods=used,
        findings=list(dict.fromkeys(notes)),
        cost=replace(cost, seconds=time.monotonic() - began),
        settings={
            "threat": repr(threat),
            "targeted": chosen.target is not None,
            "labelled": labelled,
            "steps": steps and int(steps),
            **{name: crafted.settings[name] for name in ("seed", "versions")},
        },
    )


def _methods(models: Any, method: Any, sources: Any) -> dict[Any, Attack | None]:
    if not isinstance(models, Mapping) or not models:
        raise InputError('models must be a dict of at least one model, as in {"dnn": a, "svm": b}.')
    names = list(models) if sources is None else [sources] if isinstance(sources, str) else sources
    by_name = method if isinstance(method, Mapping) else dict.fromkeys(names, method)
    if unknown := [name for name in (*names, *by_name) if name not in models]:
        raise InputError(f"There is no model {unknown[0]!r}; the names are {list(models)}.")
    if not len(names):
        raise InputError("sources is empty; name at least one model to attack.")
    return {name: by_name.get(name) for name in names}


def _judge_all(run: Run, sets: list[Any]) -> Result:
    """A result whose `details["met"]` says, for each set and then for noise, what met the goal."""
    given = [run.space.others(examples, "examples") for examples in sets]

    def search(search: Search, span: slice) -> None:
        block, met = search.judge.block, []
        parts = [rows_of(run.space, examples, search, span) for examples in given]
        every = torch.arange(len(block), device=block.inputs.device)
        for examples in (*parts, block.realize(every, full_noise(search))):
            own = scratch_copy(search)
            own.findings, judge = search.findings, own.judge
            hand_in(own, examples, "given")
            judge.give_verdicts()
            met.append(judge.found | (judge.misclassified & judge.goal.met_by(judge.prediction)))
            search.judge.gave_nan |= judge.gave_nan
        search.details["met"] = as_array(torch.stack(met, 1))
        search.searched[:] = True

    return run.complete(Job("The given examples", search, passes=0))
