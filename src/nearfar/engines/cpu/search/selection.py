"""What becomes of the exact values that a search finds: the k best are kept, or all within the radius.

Either way each query has a *bar*, an entry that a row must come before. The bars of a task's queries
lie side by side, so that a vector of queries can be checked at once.
"""

from nearfar.engines.cpu.flow import Variable, either, loop, true_lanes, when
from nearfar.engines.cpu.memory import lanes_of, on_stack
from nearfar.engines.cpu.registers import Operand, Register, constant, least, where
from nearfar.engines.cpu.search.order import Entry, Keys, Slots, widened
from nearfar.engines.cpu.search.tasks import Context, Task
from nearfar.engines.cpu.shuffles import fold_lanes

# Matches that a thread gathers before it reserves room for them.
_GATHERED = 256
# Up to this k, entries are kept in order. More are piled up, and cut back to the k best when there are twice that.
MOST_SORTED = 64


class Best:
    """Each query's k first entries so far, in the scratch that lies `shift` bytes on. With k = 1 that is the bar."""

    def __init__(self, context: Context, task: Task, is_similarity: bool, shift: Operand = 0) -> None:
        self.context, self.task, self.k, self._shift = context, task, context.work.k, shift
        self.keys = Keys(context.variant.working_type, is_similarity)
        self.bars, self._piled = self._slots("bar", 0), context.scratch("piled", "int64").moved(shift)
        self._word = self.bars[0].key.element
        self.keeps_one: Register = self.k == 1

    def _slots(self, name: str, start: Operand) -> Slots:
        parts = (self.context.scratch(f"{name}_{part}", self.keys.type_name) for part in ("keys", "rows"))
        return Slots(*(part.moved(self._shift) + start for part in parts))

    def _kept(self, query: Operand) -> Slots:
        return self._slots("kept", query * self.context.work.kept_pitch)

    def _fill(self, slots: Slots, count: Operand, key: Register) -> None:
        """With entries that another is before exactly if its key is less."""
        lanes = self.context.formulas.lanes
        for place in loop(0, count, lanes):
            (slots.keys + place).store(key.spread(lanes))
            (slots.indices + place).store(key.like(0).spread(lanes))

    def _set_bars(self, key: Register) -> None:
        """Nothing passes those of the spare lanes after the last query."""
        self._fill(self.bars, self.task.count, key)
        self._fill(self._slots("bar", self.task.count), 1, key.like(~self.keys.missing))

    def clear(self) -> None:
        missing = constant(self.keys.missing, self._word)
        self._set_bars(missing)
        for query in loop(0, where(self.keeps_one, 0, self.task.count)):
            self._fill(self._kept(query), where(self.k <= MOST_SORTED, self.k, 0), missing)
            self._piled[query] = 0

    def narrow(self, index: Register) -> Register:
        """An index, or a vector of them, as wide as a key."""
        return index.cast("sext" if index.element.width < self._word.width else "trunc", self._word)

    def tighten(self, query: Register) -> None:
        """A pile's bar lags behind its k-th entry until this cuts the pile back."""
        kept, count = self._kept(query), self._piled[query]
        with when((self.k > MOST_SORTED) & (count >= self.k)):
            kept.arrange((0, count), (self.k - 1, self.k))
            self.bars[query], self._piled[query] = kept[self.k - 1], self.k

    def _take(self, query: Register, entry: Entry) -> None:
        kept = self._kept(query)
        with either(self.k <= MOST_SORTED) as (in_order, piled):
            with in_order:
                self.bars[query] = entry
                with when(~self.keeps_one):
                    kept.insert(entry, self.k)
                    self.bars[query] = kept[self.k - 1]
            with piled:
                count = self._piled[query]
                kept[count], self._piled[query] = entry, count + 1
                with when(count + 1 == 2 * self.k, likely=False):
                    self.tighten(query)

    def offer(self, query: Register, entry: Entry) -> None:
        with when(entry.is_before(self.bars[query])):
            self._take(query, entry)


class Nearest(Best):
    """Result arrays: values and indices, (batch, query, slice, k)."""

    def __init__(self, context: Context, task: Task) -> None:
        super().__init__(context, task, context.variant.metric.is_similarity)

    def offer_lanes(self, query: Register, entries: Entry, wanted: Register) -> None:
        """A vector of rows for one query."""
        wanted &= entries.is_before(self.bars[query])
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
            kept, is_real = self._kept(query), query < task.count
            start = (
                (task.batch * context.sizes.n + task.first_query + query) * work.slices + task.slice
            ) * work.result_k
            count = Variable(where(is_real, self.k, 0))
            with when(is_real & (self.k > MOST_SORTED)):
                kept.arrange((0, self._piled[query]), (0, self.k), is_sort=True)
                count.value = least(self._piled[query], self.k)
            for slot in loop(0, work.result_k):
                entry = kept[least(slot, self.k - 1)].unless(self.keeps_one, self.bars[query])
                key = where(slot < count.value, entry.key, self.keys.missing)
                values[start + slot] = self.keys.value(key)
                indices[start + slot] = where(key == self.keys.missing, -1, widened(entry.row) + task.first_row)


class Within(Nearest):
    """Result arrays: the values, indices and queries of the matches, in no order. Counter 0 counts them."""

    def __init__(self, context: Context, task: Task) -> None:
        super().__init__(context, task)
        self.keeps_one = self.k == 0
        self._values = on_stack(context.variant.working_type, _GATHERED)
        self._rows, self._queries = on_stack("int64", _GATHERED), on_stack("int64", _GATHERED)
        self._count = Variable(0)

    def clear(self) -> None:
        """The next key is beyond the radius."""
        self._set_bars(self.keys.of(self.context.call.guard(self.context.variant.working_type)) + 1)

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
