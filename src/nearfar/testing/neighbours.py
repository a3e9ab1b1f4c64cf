"""What the contract says of a search's results, on any data.

Rows whose values agree within the contract's accuracy may come in either order, so a result is not
compared with one right answer. Each value must be right for its index, the values must be in
order, and no row that was left out may be nearer by more than that accuracy.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from nearfar.testing.contract import VALUE_TOLERANCE, Expected, ExpectedValues
from nearfar.testing.dtypes import LIMITS, Floats
from nearfar.testing.formulas import Formula
from nearfar.testing.metrics import METRICS, formula_for
from nearfar.testing.reference import Pairing, evaluate

# Coordinates of all the pairs that the reference holds at once.
_CHUNK_SIZE = 2**19


def listed(rows: Floats, columns: Floats) -> Pairing:
    """Pairs of rows, counted through the batch of the arrays' broadcast."""

    def pairing(x: Floats, y: Floats | None = None) -> tuple[Floats, Floats]:
        y = x if y is None else y
        batch = np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
        x, y = (_flat(one, batch) for one in (x, y))
        items, own = np.divmod(rows, max(x.shape[1], 1))
        return x[items, own], y[items, columns]

    return pairing


def _flat(rows: Floats, batch: tuple[int, ...]) -> Floats:
    return np.broadcast_to(rows, (*batch, *rows.shape[-2:])).reshape(int(np.prod(batch)), *rows.shape[-2:])


@dataclass(frozen=True)
class Truth:
    """Every pair of one search in float64, as one row for each query with batch axes flattened."""

    queries: Floats
    corpus: Floats | None = None
    metric: str | None = None
    p: float | None = None
    query_lengths: Any = None
    corpus_lengths: Any = None
    w: Any = None
    V: Any = None
    VI: Any = None

    @property
    def formula(self) -> Formula:
        return formula_for(self.metric, self.p, w=self.w, V=self.V, VI=self.VI)

    @property
    def arrays(self) -> list[Floats]:
        return [self.queries] if self.corpus is None else [self.queries, self.corpus]

    @property
    def shape(self) -> tuple[int, ...]:
        """The batch axes and the queries'."""
        return (*np.broadcast_shapes(*(one.shape[:-2] for one in self.arrays)), self.queries.shape[-2])

    @property
    def sign(self) -> float:
        """What turns values into keys, of which the least is nearest."""
        return -1.0 if self.metric in METRICS and not METRICS[self.metric].is_distance else 1.0

    @cached_property
    @np.errstate(all="ignore")
    def pairs(self) -> ExpectedValues:
        x, y = (_flat(one, self.shape[:-1]) for one in (self.queries, self.arrays[-1]))
        (batch, n, d), m = x.shape, y.shape[1]
        exact, scale = np.zeros((2, batch, n, m), np.result_type(x, np.float64))
        step = _CHUNK_SIZE // (batch * m * d + 1) + 1
        for start in range(0, n, step):
            part = np.s_[:, start : start + step]
            exact[part], scale[part] = self.formula(x[part][:, :, None], y[:, None])[:2]
        return ExpectedValues(exact.reshape(batch * n, m), scale.reshape(batch * n, m))

    @cached_property
    def counts(self) -> Floats:
        """Which pairs may be neighbours."""
        n, m = self.shape[-1], self.arrays[-1].shape[-2]
        rows, columns = np.arange(n)[:, None], np.arange(m)
        lengths = self.query_lengths, self.query_lengths if self.corpus is None else self.corpus_lengths
        ends = [np.asarray(np.inf if one is None else one)[..., None, None] for one in lengths]
        counts = (rows < ends[0]) & (columns < ends[1]) & ((rows != columns) | (self.corpus is not None))
        return np.broadcast_to(counts, (*self.shape, m)).reshape(self.pairs.exact.shape)

    def ranking(self) -> Floats:
        """Each query's rows in the order of their float64 values."""
        return np.lexsort((self.sign * self.pairs.exact, ~self.counts))

    def expected(self, rows: Floats, columns: Floats, upstream: Floats | None = None) -> Expected:
        """Of the listed pairs."""
        return evaluate(self.formula, listed(rows, columns), self.arrays, upstream)

    @np.errstate(all="ignore")
    def _bounds(self, working: str) -> tuple[Floats, Floats]:
        """The least and the greatest key that an engine may give each pair."""
        keys, limits = self.sign * self.pairs.exact, LIMITS[working]
        slack = np.where(np.isfinite(keys), VALUE_TOLERANCE[working] * self.pairs.error_scale, 0.0)
        slack = slack + np.where((keys != 0) & (np.abs(keys) < limits.least), limits.least, 0.0)
        least, most = (np.asarray(one.astype(working), np.float64) for one in (keys - slack, keys + slack))
        return least, most

    def _check_listed(self, rows: Floats, columns: Floats, values: Floats, working: str) -> Floats:
        """The checks that hold for any list of pairs by query. Returns which pairs were left out."""
        assert ((columns >= 0) & (columns < self.counts.shape[1])).all(), "an index is out of range"
        assert self.counts[rows, columns].all(), "padding, or the query itself, was returned"
        left_out = self.counts.copy()
        left_out[rows, columns] = False
        assert left_out.sum() + len(rows) == self.counts.sum(), "a row was returned twice"
        ExpectedValues(self.pairs.exact[rows, columns], self.pairs.error_scale[rows, columns]).check(values, working)
        order = np.lexsort((columns, self.sign * values, rows))
        assert (order == np.arange(len(order))).all(), "neighbours are not in order of value and then index"
        return left_out

    def check_knn(self, values: Floats, indices: Floats, k: int, working: str) -> None:
        assert values.shape == indices.shape == (*self.shape, k), f"results have shape {values.shape}"
        values, indices = values.reshape(-1, k), indices.reshape(-1, k)
        is_found = np.arange(k) < self.counts.sum(-1, keepdims=True)
        assert (indices[~is_found] == -1).all(), "a missing neighbour has an index"
        assert (values[~is_found] == self.sign * np.inf).all(), "a missing neighbour has a value"
        left_out = self._check_listed(np.nonzero(is_found)[0], indices[is_found], values[is_found], working)
        last, most = self.sign * values[:, -1:], self._bounds(working)[1]
        is_earlier = np.arange(left_out.shape[1]) < indices[:, -1:]
        beats = np.where(np.isnan(last), ~np.isnan(most) | is_earlier, (most < last) | ((most == last) & is_earlier))
        assert not (left_out & beats).any(), f"nearer rows were left out: {np.argwhere(left_out & beats)[:5].tolist()}"

    @np.errstate(over="ignore")
    def check_radius(self, values: Floats, indices: Floats, offsets: Floats, r: float, working: str) -> None:
        assert offsets.shape == (len(self.counts) + 1,), f"offsets have shape {offsets.shape}"
        assert (offsets[0], offsets[-1], values.shape) == (0, len(indices), indices.shape), "offsets do not fit"
        limit = self.sign * float(np.dtype(working).type(r))
        left_out = self._check_listed(rows_of(offsets), indices, values, working)
        assert (self.sign * values <= limit).all(), "a row beyond r was returned"
        missed = left_out & (self._bounds(working)[1] <= limit)
        assert not missed.any(), f"rows within r were left out: {np.argwhere(missed)[:5].tolist()}"


def rows_of(offsets: Floats) -> Floats:
    """The query of each match."""
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
