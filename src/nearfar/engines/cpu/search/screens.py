"""The screens, which list as candidates the rows that they cannot rule out."""

import itertools
import operator
from collections.abc import Callable
from functools import reduce
from typing import Protocol, TypeAlias

from nearfar.engines import bounds
from nearfar.engines.cpu import host
from nearfar.engines.cpu.flow import Variable, blocks, either, loop, set_bits, true_lanes, true_lanes_of, when
from nearfar.engines.cpu.folds import Range, State, load_all
from nearfar.engines.cpu.formulas import MERGES, Formulas, LaneOps
from nearfar.engines.cpu.matrices import Rows, one_against_many
from nearfar.engines.cpu.memory import Pointer, lanes_of, on_stack
from nearfar.engines.cpu.registers import Operand, Register, first_lanes, most, where
from nearfar.engines.cpu.search import byte_products
from nearfar.engines.cpu.search.byte_products import WORDS, add_products, no_sums, widened_sums
from nearfar.engines.cpu.search.candidates import Candidates, screening_margin
from nearfar.engines.cpu.search.quantised import (
    QUERY,
    Factors,
    Quantiser,
    estimate,
    least_score,
    score_bound,
    score_guess,
)
from nearfar.engines.cpu.search.tasks import Context, Task
from nearfar.engines.cpu.shuffles import fold_each, fold_lanes
from nearfar.engines.cpu.tiles import PANEL_VECTORS, STRIP_ROWS
from nearfar.metrics.angles import COSINE_SIMILARITY
from nearfar.metrics.definition import Fold, Product

# Corpus rows that a few queries meet in turn, while they are cached.
STREAMED_ROWS = 64
BYTE_PANEL = PANEL_VECTORS * WORDS
MOST_QUERIES = 256
CHUNK_WORDS = byte_products.CHUNK // 4
# The errors of d roundings seldom add up to more than this many times 1 / sqrt(d) of the most that they can.
_LIKELY_ERROR = 4.0

IsWary: TypeAlias = Callable[[], Register]  # whether guesses must allow for the largest error


class Screen(Protocol):
    def threshold(self, query: Register, cost: Register) -> Register: ...

    def sift(self, candidates: Candidates, rows: Range) -> None: ...


def _list_rows(candidates: Candidates, query: Register, first: Register, mask: Register, *scores: Register) -> None:
    """From the bounds and guesses of a vector of rows."""
    passing = ~(scores[0] < candidates.thresholds[query]) & mask
    with when(passing.any(), likely=False):
        bound, guess = (lanes_of(one, candidates.context.variant.working_type) for one in scores)
        for lane in true_lanes(passing):
            candidates.add(query, first + lane, bound[lane], guess[lane])


class Singly:
    """For a few queries: the formula for matched vectors, which reads the corpus at the speed of memory.

    It and the direct formula are each within the tolerance of the truth. The score is minus the cost.
    """

    def __init__(self, context: Context, task: Task, is_wary: IsWary) -> None:
        self.context, self.task = context, task

    def threshold(self, query: Register, cost: Register) -> Operand:
        return -cost

    def _scores(self, state: State, first: Register) -> tuple[Register, Register]:
        formulas, (totals, scales) = self.context.formulas, state.at(first)
        margin, least_normal = (
            3 * bounds.VALUE_TOLERANCE[formulas.working_type],
            LaneOps.constant(totals[0], 2.0**-125, 2.0**-1021),
        )
        if formulas.metric.product is Product.INNER:
            dot, norms = (
                formulas.finish(totals, scales),
                formulas.finish((LaneOps.sqrt(totals[1] * totals[2]),), scales),
            )
            return dot + norms * margin + least_normal, dot
        value = formulas.finish(totals, scales)
        score = value if formulas.metric.is_similarity else -value
        if formulas.metric.product is Product.ANGLE:
            return score + margin, score
        # What overflows in one formula may just fit in the other.
        nearer = LaneOps.maximum(score, LaneOps.constant(formulas.params.p, -3e38, -1e308)) * (
            1.0 - screening_margin(formulas)
        )
        return nearer + least_normal, score

    def sift(self, candidates: Candidates, rows: Range) -> None:
        formulas, task, count = self.context.formulas, self.task, rows[1] - rows[0]
        # A dot product's tolerance depends on the norms, which a cosine sums beside it.
        summed = COSINE_SIMILARITY if formulas.metric.product is Product.INNER else formulas.metric
        state = State(Formulas(summed, formulas.working_type, formulas.params), STREAMED_ROWS)
        for query in loop(0, task.count):
            state.fill(
                one_against_many(task.queries[query], task.corpus.starting(rows[0])), count, self.context.sizes.d
            )
            for first in loop(0, count, formulas.lanes):
                bound, score = self._scores(state, first)
                _list_rows(
                    candidates,
                    query,
                    rows[0] + first,
                    first_lanes(count - first, formulas.lanes),
                    bound,
                    score - (bound - score),
                )


