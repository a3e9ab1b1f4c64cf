"""The portable engine: bounded tiles of a framework's own array operations.

It makes no float64 of its own, never reads a value back to the host and writes nothing in place,
so it runs on any device and every transform of the framework can trace it. Beside `forward` and
`backward`, each pattern has `tangent` for forward mode. Given `Dual` arrays, `backward` also returns
its own derivative. A traced graph has no loops, so tracers pass `tiled=False`.
"""
