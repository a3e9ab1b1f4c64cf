"""`knn` on the portable engine: strips of queries, each ranked against the whole corpus.

The engine's own merging of tiles needs 64-bit integers, which JAX may not have, and makes up for a
top-k that breaks ties anyhow. JAX's gives them to the lowest index.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nearfar.engines.job import Array
from nearfar.engines.portable import jax_arrays
from nearfar.engines.portable.search import all_pairs_job
from nearfar.engines.search import Search
from nearfar.frameworks.jax.derivatives import Call, Operands
from nearfar.frameworks.jax.jobs import OfJob
from nearfar.frameworks.jax.loops import Tile, over_tiles, tile_shape

_BY_QUERY = (0, 1)


def _scores(search: Search, values: Array, counts: Array) -> Array:
    """Integers that are greatest for the nearest, then for NaN, and least for a pair that does not count."""
    bits = lax.bitcast_convert_type(values, f"int{8 * values.dtype.itemsize}")
    limits = np.iinfo(bits.dtype)
    ordered = jnp.where(bits < 0, -(bits & limits.max), bits)
    scores = jnp.where(values != values, limits.min + 1, ordered if search.metric.is_similarity else -ordered)
    return jnp.where(counts, scores, limits.min)


def knn(search: Search, k: int, queries: Array, corpus: Array, *lengths: Array | None) -> list[Array]:
    (items, n, d), (batch, m, _) = queries.shape, corpus.shape
    worst = -math.inf if search.metric.is_similarity else math.inf
    nothing = [jnp.full((batch, n, k), worst, search.working_type), jnp.full((batch, n, k), -1, int)]
    if 0 in (batch, n, m):
        return nothing

    def strip(tile: Tile, found: list[Array]) -> list[Array]:
        x = jnp.broadcast_to(tile.cut(queries, _BY_QUERY if items == batch else (None, 1)), (*tile.shape, d))
        y = tile.cut(corpus, (0,))
        operation = OfJob(all_pairs_job(search, x.shape, y.shape))
        (values,) = operation.compute(Call(operation, "portable"), Operands((x, y)), False)
        rows, columns = jnp.arange(tile.shape[1])[:, None] + tile.starts[1], jnp.arange(m)
        counts = jnp.broadcast_to(rows != columns if search.excludes_self else True, values.shape)
        for indices, given in zip((rows, columns), lengths, strict=True):
            if given is not None:
                counts &= indices < tile.cut(given, (0,))[:, None, None]
        scores = _scores(search, values, counts)
        best = scores.argmax(-1, keepdims=True) if k == 1 else lax.top_k(scores, jax.core.min_dim(k, m))[1].astype(int)
        is_found, values = (jnp.take_along_axis(one, best, -1) for one in (counts, values))
        parts = jnp.where(is_found, jnp.where(values == 0.0, 0.0, values), worst), jnp.where(is_found, best, -1)
        return [tile.put(whole, _BY_QUERY, part) for whole, part in zip(found, parts, strict=True)]

    return list(over_tiles((batch, n), tile_shape((batch, n), m + d, jax_arrays.tile_size(corpus)), strip, nothing))
