"""Trains a substitute for a model that gives only labels (Papernot and others, 2016 and 2017)."""

import math
import time
import warnings
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from feint import __version__
from feint.core import checks
from feint.core.arrays import as_array
from feint.core.eval_mode import EvalMode, seeded
from feint.core.locking import synchronized
from feint.core.options import Options
from feint.core.progress import Progress
from feint.errors import FeintWarning, InputError
from feint.search.result import Cost
from feint.threats.norms import Linf
from feint.threats.space import Space
from feint.threats.tabular.space import space_for
from feint.transfer.learner import Learner, picture_layout
from feint.transfer.oracle import Oracle, shown
from feint.transfer.trained import Substitute

FAILED = (
    "The oracle failed after {count} answers ({error!r}), and the substitute learnt from those. "
    "To go on, pass this result's x as the seeds and its y as labels."
)
TOO_MANY_SEEDS = "There are more seeds than queries, so only a random part of them was labelled."
UNSPENT = "Augmentation ran out of new inputs or of rounds before the queries were spent."
ONE_CLASS = "The oracle gave one label throughout, so the substitute knows of no boundary."

_MOST_ROUNDS = 50
_LEAST_STEPS, _MOST_STEPS_BETWEEN = 60, 200
_OPTIONS = ("seed", "device", "batch_size", "progress", "classes", "channel_axis")


@dataclass(frozen=True)
class _Plan:
    queries: int
    rounds: int | None
    step: float
    period: int | None
    reservoir: int | None
    reservoir_after: int
    epochs: int

    def __post_init__(self) -> None:
        checks.positive("step", self.step)
        checks.integer("reservoir_after", self.reservoir_after, least=0)
        for name in ("queries", "epochs"):
            checks.integer(name, getattr(self, name))
        for name in ("rounds", "period", "reservoir"):
            if getattr(self, name) is not None:
                checks.integer(name, getattr(self, name))


@synchronized
def substitute(
    oracle: Any,
    seeds: Any,
    queries: int = 6400,
    *,
    model: nn.Module | None = None,
    labels: Any = None,
    domain: Any = "auto",
    rounds: int | None = None,
    step: float = 0.1,
    period: int | None = None,
    reservoir: int | None = None,
    reservoir_after: int = 3,
    epochs: int = 10,
    **options: Any,
) -> Substitute:
    """Learns to imitate `oracle` from its labels, by Jacobian augmentation.

    Round r trains the network F, and then asks the oracle about
    x + step (-1)^floor(r / period) sign(grad F_label(x)) for each x so far, where the label is
    the oracle's. If that would pass the budget, a uniform sample of those is asked.

    If the oracle raises an error midway, the result has the answers so far, and a warning says
    so. Any other error, or an interrupt, carries them as `error.answers`, a pair of x and y.

    Args:
        oracle: A function from a batch like `seeds` to labels, or a model of any kind.
        seeds: Inputs like those that the oracle sees, without labels.
        queries: The most inputs that the oracle is asked about.
        model: A network to train a copy of. By default, a small one that suits the seeds.
        labels: The oracle's answers for the first so many seeds, if they are known.
        domain: The inputs that can exist, as for a threat.
        rounds: How many times to label and train. By default, until the queries are spent.
        step: As a share of each feature's range, or of a table column's scale.
        period: The rounds between changes of the step's sign. By default the paper's 3, or
            fewer if the queries would run out before half of the rounds had the minus sign.
        reservoir: From round `reservoir_after` on, add only so many inputs, drawn uniformly.
        epochs: Passes over the inputs in a round. All but the last round stop at 200 batches.
        **options: `seed`, `device`, `progress`, `classes` and `channel_axis`, and the oracle's
            `batch_size` (256).

    >>> seeds = np.random.default_rng(0).random((20, 2))
    >>> learnt = substitute(lambda x: x[:, 0] > x[:, 1], seeds, queries=30)
    >>> learnt.queries, learnt.model(torch.tensor([[0.9, 0.1], [0.1, 0.9]])).argmax(1)
    (30, tensor([1, 0]))
    """
    began, chosen = time.monotonic(), Options.of(options)
    if unused := sorted(options.keys() - _OPTIONS):
        raise InputError(f"substitute has no option {unused[0]!r}; it takes {', '.join(_OPTIONS)}.")
    plan = _Plan(queries, rounds, step, period, reservoir, reservoir_after, epochs)
    space = space_for(seeds, Linf(domain=domain), chosen.channel_axis)
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        seeded(chosen.seed),
        EvalMode() as loan,
        Progress(queries, chosen.progress) as progress,
    ):
        course = _Course(oracle, model, space, plan, chosen, loan)
        try:
            course.run([] if labels is None else as_array(labels).ravel().tolist(), progress)
        except BaseException as error:
            if course.oracle.labels:
                error.answers = course.answers()  # type: ignore[attr-defined]
                error.add_note("The oracle's answers so far are in this error's `answers`.")
            raise
        x, y = course.answers()
    asked, learner, notes = course.oracle, course.learner, course.findings
    if asked.failure is not None:
        notes.append(FAILED.format(count=asked.queries, error=asked.failure))
    elif asked.left and rounds is None:
        notes.append(UNSPENT)
    settings = {name: value and np.asarray(value).item() for name, value in asdict(plan).items()}
    versions = {"feint": __version__, "torch": str(torch.__version__)}
    result = Substitute(
        model=learner.network,
        classes=np.array(learner.classes),
        queries=asked.queries,
        x=x,
        y=y,
        history=pd.DataFrame(course.history, columns=["inputs", "new", "step", "agreement"]),
        findings=notes + [ONE_CLASS] * (len(set(asked.labels)) == 1),
        cost=Cost(asked.queries, learner.passes, time.monotonic() - began),
        settings=settings | {"seed": int(chosen.seed), "versions": versions},
    )
    if asked.failure is not None:
        # Where warnings are errors, the answers must not be lost with the result.
        warning = FeintWarning(notes[-1])
        warning.answers = (x, y)  # type: ignore[attr-defined]
        warnings.warn(warning, stacklevel=3)
    return result


