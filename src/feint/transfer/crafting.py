"""Makes examples on surrogates, and has a victim judge them."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor, nn

from feint.attacks.transfer_recipe import Transfer
from feint.core import checks
from feint.core.arrays import as_array
from feint.core.call import Call, synchronized
from feint.core.findings import Finding
from feint.core.options import SEARCHING, Options
from feint.core.outcome import Cost
from feint.errors import InputError
from feint.evaluation import findings, jobs
from feint.evaluation.run import Run
from feint.evaluation.worker import Job
from feint.models import misreads
from feint.models.base import Model
from feint.models.connect import connect_in
from feint.search.result import Result
from feint.search.search import Attack, Search
from feint.threats.space import Threat
from feint.transfer.crafted import Crafted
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
    models, chosen = _listed(surrogates), Options.of(options, SEARCHING, "craft")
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
    jobs.warn_if_without_gradient(notes)
    if victim is not None:
        labels = result.label if y is None else y
        result = _judged(run_on(victim, x, labels, threat, judging), examples, name)
        notes += about("Victim", [note for note in result.findings if note not in notes])
        cost += result.cost
    values = {field.name: getattr(result, field.name) for field in fields(Result)}
    cost = replace(cost, seconds=time.monotonic() - began)
    values.update(adversarial=examples, attempt=examples, cost=cost, findings=notes)
    return replace(Crafted(**values), settings=settings)


def about(name: object, notes: Iterable[Finding]) -> list[Finding]:
    return [Finding(note.code, f"{name}: {note}") for note in notes]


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
    return Options.of(shared | dict(own or {}), SEARCHING, "The victim")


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

    def search(search: Search, span: slice) -> Tensor:
        # Surrogates may share layers, so this call has to end before the run's own does.
        with Call(run.options, seed=run.options.seed + span.start) as call:
            models = [_joining(other, own, search, call, span.start == 0) for other, own in others]
            orders = [
                columns_for(model, search.model, search.classes(), own.options.classes)
                for model, (_, own) in zip(models, others, strict=True)
            ]
            members = [(search.model, None), *zip(models, orders, strict=True)]
            made = perturber(search, span, members)
        costs.extend(Cost(model.forwards, model.gradients) for model in models)
        every = torch.arange(len(made.delta), device=made.delta.device)
        search.attempts.note(every, made.delta)
        if not judged:
            return torch.zeros_like(made.covered)
        return made.covered & assess(search, search.judge.block.realize(every, made.delta), name)

    result = run.complete(Job(name, search, passes))
    return replace(result, cost=sum(costs, result.cost))


def _joining(surrogate: Any, run: Run, search: Search, call: Call, first_block: bool) -> Model:
    """Another surrogate, ready for the block that `search` is on."""
    options, block = run.options, search.judge.block
    rows = torch.arange(min(2, len(block)), device=search.model.device)
    labels = (search.classes().tolist(), options.classes is not None)
    inputs = block.for_model(block.inputs[: len(rows)])
    search.budget.charge(rows)
    model = connect_in(bare(surrogate), run.space, inputs, call, labels=labels, options=options)
    clean = model.first_answer
    if first_block:
        probe = misreads.Probe.in_block(model, block, search.domain, clean, search.budget)
        misreads.check(probe, None, eight_bit=run.space.dtype == torch.uint8)
    if options.queries is None:
        points = block.points(rows, search.region.origin[rows]).to(model.device, model.dtype)
        model.tune(points, clean.logits, half=options.precision == "fast")
    search.findings += model.notes
    return model


def assess(search: Search, examples: Tensor, method: str) -> Tensor:
    """Has one finished example of each sample judged, in one pass. Flags those that were."""
    block = search.judge.block
    examples = examples.to(block.inputs.device)
    search.details["size"] = as_array(block.distance(torch.arange(len(block)), examples))
    valid, judged = search.judge.assess(examples, method)
    if not valid.all():
        search.findings.append(findings.INVALID_EXAMPLES)
    return judged


def _judged(run: Run, examples: Any, name: str) -> Result:
    given = run.space.others(examples, "examples")

    def search(search: Search, span: slice) -> Tensor:
        return assess(search, run.space.rows(given, span), name)

    return run.complete(Job(name, search, passes=0, on_victim=True))
