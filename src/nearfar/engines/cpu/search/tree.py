"""For small d: a tree of boxes, and the search that skips every box too far away to matter.

Rows are ordered by splitting them again and again at a median of their widest coordinate, which,
unlike a curve through a fixed grid, no outlier or cluster can defeat. Splits fall on powers of two,
so the tree needs no links. A *leaf* is a panel of rows. A *node* holds one box in each lane, over
consecutive leaves or nodes, so one pass over the coordinates bounds all of its children.
"""

import math
from typing import Any, NamedTuple

from nearfar.engines.cpu.direct import Direct
from nearfar.engines.cpu.flow import Variable, blocks, either, loop, repeat_while, set_bits, true_lanes, when
from nearfar.engines.cpu.folds import store_all, values
from nearfar.engines.cpu.formulas import LaneOps
from nearfar.engines.cpu.kernel import Call, wait_for
from nearfar.engines.cpu.matrices import Rows, Sizes
from nearfar.engines.cpu.memory import Pointer, lanes_of, on_stack
from nearfar.engines.cpu.registers import FLOATS, Operand, Register, constant, least, most, where, word
from nearfar.engines.cpu.search.candidates import Candidates, screening_margin
from nearfar.engines.cpu.search.order import Entry, Keys, Slots, widened
from nearfar.engines.cpu.search.selection import selection_for
from nearfar.engines.cpu.search.tasks import Context
from nearfar.engines.cpu.shuffles import fold_lanes
from nearfar.engines.cpu.team import checkpoint
from nearfar.engines.cpu.tiles import panel_rows

LONGEST_ROW = 8
NO_ROW = 2**31 - 1  # the index of a leaf's spare lanes
# The rows looked at to choose a split's coordinate.
_SAMPLE = 12
# Enough for 2^31 rows in the narrowest nodes.
_MOST_LEVELS = 32


class Building(NamedTuple):
    """A task is one node of the top `levels` of splits, or all the splits below one of the last."""

    span: Operand  # a power of two that is at least m
    levels: Operand
    slots: Operand  # in an item's leaves