def panel_steps(d: Operand) -> Operand:
    """A query's length in words: each chunk starts with the sums that undo the corpus's offset."""
    return (d + 3) // 4 + (d + byte_products.CHUNK - 1) // byte_products.CHUNK


class _Bytes:
    """What the screens on a quantised corpus share. See `quantised` for the bound."""

    def __init__(self, context: Context, task: Task, is_wary: IsWary) -> None:
        self.context, self.task, (parts,) = context, task, context.more
        length = context.sizes.d.cast("sitofp", context.formulas.zero.element)
        self._is_wary, self._likely_share = is_wary, LaneOps.minimum(_LIKELY_ERROR / LaneOps.sqrt(length), 1.0)
        buffer, first = (
            context.call.arrays[2].holding(context.variant.working_type),
            task.batch * context.sizes.m + task.first_row,
        )
        self.rows, self.row_factors = parts.byte_rows(buffer, first), parts.factor_rows(buffer, first)
        self.factors = [context.scratch("query_factors") + i * MOST_QUERIES for i in range(len(Factors._fields))]
        self._centre = parts.centre(buffer, task.batch)

    def quantise_query(self, query: Register, target: Pointer) -> None:
        quantiser = Quantiser(self.context.formulas, self.context.sizes.d, self.context.scratch("row"))
        factors = quantiser.quantise(self.task.queries[query], self._centre, QUERY, target.holding("int8"))
        for place, factor in zip(self.factors, factors, strict=True):
            place[query] = factor

    def scores(self, estimated: Register, query: Factors, row: Factors) -> tuple[Register, Register]:
        """The bound and the guess."""
        bound, share = score_bound(estimated, query, row), where(self._is_wary(), 1.0, self._likely_share)
        return bound, score_guess(self.context.formulas, (estimated, bound), query, row, share)

    def threshold(self, query: Register, cost: Register) -> Register:
        return least_score(self.context.formulas, cost, Factors(*self.factors).half_square[query])


class ByteRows(_Bytes):
    """For a few queries: the lanes run along each row. A row's last vector reads on, into the query's zeros."""

    def __init__(self, context: Context, task: Task, is_wary: IsWary) -> None:
        super().__init__(context, task, is_wary)
        self.length = (context.sizes.d + host.VECTOR_BYTES - 1) & -host.VECTOR_BYTES
        self.queries = Rows(context.scratch("query_bytes", "int32"), self.length + host.VECTOR_BYTES)
        for query in loop(0, task.count):
            target = self.queries[query]
            target.moved(self.length - host.VECTOR_BYTES).store(no_sums())
            self.quantise_query(query, target)
            target.moved(self.length).store(-self._products(target, lambda _: byte_products.offsets(), no_sums()))

    def _products(self, query: Pointer, row: Callable[[Register], Register], start: Register) -> Register:
        sums = Variable(start)
        for k in loop(0, self.length, host.VECTOR_BYTES):
            sums.value += widened_sums(add_products(no_sums(), row(k), query.moved(k).load()))
        total: Register = sums.value
        return total

    def _row_products(self, query: Pointer, row: Pointer) -> Register:
        return self._products(query, lambda k: row.holding("int32").moved(k).load(), query.moved(self.length).load())

    def sift(self, candidates: Candidates, rows: Range) -> None:
        lanes = self.context.formulas.lanes
        unfolded, products = on_stack("int32", WORDS, WORDS), on_stack("int32", WORDS)
        for query in loop(0, self.task.count):
            factors = Factors(*(place[query] for place in self.factors))
            for first, last in blocks(*rows, WORDS):
                for row in loop(first, last):
                    (unfolded + (row - first) * WORDS).store(self._row_products(self.queries[query], self.rows[row]))
                products.store(fold_each([(unfolded + i * WORDS).load() for i in range(WORDS)], operator.add))
                for row in loop(first, last, lanes):
                    of_rows = Factors(*load_all(self.row_factors, row))
                    estimated = estimate((products + (row - first)).load(lanes=lanes), factors, of_rows)
                    scores = self.scores(estimated, factors, of_rows)
                    _list_rows(candidates, query, row, first_lanes(last - row, lanes), *scores)


