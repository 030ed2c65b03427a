"""Crafts on each model in turn, and tries the examples on all of them."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from feint.core.arrays import as_array
from feint.core.call import synchronized
from feint.core.findings import Finding
from feint.core.options import SEARCHING, Options
from feint.core.outcome import Cost
from feint.core.progress import Progress
from feint.errors import InputError
from feint.evaluation import findings
from feint.evaluation.run import Run
from feint.search.search import Attack, Search
from feint.threats.space import Threat
from feint.transfer.crafting import about, assess, check_one_eps, craft, run_on
from feint.transfer.perturbing import full_noise
from feint.transfer.rates import Matrix

_NONE_RIGHT = Finding("none_right", "{name} gets no sample right, so it has no rates.")


class _Verdicts(NamedTuple):
    """One model's, by sample. `met` has a column for each set of examples, and one for noise."""

    counted: np.ndarray
    right: np.ndarray
    met: np.ndarray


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
    began, chosen = time.monotonic(), Options.of(options, SEARCHING, "matrix")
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
            notes += about(name, crafted.findings)
            cost += crafted.cost
        progress.block(slice(len(methods), len(methods) + 1), 0, 1)
        progress.stage("Judging", 1)
        verdicts = {}
        for name, model in models.items():
            verdicts[name], noted, spent = _judge_all(run_on(model, x, y, threat, judging), sets)
            notes += about(name, noted)
            cost += spent
            progress.advance(1 / len(models))

    targets = pd.Index(list(models), name="target", tupleize_cols=False)
    rows = pd.Index(list(methods), name="source", tupleize_cols=False)
    fooled = np.stack([own.met[own.right].sum(0) for own in verdicts.values()], 1)
    wrong = np.stack([own.met[own.counted].sum(0) for own in verdicts.values()], 1)
    notes += [_NONE_RIGHT.format(name=name) for name in models if not verdicts[name].right.any()]
    return Matrix(
        fooled=pd.DataFrame(fooled[:-1], rows, targets),
        wrong=pd.DataFrame(wrong[:-1], rows, targets),
        targets=pd.DataFrame(
            {
                "right": [own.right.sum() for own in verdicts.values()],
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


def _judge_all(run: Run, sets: list[Any]) -> tuple[_Verdicts, list[Finding], Cost]:
    given = [run.space.others(examples, "examples") for examples in sets]

    def of_block(search: Search, span: slice) -> _Verdicts:
        block, met = search.judge.block, []
        parts = [run.space.rows(examples, span) for examples in given]
        for examples in (*parts, block.realize(torch.arange(len(block)), full_noise(search))):
            trial = search.afresh()
            assess(trial, examples, "given")
            (judge := trial.judge).give_verdicts()
            met.append(judge.found | (judge.misclassified & judge.goal.met_by(judge.prediction)))
            if judge.gave_nan.any():
                search.findings.append(findings.NAN)
        counted = ~search.judge.skipped
        right = counted & (search.judge.clean_correct > 0.5)
        return _Verdicts(*map(as_array, (counted, right, torch.stack(met, 1))))

    blocks, notes, cost = run.measure(of_block, passes=0)
    return _Verdicts(*map(np.concatenate, zip(*blocks, strict=True))), notes, cost
