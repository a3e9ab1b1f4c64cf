"""Adds terms to the rows that they belong to, accurately and with the same bits every time.

Terms are sorted by row, and `embedding_bag` adds up each row's in order. It needs no atomics, no
float64 and no reading back to the host. No sum has more than 512 terms, so even a row that
billions of pairs share passes through few enough roundings for the contract.
"""

import torch
from torch.nn.functional import embedding_bag

from nearfar.engines.job import Array

_BLOCK = 256


def _run_sums(terms: Array, order: Array, starts: Array, longest: int) -> Array:
    """The sum of `terms[order]` from each start to the next, where no run is longer than `longest`."""
    while longest > 2 * _BLOCK:
        blocks = torch.arange(0, len(order), _BLOCK, device=order.device)
        terms = embedding_bag(order, terms, torch.cat([starts, blocks]).sort().values, mode="sum")
        order = torch.arange(len(terms), device=order.device)
        starts = order[: len(starts)] + (starts + (_BLOCK - 1)) // _BLOCK
        longest = longest // _BLOCK + 2
    return embedding_bag(order, terms, starts, mode="sum")


class RowSums:
    """An array of `count` rows that starts at zero."""

    def __init__(self, count: int) -> None:
        self.count, self.additions = count, 0
        self.recent: Array = None
        self.earlier: Array = None

    def add(self, rows: Array, terms: Array, longest: int) -> None:
        """Adds `terms[i]` to row `rows[i]`. No row comes more than `longest` times, and there is a term."""
        rows, order = rows.sort(stable=True)
        if self.count <= len(rows):
            starts = torch.searchsorted(rows, torch.arange(self.count, device=rows.device))
            sums = _run_sums(terms, order, starts, longest)
            self.recent = sums if self.recent is None else self.recent.add_(sums)
        else:
            # Each row's sum comes at its last term. Its other terms write the same value again.
            sums = _run_sums(terms, order, torch.searchsorted(rows, rows), longest)
            sums = sums.index_select(0, torch.searchsorted(rows, rows, right=True) - 1)
            if self.recent is None:
                self.recent = terms.new_zeros((self.count, terms.shape[1]))
            self.recent.index_copy_(0, rows, sums.add_(self.recent.index_select(0, rows)))
        self.additions += 1
        if self.additions % _BLOCK == 0:
            self.earlier, self.recent = self.total(), None

    def total(self) -> Array:
        """It may be asked for once, after at least one addition."""
        if self.earlier is None or self.recent is None:
            return self.recent if self.earlier is None else self.earlier
        return self.earlier.add_(self.recent)
