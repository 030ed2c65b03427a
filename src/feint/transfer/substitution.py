"""Trains a substitute for a model that gives only labels (Papernot and others, 2016 and 2017)."""

import math
import warnings
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from feint.core import checks
from feint.core.arrays import Data, as_array
from feint.core.call import Call, versions
from feint.core.findings import Finding
from feint.core.intervals import Rate
from feint.core.json_values import plain
from feint.core.options import RUNNING, Options
from feint.core.outcome import Cost, Outcome, PageParts, Terms, stored
from feint.errors import FeintWarning, InputError
from feint.threats.dense.block import DenseBlock
from feint.threats.norms import Linf
from feint.threats.space import Space, space_for
from feint.transfer.learner import Learner
from feint.transfer.oracle import Oracle

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FAILED = Finding(
    "oracle_failed",
    "The oracle failed after {count} answers ({error!r}), and the substitute learnt from those. "
    "To go on, pass this result's x as the seeds and its y as labels.",
)
TOO_MANY_SEEDS = Finding(
    "more_seeds_than_queries",
    "There are more seeds than queries, so only a random part of them was labelled.",
)
UNSPENT = Finding(
    "queries_unspent",
    "Augmentation ran out of new inputs or of rounds before the queries were spent.",
)
ONE_CLASS = Finding(
    "oracle_gave_one_label",
    "The oracle gave one label throughout, so the substitute knows of no boundary.",
)

_MOST_ROUNDS = 50
_LEAST_STEPS, _MOST_STEPS_BETWEEN = 60, 200


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Substitute(Outcome):
    """A network that imitates an oracle, with all that the oracle said.

    Attributes:
        model: The trained network, in eval mode. It takes float tensors shaped as the seeds.
        classes: The label of each of its outputs.
        queries: How many inputs the oracle answered.
        x, y: Every labelled input, in the type of the seeds, and its label.
        history: For each round, the `inputs` labelled so far, how many were `new`, the signed
            `step` that made those, and the network's `agreement` on them before it learnt them.
    """

    kind = "substitute"
    terms = Terms()

    model: Any = None  # It is not stored, since loading a network could run code.
    classes: np.ndarray = stored("classes", shareable=True)
    queries: int = stored("queries", shareable=True)
    x: Data = stored("x")
    y: np.ndarray = stored("y", shareable=True)
    history: pd.DataFrame = stored("history", shareable=True)

    @property
    def verdict(self) -> str:
        return (
            f"The substitute learnt from {len(self.y):,} labelled inputs, which took "
            f"{self.queries:,} of {self.settings['queries']:,} queries."
        )

    @property
    def key_figures(self) -> list[tuple[str, str]]:
        lines = [
            ("Rounds", str(len(self.history))),
            ("Classes seen", str(len(set(self.y.tolist())))),
        ]
        if len(self.history) > 1:
            share, count = self.history.iloc[-1][["agreement", "new"]]
            text = (
                f"{Rate(share, int(count))} on the last round's synthetic inputs, before it learnt "
                "them. That says little about real inputs."
            )
            lines.append(("Agreement", text))
        return lines

    def json_figures(self) -> dict[str, Any]:
        return {"queries": self.queries, "history": self.history}

    def page_parts(self) -> PageParts:
        return PageParts(self.plot, plot_shows_samples=False)

    def without_examples(self) -> Self:
        return self._shareable(self.classes)

    def plot(self) -> "Figure":
        """The agreement on each round's new inputs, before the network learnt them."""
        from feint.core.plotting import BLUE, new_figure

        figure, axes = new_figure(5.5, 3.2)
        known = self.history["inputs"] - self.history["new"]
        axes.plot(known, 100 * self.history["agreement"], "o-", color=BLUE, clip_on=False)
        axes.set(xlabel="Inputs learnt", ylabel="Agreement on the next round's (%)")
        axes.set(xlim=(0, None), ylim=(0, 100))
        return figure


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
    chosen = Options.of(options, (*RUNNING, "classes", "channel_axis"), "substitute")
    plan = _Plan(queries, rounds, step, period, reservoir, reservoir_after, epochs)
    space = space_for(seeds, Linf(domain=domain), chosen.channel_axis)
    with Call(chosen) as call:
        training = JacobianAugmentation(oracle, model, space, plan, call)
        asked, learner = training.oracle, training.learner
        try:
            training.run([] if labels is None else as_array(labels).ravel().tolist())
        except BaseException as error:
            if asked.labels:
                error.answers = asked.answers()  # type: ignore[attr-defined]
                error.add_note("The oracle's answers so far are in this error's `answers`.")
            raise
    x, y = asked.answers()
    if asked.failure is not None:
        call.note(FAILED.format(count=asked.queries, error=asked.failure))
        # Where warnings are errors, the answers must not be lost with the result.
        warning = FeintWarning(call.findings[-1])
        warning.answers = (x, y)  # type: ignore[attr-defined]
        warnings.warn(warning, stacklevel=2)
    elif asked.left and rounds is None:
        call.note(UNSPENT)
    if len(set(asked.labels)) == 1:
        call.note(ONE_CLASS)
    return Substitute(
        model=learner.network,
        classes=np.array(learner.classes),
        queries=asked.queries,
        x=x,
        y=y,
        history=pd.DataFrame(training.history, columns=["inputs", "new", "step", "agreement"]),
        findings=call.findings,
        cost=Cost(asked.queries, learner.passes, call.seconds),
        settings=plain(asdict(plan) | {"seed": chosen.seed, "versions": versions()}),
    )


