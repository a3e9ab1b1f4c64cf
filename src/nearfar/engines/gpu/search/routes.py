"""Which screen a search takes, and the programs that prepare a corpus and search it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple, TypeAlias

from nearfar.engines.gpu import programs
from nearfar.engines.gpu.layouts import covering
from nearfar.engines.gpu.programs import Program, item_bytes
from nearfar.engines.gpu.search import box_screen, direct_screen, matching, measuring, product_screen, ranking, single
from nearfar.engines.gpu.search.tasks import Chunk, Corpus, Groups, Operand, Space, Task, grouped, start
from nearfar.engines.search import Search

Screen: TypeAlias = Literal["boxes", "product", "direct"] | None
_Launcher: TypeAlias = box_screen.BoxScreen | product_screen.ProductScreen | direct_screen.DirectScreen

# Within these, measuring every row ends before a screen could have been launched.
MOST_UNSCREENED_ROWS = 64
MOST_UNSCREENED_WORK = 2**22
MOST_UNSCREENED_CORPUS = 2**16
# Below these, the direct screen ends before the corpus could have been sorted or packed.
LEAST_BOXED_ROWS = 4096
LEAST_BOXED_PAIRS = 2**28
LEAST_PRODUCT_WORK = 2**28
# Fewer coordinates than this cost a query less than its packing and its ranking do.
LEAST_PRODUCT_CORPUS = 2048
# Packing moves twice the bytes that one pass does, which the direct screen makes for four queries.
LEAST_PACKING_QUERIES = 9
# With this many queries for each processor, a thread apiece keeps it busy.
LEAST_SINGLE_QUERIES = 128
# Up to this many items, that thread reads the whole corpus for less than a screen's launches and a warp would cost.
MOST_SINGLE_CORPUS = 3 * 4096
# A thread of either screen takes at least 4 rows at once, and of the product at most 32.
_LEAST_GROUP = 4
_MOST_GROUP = 32
# A radius gets groups of the size that suits this k. Each of its matches costs a whole group, twice.
_USUAL_MATCHES = 32


def _suits_product(search: Search, m: int, d: int) -> bool:
    has_product = search.metric.product is not None and search.params.floor == 0
    return has_product and m * d >= LEAST_PRODUCT_CORPUS and d <= product_screen.LONGEST_ROW


def screen_of_corpus(search: Search, items: int, m: int, d: int) -> Screen:
    """The best screen for many queries, or for any number once the corpus is prepared."""
    if not search.screens or m <= MOST_UNSCREENED_ROWS or d == 0:
        return None
    suits_boxes = d <= box_screen.LONGEST_ROW and search.metric.has_box_bound and m >= LEAST_BOXED_ROWS
    if suits_boxes and box_screen.fits(search, (items, m, d), is_copied=False):
        return "boxes"
    return "product" if _suits_product(search, m, d) else "direct"


def _suits_single(ordinal: int, x: Operand, k: int | None) -> bool:
    items, n, d = x.shape
    fills_card = n >= direct_screen.LEAST_WIDE and items * n >= LEAST_SINGLE_QUERIES * programs.card(ordinal).processors
    return k == 1 and d <= measuring.SHORT_ROW and fills_card


@lru_cache(maxsize=1024)
def choose_screen(search: Search, ordinal: int, x: Operand, y: Operand, is_prepared: bool, k: int | None) -> Screen:
    """`k` is None for a radius."""
    (items, n, d), m = x.shape, y.shape[1]
    screen, work = screen_of_corpus(search, items, m, d), items * n * m * d
    if screen is None or (work <= MOST_UNSCREENED_WORK and m * d <= MOST_UNSCREENED_CORPUS):
        return None
    if _suits_single(ordinal, x, k) and m * d <= MOST_SINGLE_CORPUS:
        return None
    if is_prepared or (screen == "boxes" and items * n * m >= LEAST_BOXED_PAIRS and n >= direct_screen.LEAST_WIDE):
        return screen
    # Short rows cost the direct screen about as much as padded ones would.
    pays = n >= LEAST_PACKING_QUERIES and items * n * m * product_screen.packed_width(d) >= LEAST_PRODUCT_WORK
    has_room = start(search, ordinal, x, y).has_room(items * product_screen.packed_bytes(m, d))
    return "product" if _suits_product(search, m, d) and pays and has_room else "direct"


@lru_cache(maxsize=1024)
def corpus_program(launch: Callable[[Task], None], search: Search, ordinal: int, y: Operand) -> Program:
    task = start(search, ordinal, y, y)
    launch(task)
    return task.program


def _balanced_groups(task: Task, k: int) -> Groups:
    """A bound is moved three times, and the rows of about k groups once. This size makes the two costs equal."""
    _, _, m, d = task.pairs.sizes
    row_bytes = max(d, measuring.LANES) * item_bytes(task.search.corpus_type)
    size = math.sqrt(3 * m * item_bytes(task.key_type) / ((k + 2) * row_bytes))
    return grouped(m, covering(math.ceil(size / math.sqrt(2)), _MOST_GROUP, least=_LEAST_GROUP))


@dataclass(frozen=True)
class _Route:
    """A screen, with the direct one behind a product."""

    task: Task
    screen: Screen
    corpus: Corpus
    groups: Groups
    boxes: box_screen.BoxScreen | None

    def plan(self, query_bytes: int) -> tuple[list[Chunk], list[_Launcher]]:
        """The chunks of queries, each of which takes `query_bytes` besides what the screens do, and the screens."""
        task, (_, n, m, d) = self.task, self.task.pairs.sizes
        screens: list[_Launcher] = [self.boxes] if self.boxes else []
        x_packed, y_packed = (product_screen.packed_bytes(rows, d) * (self.screen == "product") for rows in (n, m))
        chunks = list(task.chunks(query_bytes + x_packed // n))
        if self.screen == "product":
            screens.append(product_screen.plan(task, self.groups, product_screen.provide(task, task.given), chunks[0]))
        if self.screen in ("product", "direct"):
            screens.append(direct_screen.plan(task, self.groups, task.pairs.items * y_packed))
        return chunks, screens


def _route(task: Task, screen: Screen, k: int) -> _Route:
    if screen == "boxes":
        boxes = box_screen.BoxScreen(
            task, box_screen.groups_of(task.pairs.sizes.m), box_screen.provide(task, task.given)
        )
        return _Route(task, screen, boxes.corpus, boxes.groups, boxes)
    return _Route(task, screen, Corpus(task.pairs.y), _balanced_groups(task, k) if screen else Groups(0, 0), None)


def _after_each(screens: list[_Launcher], chunk: Chunk, space: Space) -> Iterator[bool]:
    """Launches each screen, and then gives the caller a turn, saying whether it is a retry. Without any, one turn."""
    if not screens:
        yield False
    for turn, screen in enumerate(screens):
        screen.launch(chunk, space)
        yield turn > 0


def _outputs(task: Task, k: int) -> ranking.Outputs:
    shape = task.pairs.items, task.pairs.sizes.n, k
    return ranking.Outputs(task.program.result(shape, task.search.working_type), task.program.result(shape, "int64"))


@lru_cache(maxsize=1024)
def nearest_program(search: Search, ordinal: int, x: Operand, y: Operand, screen: Screen, k: int) -> Program:
    """After the inputs and their lengths it is given the prepared corpus."""
    task = start(search, ordinal, x, y)
    if _suits_single(ordinal, x, k) and screen in (None, "direct"):
        single.launch(task, _outputs(task, k))
        return task.program
    route = _route(task, screen, k)
    ranker = ranking.plan(task, route.corpus, route.groups, k)
    chunks, screens = route.plan(ranker.query_bytes)
    (space, lists), out = ranker.reserve(chunks[0].queries, len(screens) > 1), _outputs(task, k)
    for chunk in chunks:
        for is_retry in _after_each(screens, chunk, space):
            ranker.launch(chunk, space, lists, out, is_retry)
    return task.program


class Rounds(NamedTuple):
    """A radius search of one chunk. Both programs take one workspace, as the second reads the first's bounds."""

    queries: int
    parts: int  # of each query
    counting: Program
    writing: Program


@lru_cache(maxsize=1024)
def radius_programs(search: Search, ordinal: int, x: Operand, y: Operand, screen: Screen) -> list[Rounds]:
    """After the inputs and their lengths they are given the prepared corpus and a `matching.Ledger`."""
    task = start(search, ordinal, x, y)
    route = _route(task, screen, _USUAL_MATCHES)
    matcher = matching.plan(task, route.corpus, route.groups)
    chunks, screens = route.plan(matcher.query_bytes)
    types = "float64", "int64", "int32", "int64", search.working_type, "int64"
    ledger = matching.Ledger(*(task.given((), type_name) for type_name in types))
    space, listed = matcher.reserve(chunks[0].queries, ledger, len(screens) > 1)
    rounds = []
    for chunk in chunks:
        for is_retry in _after_each(screens, chunk, space):
            matcher.launch(chunk, space, listed, ledger, (matching.RETRY if is_retry else matching.COUNT).value)
        counting = task.program.split_off()
        matcher.launch(chunk, space, listed, ledger, matching.WRITE.value)
        rounds.append(Rounds(chunk.queries, matcher.parts.each, counting, task.program.split_off()))
    return rounds
