"""Makes examples on surrogates, and has a victim judge them."""

import time
import warnings
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import torch
from torch import nn

from feint.attacks.transfer_recipe import Transfer
from feint.core import checks
from feint.core.arrays import as_array
from feint.core.eval_mode import EvalMode
from feint.core.locking import synchronized
from feint.core.options import Options
from feint.errors import FeintWarning, InputError
from feint.evaluation import findings, jobs
from feint.evaluation.run import Job, Run
from feint.models import misreads
from feint.models.base import Model
from feint.models.connect import adapt, recognise
from feint.search.result import Cost, Result
from feint.search.search import Attack, Search
from feint.threats.norms import Threat
from feint.transfer.crafted import Crafted
from feint.transfer.judging import hand_in, rows_of
from feint.transfer.perturbing import Perturber
from feint.transfer.substitution import Substitute
from feint.transfer.surrogates import columns_for

_ONLY_FOR_SURROGATES = ("outputs", "threshold", "queries", "time_limit")


@synchronized
def craft(
    surrogates: Any,
    x: Any,
    y: Any,
    threat: Threat,
    method: Attack | None = None,
    *,
    victim: Any = None,
    steps: int | None = None,
    victim_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Crafted:
    """Perturbs every sample so that models other than the surrogates get it wrong too.

    Args:
        surrogates: A model of any kind, a `Substitute`, or a list or dict of them.
        x, y, threat: As for `feint.attack`. The threat needs one eps.
        method: By default `attacks.Transfer`. A named attack runs without its early stop.
        victim: A model of any kind. It is asked about each input and its example, and has no
            part in making them.
        steps: The default method's gradients per sample and surrogate: 50, or 200 with a
            `target`. Under `queries`, as many as fit, up to 1,000.
        victim_options: Options for the victim alone, such as its `threshold`.
        **options: Any of `feint.core.options.Options`. `outputs`, `threshold`, `queries` and
            `time_limit` hold for the surrogates only.

    >>> import feint
    >>> craft(nn.Identity(), torch.tensor([[0.75, 0.5]]), [0], feint.Linf(0.25)).adversarial
    tensor([[0.5000, 0.7500]])
    """
    began = time.monotonic()
    models, chosen = _listed(surrogates), Options.of(options)
    if chosen.classes is None:
        named = (model.classes for model in models if isinstance(model, Substitute))
        chosen = replace(chosen, classes=next(named, None))
    if steps is not None:
        checks.integer("steps", steps)
        if method is not None:
            raise InputError("steps is for the default method. Give the named one its own steps.")
    # Whatever is wrong with a model or the data should show before the long part.
    run, *others = (run_on(model, x, y, threat, chosen) for model in models)
    check_one_eps(threat)
    judging = victim_view(options, victim_options)
    if victim is not None:
        run_on(victim, x, y, threat, judging)

    result = _perturb(
        run,
        list(zip(models[1:], others, strict=True)),
        Perturber(threat, method, steps),
        judged=victim is None,
    )
    examples, cost, notes = result.attempt, result.cost, result.findings
    name = result.settings["method"]
    settings = result.settings | {"victim": victim is not None, "surrogates": len(models)}
    useless = findings.USELESS_FOR_METHOD.format(method=name)
    if useless in notes:
        warnings.warn(useless, FeintWarning, stacklevel=3)
    if victim is not None:
        labels = result.label if y is None else y
        result = _judged(run_on(victim, x, labels, threat, judging), examples, name)
        notes += [f"Victim: {note}" for note in result.findings if note not in notes]
        cost += result.cost
    values = {field.name: getattr(result, field.name) for field in fields(Result)}
    cost = replace(cost, seconds=time.monotonic() - began)
    values.update(adversarial=examples, attempt=examples, cost=cost, findings=notes)
    return replace(Crafted(**values), settings=settings)


def bare(model: Any) -> Any:
    return model.model if isinstance(model, Substitute) else model


def run_on(model: Any, x: Any, y: Any, threat: Threat, options: Options) -> Run:
    """`classes` orders the outputs of networks. An estimator among them keeps its own order."""
    own = getattr(model, "classes_", None)
    if own is not None and options.classes is not None:
        same = set(as_array(own).tolist()) == set(as_array(options.classes).tolist())
        options = replace(options, classes=None) if same else options
    return Run(bare(model), x, y, threat, options)


def check_one_eps(threat: Threat) -> None:
    if threat.eps is None or isinstance(threat.eps, tuple):
        raise InputError(
            f"A transfer attack spends one whole budget: give the threat a single eps, as in "
            f"{threat.name}(eps=...)."
        )


def victim_view(options: Mapping[str, Any], own: Mapping[str, Any] | None) -> Options:
    """The options without those that describe the surrogates, but for the victim's `own`."""
    shared = {name: value for name, value in options.items() if name not in _ONLY_FOR_SURROGATES}
    return Options.of(shared | dict(own or {}))


def _listed(surrogates: Any) -> list[Any]:
    # A mapping of tensors is a checkpoint, which has an error of its own.
    if isinstance(surrogates, Mapping | nn.ModuleDict):
        values = list(surrogates.values())
        surrogates = surrogates if any(map(torch.is_tensor, values)) else values
    several = isinstance(surrogates, list | tuple | nn.ModuleList)
    if several and not len(surrogates):
        raise InputError("surrogates is empty; pass a model, or a list of at least one.")
    return list(surrogates) if several else [surrogates]


def _perturb(
    run: Run, others: list[tuple[Any, Run]], perturber: Perturber, *, judged: bool
) -> Result:
    """The first surrogate's result, whose `attempt` holds the examples."""
    name, passes, costs = "Transfer", float(perturber.steps or Transfer.steps), list[Cost]()
    if perturber.method is not None:
        named = jobs.named_attack(perturber.method, perturber.threat)
        name, passes = str(named.name), named.passes

    def search(search: Search, span: slice) -> None:
        # Surrogates may share layers, so this loan has to end before the run's own does.
        with EvalMode() as loan:
            models = [_joining(other, run, search, loan, span.start == 0) for other, _ in others]
            orders = [
                columns_for(model, search.model, search.classes(), own.options.classes)
                for model, (_, own) in zip(models, others, strict=True)
            ]
            members = [(search.model, None), *zip(models, orders, strict=True)]
            search.attempt, searched = perturber(search, span, members)
        costs.extend(Cost(model.forwards, model.gradients) for model in models)
        if judged:
            block, before = search.judge.block, search.searched.clone()
            every = torch.arange(len(block), device=block.inputs.device)
            hand_in(search, block.realize(every, search.attempt), name)
            search.searched = before | (search.searched & searched)

    result = run.complete(Job(name, search, passes))
    return replace(result, cost=sum(costs, result.cost))


def _joining(surrogate: Any, run: Run, search: Search, loan: EvalMode, first_block: bool) -> Model:
    """Another surrogate, ready for the block that `search` is on."""
    options, rows = run.options, torch.arange(len(search.attempt))[:2].to(search.attempt.device)
    model = adapt(recognise(bare(surrogate)), run.space, loan, options)
    model.expect(search.classes().tolist(), options.classes is not None)
    points = search.judge.block.points(rows, search.region.origin[rows])
    points = points.to(model.device, model.dtype)
    search.budget.charge(rows)
    clean = model.answer(points)
    if first_block:
        block, budget = search.judge.block, search.budget
        probe = misreads.Probe.in_block(model, block, search.domain, clean, budget)
        misreads.check(probe, None, eight_bit=run.space.dtype == torch.uint8)
    if options.queries is None:
        model.tune(points, clean.logits, half=options.precision == "fast")
    search.findings += model.notes
    return model


def _judged(run: Run, examples: Any, name: str) -> Result:
    given = run.space.others(examples, "examples")

    def search(search: Search, span: slice) -> None:
        hand_in(search, rows_of(run.space, given, search, span), name)

    return run.complete(Job(name, search, passes=0, on_victim=True))
