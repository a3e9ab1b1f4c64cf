"""Compiles every kernel for one card without a GPU, and prints what each binary needs, as JSON.

It is a program of its own because a process either interprets Triton or compiles it.
"""

import json
import sys
from unittest import mock

import torch

import nearfar as nf
from nearfar.engines.gpu import all_pairs, paired, programs, search
from nearfar.frameworks.torch import kernels
from nearfar.frameworks.torch.search import library

CARD = programs.Card(ordinal=-1, capability=int(sys.argv[1]), processors=108, shared_bytes=int(sys.argv[2]))
binaries = []


def compile_instead(program, tensors):
    for launch in program.launches:
        binary = launch.compile(CARD)
        binaries.append({"name": binary.name, "shared_bytes": binary.metadata.shared, "ptx": binary.asm["ptx"]})


def run(function, *shapes, dtype=torch.float32, backward=True, **keywords):
    """Nothing touches the tensors, so their size costs nothing."""
    inputs = [torch.empty(shape, dtype=dtype, requires_grad=backward) for shape in shapes]
    out = function(*inputs, **keywords)
    if backward:
        torch.autograd.grad(out, inputs[0], torch.empty_like(out))


with (
    mock.patch.object(programs, "card", return_value=CARD),
    mock.patch.object(programs.Program, "run", compile_instead),
    mock.patch.object(kernels, "pattern_module", lambda _, name, __: paired if name == "paired" else all_pairs),
    mock.patch.object(library, "pattern_module", return_value=search),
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
print(json.dumps(binaries))
