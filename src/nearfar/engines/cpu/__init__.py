"""The CPU engine: SIMD kernels that Numba compiles for the host."""
