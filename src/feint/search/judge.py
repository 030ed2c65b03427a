"""The only place that decides success.

The judge sees the exact array that the user gets back. It checks the budget and the domain in
float64, and asks the user's own model.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from feint.errors import InputError
from feint.models.base import Answer, Model
from feint.models.outputs import RULED_OUT
from feint.search.budget import Budget
from feint.search.goal import Goal
from feint.threats.block import Block

Value = TypeVar("Value")

VERDICT_DRAWS = 100
_SCREENING_DRAWS = 40


class Disagreement(Exception):
    """The user's model has contradicted a proof, or the copy that proofs rest on."""


def best_per_row(rows: Tensor, key: Tensor, wanted: Tensor | None = None) -> Tensor:
    """For each distinct row, the position of its wanted entry with the least key."""
    order = torch.arange(len(rows), device=rows.device)
    order = order if wanted is None else order[wanted]
    if len(order) < 2:
        return order
    order = order[key[order].argsort(stable=True)]
    ordered, places = rows[order].sort(stable=True)
    return order[places[ordered.diff(prepend=ordered[:1] - 1) != 0]]


class Assessment(NamedTuple):
    """Per sample: whether the threat allows its example, and whether the model was asked."""

    valid: Tensor
    judged: Tensor


class _ReadOnly(Generic[Value]):
    """Shows the attribute that has the same name with an underscore before it."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, judge: Any, owner: type) -> Value:
        return getattr(judge, f"_{self._name}")

    def __set__(self, judge: Any, value: Value) -> None:
        raise AttributeError(f"Only the judge changes its {self._name}.")


class Judge:
    """Holds the best example of each sample in a block. Others read its state, and never write it.

    Attributes:
        draws: The model passes that it takes to judge one example.
        open: Whether a search could still change the sample's outcome.
        found: Whether the sample has an example.
        clear: Whether that is past the goal's tolerance. One that is not is kept, but any clear
            one replaces it.
        size, scores, prediction, correct, method: Of the example, or of the input without one.
        lower_bound: No example is smaller than this, by a proof.
    """

    draws, is_random = 1, False

    block, goal = _ReadOnly[Block](), _ReadOnly[Goal]()
    clean_scores, clean_logits = _ReadOnly[Tensor](), _ReadOnly[Tensor]()
    clean_prediction, clean_correct = _ReadOnly[Tensor](), _ReadOnly[Tensor]()
    skipped, misclassified = _ReadOnly[Tensor](), _ReadOnly[Tensor]()
    open, found, clear = _ReadOnly[Tensor](), _ReadOnly[Tensor](), _ReadOnly[Tensor]()
    examples, size, method = _ReadOnly[Tensor](), _ReadOnly[Tensor](), _ReadOnly[np.ndarray]()
    scores, prediction, correct = _ReadOnly[Tensor](), _ReadOnly[Tensor](), _ReadOnly[Tensor]()
    gave_nan, lower_bound = _ReadOnly[Tensor](), _ReadOnly[Tensor]()
    tolerance = _ReadOnly[Tensor]()

    def __init__(
        self,
        model: Model,
        block: Block,
        budget: Budget,
        goal_for: Callable[[Tensor], Goal],
        clean: Answer,
        tolerance: Tensor,
    ) -> None:
        self.model, self.budget, self._block, self._tolerance = model, budget, block, tolerance
        self._clean_scores, self._clean_logits, self._clean_prediction = clean
        self._aim_at(self._observe_inputs(goal_for))

    def _observe_inputs(self, goal_for: Callable[[Tensor], Goal]) -> Goal:
        self._clean_votes = self._clean_prediction[None]
        return goal_for(self._clean_prediction)

    def _aim_at(self, goal: Goal) -> None:
        """Begins with no example and no proof."""
        scale = goal.margin(self._clean_logits).abs() + self._tolerance
        self._goal = replace(goal, scale=scale, tolerance=self._tolerance)
        self._clean_share = goal.met_by(self._clean_votes).float().mean(0)
        self._skipped = goal.label == (-1 if goal.target is None else goal.target)
        self._gave_nan = self._clean_scores.isnan().any(1)
        attacked = ~(self._gave_nan | self._skipped)
        self._misclassified = self._meets_goal_untouched() & attacked
        self._open = attacked & ~self._misclassified
        right = (self._clean_votes == goal.label) & ~self._gave_nan
        self._clean_correct = right.float().mean(0)

        self._examples, self._scores = self._block.inputs.clone(), self._clean_scores.clone()
        self._prediction = self._clean_prediction.clone()
        self._correct = self._clean_correct.clone()
        self._found, self._clear = torch.zeros_like(attacked), torch.zeros_like(attacked)
        self._pinned, self._held = torch.zeros_like(attacked), False
        self._size = torch.full_like(self._tolerance, torch.inf)
        self._method = np.full(len(attacked), "", dtype=object)
        self.withdraw_proofs()

    def _meets_goal_untouched(self) -> Tensor:
        return self._clean_share > 0.5

    def afresh(self, goal: Goal | None = None) -> Self:
        """A judge of the same samples, for this goal or another, that holds no example yet."""
        judge = copy.copy(self)
        judge._aim_at(goal or self._goal)
        return judge

    def begin(self, block: Block, pinned: Tensor) -> None:
        """Judges within this block's eps from now on. A pinned sample needs no search there."""
        reopened = self._open | self._pinned
        self._block, self._pinned, self._open = block, reopened & pinned, reopened & ~pinned

    @contextmanager
    def only(self, flagged: Tensor) -> Iterator[None]:
        """Closes all other samples for a while."""
        others = self._open & ~flagged
        self._open = self._open & flagged
        yield
        self._open = self._open | others

    @contextmanager
    def keeping_open(self) -> Iterator[None]:
        """Lets searches go on with the samples that break meanwhile."""
        self._held = True
        yield
        self._held = False
        self._settle()

    def _settle(self) -> None:
        if self._block.eps is not None and not self._held:
            self._open = self._open & ~self._clear

    def submit(self, rows: Tensor, delta: Tensor, method: str | None) -> Tensor:
        """Judges perturbations, rounded inwards. Says for each whether it is a clear success."""
        examples = self._block.realize(rows, delta)
        return self.submit_examples(rows, examples, method)

    def submit_examples(self, rows: Tensor, examples: Tensor, method: str | None) -> Tensor:
        """Judges finished examples, as they are."""
        passed = self._admits(rows, examples) & self.can_judge(rows)
        chosen = passed.nonzero()[:, 0]
        if not len(chosen):
            return passed
        if len(chosen) < len(rows):
            rows, examples = rows[chosen], examples[chosen.to(examples.device)]
        passed[chosen] = self._weigh(rows, examples, method, describe_failures=False)
        return passed

    def assess(self, examples: Tensor, method: str) -> Assessment:
        """Judges one final example for each sample. Its scores are kept also if it fails."""
        every = torch.arange(len(examples), device=self._open.device)
        valid = self._admits(every, examples)
        judged = valid & ~self._skipped
        judged[judged.clone()] = self.can_judge(every[judged])
        if len(rows := every[judged]):
            self._weigh(rows, examples[rows.to(examples.device)], method, describe_failures=True)
        return Assessment(valid, judged)

    def can_judge(self, rows: Tensor) -> Tensor:
        """Whether the budget allows an example of each to be judged."""
        return self.budget.allows(rows, self.draws, verdict=not self.is_random)

    def _admits(self, rows: Tensor, examples: Tensor) -> Tensor:
        return self._block.admits(rows, examples).to(rows.device)

    def _sizes(self, rows: Tensor, examples: Tensor) -> Tensor:
        size = self._block.distance(rows, examples)
        return size.to(self._size.dtype).to(rows.device)

    def _ask(self, rows: Tensor, examples: Tensor) -> Answer:
        self.budget.charge(rows)
        return self.model.answer(self._block.for_model(examples))

    def note_nan(self, rows: Tensor, flagged: Tensor) -> None:
        """The model gave NaN near the flagged rows, so no search of them shows robustness."""
        self._gave_nan |= _any_per_row(rows, flagged, len(self._open))

    def _weigh(
        self, rows: Tensor, examples: Tensor, method: str | None, describe_failures: bool
    ) -> Tensor:
        """Keeps the examples that are their samples' best yet. Flags the clear successes."""
        (scores, logits, prediction), goal = self._ask(rows, examples), self._goal[rows]
        size, nan = self._sizes(rows, examples), scores.isnan().any(1)
        self.note_nan(rows, nan)
        success = goal.met_by(prediction) & ~nan & (size > 0) & self._open[rows]
        clear = success & ((goal.margin(logits) < -goal.tolerance) | self.model.steady)
        better = torch.where(clear == self._clear[rows], size < self._size[rows], clear)
        # Among one sample's examples too, any clear one goes before the others.
        has_clear = _any_per_row(rows, clear, len(self._open))[rows]
        chosen = best_per_row(rows, size, success & better & (clear | ~has_clear))
        row = self._keep(rows, examples, size, chosen, method)
        self._found[row], self._clear[row] = True, clear[chosen]

        shown = slice(None) if describe_failures else chosen
        row = rows[shown]
        self._scores[row], self._prediction[row] = scores[shown], prediction[shown]
        self._correct[row] = ((prediction == goal.label) & ~nan)[shown].float()
        self._settle()
        return clear

    def _keep(
        self, rows: Tensor, examples: Tensor, size: Tensor, chosen: Tensor, method: str | None
    ) -> Tensor:
        """Stores the examples at the chosen positions, and gives their rows."""
        row, here = rows[chosen], self._examples.device
        self._examples[row.to(here)] = examples[chosen.to(here)]
        self._size[row] = size[chosen]
        if method is not None:
            self._method[row.cpu().numpy()] = method
        return row

    def perturbations(self, rows: Tensor) -> Tensor:
        """The best examples so far, less their inputs."""
        rows = rows.to(self._examples.device)
        return self._block.perturbations(rows, self._examples[rows])

    def adopt(self, other: "Judge", flagged: Tensor) -> None:
        """Takes another judge's examples, which must meet this one's goal too."""
        for name in ("examples", "scores", "prediction", "correct", "size"):
            mine = getattr(self, name)
            mine[flagged.to(mine.device)] = getattr(other, name)[flagged.to(mine.device)]
        self._method[flagged.cpu().numpy()] = other.method[flagged.cpu().numpy()]

    def prove(self, rows: Tensor, bound: Tensor) -> None:
        """Takes note that no example of these samples is smaller than `bound`. NaN says nothing."""
        self._lower_bound[rows.cpu()] = self._lower_bound[rows.cpu()].fmax(bound.cpu())

    def withdraw_proofs(self) -> None:
        # On the CPU, since not every accelerator has float64.
        self._lower_bound = torch.zeros(len(self._open), dtype=torch.float64)

    @property
    def certified(self) -> Tensor:
        """Whether each sample is proven to have no example."""
        proven = (self._lower_bound > self._block.radius) | self._lower_bound.isinf()
        return proven.to(self._found.device) & ~self._found

    def give_verdicts(self) -> None:
        """Makes the examples in hand final, at the present eps."""

    def status(self, covered: Tensor) -> np.ndarray:
        """Each sample's status, given which of them a competent search has covered."""
        survived = (covered | self._pinned) & ~self._gave_nan & (self._block.eps is not None)
        flags = (self._skipped, self._misclassified, self._found, self.certified, survived)
        names = ("skipped", "misclassified", "broken", "certified", "survived")
        return np.select(list(torch.stack(flags).cpu().numpy()), names, "undecided")