class JacobianAugmentation:
    """The rounds of one call. Each labelled input is a seed, its root, plus a perturbation."""

    def __init__(self, oracle: Any, model: Any, space: Space, plan: _Plan, call: Call) -> None:
        self._plan, self._call, cpu = plan, call, torch.device("cpu")
        self._block = block = space.block(slice(0, len(space)), None, cpu)
        self._region = region = block.region(cpu, torch.float64)
        seeds = block.for_model(block.inputs)
        least, most = seeds.double().nan_to_num(0).aminmax(dim=0)
        ranges = (most - least).where(most > least, 1)
        grain = ranges * 2**-16
        if region.step is not None:  # A table's perturbations are in units of each column's scale.
            self._lengths = region.step.clamp(min=plan.step)
        else:
            widths = region.high - region.low
            self._lengths = plan.step * widths.where(widths.isfinite(), ranges)
        if isinstance(block, DenseBlock) and block.whole:
            self._lengths, grain = self._lengths.clamp(min=1 / block.levels), grain.clamp(max=1)
        self.oracle = Oracle(oracle, space, block, call, plan.queries, grain)
        self.learner = Learner(model, seeds, space, call)
        self._roots = torch.empty(0, dtype=torch.long)
        self.history: list[tuple[int, int, float, float]] = []

    def run(self, known: list[Any]) -> None:
        plan, oracle, seeds = self._plan, self.oracle, self._block.inputs
        if len(known) > len(seeds):
            raise InputError(f"labels has {len(known)} entries for {len(seeds)} seeds.")
        roots = torch.arange(len(seeds))
        if known:
            oracle.remember(seeds[: len(known)], known)
            self._roots = roots[: len(known)]
        if len(oracle.unseen(seeds)) > oracle.left:
            self._call.note(TOO_MANY_SEEDS)
        self._label(roots, seeds, oracle.left)
        self.history.append((len(oracle.labels), len(oracle.labels), math.nan, math.nan))

        progress = self._call.progress(plan.queries)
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
        gradient = self.learner.gradient(block.for_model(examples), oracle.labels)
        moves = sign * self._lengths[roots] * block.pull_back(roots, gradient).sign()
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
        places = places[torch.randperm(len(places))[:most].sort().values]
        count = self.oracle.ask(examples[places])
        self._roots = torch.cat([self._roots, roots[places[:count]]])
        return count
