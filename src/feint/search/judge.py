"""The only place that decides success.

The judge sees the exact array that the user gets back. It checks the budget and the domain in
float64, and asks the user's own model.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from feint.errors import InputError
from feint.models.base import Answer, Model
from feint.search.budget import Budget
from feint.search.goal import Goal
from feint.threats.block import Block

VERDICT_DRAWS = 100
_SCREENING_DRAWS = 40
# An exact search's last verdicts and audit take about as long as this many passes over a block.
_CLOSING_PASSES = 5


class Disagreement(Exception):
    """The user's model has contradicted a proof, or the copy that proofs rest on."""


def best_per_row(rows: Tensor, key: Tensor) -> Tensor:
    """For each distinct row, the position of its entry with the least key."""
    order = key.argsort(stable=True)
    order = order[rows[order].argsort(stable=True)]
    first = torch.ones_like(order, dtype=torch.bool)
    first[1:] = rows[order][1:] != rows[order][:-1]
    return order[first]


class Judge:
    """Holds the best example of each sample in a block.

    Attributes:
        open: Whether a search could still change the sample's outcome.
        clearance: How far below 0 a margin must be for the example to hold in any batch.
            One that is nearer is kept, but any clear one replaces it.
        lower_bound: No example is smaller than this, by a proof.
    """

    goal: Goal
    clean_correct: Tensor
    draws = 1

    def __init__(
        self,
        model: Model,
        block: Block,
        budget: Budget,
        goal_for: Callable[[Tensor], Goal],
        clean: Answer,
        jitter: float,
    ) -> None:
        self.model, self.block, self.budget, self._jitter = model, block, budget, jitter
        self.clean_scores, self.clean_logits, self.clean_prediction = clean
        self.tolerance = rounding_noise(model, clean.logits).clamp(min=4 * jitter)
        self._observe_inputs(goal_for)
        self.goal = replace(
            self.goal, scale=self.goal.margin(self.clean_logits).abs() + self.tolerance
        )

        self.skipped = self.goal.label == (-1 if self.goal.target is None else self.goal.target)
        self.gave_nan = self.clean_scores.isnan().any(1)
        self.misclassified = self._meets_goal_untouched() & ~self.gave_nan & ~self.skipped
        self.open = ~(self.misclassified | self.skipped | self.gave_nan)
        self.clean_correct = self.clean_correct * ~self.gave_nan

        self.examples = block.inputs.clone()
        self.scores, self.prediction = self.clean_scores.clone(), self.clean_prediction.clone()
        self.correct = self.clean_correct.clone()
        self.found, self.clear = torch.zeros_like(self.open), torch.zeros_like(self.open)
        self.size = torch.full_like(self.tolerance, torch.inf)
        self.lower_bound = torch.zeros(len(block), dtype=torch.float64, device=self.open.device)
        self.method = np.full(len(block), "", dtype=object)
        self._held = False

    def _observe_inputs(self, goal_for: Callable[[Tensor], Goal]) -> None:
        self.goal = goal_for(self.clean_prediction)
        self.clean_correct = (self.clean_prediction == self.goal.label).float()

    def _meets_goal_untouched(self) -> Tensor:
        return self.goal.met_by(self.clean_prediction)

    def submit(self, rows: Tensor, delta: Tensor, method: str | None) -> Tensor:
        """Judges perturbations, rounded inwards. Says for each whether it is a clear success."""
        examples = self.block.realize(rows.to(self.examples.device), delta)
        return self.submit_examples(rows, examples, method)

    def submit_examples(self, rows: Tensor, examples: Tensor, method: str | None) -> Tensor:
        """Judges finished examples, as they are."""
        here = self.examples.device
        passed = self.block.admits(rows.to(here), examples).to(rows.device)
        passed &= self.budget.allows(rows, self.draws, verdict=self.draws == 1)
        if not passed.any():
            return passed
        if not passed.all():
            rows, examples = rows[passed], examples[passed.to(here)]
        size = self.block.distance(rows.to(here), examples).to(self.size.dtype).to(rows.device)
        clear = self._weigh(rows, examples, size, method)
        self._settle()
        return passed.masked_scatter(passed, clear)

    def _ask(self, rows: Tensor, examples: Tensor) -> Answer:
        self.budget.charge(rows)
        answer = self.model.answer(self.block.for_model(examples))
        self.gave_nan[rows[answer.scores.isnan().any(1)]] = True
        return answer

    def _weigh(self, rows: Tensor, examples: Tensor, size: Tensor, method: str | None) -> Tensor:
        (scores, logits, prediction), goal = self._ask(rows, examples), self.goal[rows]
        success = goal.met_by(prediction) & ~scores.isnan().any(1) & (size > 0) & self.open[rows]
        clear = success & ((goal.margin(logits) < -self.tolerance[rows]) | self.model.steady)
        for tier in (clear, success & ~clear):
            better = torch.where(clear == self.clear[rows], size < self.size[rows], clear)
            chosen = self._choose(rows, examples, size, tier & better, size, method)
            row = rows[chosen]
            self.found[row], self.clear[row] = True, clear[chosen]
            self.scores[row], self.prediction[row] = scores[chosen], prediction[chosen]
            self.correct[row] = (prediction == goal.label)[chosen].float()
        return clear

    def _choose(
        self,
        rows: Tensor,
        examples: Tensor,
        size: Tensor,
        better: Tensor,
        key: Tensor,
        method: str | None,
    ) -> Tensor:
        """Stores each row's best of the `better` examples, and returns their positions."""
        chosen = better.nonzero()[:, 0]
        chosen = chosen[best_per_row(rows[chosen], key[chosen])]
        row, here = rows[chosen], self.examples.device
        self.examples[row.to(here)] = examples[chosen.to(here)]
        self.size[row] = size[chosen]
        if method is not None:
            self.method[row.cpu().numpy()] = method
        return chosen

    @contextmanager
    def keeping_open(self) -> Iterator[None]:
        """Lets searches go on with the samples that break meanwhile."""
        self._held = True
        yield
        self._held = False
        self._settle()

    def _settle(self) -> None:
        if self.block.eps is not None and not self._held:
            self.open &= ~self.clear

    def perturbations(self, rows: Tensor) -> Tensor:
        """The best examples so far, less their inputs."""
        rows = rows.to(self.examples.device)
        return self.block.perturbations(rows, self.examples[rows])

    def with_goal(self, goal: Goal) -> "Judge":
        """A judge of the same kind, for the same samples, that holds no examples yet."""
        clean = Answer(self.clean_scores, self.clean_logits, self.clean_prediction)
        return type(self)(self.model, self.block, self.budget, lambda _: goal, clean, self._jitter)

    def adopt(self, other: "Judge", flagged: Tensor) -> None:
        """Takes another judge's examples, which must meet this one's goal too."""
        for name in ("examples", "scores", "prediction", "correct", "size"):
            mine = getattr(self, name)
            mine[flagged.to(mine.device)] = getattr(other, name)[flagged.to(mine.device)]
        self.method[flagged.cpu().numpy()] = other.method[flagged.cpu().numpy()]

    def prove(self, rows: Tensor, bound: Tensor) -> None:
        """Takes note that no example of these samples is smaller than `bound`. NaN says nothing."""
        self.lower_bound[rows] = self.lower_bound[rows].fmax(bound)

    def withdraw_proofs(self) -> None:
        self.lower_bound.zero_()

    @property
    def certified(self) -> Tensor:
        """Whether each sample is proven to have no example."""
        return ((self.lower_bound > self.block.radius) | self.lower_bound.isinf()) & ~self.found

    def give_verdicts(self) -> None:
        """Makes the examples in hand final, at the present eps."""

    def status(self, searched: Tensor) -> np.ndarray:
        """Each sample's status, given which of them a competent search has run on."""
        survived = searched & ~self.gave_nan & (self.block.eps is not None)
        flags = (self.skipped, self.misclassified, self.found, self.certified, survived)
        names = ("skipped", "misclassified", "broken", "certified", "survived")
        return np.select([flag.cpu().numpy() for flag in flags], names, "undecided")


