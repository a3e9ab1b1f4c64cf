"""Transforms of the searches with padding, broadcasts and a set against itself. The table's samples have the rest."""

import math

import pytest
import torch
from torch import func
from torch.autograd import gradcheck, gradgradcheck
from torch.fx.experimental.proxy_tensor import make_fx

import nearfar as nf
from nearfar.engines.portable.pairs import Pairs
from nearfar.testing.search_calls import assert_same_bits

X_LENGTHS, Y_LENGTHS = [6, 4], [2, 7]


def finite(values):
    return torch.where(values.isinf(), 0.0, values)


def points(*shape, lengths=None, dtype=torch.float64):
    rows = torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(math.prod(shape)))
    if lengths:
        rows[..., torch.arange(shape[-2]) >= torch.tensor(lengths)[:, None], :] = math.nan
    return rows


def padded_knn(x, y, x_lengths=X_LENGTHS, y_lengths=Y_LENGTHS):
    return finite(nf.knn(x, y, k=3, query_lengths=x_lengths, corpus_lengths=y_lengths).values)


PADDED = points(2, 6, 2, lengths=X_LENGTHS), points(2, 7, 2, lengths=Y_LENGTHS)
CALLS = {
    "padded": (padded_knn, PADDED),
    "itself": (lambda x: finite(nf.knn(x, k=4, query_lengths=X_LENGTHS).values), PADDED[:1]),
    "one corpus": (lambda x, y: padded_knn(x, y, y_lengths=None), (PADDED[0], points(7, 2))),
    "one set of queries": (lambda x, y: padded_knn(x, y, x_lengths=None), (points(6, 2), PADDED[1])),
    "index": (lambda x, index=nf.Index(points(7, 2)): index.knn(x, k=2).values, (points(6, 2),)),  # noqa: B008
    "chamfer": (lambda x, y: nf.chamfer(x, y, "euclidean", x_lengths=X_LENGTHS, y_lengths=Y_LENGTHS), PADDED),
}
RADIUS = (lambda x, y: nf.radius(x, y, r=1.5, query_lengths=X_LENGTHS, corpus_lengths=Y_LENGTHS).values, PADDED)


def moving(inputs):
    return tuple(one.clone().requires_grad_() for one in inputs)


def with_gradients(function, inputs, *others):
    inputs = moving(inputs)
    out = function(*inputs, *others)
    return out, torch.autograd.grad(out.sin().sum(), inputs)


@pytest.mark.parametrize("name", [*CALLS, "radius"])
def test_against_finite_differences(name):
    function, inputs = CALLS.get(name, RADIUS)
    assert gradcheck(function, moving(inputs), fast_mode=True, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(function, moving(inputs), fast_mode=True, check_fwd_over_rev=True)


@pytest.mark.parametrize("name", CALLS)
def test_padding_spoils_no_second_derivative(name):
    function, (x, *others) = CALLS[name]

    def total(x):
        return function(x, *others).sin().sum()

    expected = torch.autograd.functional.hessian(total, x)
    assert expected.isfinite().all()
    for outer, inner in ((func.jacrev, func.jacfwd), (func.jacfwd, func.jacfwd), (func.jacfwd, func.jacrev)):
        torch.testing.assert_close(outer(inner(total))(x), expected)


@pytest.mark.parametrize("name", CALLS)
def test_vmap_gives_what_a_loop_gives(name):
    function, inputs = CALLS[name]
    everything = func.grad_and_value(lambda *rows: function(*rows).sin().sum(), tuple(range(len(inputs))))
    for axes in {(0, None), (None, -1), (-1, 0)} if len(inputs) == 2 else {(1,)}:
        items = [
            [one if axis is None else one + shift for one, axis in zip(inputs, axes, strict=True)] for shift in (0, 1)
        ]
        batch = [a if axis is None else torch.stack([a, b], axis) for a, b, axis in zip(*items, axes, strict=True)]
        gradients, values = func.vmap(everything, axes)(*batch)
        for at, item in enumerate(items):
            torch.testing.assert_close((tuple(one[at] for one in gradients), values[at]), everything(*item))


def test_vmap_over_lengths():
    x, y, lengths = points(6, 2), points(7, 2), torch.tensor([0, 2, 6])
    for name in ("query_lengths", "corpus_lengths"):
        mapped = func.vmap(lambda one, name=name: nf.knn(x, y, k=3, **{name: one}))(lengths)
        assert_same_bits(mapped, nf.knn(x.expand(3, 6, 2), y.expand(3, 7, 2), k=3, **{name: lengths}))


def test_every_route_gives_the_engines_bits():
    x, y = points(9, 40, dtype=torch.float32), points(30, 40, dtype=torch.float32)

    def values(x):
        return nf.knn(x, y, "cosine", k=5).values

    found = values(*moving([x])), func.vmap(values)(x[None])[0], func.vjp(values, x)[0], func.jvp(values, (x,), (x,))[0]
    assert_same_bits(found, [values(x)] * 4)


@pytest.mark.parametrize(("first", "later", "is_portable"), [("portable", "cpu", True), ("cpu", "portable", False)])
def test_backward_follows_its_forward(first, later, is_portable, monkeypatch):
    with nf.engine(first):
        out = padded_knn(*moving(PADDED)).sum()
    calls, gradients = [], Pairs.gradients
    monkeypatch.setattr(Pairs, "gradients", lambda *arguments: calls.append(1) or gradients(*arguments))
    with nf.engine(later):
        out.backward()
    assert bool(calls) == is_portable


@pytest.mark.filterwarnings("error::UserWarning")
def test_one_compiled_graph_for_every_size_and_k():
    def function(x, y, lengths, k):
        return finite(nf.knn(x, y, k=k, query_lengths=lengths).values) + finite(
            nf.knn(x, k=k, query_lengths=lengths)[0]
        )

    torch.compiler.reset()
    optimized = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, lengths, n, m, d, k in (("default", [6, 2], 6, 7, 3, 4), ("fail_on_recompile", [1, 9, 5], 9, 6, 4, 8)):
        arguments = (points(len(lengths), n, d, lengths=lengths), points(m, d)), torch.tensor(lengths), k
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(with_gradients(optimized, *arguments), with_gradients(function, *arguments))


def test_radius_runs_between_compiled_graphs():
    torch.compiler.reset()
    function, inputs = RADIUS
    torch.testing.assert_close(
        with_gradients(torch.compile(function, backend="eager"), inputs), with_gradients(*RADIUS)
    )


def test_radius_names_why_it_cannot_be_mapped():
    with pytest.raises(ValueError, match=r"radius cannot run under vmap.*size depends on the data"):
        func.vmap(lambda x: nf.radius(x, r=1))(points(2, 6, 2))


@pytest.mark.filterwarnings("error:.*autograd kernel was not registered")
def test_a_traced_graph_can_be_differentiated_later():
    graph = make_fx(lambda x, y: nf.knn(x, y, k=2).values)(torch.zeros(6, 2).double(), torch.zeros(7, 2).double())
    inputs = points(6, 2), points(7, 2)
    torch.testing.assert_close(with_gradients(graph, inputs), with_gradients(lambda x, y: nf.knn(x, y, k=2)[0], inputs))