class RandomModelJudge(Judge):
    """Judges on repeated draws. The draws that choose an example never count towards its verdict.

    Accuracy is that expected of one call. So every sample that is ever right is attacked, and
    the worst example is kept even if it fails in under half of the draws.
    """

    draws, is_random = _SCREENING_DRAWS, True

    def _observe_inputs(self, goal_for: Callable[[Tensor], Goal]) -> Goal:
        rows = torch.arange(len(self._block), device=self.model.device)
        self.budget.reserve = VERDICT_DRAWS * self.budget.verdicts
        least = 2 * VERDICT_DRAWS + self.budget.reserve
        if self.budget.cap is not None and self.budget.cap < least:
            raise InputError(
                f"The model is random, and judging it takes {VERDICT_DRAWS} draws of the input and "
                f"of its example. Raise queries to at least {least}."
            )
        self._clean_scores, sample, votes = self._draw(rows, self._block.inputs, VERDICT_DRAWS)
        self._clean_votes = votes
        self._clean_logits, self._clean_prediction = sample.mean(0), votes.mode(0).values
        goal = goal_for(self._clean_prediction)
        # A mean margin this far below 0 is wrong in about three draws of four.
        self._tolerance = self._tolerance.maximum(0.7 * goal.margin(sample).std(0).nan_to_num(0))
        return goal

    def _aim_at(self, goal: Goal) -> None:
        super()._aim_at(goal)
        self._best = torch.full_like(self._tolerance, torch.inf)

    def _meets_goal_untouched(self) -> Tensor:
        return self._clean_share > (0.5 if self._block.eps is None else 1 - 1 / VERDICT_DRAWS / 2)

    def _draw(self, rows: Tensor, examples: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """The mean scores, the logits of the first draws, and the prediction of every draw.

        Each draw is a call of its own, since a model may share its noise across a batch.
        """
        mean, sample, votes = torch.zeros((), device=rows.device), [], []
        for draw in range(count):
            scores, logits, prediction = self._ask(rows, examples)
            mean = mean + scores / count
            votes.append(prediction)
            if draw < _SCREENING_DRAWS:
                sample.append(logits)
        return mean, torch.stack(sample), torch.stack(votes)

    def _weigh(
        self, rows: Tensor, examples: Tensor, method: str | None, describe_failures: bool
    ) -> Tensor:
        scores, sample, votes = self._draw(rows, examples, self.draws)
        goal, logits, size = self._goal[rows], sample.mean(0), self._sizes(rows, examples)
        self.note_nan(rows, scores.isnan().any(1))
        share = goal.met_by(votes).float().mean(0)
        if self._block.eps is None:
            # Well over half, so that the verdict's fresh draws agree.
            clear = share >= 0.75
            key = size.where(clear, torch.inf)
        else:
            clear = share == 1
            key = (goal.margin(logits) / goal.unit).tanh() / 2 - share
        better = (key < self._best[rows]) & self._open[rows] & (size > 0) & ~logits.isnan().any(1)
        chosen = best_per_row(rows, key, better)
        row = self._keep(rows, examples, size, chosen, method)
        self._best[row], self._clear[row] = key[chosen], clear[chosen]
        self._settle()
        return clear

    def give_verdicts(self) -> None:
        self.budget.reserve = max(0, self.budget.reserve - VERDICT_DRAWS)
        rows = self._best.isfinite().nonzero()[:, 0]
        if len(rows):
            examples = self._examples[rows.to(self._examples.device)]
            self._scores[rows], _, votes = self._draw(rows, examples, VERDICT_DRAWS)
            nan = self._scores[rows].isnan().any(1)
            self.note_nan(rows, nan)
            self._prediction[rows] = votes.mode(0).values
            self._correct[rows] = (votes == self._goal.label[rows]).float().mean(0)
            self._found[rows] = (self._goal[rows].met_by(votes).float().mean(0) > 0.5) & ~nan
        self._misclassified = self._best.isinf() & (self._clean_share > 0.5) & ~self._gave_nan


def _any_per_row(rows: Tensor, flagged: Tensor, count: int) -> Tensor:
    """For each of `count` samples, whether any of its entries is flagged."""
    return rows.new_zeros(count).index_add_(0, rows, flagged.long()) > 0


def rounding_noise(model: Model, logits: Tensor) -> Tensor:
    """How far rounding could move each sample's margin."""
    sizes = torch.maximum(logits.amax(1), -logits.amin(1))
    if (odd := ~(sizes < RULED_OUT)).any():  # NaN, or a class that is ruled out
        magnitudes = logits[odd].abs()
        sizes[odd] = magnitudes.where(magnitudes < RULED_OUT, 0).amax(1)
    best = logits.topk(min(10, logits.shape[1])).values
    spread = (best[:, 0] - best[:, -1]).nan_to_num(0)
    spread = spread.where(spread < RULED_OUT, 0)
    # Errors grow with a network's depth, but in half precision only each layer's output is rounded.
    depth = 24 if model.rounding < 1e-6 else 2
    typical = spread.clamp(
        min=max(float(spread.median()), float(model.output_format.probabilities))
    )
    noise = model.rounding * (2 * sizes + depth * typical)
    return noise.clamp(min=torch.finfo(noise.dtype).tiny)


def make_judge(
    model: Model,
    block: Block,
    budget: Budget,
    goal_for: Callable[[Tensor], Goal],
    clean: Answer,
    probes: int,
) -> Judge:
    """The judge that suits the model, found by asking it about some samples again."""
    noise = rounding_noise(model, clean.logits)
    if not model.may_be_random:
        return Judge(model, block, budget, goal_for, clean, noise)
    rows, inputs = torch.arange(len(block), device=model.device), block.for_model(block.inputs)
    varies, jitter = torch.zeros_like(noise[0], dtype=torch.bool), torch.zeros_like(noise[0])
    singles = [slice(i % len(rows), i % len(rows) + 1) for i in range(-probes, 0)]
    for some in (slice(0, 2 * probes - 1), *singles[1:]):
        if budget.limited and not budget.allows(rows[some], 3, verdict=True).all():
            continue
        budget.charge(rows[some], 2)
        first, second = (model.answer(inputs[some]).logits for _ in range(2))
        varies |= ((first - second).abs().amax(1) > 4 * noise[some]).any()
        jitter = jitter.maximum((first - clean.logits[some]).abs().nan_to_num(0).max())
    if varies:
        return RandomModelJudge(model, block, budget, goal_for, clean, noise)
    return Judge(model, block, budget, goal_for, clean, noise.maximum(4 * jitter))
