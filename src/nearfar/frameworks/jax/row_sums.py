"""Adds terms to the rows that they belong to, accurately and with the same bits every time.

XLA's own scatter adds with atomics on a GPU, and one term after another on a CPU. Here the terms
are sorted by row and added in pairs, pairs of pairs and so on, and each row is then written once.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nearfar.engines.job import Array
from nearfar.frameworks.jax import host
from nearfar.frameworks.jax.loops import Sum


def _sorted_on_host(_: object, rows: Array) -> tuple[Array, Array]:
    """A tenth of the time of XLA's sort on a CPU."""
    return np.divmod(np.sort(rows.astype(np.int64) * len(rows) + np.arange(len(rows))), len(rows))


def added_to_rows(sums: Sum, rows: Array, terms: Array, is_on_host: bool) -> Sum:
    """`rows` has the shape of `terms` without its last axis. What is added to row -1 is dropped."""
    count, d = sums.rounded.shape
    places = jnp.arange(rows.size)
    rows = jnp.where(rows >= 0, rows, count).reshape(-1)
    if is_on_host:
        rows, order = host.on_host(_sorted_on_host, [jax.ShapeDtypeStruct(rows.shape, rows.dtype)] * 2, [rows])
    else:
        rows, order = lax.sort((rows, places), num_keys=1)

    def has_partner(distance: Array) -> Array:
        return (places >= distance) & (rows.take(places - distance, mode="clip") == rows) & (rows < count)

    def doubled(state: tuple[Array, Array]) -> tuple[Array, Array]:
        distance, terms = state
        partners = terms.take(places - distance, axis=0, mode="clip")
        return 2 * distance, terms + jnp.where(has_partner(distance)[:, None], partners, 0.0)

    first = jnp.ones((), places.dtype), terms.reshape((rows.size, d)).take(order, axis=0, mode="clip")
    _, terms = lax.while_loop(lambda state: has_partner(state[0]).any(), doubled, first)
    # A row's sum now stands at its last term. The other terms go to distinct rows that do not exist.
    targets = jnp.where((rows != jnp.append(rows[1:], count)) & (rows < count), rows, count + places)
    new = Sum(*(one.take(rows, axis=0, mode="clip") for one in sums)).plus(terms)
    return Sum(
        *(old.at[targets].set(part, mode="drop", unique_indices=True) for old, part in zip(sums, new, strict=True))
    )