class RandomModelJudge(Judge):
    """Judges on repeated draws. The draws that choose an example never count towards its verdict.

    Accuracy is that expected of one call. So every sample that is ever right is attacked, and
    the worst example is kept even if it fails in under half of the draws.
    """

    draws = _SCREENING_DRAWS

    def _observe_inputs(self, goal_for: Callable[[Tensor], Goal]) -> None:
        rows = torch.arange(len(self.block), device=self.model.device)
        self.budget.reserve = VERDICT_DRAWS * self.budget.verdicts
        least = 2 * VERDICT_DRAWS + self.budget.reserve
        if self.budget.cap is not None and self.budget.cap < least:
            raise InputError(
                f"The model is random, and judging it takes {VERDICT_DRAWS} draws of the input and "
                f"of its example. Raise queries to at least {least}."
            )
        self.gave_nan = torch.zeros_like(rows, dtype=torch.bool)
        self.clean_scores, sample, votes = self._draw(rows, self.block.inputs, VERDICT_DRAWS)
        self.clean_logits, self.clean_prediction = sample.mean(0), votes.mode(0).values
        self.goal = goal_for(self.clean_prediction)
        self.clean_correct = (votes == self.goal.label).float().mean(0)
        self._clean_share = self.goal.met_by(votes).float().mean(0)
        self._best = torch.full_like(self.tolerance, torch.inf)
        # A mean margin this far below 0 is wrong in about three draws of four.
        margins = torch.stack([self.goal.margin(draw) for draw in sample])
        self.tolerance = self.tolerance.maximum(0.7 * margins.std(0).nan_to_num(0))

    def _meets_goal_untouched(self) -> Tensor:
        return self._clean_share > (0.5 if self.block.eps is None else 1 - 1 / VERDICT_DRAWS / 2)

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

    def _weigh(self, rows: Tensor, examples: Tensor, size: Tensor, method: str | None) -> Tensor:
        _, sample, votes = self._draw(rows, examples, self.draws)
        goal, logits = self.goal[rows], sample.mean(0)
        share = goal.met_by(votes).float().mean(0)
        if self.block.eps is None:
            # Well over half, so that the verdict's fresh draws agree.
            clear = share >= 0.75
            key = size.where(clear, torch.inf)
        else:
            clear = share == 1
            key = (goal.margin(logits) / goal.unit).tanh() / 2 - share
        better = (key < self._best[rows]) & self.open[rows] & (size > 0) & ~logits.isnan().any(1)
        chosen = self._choose(rows, examples, size, better, key, method)
        self._best[rows[chosen]], self.clear[rows[chosen]] = key[chosen], clear[chosen]
        return clear

    def give_verdicts(self) -> None:
        self.budget.reserve -= VERDICT_DRAWS
        rows = self._best.isfinite().nonzero()[:, 0]
        if len(rows):
            examples = self.examples[rows.to(self.examples.device)]
            self.scores[rows], _, votes = self._draw(rows, examples, VERDICT_DRAWS)
            self.prediction[rows] = votes.mode(0).values
            self.correct[rows] = (votes == self.goal.label[rows]).float().mean(0)
            met = self.goal[rows].met_by(votes).float().mean(0) > 0.5
            self.found[rows] = met & ~self.scores[rows].isnan().any(1)
        self.misclassified = self._best.isinf() & (self._clean_share > 0.5) & ~self.gave_nan


