"""How much work each `effort` buys. Work is counted in passes, never timed, so results repeat."""

import math
from dataclasses import dataclass, replace

# A sample is a survivor of a search without gradients only after this many queries.
MINIMUM_QUERIES = 100


@dataclass(frozen=True)
class Rung:
    """One level of successive halving: runs of `steps` steps on the most promising pairs.

    Attributes:
        pairs: How many (sample, rival class) pairs run, per open sample.
        least: How many do in any case.
        reach: Pairs with more than this share of their lead left sit out, unless the last runs
            gained as much. It narrows with each round that breaks nothing. Only Linf has one.
        rounds, patience: The rung is repeated from new starts, `rounds` times or until `patience`
            rounds in a row break nothing.
        places: The recipes that take turns, by their place in the race.
        refined: The share of the survivors that then go on from their best points.
        refinements: How often they do, in ever smaller steps and within ever less of the reach.
    """

    steps: int
    pairs: float
    least: int = 0
    reach: float = math.inf
    rounds: int = 1
    patience: int = 1
    places: tuple[int, ...] = (0, 1)
    refined: float = 0.0
    refinements: int = 1


@dataclass(frozen=True)
class Effort:
    """
    Attributes:
        exact_work: The factor on the exact search's limit of work.
        score_queries, label_queries: Per sample, for each search that has no gradient.
        rungs, sparse_rungs: For a given eps: under Linf and L2, and under L1 and L0, where a
            short run says less about where a long one would end.
        minimal_rungs: For the smallest perturbation.
        countdowns: Under L0, the rounds that look for an example with one feature less.
        further_rungs, further_minimal_rungs: What follows the whole of the rest. So more effort
            never leaves more survivors.
    """

    exact_work: float
    score_queries: int
    label_queries: int
    rungs: tuple[Rung, ...]
    sparse_rungs: tuple[Rung, ...]
    minimal_rungs: tuple[Rung, ...]
    countdowns: int
    further_rungs: tuple[Rung, ...] = ()
    further_minimal_rungs: tuple[Rung, ...] = ()


_QUICK = Effort(
    exact_work=0.1,
    score_queries=1000,
    label_queries=1000,
    rungs=(Rung(12, 0.15, 8),),
    sparse_rungs=(Rung(12, 0.15, 8),),
    minimal_rungs=(Rung(30, 1),),
    countdowns=0,
)
_STANDARD = Effort(
    exact_work=1,
    score_queries=5000,
    label_queries=5000,
    rungs=(
        Rung(10, 0.5, 12),
        Rung(30, 0.2, 10, reach=0.1, rounds=4),
        Rung(60, 0.05, 4, reach=0.05, rounds=8, patience=2, refined=0.04, refinements=3),
    ),
    sparse_rungs=(
        Rung(20, 2, 32, refined=0.5),
        Rung(30, 0.8, 16, rounds=8, patience=3, places=(0, 1, 2, 3, 4), refined=0.3),
        Rung(80, 0.15, 6, rounds=6, patience=2, places=(0, 1, 2), refined=0.2),
    ),
    minimal_rungs=(Rung(25, 4), Rung(35, 2, places=(1,)), Rung(70, 1)),
    countdowns=7,
)
_THOROUGH = replace(
    _STANDARD,
    exact_work=20,
    label_queries=20_000,
    further_rungs=(
        Rung(30, 3, 64, rounds=2, patience=2),
        Rung(100, 0.4, 32, rounds=6, patience=2),
        Rung(300, 0.04, 12, rounds=10, patience=4, refined=0.5, refinements=3),
    ),
    further_minimal_rungs=(Rung(50, 9), Rung(100, 3, rounds=3, places=(1, 2, 3)), Rung(400, 1)),
)
EFFORTS = {"quick": _QUICK, "standard": _STANDARD, "thorough": _THOROUGH}


def fitted(queries: int, features: int) -> int:
    """Fewer queries for samples with few features, which are soon exhausted."""
    return min(queries, queries * features // 200 + max(200, queries // 10))
