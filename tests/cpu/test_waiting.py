"""What is compiled, when, and what a later process finds on disk."""

CALLS = """
    import numba.core.event
    import numpy as np
    import nearfar as nf
    from nearfar.engines.cpu.kernel import kernels

    compilations = numba.core.event.RecordingListener()
    numba.core.event.register("numba:compile", compilations)
    for shape, axis in [((3, 4), 1), ((1000, 3), 1), ((5, 700, 9), 1), ((300_000,), 0), ((0, 4), 1)]:
        x = np.ones(shape, np.float32)
        read_only = np.broadcast_to(x, shape)
        assert (nf.paired(x, read_only[::-1], "cityblock", axis=axis) == 0).all()
        assert (nf.paired(x.T, -x.T, "cityblock", axis=-1 - axis) == 2 * shape[axis]).all()
    for n, m, d in [(1, 500, 300), (200, 300, 3), (70, 50, 90)]:
        x, y = np.ones((n, d), np.float32), np.zeros((m, d), np.float32)
        assert (nf.cdist(x, y, "cityblock") == d).all()
        assert not nf.cdist(y, metric="cityblock").any() and not nf.pdist(y[None], "cityblock").any()
    print(len(kernels), sum(event.is_start for _, event in compilations.buffer))
"""


def test_one_kernel_serves_every_shape_and_a_later_process_loads_it(python, tmp_path):
    assert python(CALLS, NUMBA_CACHE_DIR=str(tmp_path)) == "2 2"
    assert python(CALLS, NUMBA_CACHE_DIR=str(tmp_path)) == "2 0"


def test_importing_compiles_nothing_and_loads_no_framework(python):
    script = """
        import sys
        import nearfar
        from nearfar.engines.cpu.kernel import kernels
        print(kernels, {"torch", "jax", "triton"} & set(sys.modules))
    """
    assert python(script) == "{} set()"
