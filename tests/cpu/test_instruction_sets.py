"""The kernels in each of their forms, by having Numba target other processors."""

from pathlib import Path

import pytest
from llvmlite.binding import get_host_cpu_features

CHECKS = Path(__file__).with_name("kernel_checks.py")
HOST = {feature for feature, present in get_host_cpu_features().items() if present}
AVX2 = {"avx", "avx2", "fma", "f16c"}
AVX512 = AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}


def target(name, features):
    """The host's own form needs no other name, and so shares its kernels with the other tests."""
    if features and features == HOST & AVX512:
        return {}
    return {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": ",".join(f"+{feature}" for feature in sorted(features))}


FORMS = [("generic", set(), 16), ("haswell", AVX2, 32), ("skylake-avx512", AVX512, 64)]


@pytest.mark.parametrize(("name", "features", "width"), [form for form in FORMS if form[1] <= HOST])
def test_each_form_that_this_processor_can_run(python, name, features, width):
    assert python(CHECKS, **target(name, features)) == str(width)


@pytest.mark.skipif("sse2" not in HOST, reason="Numba compiles only for the host's architecture")
def test_the_widest_form_compiles_to_its_own_registers(python, tmp_path):
    script = """
        from nearfar.engines.cpu import all_pairs_forward, kernel
        from nearfar.metrics.catalogue import METRICS

        kernel.compiled(all_pairs_forward.all_pairs_forward, METRICS["dot"], "float32", "float32", "float32")
        (assembly,) = kernel.dispatchers[0].inspect_asm().values()
        print(len({line.split()[-1] for line in assembly.splitlines() if "vfmadd" in line and "zmm" in line}))
    """
    flags = {"NUMBA_CPU_NAME": "skylake-avx512", "NUMBA_CPU_FEATURES": ",".join(f"+{one}" for one in AVX512)}
    assert int(python(script, NUMBA_CACHE_DIR=str(tmp_path), **flags)) >= 24
