"""What a descent minimises. An objective maps (logits, goal) to one loss per row."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from feint.search.goal import Goal


def _lead_over_rival(logits: Tensor, goal: Goal, rival: Tensor) -> Tensor:
    return (logits.gather(1, goal.label[:, None]) - logits.gather(1, rival[:, None]))[:, 0]


@dataclass(frozen=True)
class Margin:
    """The label's lead over the next class, or the leading class's over the target.

    It is blind to any shift of the logits, and its direction to their scale.

    Args:
        softness: Blends in the classes that trail the next one by less than about this
            share of the clean margin.
    """

    softness: float = 0.0

    def __call__(self, logits: Tensor, goal: Goal) -> Tensor:
        if goal.rival is not None:
            return _lead_over_rival(logits, goal, goal.rival)
        if not self.softness or goal.scale is None:
            return goal.margin(logits)
        temperature = self.softness * goal.scale
        return temperature * LogOdds()(
            (logits - logits.detach().amax(1, True)) / temperature[:, None], goal
        )


@dataclass(frozen=True)
class LogOdds:
    """Cross-entropy on a scale that cannot saturate: the label's log-odds, or minus the target's.

    Cross-entropy is a monotone function of this, so both have the same gradient up to a factor
    per sample. That factor rounds to 0 for a confident model, and normalised steps ignore it.
    """

    def __call__(self, logits: Tensor, goal: Goal) -> Tensor:
        own, others = goal.split(logits)
        odds = own - others.logsumexp(1)
        return odds if goal.target is None else -odds


@dataclass(frozen=True)
class CrossEntropy:
    """Minus the label's cross-entropy, or the target's own, for steps that use its magnitude."""

    def __call__(self, logits: Tensor, goal: Goal) -> Tensor:
        odds = LogOdds()(logits, goal)
        return -functional.softplus(-odds) if goal.target is None else functional.softplus(odds)


@dataclass(frozen=True)
class DLR:
    """The margin over the top logits' spread: the DLR loss of Croce and Hein (2020).

    With too few classes for the paper's divisor, it is the margin itself.
    """

    def __call__(self, logits: Tensor, goal: Goal) -> Tensor:
        margin = Margin()(logits, goal)
        count = 3 if goal.rival is None and goal.target is None else 4
        if logits.shape[1] < count:
            return margin
        top = logits.topk(count).values
        return margin / (top[:, 0] - top[:, 2:].mean(1) + 1e-12)