def _widest(rows: Rows, order: Pointer, part: tuple[Register, Register], d: Register) -> tuple[Register, Register]:
    """The coordinate over which some of these rows spread most, and its least value."""
    zero = constant(0.0, FLOATS[rows.first.working_type or ""])
    best, best_width, best_low = Variable(0), Variable(zero - 1.0), Variable(zero)
    for k in loop(0, d):
        low, high = Variable(zero + math.inf), Variable(zero - math.inf)
        for place in loop(*part, (part[1] - part[0]) // _SAMPLE + 1):
            value = rows[widened(order[place])][k]
            value = where(LaneOps.abs(value) < math.inf, value, math.nan)
            low.value, high.value = (
                where(value < low.value, value, low.value),
                where(value > high.value, value, high.value),
            )
        is_wider = high.value - low.value > best_width.value
        for variable, new in ((best, k), (best_width, high.value - low.value), (best_low, low.value)):
            variable.value = where(is_wider, new, variable.value)
    return best.value, best_low.value


def _split(rows: Rows, order: Slots, part: tuple[Register, Register], middle: Register, d: Register) -> None:
    """Equal coordinates are ordered by row, so a box of duplicates has a useful least row."""
    k, low = _widest(rows, order.indices, part, d)
    for place in loop(*part):
        order.keys[place] = Keys("float32", is_similarity=True).of(
            (low - rows[widened(order.indices[place])][k]).to("float32")
        )
    order.arrange(part, (middle, middle + 1))


def build_tree(call: Call, working_type: str, corpus_type: str) -> None:
    """Arrays: the corpus, two int32 for each row, the leaves, and their rows' indices. The table has the lengths."""
    sizes, building, lengths = call.fields(Sizes, Building)
    source, width, d = call.arrays[0].holding(corpus_type, working_type), panel_rows(working_type), sizes.d
    for task in call.tasks():
        batch, node = task % sizes.batches, task // sizes.batches + 1
        rows, count = sizes.rows(source, source, batch)[1], lengths[batch]
        order = Slots(*(call.arrays[1].holding("int32") + (2 * batch + half) * sizes.m for half in (0, 1)))
        level = 63 - node.apply_counting("ctlz")
        span, is_last = building.span >> level, level == building.levels
        start = (node - (constant(1) << level)) * span
        with either(node == 1) as (root, below):
            with root:
                for row in loop(0, count):
                    order.indices[row] = word(row)
            with below:
                wait_for(call.counters + (((node >> 1) - 1) * sizes.batches + batch), 1)
        size, smallest = Variable(span), where(is_last, 2 * width, span)
        for _ in repeat_while(lambda size=size, smallest=smallest: size.value >= smallest):  # type: ignore[misc]
            for part in blocks(start, least(start + span, count), size.value):
                with when(part[1] - part[0] > size.value >> 1):
                    _split(rows, order, part, part[0] + (size.value >> 1), d)
            size.value >>= 1
        (call.counters + task).fetch_add(1)
        leaves = call.arrays[2].holding(working_type) + batch * building.slots * d
        indices = call.arrays[3].holding("int32") + batch * building.slots
        for slot in loop(start, where(is_last, least(start + span, building.slots), 0)):
            row = where(slot < count, widened(order.indices[least(slot, sizes.m - 1)]), NO_ROW)
            indices[slot] = word(row)
            for k in loop(0, d):
                value = rows[where(slot < count, row, 0)][k]
                leaves[(slot // width * d + k) * width + slot % width] = where(slot < count, value, math.nan)


class Tree(NamedTuple):
    """Byte offsets into one batch item's part of the buffer. The nodes lie level by level from the root."""

    item_bytes: Operand
    leaves: Operand
    leaf_rows: Operand
    boxes: Operand  # (node, coordinate, low or high, lane)
    least_rows: Operand  # the lowest index in each box
    first_children: Operand  # for each node: a node's number, or minus one minus a leaf's


class _Walk:
    """One query's way through the tree, with a stack of (bound, least row) and the child that each stands for."""

    def __init__(self, candidates: Candidates, query: Register) -> None:
        context, task = candidates.context, candidates.task
        (tree,), formulas = context.more, context.formulas
        self.candidates, self.selection, self.formulas, self.query = candidates, candidates.selection, formulas, query
        self.d, self.direct = context.sizes.d, Direct(formulas, formulas.lanes)
        item = context.call.arrays[2].moved(task.batch * tree.item_bytes)
        self.leaves, self.boxes = (
            item.moved(part).holding(formulas.working_type) for part in (tree.leaves, tree.boxes)
        )
        self.leaf_rows, self.least_rows = (
            item.moved(part).holding("int32") for part in (tree.leaf_rows, tree.least_rows)
        )
        self.first_children = item.moved(tree.first_children)
        self.x = on_stack(formulas.working_type, LONGEST_ROW)
        for k in loop(0, self.d):
            self.x[k] = task.queries[query][k]
        self.own = self.selection.narrow(most(task.own_row_of_first + query, -1))
        capacity, keys = _MOST_LEVELS * formulas.lanes, self.selection.keys.type_name
        self.stack, self.children = (
            Slots(on_stack(keys, capacity), on_stack(keys, capacity)),
            on_stack("int64", capacity),
        )
        self.depth = Variable(0)

    def _rows(self, rows: Pointer) -> Register:
        return self.selection.narrow(rows.load(lanes=self.formulas.lanes))

    def _push(self, entry: Entry, child: Operand) -> None:
        self.stack[self.depth.value], self.children[self.depth.value] = entry, child
        self.depth.value += 1

    def _bounds(self, node: Register) -> Register:
        """At most the value of any row in each box. It is NaN only if all of theirs are."""
        formulas, reading, lanes = self.formulas, self.direct.reading, self.formulas.lanes
        totals = reading.running()
        for k in loop(0, self.d):
            low, high = ((self.boxes + ((node * self.d + k) * 2 + side) * lanes).load() for side in (0, 1))
            x = self.x[k].spread(lanes)
            gap = where(x < low, low - x, where(x > high, x - high, where((x >= low), formulas.zero, math.nan)))
            reading.add(totals, reading.terms(gap, formulas.zero, formulas.unit_scales))
        found = values(totals)
        if formulas.metric.scaling and not formulas.value_is_scale:
            # Near the ends of the range, a total is only known to be there.
            (total,), most_known = found, LaneOps.constant(found[0], 2.0**100, 2.0**1000)
            found = (
                where(total < LaneOps.constant(total, 2.0**-120, 2.0**-1010), 0.0, LaneOps.minimum(total, most_known)),
            )
        store_all(reading.results, 0, found)
        share = LaneOps.maximum(1.0 - screening_margin(formulas), 2.0**-20)
        bound: Register = (
            LaneOps.minimum(self.direct.finish(0)[0], LaneOps.constant(formulas.params.p, 3e38, 1e308)) * share
        )
        return bound

    def _open(self, node: Register) -> None:
        """Push the children that may matter, the nearest last."""
        selection, lanes = self.selection, self.formulas.lanes
        entries = Entry(selection.keys.of(self._bounds(node)), self._rows(self.least_rows + node * lanes))
        wanted = entries.is_before(selection.bars[self.query]) & (entries.row != NO_ROW)
        with when(wanted.any()):
            is_nearest = wanted & (entries.key == fold_lanes(where(wanted, entries.key, selection.keys.missing), least))
            nearest, first = is_nearest.lane_bits().apply_counting("cttz"), self.first_children[node]
            each = Slots(*(lanes_of(part, selection.keys.type_name) for part in entries))
            for lane in set_bits(wanted.lane_bits() & ~(constant(1) << nearest)):
                self._push(each[lane], first + where(first < 0, -lane, lane))
            self._push(each[nearest], first + where(first < 0, -nearest, nearest))

    def _read(self, leaf: Register) -> None:
        formulas, reading, width = self.formulas, self.direct.reading, panel_rows(self.formulas.working_type)
        for part in loop(0, width, formulas.lanes):
            totals = reading.running()
            for k in loop(0, self.d):
                y = (self.leaves + ((leaf * self.d + k) * width + part)).load()
                reading.add(totals, reading.terms(self.x[k].spread(formulas.lanes), y, formulas.unit_scales))
            store_all(reading.results, 0, values(totals))
            (found, suspect), rows = self.direct.finish(0), self._rows(self.leaf_rows + (leaf * width + part))
            is_real = (rows != NO_ROW) & (rows != self.own)
            self.selection.offer_lanes(self.query, Entry(self.selection.keys.of(found), rows), is_real & ~suspect)
            for lane in true_lanes(is_real & suspect):
                self.candidates.make_ready(self.query, widened(self.leaf_rows[leaf * width + part + lane]))

    def run(self) -> None:
        lowest = self.selection.narrow(constant(-1))
        self._push(Entry(lowest, lowest), 0)
        for _ in repeat_while(lambda: self.depth.value > 0):
            checkpoint()
            self.depth.value -= 1
            child = self.children[self.depth.value]
            with (
                when(self.stack[self.depth.value].is_before(self.selection.bars[self.query])),
                either(child < 0) as (leaf, node),
            ):
                with leaf:
                    self._read(-1 - child)
                with node:
                    self._open(child)
            self.candidates.settle(self.depth.value == 0)


def walk_tree(call: Call, *variant: Any) -> None:
    context = Context(call, variant, Tree)
    for task in context.tasks():
        candidates = Candidates(selection_for(context, task))
        candidates.clear()
        for query in loop(0, where(task.rows > 0, task.count, 0)):
            with when(candidates.selection.is_open()):
                _Walk(candidates, query).run()
        candidates.selection.close()
