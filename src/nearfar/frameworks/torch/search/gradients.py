"""The first derivative of listed pairs on any engine: its paired backward, on bounded chunks of gathered rows.

That takes dozens of small operations, so an engine whose launches are costly has `gradients` of its own.
"""

from typing import Any

import torch

from nearfar.engines.job import Array, Needs
from nearfar.engines.search import Search
from nearfar.frameworks.listing import INDEX_SIZE, paired_job
from nearfar.frameworks.torch.derivatives import Gradients
from nearfar.frameworks.torch.kernels import pattern_module
from nearfar.frameworks.torch.search.row_sums import RowSums

# Elements in each of a chunk's half a dozen temporaries. On a CPU they stay in the outer cache; an
# accelerator needs more work to hide its launches.
_CPU_CHUNK_SIZE, _ACCELERATOR_CHUNK_SIZE = 2**20, 2**24


def chunk_pairs(like: Array) -> int:
    size = _CPU_CHUNK_SIZE if like.is_cpu else _ACCELERATOR_CHUNK_SIZE
    return max(size // (int(like.shape[-1]) + INDEX_SIZE), 1)


def gradients(
    search: Search, engine: str | None, x: Array, y: Array, rows: Array, columns: Array, grad: Array, needs: Needs
) -> Gradients:
    if 0 in (columns.numel(), y.numel()):
        return x.new_zeros(x.shape) if needs[0] else None, y.new_zeros(y.shape) if needs[1] else None
    (q, k), limit, x, y, grad = columns.shape, chunk_pairs(x), x.detach(), y.detach(), grad.detach()
    if fused := getattr(pattern_module(engine, "search", x.device.type), "gradients", None):
        return fused(search, x, y, rows, columns, grad, needs)  # type: ignore[no-any-return]
    if k > limit:
        rows = (torch.arange(q, device=x.device) if rows is None else rows).repeat_interleave(k)
        return gradients(search, engine, x, y, rows, columns.reshape(-1, 1), grad.reshape(-1, 1), needs)
    kernel: Any = pattern_module(engine, "paired", x.device.type)
    step = limit // k
    dx = x.new_empty(x.shape) if needs[0] and rows is None else None
    x_sums, y_sums = RowSums(len(x)), RowSums(len(y))
    for start in range(0, q, step):
        part = slice(start, start + step)
        targets = columns[part]
        is_found = targets >= 0
        # A missing pair adds 0 to any row. Spreading such pairs keeps each row's share of terms short.
        spread = torch.arange(targets.numel(), device=x.device).remainder_(len(y))
        targets = torch.where(is_found.reshape(-1), targets.reshape(-1), spread)
        first = (x[part] if rows is None else x.index_select(0, rows[part])).to(grad.dtype)[:, None]
        second = y.index_select(0, targets).to(grad.dtype).unflatten(0, is_found.shape)
        job = paired_job(search, first.shape, second.shape)
        residual = job.residual_shape and kernel.forward(job, first, second, True)[1]
        x_terms, y_terms = kernel.backward(job, first, second, residual, torch.where(is_found, grad[part], 0.0), needs)
        if dx is not None:
            dx[part] = x_terms[:, 0]
        elif needs[0]:
            x_sums.add(rows[part], x_terms[:, 0], len(first))
        if needs[1]:
            y_sums.add(targets, y_terms.flatten(0, 1), len(first))
    if needs[0] and dx is None:
        dx = x_sums.total().to(x.dtype)
    return dx, y_sums.total().to(y.dtype) if needs[1] else None
