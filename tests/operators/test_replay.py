"""A repeated call skips its planning, and must still answer as a first call would."""

import numpy as np
import pytest
import torch

import nearfar as nf
from nearfar.compat import torch as drop_ins
from nearfar.operators import all_pairs
from nearfar.testing import OPERATORS, Backend, cases, to_float64

X, Y = (np.random.default_rng(seed).standard_normal((5, 5), np.float32) for seed in (0, 1))
CPU = [Backend(framework, "cpu") for framework in ("numpy", "torch")]


@pytest.mark.parametrize(
    "case", [one for one in cases(OPERATORS.values(), ["float32"], ()) if one.backend in CPU], ids=str
)
def test_a_repeated_call_reads_its_own_arrays(case):
    sample = case.operator.samples()[0]
    for factor in (1.0, -0.5, 0.75):
        case.check(*(factor * array for array in sample.arrays()), **sample.keywords)


@pytest.mark.parametrize("backend", CPU, ids=str)
def test_a_repeated_call_is_not_planned_again(backend, monkeypatch):
    x, y = backend.array(X), backend.array(Y)
    first = nf.cdist(x, y, "cityblock")
    monkeypatch.delattr(all_pairs, "plan_all_pairs")
    np.testing.assert_array_equal(nf.cdist(y, x, "cityblock").T, first)


@pytest.mark.parametrize("backend", CPU, ids=str)
def test_calls_that_only_look_alike_are_told_apart(backend):
    x, y = backend.array(X), backend.array(Y)
    gaps = np.abs(X[:, None] - Y)
    for _ in range(3):
        assert not to_float64(nf.cdist(x, x)).diagonal().any()
        np.testing.assert_allclose(nf.cdist(x, y), np.linalg.norm(gaps, axis=-1), 1e-5)
        np.testing.assert_allclose(nf.cdist(x.T, y.T), np.linalg.norm(X.T[:, None] - Y.T, axis=-1), 1e-5)
        np.testing.assert_allclose(nf.cdist(x, y, p=1), gaps.sum(-1), 1e-5)
        np.testing.assert_allclose(nf.vector_norm(x, axis=1), np.linalg.norm(X, axis=1), 1e-5)
        np.testing.assert_allclose(nf.vector_norm(x, p=1), np.abs(X).sum(), 1e-5)
        with pytest.raises(TypeError, match="axis must be an integer"):
            nf.vector_norm(x, axis=1.0)
        with nf.engine("gpu"), pytest.raises(ValueError, match="gpu engine needs"):
            nf.cdist(x, y)


def test_a_repeated_call_follows_the_state_of_pytorch():
    x, y = torch.tensor(X), torch.tensor(Y)
    halves, whole = x.bfloat16(), x.to(torch.int16)
    for _ in range(3):
        assert not nf.cdist(x, y).requires_grad
        assert nf.cdist(x, y.clone().requires_grad_()).requires_grad
        with torch.no_grad():
            assert not nf.cdist(x, torch.nn.Parameter(y)).requires_grad
        torch.testing.assert_close(nf.paired(x, torch._neg_view(y)), nf.paired(x, -y))
        with torch.autocast("cpu"):
            assert drop_ins.cdist(halves, halves).dtype is torch.float32
        assert drop_ins.cdist(halves, halves).dtype is torch.bfloat16
        assert drop_ins.pairwise_distance(whole, whole).dtype is torch.float32
        torch.set_default_dtype(torch.float64)
        try:
            assert drop_ins.pairwise_distance(whole, whole).dtype is torch.float64
        finally:
            torch.set_default_dtype(torch.float32)


def test_an_option_that_can_change_is_read_each_time():
    x, p = torch.tensor(X), torch.tensor(1.0)
    for order in (1.0, 1.0, 2.0):
        torch.testing.assert_close(drop_ins.vector_norm(x, p.fill_(order)), torch.linalg.vector_norm(x, order))