class ByteTiles(_Bytes):
    """For many queries: they lie in panels, and each word of a strip of corpus rows is spread over the lanes."""

    def __init__(self, context: Context, task: Task, is_wary: IsWary) -> None:
        super().__init__(context, task, is_wary)
        self.words, self.steps = (context.sizes.d + 3) // 4, panel_steps(context.sizes.d)
        self.panels = context.scratch("query_bytes", "int32")
        row = on_stack("int32", byte_products.LONGEST_ROW // 4 + WORDS)
        for place in self.factors:  # stale bits in the spare lanes could be subnormal, and slow
            (place + (most(task.count - 1, 0) & -context.formulas.lanes)).store(context.formulas.zero)
        for query in loop(0, task.count):
            self.quantise_query(query, row)
            column = self._panel(query) + query % BYTE_PANEL
            for word in loop(0, self.words):
                column[self._step(word) * BYTE_PANEL] = row[word]
        for query in loop(0, task.count, WORDS):
            column = self._panel(query) + query % BYTE_PANEL
            for first, last in blocks(0, self.words, CHUNK_WORDS):
                sums = Variable(no_sums())
                for step in loop(self._step(first), self._step(first) + last - first):
                    sums.value = add_products(sums.value, byte_products.offsets(), (column + step * BYTE_PANEL).load())
                (column + (self._step(first) - 1) * BYTE_PANEL).store(byte_products.negated(sums.value))

    def _panel(self, query: Register) -> Pointer:
        return self.panels.moved(query // BYTE_PANEL * self.steps * (4 * BYTE_PANEL))

    def _step(self, word: Operand) -> Operand:
        return word + word // CHUNK_WORDS + 1

    def _strip_factors(self, top: Register) -> list[Factors]:
        return [Factors(*(place[top + row] for place in self.row_factors)) for row in range(STRIP_ROWS)]

    def _multiply(self, top: Register, query: Register, products: Pointer) -> None:
        """The strip may run past the last row, for which the buffer has room."""
        strip = [self.rows[top + row].holding("int32") for row in range(STRIP_ROWS)]
        parts = range(0, BYTE_PANEL, WORDS)
        places = [products + (row * MOST_QUERIES + query + part) for row in range(STRIP_ROWS) for part in parts]
        for first, last in blocks(0, self.words, CHUNK_WORDS):
            chunk = self._panel(query) + (self._step(first) - first) * BYTE_PANEL
            sums = [[Variable((chunk + ((first - 1) * BYTE_PANEL + part)).load()) for part in parts] for _ in strip]
            for word in loop(first, last):
                signed = [(chunk + (word * BYTE_PANEL + part)).load() for part in parts]
                for row, totals in zip(strip, sums, strict=True):
                    unsigned = row[word].spread(WORDS)
                    for total, vector in zip(totals, signed, strict=True):
                        total.value = add_products(total.value, unsigned, vector)
            with either(first == 0) as branches:
                for branch, is_first in zip(branches, (True, False), strict=True):
                    with branch:
                        for place, total in zip(places, itertools.chain(*sums), strict=True):
                            place.store(
                                widened_sums(total.value) if is_first else widened_sums(total.value) + place.load()
                            )

    def _estimates(self, products: Pointer, query: Register, rows: list[Factors]) -> tuple[Factors, list[Register]]:
        """A vector of queries' factors, and their estimates for each row of the strip."""
        factors, lanes = Factors(*load_all(self.factors, query)), self.context.formulas.lanes
        found = [(products + (row * MOST_QUERIES + query)).load(lanes=lanes) for row in range(STRIP_ROWS)]
        return factors, [estimate(each, factors, row) for each, row in zip(found, rows, strict=True)]

    def _hopeful(self, candidates: Candidates, products: Pointer, top: Register) -> Register:
        """A bit for each vector of queries, by a test that gives every row the largest errors in the strip.

        Past the last row or query the factors hold anything, which can only make it pass more.
        """
        lanes, rows, bits = self.context.formulas.lanes, self._strip_factors(top), Variable(0)
        strip = ((place + top).load(lanes=1 << (STRIP_ROWS - 1).bit_length()) for place in self.row_factors)
        worst = Factors(*(fold_lanes(LaneOps.abs(part), MERGES[Fold.LARGEST]).first() for part in strip))
        for query in loop(0, self.task.count, lanes):
            factors, estimates = self._estimates(products, query, rows)
            best = reduce(lambda first, second: where(first > second, first, second), reversed(estimates))
            passes = ~(score_bound(best, factors, worst) < (candidates.thresholds + query).load())
            bits.value |= where(passes.any(), 1, 0) << query // lanes
        hopeful: Register = bits.value
        return hopeful

    def sift(self, candidates: Candidates, rows: Range) -> None:
        formulas, count, (top, bottom) = self.context.formulas, self.task.count, rows
        lanes, products = formulas.lanes, on_stack("int32", STRIP_ROWS, MOST_QUERIES)
        for query in loop(0, count, BYTE_PANEL):
            self._multiply(top, query, products)
        estimated = on_stack(formulas.working_type, STRIP_ROWS, lanes)
        for vector in set_bits(self._hopeful(candidates, products, top)):
            query, of_rows = vector * lanes, self._strip_factors(top)
            factors, estimates = self._estimates(products, query, of_rows)
            threshold, is_real = (candidates.thresholds + query).load(), first_lanes(count - query, lanes)
            passing = [
                ~(score_bound(each, factors, row) < threshold) & is_real
                for each, row in zip(estimates, of_rows, strict=True)
            ]
            for place, each in enumerate(estimates):
                (estimated + place * lanes).store(each)
            for row, lane in true_lanes_of(passing):
                with when(top + row < bottom):
                    scores = self.scores(
                        estimated[row * lanes + lane],
                        Factors(*(part[query + lane] for part in self.factors)),
                        Factors(*(part[top + row] for part in self.row_factors)),
                    )
                    candidates.add(query + lane, top + row, *scores)
