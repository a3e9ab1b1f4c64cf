"""Which screen a search takes, and the programs that prepare a corpus and search it."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Literal, TypeAlias

from nearfar.engines.gpu.layouts import covering
from nearfar.engines.gpu.programs import Program, item_bytes
from nearfar.engines.gpu.search import box_screen, direct_screen, product_screen, ranking, single
from nearfar.engines.gpu.search.ranking import Goal, Outputs
from nearfar.engines.gpu.search.tasks import Groups, Operand, Task, grouped, start
from nearfar.engines.search import Search

Screen: TypeAlias = Literal["boxes", "product", "direct"] | None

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
# A thread of either screen takes at least 4 rows at once, and of the product at most 32.
_LEAST_GROUP = 4
_MOST_GROUP = 32


def _suits_product(search: Search, m: int, d: int) -> bool:
    has_product = search.metric.product is not None and search.params.floor == 0
    return has_product and m * d >= LEAST_PRODUCT_CORPUS and d <= product_screen.LONGEST_ROW


def screen_of_corpus(search: Search, m: int, d: int) -> Screen:
    """The best screen for many queries, or for any number once the corpus is prepared."""
    if not search.screens or m <= MOST_UNSCREENED_ROWS or d == 0:
        return None
    if d <= box_screen.LONGEST_ROW and search.metric.has_box_bound and m >= LEAST_BOXED_ROWS:
        return "boxes"
    return "product" if _suits_product(search, m, d) else "direct"


@lru_cache(maxsize=1024)
def choose_screen(search: Search, ordinal: int, x: Operand, y: Operand, is_prepared: bool) -> Screen:
    (items, n, d), m = x.shape, y.shape[1]
    screen, work = screen_of_corpus(search, m, d), items * n * m * d
    if screen is None or (work <= MOST_UNSCREENED_WORK and m * d <= MOST_UNSCREENED_CORPUS):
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
    row_bytes = max(d, ranking.LANES) * item_bytes(task.search.corpus_type)
    size = math.sqrt(3 * m * item_bytes(task.key_type) / ((k + 2) * row_bytes))
    return grouped(m, covering(math.ceil(size / math.sqrt(2)), _MOST_GROUP, least=_LEAST_GROUP))


def _outputs(task: Task, goal: Goal, k: int) -> Outputs:
    shape, working_type = (task.pairs.items, task.pairs.sizes.n, k), task.search.working_type
    if goal == "nearest":
        return Outputs(None, None, task.program.result(shape, working_type), task.program.result(shape, "int64"))
    radius, offsets = task.given((), "float64"), task.given((), "int64")
    if goal == "count":
        return Outputs(radius, offsets, None, None)
    return Outputs(radius, offsets, task.given((), working_type), task.given((), "int64"))


def _launch_ranking(task: Task, screen: Screen, goal: Goal, k: int) -> None:
    pairs, (_, n, m, d) = task.pairs, task.pairs.sizes
    seeds, corpus, labels = min(k + task.search.excludes_self, m), pairs.y, None
    groups = _balanced_groups(task, k) if screen else Groups(0, 0)
    screens: list[box_screen.BoxScreen | product_screen.ProductScreen | direct_screen.DirectScreen] = []
    if screen == "boxes":
        boxed = box_screen.BoxScreen(task, box_screen.groups_of(task), box_screen.provide(task, task.given))
        corpus, labels, groups = boxed.corpus, boxed.boxes.labels, boxed.groups
        # The nearest few boxes hold most neighbours.
        seeds = 2 + (2 * seeds >> groups.shift)
        screens.append(boxed)
    ranker = ranking.plan(task, goal, k, groups, seeds)
    x_packed, y_packed = (product_screen.packed_bytes(rows, d) if screen == "product" else 0 for rows in (n, m))
    chunks = list(task.chunks(ranker.query_bytes + x_packed // n))
    if screen == "product":
        screens.append(product_screen.plan(task, groups, product_screen.provide(task, task.given), chunks[0]))
    if screen in ("product", "direct"):
        screens.append(direct_screen.plan(task, groups, pairs.items * y_packed))
    space, out = ranker.reserve(chunks[0].items * chunks[0].rows, len(screens) > 1), _outputs(task, goal, k)
    for chunk in chunks:
        if not screens:
            ranker.launch(chunk, corpus, labels, space, out)
        for turn, one in enumerate(screens):
            one.launch(chunk, space)
            ranker.launch(chunk, corpus, labels, space, out, is_retry=turn > 0)


@lru_cache(maxsize=1024)
def search_program(search: Search, ordinal: int, x: Operand, y: Operand, screen: Screen, goal: Goal, k: int) -> Program:
    """After the inputs and their lengths it is given the prepared corpus and, for a radius, its `Outputs`."""
    task = start(search, ordinal, x, y)
    items, n, d = x.shape
    fills_card = n >= direct_screen.LEAST_WIDE and items * n >= LEAST_SINGLE_QUERIES * task.program.card.processors
    if goal == "nearest" and k == 1 and d <= ranking.SHORT_ROW and screen in (None, "direct") and fills_card:
        single.launch(task, _outputs(task, goal, k))
    else:
        _launch_ranking(task, screen, goal, k)
    return task.program
