"""Trains a substitute for a model that gives only labels (Papernot and others, 2016 and 2017)."""

import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import asdict, dataclass, replace
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from feint.core import checks
from feint.core.arrays import Data, as_array, like
from feint.core.call import Call, versions
from feint.core.findings import Finding
from feint.core.intervals import Rate
from feint.core.options import RUNNING, Options
from feint.core.outcome import Cost, Outcome, PageParts, Terms, stored
from feint.errors import FeintWarning, InputError
from feint.models.caller import Caller, InputFormat
from feint.models.connect import recognise
from feint.models.estimators import UnpackedPipeline
from feint.models.exported import fixed_batch
from feint.models.outputs import unwrap
from feint.threats.block import Block
from feint.threats.dense.block import DenseBlock
from feint.threats.norms import Linf
from feint.threats.space import Space, space_for
from feint.threats.tabular.frames import is_frame
from feint.transfer.learner import Learner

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

    @property
    def terms(self) -> Terms:
        return Terms()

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
    settings = {name: value and np.asarray(value).item() for name, value in asdict(plan).items()}
    return Substitute(
        model=learner.network,
        classes=np.array(learner.classes),
        queries=asked.queries,
        x=x,
        y=y,
        history=pd.DataFrame(training.history, columns=["inputs", "new", "step", "agreement"]),
        findings=call.findings,
        cost=Cost(asked.queries, learner.passes, call.seconds),
        settings=settings | {"seed": int(chosen.seed), "versions": versions()},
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


class Oracle:
    """Asks a model for labels: in batches, within a budget, and never twice about one input.

    Args:
        grain: Per feature, how near two values must be to count as the same. A step that undoes
            an earlier one comes back only to within rounding.

    Attributes:
        inputs, labels: All that is known, in order: batches of examples, and one label for each.
        queries: How many of those the model was asked about.
        failure: The error that ended the asking, if any did.
    """

    def __init__(
        self, model: Any, space: Space, block: Block, call: Call, budget: int, grain: Tensor
    ) -> None:
        self._space, self._call, self._budget, self._grain = space, call, budget, grain
        self._batch_size = call.options.batch_size or 256
        self._output = self._feeding(recognise(model), block)
        self._seen: set[bytes] = set()
        self.inputs: list[Tensor] = []
        self.labels: list[Hashable] = []
        self.queries = 0
        self.failure: Exception | None = None

    @property
    def left(self) -> int:
        return 0 if self.failure else self._budget - self.queries

    def answers(self) -> tuple[Data, np.ndarray]:
        return self._shown(torch.cat(self.inputs)), np.array(self.labels)

    def unseen(self, examples: Tensor) -> Tensor:
        """The places of the examples that are new, and the first of their kind."""
        first: dict[bytes, int] = {}
        for place, key in enumerate(self._keys(examples)):
            if key not in self._seen:
                first.setdefault(key, place)
        return torch.tensor(list(first.values()), dtype=torch.long)

    def remember(self, examples: Tensor, labels: Sequence[Hashable]) -> None:
        self._seen.update(self._keys(examples))
        self.inputs.append(examples)
        self.labels += labels

    def ask(self, examples: Tensor) -> int:
        """Has unseen examples labelled, and says how many were before any failure."""
        before = self.queries
        for batch in examples[: self.left].split(self._batch_size):
            try:
                labels = _labels(self._output(batch), len(batch)) if len(batch) else []
            except Exception as error:
                if not self.labels:
                    raise
                self.failure = error
                break
            self.remember(batch, labels)
            self.queries += len(batch)
        return self.queries - before

    def _keys(self, examples: Tensor) -> list[bytes]:
        # Adding 0 turns -0 into 0.
        cells = (examples.double() / self._grain).round_().add_(0.0).nan_to_num_(torch.inf)
        return [blake2b(row.tobytes(), digest_size=16).digest() for row in as_array(cells)]

    def _feeding(self, model: Any, block: Block) -> Callable[[Tensor], Any]:
        """From examples to the model's output. `connect` would spend queries to get to know it."""
        if isinstance(model, nn.Module):
            caller = Caller.of(model, InputFormat.of_space(self._space), self._call)
            caller = replace(caller, batch=fixed_batch(list(model.modules())))
            self._batch_size = min(self._batch_size, caller.batch or self._batch_size)
            return lambda batch: caller(block.for_model(batch))

        def output(batch: Tensor) -> Any:
            data = self._shown(batch)
            if isinstance(model, UnpackedPipeline):
                return model.whole.predict(as_array(data) if isinstance(data, Tensor) else data)
            with self._call.eval_mode.borrowing_whatever_runs():
                return unwrap(model(data))

        return output

    def _shown(self, examples: Tensor) -> Data:
        """A copy of examples in the type, dtype and shape of the seeds."""
        space = self._space
        if is_frame(space.x):
            return space.present(examples)
        return like(space.x, examples.to(space.dtype, copy=True).reshape(-1, *space.shape))


def _labels(output: Any, count: int) -> list[Hashable]:
    """One label per sample. Of a row of scores, only the place of the highest is used."""
    values = as_array(output)
    if count == 1 and values.shape[:1] != (1,):
        values = values[None]
    if values.shape[:1] != (count,):
        raise InputError(
            f"For {count} samples the oracle returned shape {values.shape}; it must return one "
            "label per sample."
        )
    values = values.reshape(count, -1)
    if values.dtype.kind == "f" and np.isnan(values).any():
        raise InputError("The oracle returned NaN; it must return one label per sample.")
    if values.shape[1] > 1:
        return values.argmax(1).tolist()
    if values.dtype.kind == "f":
        if (values != values.round()).any():
            raise InputError(
                "The oracle returned one score per sample. Turn it into a label, as in "
                "lambda x: model(x) > 0."
            )
        values = values.astype(np.int64)
    if None in (labels := values[:, 0].tolist()):
        raise InputError("The oracle returned None; it must return one label per sample.")
    return labels
