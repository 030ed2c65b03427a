"""Decides 1,000 Spambase rows against 100 boosted trees of depth 6, beside Veritas."""

import numpy as np
import veritas
from cases import machine, parser, timed
from tables import FAMILIES, fitted, load_table

import feint

SECONDS_PER_ROW = 0.1


def by_veritas(model, x, y, eps):
    """Per row: 1 if there is an example, 0 if there is none, and NaN if time ran out."""
    trees = veritas.get_addtree(model, silent=True)
    towards = {0: trees, 1: trees.negate_leaf_values()}
    answers = []
    for row, label in zip(x, y, strict=True):
        config = veritas.Config(veritas.HeuristicType.MAX_OUTPUT)
        config.ignore_state_when_worse_than, config.stop_when_atleast_bound_better_than = 0.0, 0.0
        config.stop_when_optimal, config.stop_when_num_solutions_exceeds = True, 1
        box = [
            veritas.Interval(max(value - eps, 0) - 1e-9, min(value + eps, 1) + 1e-9)
            for value in row
        ]
        search = config.get_search(towards[label], box)
        reason = search.step_for(SECONDS_PER_ROW, 100)
        found = search.num_solutions() > 0
        answers.append(found if found or reason != veritas.StopReason.OUT_OF_TIME else np.nan)
    return np.array(answers, float)


if __name__ == "__main__":
    train, x, y_train, y = load_table(parser(__doc__).parse_args().folder, "spambase")
    model = fitted(FAMILIES["boosting"](), train, y_train)
    report, seconds = timed(feint.evaluate, model, x, y, feint.Linf())
    print(machine("cpu"))
    print(
        f"Without eps: {report.result.optimal.sum()} of {len(x)} distances proven least in {seconds:.1f} s"
    )
    for factor in (0.5, 1, 2, 5):
        eps = factor * report.median_distance * 1.001
        result, own = timed(feint.attack, model, x, y, feint.Linf(eps))
        answers, theirs = timed(by_veritas, model, x, y, eps)
        decided, both = (
            np.isin(result.status, ("misclassified", "broken", "certified")),
            ~np.isnan(answers),
        )
        differ = (result.success != answers)[both & decided].sum()
        print(
            f"| {factor} | {eps:.5f} | {1 - result.success_rate:.1%} | {decided.sum()} | {own:.2f} | {both.sum()} | {theirs:.2f} | {theirs / own:.1f} | {differ} differ |",
            flush=True,
        )
