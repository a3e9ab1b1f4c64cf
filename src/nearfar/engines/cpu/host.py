"""The vector unit of the processor that Numba compiles for: the host, unless NUMBA_CPU_NAME is set."""

import platform

from nearfar.engines.cpu.numba_private import target_processor

NAME, FEATURES = target_processor()

_present = {feature[1:] for feature in FEATURES.split(",") if feature.startswith("+")}
_is_arm = platform.machine().lower() in ("arm64", "aarch64")

VECTOR_BYTES = 64 if "avx512bw" in _present else 32 if "avx2" in _present else 16
VECTOR_REGISTERS = 32 if _is_arm or VECTOR_BYTES == 64 else 16
CONVERTS_HALVES = _is_arm or "f16c" in _present
FUSES_PRODUCTS = _is_arm or "fma" in _present
MULTIPLIES_BYTES = VECTOR_BYTES > 16  # x86 from AVX2 on
SUMS_BYTE_PRODUCTS = ("avx512vnni" if VECTOR_BYTES == 64 else "avxvnni") in _present  # in one instruction
CACHE_LINE = 64

ITEM_BYTES = {
    **dict.fromkeys(("bool", "int8", "uint8"), 1),
    **dict.fromkeys(("int16", "uint16", "float16", "bfloat16"), 2),
    **dict.fromkeys(("int32", "uint32", "float32"), 4),
    **dict.fromkeys(("int64", "uint64", "float64"), 8),
}


def lane_count(working_type: str) -> int:
    return VECTOR_BYTES // ITEM_BYTES[working_type]
