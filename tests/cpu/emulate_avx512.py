"""Imported before nearfar, this gives an AVX2 processor the 512-bit kernels, with VNNI.

LLVM splits the wide vectors by itself. Only the byte product has no narrower form, and is spelt out.
"""

from unittest import mock

from llvmlite import ir
from numba.core import codegen

features = codegen.get_host_cpu_features() + ",+avx512bw,+avx512vnni"
with mock.patch.object(codegen, "get_host_cpu_features", return_value=features):
    from nearfar.engines.cpu.registers import Register
    from nearfar.engines.cpu.search import byte_products


def byte_products_by_hand(name, kind, *arguments):
    assert "vpdpbusd.512" in name
    assert kind == ir.VectorType(ir.IntType(32), 16)
    sums, unsigned, signed = map(Register, arguments)
    for shift in (0, 8, 16, 24):
        sums += ((unsigned >> shift) & 255) * ((signed << (24 - shift)) >> 24)
    return sums.value


byte_products.call = byte_products_by_hand
