"""Finds the columns that a table's examples lean on."""

import numpy as np
import torch

from feint.search.search import Search
from feint.threats.tabular.block import TableBlock

_MOST_QUERIES = 10_000


def weigh_columns(search: Search) -> None:
    """Adds to the details which columns each example `changed`, and its `reliance` on each.

    Reliance is a column's share of the margin that comes back when each change is undone alone.
    It is measured on a block's first examples. Where that shows nothing, or queries are
    limited, each change counts the same.
    """
    judge, block = search.judge, search.judge.block
    assert isinstance(block, TableBlock)
    changed = (judge.examples != block.inputs) & ~block.inputs.isnan() & judge.found.cpu()[:, None]
    weights = changed.double()
    if changed.any() and not search.budget.limited and not judge.is_random:
        measured = changed.sum(1).cumsum(0) <= max(_MOST_QUERIES, changed.shape[1])
        rows, columns = (changed & measured[:, None]).nonzero().T
        together = torch.eye(changed.shape[1], dtype=torch.bool)
        for choice in block.choices:
            together[np.ix_(choice.columns, choice.columns)] = True
        undone = block.inputs[rows].where(together[columns], judge.examples[rows])
        whole = rows.unique()
        every = torch.cat([rows, whole]).to(search.model.device)
        search.budget.charge(every)
        logits = search.model.logits(torch.cat([undone, judge.examples[whole]]))
        margins = search.goal[every].margin(logits).cpu()
        effect = torch.zeros_like(weights)
        regained = margins[: len(rows)] - margins[len(rows) :][torch.searchsorted(whole, rows)]
        effect[rows, columns] = regained.nan_to_num(0).clamp(min=0).double()
        weights = effect.where(effect.any(1, keepdim=True), weights) * measured[:, None]
    shares = weights / weights.sum(1, keepdim=True)
    search.details |= {"changed": changed.numpy(), "reliance": shares.float().numpy()}
