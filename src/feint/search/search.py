"""What an attack works with: a block of samples, the model, and the judge."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from feint.core.progress import Progress
from feint.models.base import Loss, Modes
from feint.search.goal import Goal
from feint.search.judge import Judge, best_per_row

_STRETCHES = (1, 1.001, 1.01, 1.04, 1.1, 1.25, 1.5, 2, 4, 16, 256)


class Search:
    """One block of samples under attack.

    Samples are named by `rows`, a tensor of positions in the block that may repeat. `delta`
    holds one flattened perturbation for each.

    Attributes:
        region: The inputs, and the perturbations that the threat allows.
        domain: The same without eps.
        goal: The label to leave or the target to reach.
        shape, channel_axis: The layout of a sample before it was flattened.
        classes: Gives the label of each class.
        generator: The only source of randomness that an attack may use.
        attempt: Per sample, the end of the run that came closest.
        searched: Whether the sample has had a real search, so that it can be a survivor.
    """

    def __init__(
        self,
        judge: Judge,
        shape: tuple[int, ...],
        channel_axis: int | None,
        seed: int,
        progress: Progress,
        classes: Callable[[], np.ndarray],
    ) -> None:
        self.classes = classes
        self.judge, self.model, self.budget = judge, judge.model, judge.budget
        self.goal, self.shape, self.channel_axis = judge.goal, shape, channel_axis
        self.domain = self.region = judge.block.region(self.model.device, self.model.dtype)
        self.generator = torch.Generator(self.model.device).manual_seed(seed)
        self.progress = progress
        self.attempt = torch.zeros_like(self.region.origin)
        self.closest = torch.full_like(judge.tolerance, torch.inf)
        self.searched = torch.zeros_like(judge.open)
        self._set_aside = torch.zeros_like(judge.open)
        self.read_structure = self.tried_proofs = self.lacked_starts = False
        self.findings: list[str] = []
        self.details: dict[str, np.ndarray] = {}

    def set_eps(self, eps: float | None) -> None:
        """Begins the search at an eps. The examples found at a smaller one still stand."""
        judge = self.judge
        judge.block = block = replace(judge.block, eps=eps)
        if eps is not None:
            radius = torch.full_like(judge.tolerance, block.radius)
            self.region = self.domain.within(radius[:, None])
        # A sample that cannot move needs no search.
        self.searched = self.region.pinned()
        judge.open |= self._set_aside
        self._set_aside = judge.open & self.searched
        judge.open &= ~self.searched

    def open_rows(self) -> Tensor:
        """The samples whose outcome can still change."""
        return self.judge.open.nonzero()[:, 0]

    def towards(self, rows: Tensor, others: Tensor) -> Tensor:
        """Perturbations that take samples to other samples, as far as their domain allows."""
        block = self.judge.block
        here = block.inputs.device
        delta = block.perturbations(rows.to(here), block.inputs[others.to(here)])
        return self.domain[rows].clip(delta.to(self.attempt))

    def towards_goal(self, goal: Goal, chosen: Tensor) -> "Search":
        """A new search of the chosen samples, on the same budget."""
        seed = int(torch.randint(2**31, (), generator=self.generator, device=chosen.device))
        judge = self.judge.with_goal(goal)
        judge.open &= chosen
        search = Search(judge, self.shape, self.channel_axis, seed, self.progress, self.classes)
        search.set_eps(judge.block.eps)
        search.findings = self.findings
        return search

    @contextmanager
    def without(self, flagged: Tensor) -> Iterator[None]:
        """Closes the flagged samples for a while."""
        flagged = flagged & self.judge.open
        self.judge.open &= ~flagged
        yield
        self.judge.open |= flagged

    @contextmanager
    def within(self, radius: Tensor | None) -> Iterator[None]:
        """Gives the region another radius, a column with one per sample, for a while."""
        region = self.region
        self.region = region if radius is region.radius else self.domain.within(radius)
        yield
        self.region = region

    def logits(self, rows: Tensor, delta: Tensor) -> Tensor:
        """Logits at the perturbed inputs: NaN for a sample that has no queries or time left."""
        allowed = self.budget.allows(rows, 1 + self.judge.draws)
        logits = self.judge.clean_logits.new_full(
            (len(rows), self.model.output_format.class_count), torch.nan
        )
        if allowed.any():
            points = self.region.origin[rows] + self._flat(delta)
            logits[allowed] = self.query(rows[allowed], points[allowed])
        return logits

    def propose(self, rows: Tensor, delta: Tensor, method: str) -> Tensor:
        """Hands perturbations to the judge, which first projects them into the region."""
        self.searched[rows[self.budget.allows(rows, self.judge.draws, verdict=True)]] = True
        delta = self.region[rows].project(self._flat(delta).nan_to_num(0))
        self.record(rows, delta, self.closest[rows])
        return self.judge.submit(rows, delta, method)

    def _flat(self, delta: Tensor) -> Tensor:
        """A user's perturbations as rows. In a table, they may leave the categories out."""
        delta = delta.flatten(1).to(self.attempt)
        lacking = self.attempt.shape[1] - delta.shape[1]
        return torch.nn.functional.pad(delta, (0, lacking)) if self.region.groups else delta

    def offer(self, rows: Tensor, delta: Tensor, method: str) -> None:
        """Submits the successes that are smaller than their sample's best so far.

        One that rounding has pulled back over the boundary is stretched until it holds.
        """
        size = self.region.ball.size(delta)
        best = best_per_row(rows, size)
        best = best[(size[best] < self.closest[rows[best]]) | ~self.judge.clear[rows[best]]]
        rows, delta, size = rows[best], delta[best], size[best]
        for stretch in _STRETCHES:
            if not len(rows):
                return
            clear = self.judge.submit(rows, stretch * delta, method)
            self.record(rows[clear], delta[clear], size[clear])
            worth_more = ~clear & (
                ~self.judge.clear[rows] | (stretch * size < self.judge.size[rows])
            )
            worth_more &= self.judge.open[rows] & (size <= self.judge.block.radius)
            rows, delta, size = rows[worth_more], delta[worth_more], size[worth_more]

    def query(self, rows: Tensor, points: Tensor, *, half: bool = False) -> Tensor:
        """Logits at whole inputs, for callers that have asked the budget first."""
        self.budget.charge(rows)
        return self.model.logits(self.judge.block.points(rows, points), half=half)

    def differentiate(
        self, rows: Tensor, points: Tensor, loss: Loss, modes: Modes = (), *, half: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        self.budget.charge(rows)
        block = self.judge.block
        logits, losses, slopes = self.model.gradient(
            block.points(rows, points), loss, modes, half=half
        )
        return logits, losses, block.pull_back(rows, slopes)

    def record(self, rows: Tensor, delta: Tensor, closeness: Tensor) -> None:
        """Keeps the perturbations that are at least as close as their sample's attempt."""
        closeness = closeness.nan_to_num(torch.inf, torch.inf)
        best = best_per_row(rows, closeness)
        best = best[closeness[best] <= self.closest[rows[best]]]
        self.attempt[rows[best]], self.closest[rows[best]] = delta[best], closeness[best]


@runtime_checkable
class Attack(Protocol):
    """Anything that proposes candidates to the judge.

    It may also say what it serves, in the attributes that `Method` lists.
    """

    def run(self, search: Search) -> None: ...


class Method:
    """The base of Feint's own attacks.

    Attributes:
        needs: `"gradients"`, `"scores"`, `"labels"` or `"structure"`.
        norms: The names of the threats that it serves.
        minimal: Whether it looks for the smallest perturbation, and so needs no eps.
    """

    needs = "gradients"
    norms: tuple[str, ...] = ("Linf", "L2")
    minimal = False

    @property
    def name(self) -> str:
        return type(self).__name__

    def run(self, search: Search) -> None:
        raise NotImplementedError
