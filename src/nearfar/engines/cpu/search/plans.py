"""Chooses how to search, from a model of what each way costs, and cuts the work into tasks."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from nearfar.engines.cpu import host
from nearfar.engines.cpu.costs import cycles_per_vector
from nearfar.engines.cpu.matrices import Sizes
from nearfar.engines.cpu.search import byte_products, corpora, scan, tree
from nearfar.engines.cpu.search.candidates import LISTING_CYCLES, PAIR_CYCLES, VECTOR_CYCLES, WAITING_ITEMS
from nearfar.engines.cpu.search.quantised import Factors
from nearfar.engines.cpu.search.screens import BYTE_PANEL, MOST_QUERIES, STREAMED_ROWS, panel_steps
from nearfar.engines.cpu.search.selection import MOST_SORTED
from nearfar.engines.cpu.search.tasks import Scratch, Work
from nearfar.engines.cpu.shares import ceiling, even_share, rounded, scratch_offsets
from nearfar.engines.cpu.tiles import STRIP_ROWS, panel_rows, strip_slots
from nearfar.engines.search import Search

# Up to this many queries are streamed, since they would leave most of a panel empty.
_FEW_QUERIES = 5
# In a task that works out every pair of many queries and a few rows.
_STREAMED_QUERIES = 64
# For each vector of a row.
_PACKING_CYCLES = 4
# Below these a tree, or bytes, cannot repay making them.
_LEAST_TREE_ROWS, _LEAST_BYTE_LENGTH = 256, 16
# For a task's queries, which should stay in the L2 cache; for their neighbours; and for all threads' scratch.
_QUERY_BYTES, _KEPT_BYTES, _SCRATCH_BYTES = 256 << 10, 2 << 20, 96 << 20
# So that threads finish together, while there are enough queries in a task to hide reading the corpus.
_TASKS_PER_THREAD, _AMPLE_QUERIES = 4, 128
# Rows are numbered within a slice in 31 bits.
_LONGEST_SLICE = 1 << 30
# What a screen that fails at once may add to the cost of searching without it.
_WASTED_SHARE = 0.15
# What rounding two rows to bytes adds to the bound on their product, as a share of their norms' product.
_BYTE_ERROR = 0.026
# Candidates that one query may keep waiting.
_MOST_WAITING = 1 << 14


class Method(NamedTuple):
    kernel: Callable[..., None]
    prepare: Callable[..., corpora.Prepared] | None
    cycles: float  # for one query
    saving: float = 0  # for one pair, while its screen works
    screens: bool = True


def preparation(search: Search, m: int, d: int) -> Callable[..., corpora.Prepared] | None:
    if not search.screens or d == 0:
        return None
    if search.metric.has_box_bound and d <= tree.LONGEST_ROW and _LEAST_TREE_ROWS <= m <= _LONGEST_SLICE:
        return corpora.boxed
    if search.metric.product and host.MULTIPLIES_BYTES and _LEAST_BYTE_LENGTH <= d <= byte_products.LONGEST_ROW and m:
        return corpora.quantised
    return None


def _records(m: int, k: int) -> float:
    """How many of m rows in random order are, when they come, before the bar, which for a pile lags behind."""
    return min(k * (1 + math.log(max(m / k, 1))) * (1 if k <= MOST_SORTED else 1.5), max(m, k))


def _keeping_cycles(m: int, k: int) -> float:
    return _records(m, k) * min(30 + k, 100) * (k > 1)


def _candidate_cycles(search: Search, m: int, d: int, k: int) -> float:
    """For one query on normal data, where the rows in doubt are a longer tail of the same bell curve."""
    pair = PAIR_CYCLES + d / host.lane_count(search.working_type) * VECTOR_CYCLES
    # In standard deviations of the scores: roughly the k-th best, and the least that its bound lets through.
    kept = max(math.sqrt(2 * math.log(max(m / k, 1))) - 0.7, 0)
    passing = max(kept - _BYTE_ERROR * math.sqrt(d), 0)
    doubtful = math.exp((kept**2 - passing**2) / 2)
    return doubtful * (k * pair + (_records(m, k) + STRIP_ROWS) * LISTING_CYCLES)


@lru_cache(maxsize=1024)
def choose(search: Search, n: int, m: int, d: int, k: int, is_prepared: bool) -> Method:
    lanes, prepare = host.lane_count(search.working_type), preparation(search, m, d)
    vectors, term = d / lanes, 0.7 if search.metric.product else cycles_per_vector(search.metric)
    worked_out = PAIR_CYCLES + vectors * VECTOR_CYCLES
    if n <= _FEW_QUERIES:
        each = vectors * max(term, 4) + 4
        plain = Method(scan.scan_few, None, m * each + k * worked_out + _keeping_cycles(m, k), worked_out - each)
    else:
        # A tile computes whole panels and strips, and both sides are packed for it.
        each = (vectors * term + 1) * rounded(n, panel_rows(search.working_type)) / n
        each += _PACKING_CYCLES * vectors / min(n, MOST_QUERIES)
        cycles = rounded(m, STRIP_ROWS) * each + 2 * _PACKING_CYCLES * vectors + _keeping_cycles(m, k)
        plain = Method(scan.scan_many, None, cycles)
    unscreened = m * (2 * PAIR_CYCLES + vectors * (term + _PACKING_CYCLES)) + _keeping_cycles(m, k)
    if k >= m / 2 and unscreened < plain.cycles:
        return Method(scan.scan_few, None, unscreened, screens=False)
    if prepare is corpora.boxed:
        visited = min(m, (k + 8) * 2 ** (d * 0.8))
        screened = Method(tree.walk_tree, prepare, 400 + visited * (d * term + 30) / lanes + _keeping_cycles(4 * k, k))
        making = m * corpora.building_cycles(m)
    elif prepare is corpora.quantised:
        is_few = n <= _FEW_QUERIES
        screen = d / host.VECTOR_BYTES * (4 if is_few else 0.6 * rounded(n, BYTE_PANEL) / n) + (6 if is_few else 0.4)
        cycles = (
            m * screen
            + _keeping_cycles(m, k)
            + _candidate_cycles(search, m, d, k)
            + corpora.quantising_cycles(search, d)
        )
        screened = Method(
            scan.scan_few_bytes if is_few else scan.scan_many_bytes, prepare, cycles, each + plain.saving - screen
        )
        making = m * corpora.quantising_cycles(search, d)
    else:
        return plain
    return screened if screened.cycles + (0 if is_prepared else making / n) < plain.cycles else plain


class Plan(NamedTuple):
    tasks: int
    team_size: int
    work: Work
    scratch: Scratch


def _task_queries(search: Search, method: Method, sizes: Sizes, k: int, team_size: int) -> int:
    item = host.ITEM_BYTES[search.working_type]
    if method.kernel in (scan.scan_few, scan.scan_few_bytes):
        return min(int(sizes.n), _STREAMED_QUERIES)
    unit = BYTE_PANEL if method.prepare else panel_rows(search.working_type)
    most = min(
        MOST_QUERIES, _QUERY_BYTES // max(sizes.d * (1 if method.prepare else item), 1), _KEPT_BYTES // (4 * k * item)
    )
    # As many blocks as suit the team, unless that leaves them so thin that the corpus is better sliced.
    wanted = max(
        ceiling(sizes.n, max(most // unit, 2) * unit),
        min(_TASKS_PER_THREAD * team_size // sizes.batches, sizes.n // _AMPLE_QUERIES),
    )
    blocks = rounded(sizes.batches * wanted, team_size) // sizes.batches
    return min(max(even_share(sizes.n, ceiling(sizes.n, blocks) + unit - 1, unit), 2 * unit), int(sizes.n))


@lru_cache(maxsize=1024)
def plan(search: Search, method: Method, sizes: Sizes, result_k: int, team_size: int) -> Plan:
    item, lanes = host.ITEM_BYTES[search.working_type], host.lane_count(search.working_type)
    n, m, d, k = sizes.n, sizes.m, sizes.d, max(min(result_k, sizes.m), 1)
    is_tree, is_few = method.kernel is tree.walk_tree, method.kernel in (scan.scan_few, scan.scan_few_bytes)
    task_queries = _task_queries(search, method, sizes, k, team_size)
    blocks = ceiling(n, task_queries)
    # Each slice finds k neighbours of its own, so it should hold many more rows than that.
    slices = (
        1 if is_tree else max(min(team_size // (sizes.batches * blocks), m // (64 * k)), ceiling(m, _LONGEST_SLICE), 1)
    )
    slice_rows = max(ceiling(m, slices), 1)
    slices = max(ceiling(m, slice_rows), 1)

    has_screen = search.screens and method.screens and not is_tree and method.kernel is not scan.scan_many
    waiting = min(slice_rows + 1, 128 + 6 * k + 32 * min(k, 16), _MOST_WAITING) if has_screen else 0
    kept_pitch = 0 if k == 1 else rounded(k if k <= MOST_SORTED else min(2 * k, m), lanes)
    credit = _candidate_cycles(search, slice_rows, d, k) + _WASTED_SHARE * slice_rows * method.saving
    work = Work(
        k,
        result_k,
        search.excludes_self,
        has_screen,
        task_queries,
        blocks,
        slice_rows,
        slices,
        kept_pitch,
        waiting,
        0,
        0,
        max(int(16 * method.saving), 0),
        int(credit),
    )
    padded, packs = rounded(task_queries, BYTE_PANEL), not (is_few or is_tree)
    overrun, in_bytes = lanes * panel_rows(search.working_type) * item, method.prepare is corpora.quantised
    best = *[(padded + lanes) * item] * 2, *[(kept_pitch * task_queries + 1) * item] * 2, task_queries * 8
    scratch = Scratch(
        *scratch_offsets(
            *best,
            scratch_offsets(*best)[-1] if method.kernel is not scan.scan_many and not is_tree else 0,
            8 * (task_queries * (waiting + (STREAMED_ROWS if is_few else STRIP_ROWS)) + 4 * lanes),
            (padded + lanes) * item,
            task_queries * 8,
            task_queries * waiting * WAITING_ITEMS * item,
            packs * strip_slots(search.working_type) * d * item + overrun,
            packs * rounded(task_queries, panel_rows(search.working_type)) * d * item + overrun,
            (strip_slots(search.working_type) + padded) * item,
            in_bytes * (d + lanes) * item,
            in_bytes * padded * (4 * panel_steps(d) + 2 * host.VECTOR_BYTES),
            in_bytes * len(Factors._fields) * MOST_QUERIES * item,
        )
    )
    tasks = sizes.batches * slices * blocks
    return Plan(tasks, max(min(team_size, tasks, _SCRATCH_BYTES // scratch.size), 1), work, scratch)
