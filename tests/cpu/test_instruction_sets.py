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


@pytest.mark.skipif(HOST & AVX512 != AVX2, reason="for an AVX2 processor that cannot run that form itself")
def test_the_widest_form_emulated(python):
    script = f"""
        import runpy
        runpy.run_path({str(CHECKS.with_name("emulate_avx512.py"))!r})
        runpy.run_path({str(CHECKS)!r}, run_name="__main__")
    """
    assert python(script) == "64"


@pytest.mark.skipif("sse2" not in HOST, reason="Numba compiles only for the host's architecture")
@pytest.mark.parametrize(("more", "instruction"), [({"avx512vnni"}, "vpdpbusd"), (set(), "vpmaddubsw")])
def test_the_widest_forms_compile_to_their_own_instructions(python, tmp_path, more, instruction):
    script = """
        from nearfar.engines.cpu import kernel
        from nearfar.engines.cpu.search import scan
        from nearfar.metrics.catalogue import METRICS

        kernel.compiled(scan.scan_many_bytes, METRICS["dot"], "float32", "float32", "float32", False)
        print(*(one.library.get_asm_str() for one in kernel.kernels.values()))
    """
    flags = {"NUMBA_CPU_NAME": "skylake-avx512", "NUMBA_CPU_FEATURES": ",".join(f"+{one}" for one in AVX512 | more)}
    lines = [line for line in python(script, NUMBA_CACHE_DIR=str(tmp_path), **flags).splitlines() if "zmm" in line]
    assert len({line.split()[-1] for line in lines if "vfmadd" in line}) >= 24
    assert sum(instruction in line for line in lines) >= 24
