"""Challenges proofs through the user's own model, with code that shares nothing with the solvers.

Two things are checked at each input: that it is no example within a proven bound, and that the
copy which the solvers read answers as the model does. No limit on queries or time applies.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from feint.certify.challenges import Challenges
from feint.errors import InputError
from feint.models.estimators import Estimator
from feint.search.judge import Disagreement
from feint.search.search import Search

METHOD = "Audit"
_MOST_REFUSED = 1000


def audit(
    search: Search,
    model: Estimator,
    rows: Tensor,
    worst: Tensor,
    refused: Sequence[tuple[Tensor, Tensor]],
) -> None:
    """Raises `Disagreement`. If the model gets no proofs anyway, it submits what it finds.

    Args:
        rows: The samples that the solver worked on.
        worst, refused: As in `Solved`.
    """
    judge, block = search.judge, search.judge.block
    seed = torch.randint(2**62, (), generator=search.generator)
    challenges = Challenges(block, model, np.random.default_rng(int(seed)))
    radius = (judge.lower_bound * (1 - 1e-8)).where(~judge.certified, block.radius)
    proven = rows[judge.certified[rows] | ((radius[rows] > 0) & (block.eps is None))]
    # Without a certificate, the worst point within a bound lies on the way to the example.
    worst = worst.where(judge.certified[:, None], judge.examples)[proven]
    batches = [
        (proven, challenges.within(proven, worst, radius[proven])),
        challenges.corners(proven, radius[proven]),
        challenges.single_changes(rows),
        challenges.mixtures(rows),
    ]
    if refused:
        owners, inputs = (torch.cat(part)[:_MOST_REFUSED] for part in zip(*refused, strict=True))
        batches.append((owners, inputs))
    owners, inputs = map(torch.cat, zip(*batches, strict=True))
    possible = replace(block, eps=None).admits(owners, inputs)
    owners, inputs = owners[possible], inputs[possible]

    try:
        prediction, differs = model.compare(block.for_model(inputs))
    except InputError as error:
        if model.proves:
            raise Disagreement("The model refuses an input that its copy answers.") from error
        return
    size = block.distance(owners, inputs)
    succeeds = judge.goal[owners].met_by(prediction) & (size > 0)
    if not model.proves:
        succeeds &= size <= block.radius
        if succeeds.any():
            judge.submit_examples(owners[succeeds], inputs[succeeds], METHOD)
    elif differs.any():
        raise Disagreement("The model and its copy give different answers.")
    else:
        beats_bound = size < judge.lower_bound[owners] * (1 - 1e-9)
        beats_certificate = judge.certified[owners] & (size <= block.radius)
        if (succeeds & (beats_bound | beats_certificate)).any():
            raise Disagreement("An example lies within a proven bound.")