def rounding_noise(model: Model, logits: Tensor) -> Tensor:
    """How far rounding could move each sample's margin."""
    sizes = torch.maximum(logits.amax(1), -logits.amin(1))
    if (odd := ~(sizes < 1e29)).any():  # NaN, or a class that is ruled out
        magnitudes = logits[odd].abs()
        sizes[odd] = magnitudes.where(magnitudes < 1e29, 0).amax(1)
    best = logits.topk(min(10, logits.shape[1])).values
    spread = (best[:, 0] - best[:, -1]).nan_to_num(0)
    spread = spread.where(spread < 1e29, 0)
    # Errors grow with a network's depth, but in half precision only each layer's output is rounded.
    depth = 24 if model.rounding < 1e-6 else 2
    typical = spread.clamp(
        min=max(float(spread.median()), float(model.output_format.probabilities))
    )
    noise = model.rounding * (2 * sizes + depth * typical)
    return noise.clamp(min=torch.finfo(noise.dtype).tiny)


def make_judge(
    model: Model, block: Block, budget: Budget, goal_for: Callable[[Tensor], Goal], probes: int
) -> Judge:
    """The judge that suits the model, found by asking it about some samples again."""
    rows = torch.arange(len(block), device=model.device)
    inputs = block.for_model(block.inputs)
    budget.charge(rows)
    with budget.setting_aside(0 if model.structure is None else _CLOSING_PASSES):
        clean = model.answer(inputs)
    if not model.may_be_random:
        return Judge(model, block, budget, goal_for, clean, 0)
    logits = clean.logits
    noise = rounding_noise(model, logits)
    random, jitter = False, 0.0
    singles = [slice(i % len(rows), i % len(rows) + 1) for i in range(-probes, 0)]
    for some in (slice(0, 2 * probes - 1), *singles[1:]):
        if not budget.allows(rows[some], 3, verdict=True).all():
            continue
        budget.charge(rows[some], 2)
        first, second = (model.answer(inputs[some]).logits for _ in range(2))
        random |= bool(((first - second).abs().amax(1) > 4 * noise[some]).any())
        jitter = max(jitter, float((first - logits[some]).abs().nan_to_num(0).max()))
    if random:
        return RandomModelJudge(model, block, budget, goal_for, clean, 0)
    return Judge(model, block, budget, goal_for, clean, jitter)
