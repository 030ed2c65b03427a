"""What an attack works with: a block of samples, the model, and the judge."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from feint.core.findings import Finding
from feint.core.images import ImageLayout
from feint.core.progress import Progress
from feint.search.goal import Goal
from feint.search.iterate import Context, host_generator_for
from feint.search.judge import Judge, best_per_row
from feint.search.oracle import Oracle, Query

_STRETCHES = (1, 1.001, 1.01, 1.04, 1.1, 1.25, 1.5, 2, 4, 16, 256)


class Attempts:
    """Each sample's best perturbation so far, to go on from. It need not be an example.

    Attributes:
        margin: Its margin, where a search within eps has measured that.
        size: Its size, if the judge accepted it as a smallest example. That outranks any margin.
    """

    def __init__(self, origin: Tensor) -> None:
        self.delta = torch.zeros_like(origin)
        self.margin = origin.new_full((len(origin),), torch.inf)
        self.size = self.margin.clone()

    def note(self, rows: Tensor, delta: Tensor, margin: Tensor | None = None) -> None:
        """Keeps those with a margin that is no worse. Without margins, they count as no worse."""
        margin = self.margin[rows] if margin is None else margin.nan_to_num(torch.inf, torch.inf)
        wanted = (margin <= self.margin[rows]) & self.size[rows].isinf()
        best = best_per_row(rows, margin, wanted)
        self.delta[rows[best]], self.margin[rows[best]] = delta[best], margin[best]

    def note_example(self, rows: Tensor, delta: Tensor, size: Tensor) -> None:
        best = best_per_row(rows, size, size <= self.size[rows])
        self.delta[rows[best]], self.size[rows[best]] = delta[best], size[best].to(self.size)


class Search:
    """One block of samples under attack.

    Samples are named by `rows`, a tensor of positions in the block that may repeat. `delta`
    holds one flattened perturbation for each.

    Attributes:
        region: The inputs, and the perturbations that the threat allows.
        domain: The same without eps.
        goal: The label to leave or the target to reach.
        shape, layout: Those of a sample before it was flattened.
        classes: Gives the label of each class.
        generator: The only source of randomness that an attack may use.
        proposed: Whether the judge has had a proposal for the sample, at the present eps.
        read_structure: Whether a solver has looked inside the model.
        details: More that a method has to say, with an entry per sample.
    """

    def __init__(
        self,
        judge: Judge,
        oracle: Oracle,
        layout: ImageLayout,
        seed: int,
        progress: Progress,
        classes: Callable[[], np.ndarray],
        findings: list[Finding] | None = None,
    ) -> None:
        self.judge, self.model, self.budget = judge, judge.model, judge.budget
        self.oracle, self.goal, self.classes = oracle, judge.goal, classes
        self.layout, self.shape, self.progress = layout, layout.shape, progress
        device = self.model.device
        self.domain = self.region = judge.block.region(device, self.model.dtype)
        self.generator = torch.Generator(device).manual_seed(seed)
        self.findings = [] if findings is None else findings
        self._host_generator = host_generator_for(self.generator, device)
        self.attempts = Attempts(self.region.origin)
        self.proposed = torch.zeros_like(judge.open)
        self.read_structure = False
        self.details: dict[str, np.ndarray] = {}

    @property
    def features(self) -> int:
        return self.domain.origin.shape[1]

    @property
    def context(self) -> Context:
        """For descents on this search's model."""
        generators = (self.generator, self._host_generator)
        half = self.model.has_half_copy
        layout = self.layout
        if self.features != math.prod(layout.shape):  # A table's options follow its columns.
            layout = ImageLayout.of((self.features,))
        return Context(self.oracle, layout, *generators, half, self.findings)

    def set_eps(self, eps: float | None) -> None:
        """Begins the search at an eps. The examples found at a smaller one still stand."""
        block = self.judge.block.at(eps)
        if eps is not None:
            radius = torch.full_like(self.domain.origin[:, :1], block.radius)
            self.region = self.domain.within(radius)
        self.judge.begin(block, self.region.pinned())
        self.proposed = torch.zeros_like(self.proposed)

    def afresh(self, goal: Goal | None = None, findings: list[Finding] | None = None) -> "Search":
        """A search of the same samples on the same budget, whose judge holds no example yet."""
        seed = torch.randint(2**31, (), generator=self.generator, device=self.model.device)
        judge = self.judge.afresh(goal)
        findings = self.findings if findings is None else findings
        search = Search(
            judge, self.oracle, self.layout, int(seed), self.progress, self.classes, findings
        )
        search.set_eps(judge.block.eps)
        return search

    def open_rows(self) -> Tensor:
        """The samples whose outcome can still change."""
        return self.judge.open.nonzero()[:, 0]

    def can_afford(self, rows: Tensor, passes: int) -> Tensor:
        """Whether each can have that many passes, and still have what it finds judged."""
        return self.budget.allows(rows, passes + 2 * self.judge.draws)

    def passes_left(self, rows: Tensor) -> int:
        """The most passes that all of these samples can afford."""
        return self.budget.left(rows) - 2 * self.judge.draws

    def towards(self, rows: Tensor, others: Tensor) -> Tensor:
        """Perturbations that take samples to other samples, as far as their domain allows."""
        block = self.judge.block
        delta = block.perturbations(rows, block.inputs[others.to(block.inputs.device)])
        return self.domain[rows].clip(self.as_delta(delta))

    def examples(self, rows: Tensor) -> Tensor:
        """The perturbations of the judge's best examples so far."""
        return self.as_delta(self.judge.perturbations(rows))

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
        logits = torch.full_like(self.judge.clean_logits[rows], torch.nan)
        if allowed.any():
            points = self.region.origin[rows] + self._flat(delta)
            logits[allowed] = self.oracle.logits(Query(rows[allowed], points[allowed]))
        return logits

    def margins(self, rows: Tensor, points: Tensor) -> Tensor:
        """The goal's margins at whole inputs, for callers that have asked the budget first."""
        return self.goal[rows].margin(self.oracle.logits(Query(rows, points)))

    def propose(self, rows: Tensor, delta: Tensor, method: str) -> Tensor:
        """Hands perturbations to the judge, which first projects them into the region."""
        self.proposed[rows[self.budget.allows(rows, self.judge.draws, verdict=True)]] = True
        delta = self.region[rows].project(self._flat(delta).nan_to_num(0))
        self.attempts.note(rows, delta)
        return self.judge.submit(rows, delta, method)

    def submit_if_smaller(self, rows: Tensor, delta: Tensor, method: str) -> None:
        """Submits the successes that are smaller than their sample's best so far.

        One that rounding has pulled back over the boundary is stretched until it holds.
        """
        judge, size = self.judge, self.region.ball.size(delta)
        best = best_per_row(rows, size, (size < self.attempts.size[rows]) | ~judge.clear[rows])
        rows, delta, size = rows[best], delta[best], size[best]
        for stretch in _STRETCHES:
            if not len(rows):
                return
            clear = judge.submit(rows, stretch * delta, method)
            self.attempts.note_example(rows[clear], delta[clear], size[clear])
            worth_more = ~clear & (~judge.clear[rows] | (stretch * size < judge.size[rows]))
            worth_more &= judge.open[rows] & (size <= judge.block.radius)
            rows, delta, size = rows[worth_more], delta[worth_more], size[worth_more]

    def as_delta(self, values: Tensor) -> Tensor:
        """Exact perturbations, in the search's precision and on its device."""
        origin = self.domain.origin
        return values.to(origin.dtype).to(origin.device)

    def _flat(self, delta: Tensor) -> Tensor:
        """A user's perturbations as rows. In a table, they may leave the categories out."""
        delta = self.as_delta(delta.flatten(1))
        lacking = self.features - delta.shape[1]
        return torch.nn.functional.pad(delta, (0, lacking)) if self.region.groups else delta


@runtime_checkable
class Attack(Protocol):
    """Anything that proposes candidates to the judge.

    It may also say what it serves, in the attributes that `Method` lists.
    """

    def run(self, search: Search) -> Tensor | None:
        """May return its coverage: a flag on each sample that it searched competently."""


class Method:
    """The base of Feint's own attacks.

    Attributes:
        needs: `"gradients"`, `"scores"`, `"labels"` or `"structure"`.
        norms: The names of the threats that it serves.
        needs_eps: False if it can look for the smallest perturbation.
    """

    needs = "gradients"
    norms: tuple[str, ...] = ("Linf", "L2")
    needs_eps = True

    @property
    def name(self) -> str:
        return type(self).__name__

    def run(self, search: Search) -> Tensor:
        """Flags the samples that it searched competently. Only those can be survivors."""
        raise NotImplementedError
