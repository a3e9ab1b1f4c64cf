"""What becomes of the exact values that a search finds: the k best are kept, or all within the radius.

Either way each query has a *bar*, an entry that a row must come before. The bars of a task's queries
lie side by side, as the tops of their heaps, so that a vector of queries can be checked at once.
"""

from nearfar.engines.cpu.flow import Variable, loop, true_lanes, when
from nearfar.engines.cpu.memory import lanes_of, on_stack
from nearfar.engines.cpu.registers import Operand, Register, constant, least, where
from nearfar.engines.cpu.search.order import Entry, Heap, Keys, widened
from nearfar.engines.cpu.search.tasks import Context, Task
from nearfar.engines.cpu.shuffles import fold_lanes

# Matches that a thread gathers before it reserves room for them.
_GATHERED = 256


class Nearest:
    """Result arrays: values and indices, (batch, query, slice, k)."""

    def __init__(self, context: Context, task: Task) -> None:
        self.context, self.task, self.k = context, task, context.work.k
        self.keys = Keys(context.variant.working_type, context.variant.metric.is_similarity)
        self.bar_keys = context.scratch("heap_keys", self.keys.type_name)
        self.bar_rows = context.scratch("heap_indices", self.keys.type_name)
        self._word = self.bar_keys[0].element
        self.keeps_one: Register = self.k == 1
        self._reset(constant(self.keys.missing, self._word))

    def _reset(self, key: Register) -> None:
        lanes = self.context.formulas.lanes
        for place in loop(0, self.k * self.context.work.heap_pitch, lanes):
            (self.bar_keys + place).store(key.spread(lanes))
            (self.bar_rows + place).store(key.like(self.keys.missing).spread(lanes))

    def narrow(self, index: Register) -> Register:
        """An index, or a vector of them, as wide as a key."""
        return index.cast("sext" if index.element.width < self._word.width else "trunc", self._word)

    def _heap(self, query: Operand) -> Heap:
        return Heap(self.bar_keys + query, self.bar_rows + query, self.context.work.heap_pitch)

    def bar(self, query: Operand) -> Entry:
        return self._heap(query)[0]

    def _take(self, query: Register, entry: Entry) -> None:
        self._heap(query).sink(entry, 0, self.k)

    def offer(self, query: Register, entry: Entry) -> None:
        with when(entry.is_before(self.bar(query))):
            self._take(query, entry)

    def offer_lanes(self, query: Register, entries: Entry, wanted: Register) -> None:
        """A vector of rows for one query."""
        wanted &= entries.is_before(self.bar(query))
        with when(wanted.any()):
            best = fold_lanes(where(wanted, entries.key, self.keys.missing), least)
            keys, rows = (lanes_of(part, self.keys.type_name) for part in entries)
            for lane in true_lanes(wanted & ((entries.key == best) | ~self.keeps_one)):
                self.offer(query, Entry(keys[lane], rows[lane]))

    def is_open(self) -> Register:
        """Whether there is any use in searching on."""
        still: Register = self.k > 0
        return still

    def close(self) -> None:
        context, task, work = self.context, self.task, self.context.work
        values, indices = context.call.arrays[3].holding(context.variant.working_type), context.call.arrays[4]
        for query in loop(0, task.slots):
            heap = self._heap(query)
            start = (
                (task.batch * context.sizes.n + task.first_query + query) * work.slices + task.slice
            ) * work.result_k
            heap.sort(self.k)
            for slot in loop(0, work.result_k):
                entry = heap[least(slot, self.k - 1)]
                key = where((slot < self.k) & (query < task.count), entry.key, self.keys.missing)
                values[start + slot] = self.keys.value(key)
                indices[start + slot] = where(key == self.keys.missing, -1, widened(entry.row) + task.first_row)


class Within(Nearest):
    """Result arrays: the values, indices and queries of the matches, in no order. Counter 0 counts them."""

    def __init__(self, context: Context, task: Task) -> None:
        super().__init__(context, task)
        self.keeps_one = self.k == 0
        # An entry is before this bar exactly if its key is less, and the next key is beyond the radius.
        self._reset(self.keys.of(context.call.guard(context.variant.working_type)) + 1)
        self._values = on_stack(context.variant.working_type, _GATHERED)
        self._rows, self._queries = on_stack("int64", _GATHERED), on_stack("int64", _GATHERED)
        self._count = Variable(0)

    def bar(self, query: Operand) -> Entry:
        key = self.bar_keys[query]
        return Entry(key, key.like(0))

    def _take(self, query: Register, entry: Entry) -> None:
        task, count = self.task, self._count.value
        self._values[count], self._rows[count] = self.keys.value(entry.key), widened(entry.row) + task.first_row
        self._queries[count] = task.batch * self.context.sizes.n + task.first_query + query
        self._count.value += 1
        with when(self._count.value == _GATHERED, likely=False):
            self.close()

    def is_open(self) -> Register:
        still: Register = self.context.call.counters.acquire() <= self.context.work.max_matches
        return still

    def close(self) -> None:
        context, count = self.context, self._count.value
        start, self._count.value = context.call.counters.fetch_add(count), 0
        values, rows, queries = context.call.arrays[3].holding(context.variant.working_type), *context.call.arrays[4:6]
        for match in loop(0, least(count, context.work.match_capacity - start)):
            values[start + match], rows[start + match] = self._values[match], self._rows[match]
            queries[start + match] = self._queries[match]


def selection_for(context: Context, task: Task) -> Nearest:
    return (Within if context.variant.is_radius else Nearest)(context, task)
