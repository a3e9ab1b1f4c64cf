"""Compiles every kernel for one card without a GPU, and prints what each binary needs, as JSON.

It is a program of its own because a process either interprets Triton or compiles it.
"""

import json
import sys
from importlib import import_module
from unittest import mock

import torch

import nearfar as nf
from nearfar.engines.gpu import programs
from nearfar.engines.gpu.search import listed, merging, routes
from nearfar.engines.gpu.search.keys import order_of
from nearfar.engines.gpu.search.tasks import Operand
from nearfar.engines.search import Search
from nearfar.frameworks.torch import kernels
from nearfar.frameworks.torch.search import library
from nearfar.metrics.catalogue import METRICS
from nearfar.metrics.definition import Params

CARD = programs.Card(ordinal=-1, capability=int(sys.argv[1]), processors=108, shared_bytes=int(sys.argv[2]))
binaries = []


def compile_instead(program, tensors):
    for launch in program.launches:
        binary = launch.compile(CARD)
        binaries.append({"name": binary.name, "shared_bytes": binary.metadata.shared, "ptx": binary.asm["ptx"]})


def pattern_module(engine, name, device):
    return import_module(f"nearfar.engines.gpu.{name}")


def run(function, *shapes, dtype=torch.float32, backward=True, **keywords):
    """Nothing touches the tensors, so their size costs nothing."""
    inputs = [torch.empty(shape, dtype=dtype, requires_grad=backward) for shape in shapes]
    out = function(*inputs, **keywords)
    if backward:
        torch.autograd.grad(out, inputs[0], torch.empty_like(out))


with (
    nf.engine("gpu"),
    mock.patch.object(programs, "card", return_value=CARD),
    mock.patch.object(programs.Program, "run", compile_instead),
    mock.patch.object(kernels, "pattern_module", pattern_module),
    mock.patch.object(library, "pattern_module", pattern_module),
):
    run(nf.cosine_similarity, (1, 768), (4096, 768), dtype=torch.bfloat16)
    run(nf.vector_norm, (5_000_001,), p=-1.7, backward=False)
    run(nf.cdist, (2048, 128), (2048, 128), metric="cityblock")
    run(nf.cdist, (2048, 768), (2048, 768), metric="euclidean")
    run(nf.pdist, (2, 9, 5), metric="cosine")
    run(nf.cdist, (4096, 64), metric="dot", dtype=torch.float64, backward=False)
    run(nf.knn, (4096, 128), (65_536, 128), k=10, backward=False)
    run(nf.knn, (65_536, 3), metric="cityblock", k=16, backward=False)
    run(nf.knn, (65_536, 3), (20, 3), metric="cosine", k=1, backward=False)
    run(nf.logsumexp, (100_000, 3), (100_000, 3), metric="sqeuclidean", scale=-1.0)
    # The results of a search that has not run cannot be used, so these are planned by themselves.
    search = Search(METRICS["jensenshannon"], Params(), *["float32"] * 3)
    rows, columns = torch.empty(1, 4096, 6), torch.empty(4096, 1, dtype=torch.int64)
    operand = Operand(rows.shape, (rows.stride(), True), False)
    routes.radius_programs(search, -1, operand, operand, None)[0].counting.run(())
    merging.merging_program(order_of(search.metric), "float32", -1, 1).run(())
    listed.gradients(search, rows[0], rows[0], None, columns, torch.empty(4096, 1), (False, True))
print(json.dumps(binaries))