class _Course:
    """The rounds of one call. Each labelled input is a seed, its root, plus a perturbation."""

    def __init__(
        self, oracle: Any, model: Any, space: Space, plan: _Plan, options: Options, loan: EvalMode
    ) -> None:
        self._space, self._plan = space, plan
        self._block = block = space.block(slice(0, len(space)), None)
        self._region = region = block.region(block.inputs.device, torch.float64)
        seeds = block.for_model(block.inputs)
        least, most = seeds.double().nan_to_num(0).aminmax(dim=0)
        ranges = (most - least).where(most > least, 1)
        widths = region.high - region.low
        if region.step is None:
            self._lengths = plan.step * widths.where(widths.isfinite(), ranges)
            self._lengths.clamp_(min=block.whole / block.levels)
        else:
            self._lengths = region.step.clamp(min=plan.step)
        grain = (ranges * 2**-16).clamp(max=1 if block.whole else math.inf)
        self.oracle = Oracle(oracle, space, loan, plan.queries, options.batch_size or 256, grain)
        layout = None if space.table else picture_layout(seeds, space.shape, space.channel_axis)
        self.learner = Learner(model, seeds, space.shape, layout, options.classes, options.device)
        self._roots = torch.empty(0, dtype=torch.long, device=seeds.device)
        self.history: list[tuple[int, int, float, float]] = []
        self.findings: list[str] = []

    def answers(self) -> tuple[Any, np.ndarray]:
        return shown(self._space, torch.cat(self.oracle.inputs)), np.array(self.oracle.labels)

    def run(self, known: list[Any], progress: Progress) -> None:
        plan, oracle, seeds = self._plan, self.oracle, self._block.inputs
        if len(known) > len(seeds):
            raise InputError(f"labels has {len(known)} entries for {len(seeds)} seeds.")
        roots = torch.arange(len(seeds), device=seeds.device)
        if known:
            oracle.remember(seeds[: len(known)], known)
            self._roots = roots[: len(known)]
        if len(oracle.unseen(seeds)) > oracle.left:
            self.findings.append(TOO_MANY_SEEDS)
        self._label(roots, seeds, oracle.left)
        self.history.append((len(oracle.labels), len(oracle.labels), math.nan, math.nan))

        progress.block(slice(0, plan.queries), 0, 1)
        progress.stage("Training the substitute", 1)
        idle, new = 0, oracle.queries
        doublings = math.ceil(math.log2(1 + oracle.left / len(oracle.labels)))
        period = plan.period or min(3, max(1, doublings // 2))
        for index in range((plan.rounds or _MOST_ROUNDS) - 1):
            progress.advance(new / plan.queries)
            if not oracle.left or idle > period:
                break
            if not idle:
                self._train(_MOST_STEPS_BETWEEN)
            new = self._augment(index, (-1) ** (index // period))
            idle = 0 if new else idle + 1
        self._train(math.inf)

    def _train(self, most_steps: float) -> None:
        labels = self.oracle.labels
        steps = max(_LEAST_STEPS, min(self._plan.epochs * len(labels) / 64, most_steps))
        self.learner.learn(self._block.for_model(torch.cat(self.oracle.inputs)), labels, int(steps))

    def _augment(self, index: int, sign: int) -> int:
        plan, block, oracle, roots = self._plan, self._block, self.oracle, self._roots
        examples = torch.cat(oracle.inputs)
        slopes = self.learner.slopes(block.for_model(examples), oracle.labels)
        moves = sign * self._lengths[roots] * block.pull_back(roots, slopes).sign()
        delta = self._region[roots].clip(block.perturbations(roots, examples) + moves)
        sampled = plan.reservoir is not None and index >= plan.reservoir_after
        most = min(oracle.left, plan.reservoir or 0) if sampled else oracle.left
        if new := self._label(roots, block.realize(roots, delta), most):
            points = block.for_model(torch.cat(oracle.inputs)[-new:])
            agreement = self.learner.agreement(points, oracle.labels[-new:])
            self.history.append((len(oracle.labels), new, sign * plan.step, agreement))
        return new

    def _label(self, roots: Tensor, examples: Tensor, most: int) -> int:
        """Asks about the unseen examples, or about `most` of them, each as likely as any other."""
        places = self.oracle.unseen(examples)
        places = places[torch.randperm(len(places))[:most].sort().values].to(roots.device)
        count = self.oracle.ask(examples[places])
        self._roots = torch.cat([self._roots, roots[places[:count]]])
        return count
