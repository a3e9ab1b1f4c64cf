"""Runs the GPU engine's programs on CPU tensors, under Triton's interpreter.

The interpreter is brought closer to a card where the kernels rely on one: fused multiply-adds
round once, bfloat16 rounds to nearest, and tensor cores truncate as `bounds` says that they may.
"""

from contextlib import ExitStack
from importlib import import_module

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from nearfar.engines.gpu import all_pairs, logsumexp, paired, programs
from nearfar.engines.gpu.search import listed, merging, routes
from nearfar.frameworks.torch import derivatives, kernels, library, search

# With two processors, a few hundred rows fill the card.
CARD = programs.Card(ordinal=-1, capability=90, processors=2, shared_bytes=232_448)


def _view(tensors, buffer):
    if buffer is None or buffer.slot:
        return buffer and tensors[buffer.slot].detach()
    return tensors[0][buffer.offset :].view(getattr(torch, buffer.type_name))


def _run(program, tensors):
    core = interpreter._patch_lang(tl.zeros.fn)  # what Triton's own functions call
    with np.errstate(all="ignore"), ExitStack() as stack:
        stack.callback(core.restore)
        for launch in program.launches:
            launch.kernel[(launch.count,)](*(_view(tensors, buffer) for buffer in launch.buffers), *launch.values)


def _wide(handle):
    if handle.dtype.scalar == tl.bfloat16:
        return (handle.data.astype(np.uint32) << 16).view(np.float32).astype(np.float64)
    return handle.data.astype(np.float64)


def _dot(builder, first, second, total, *precision):
    first, second, result = _wide(first), _wide(second), total.data
    if result.dtype == np.float64:
        return TensorHandle(first @ second + result, tl.float64)
    for start in range(0, len(second), 16):
        exact = first[:, start : start + 16] @ second[start : start + 16] + result
        result = (exact.view(np.int64) >> 29 << 29).view(np.float64).astype(np.float32)
    return TensorHandle(result, tl.float32)


def _fma(builder, first, second, third):
    wide = np.float64 if third.data.dtype == np.float32 else np.longdouble
    return TensorHandle(
        (first.data.astype(wide) * second.data + third.data).astype(third.data.dtype), third.dtype.scalar
    )


def _with_rounded_bfloat16(cast):
    def rounded(builder, source, target):
        if target.scalar == tl.bfloat16:
            return TensorHandle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)
        if source.dtype.scalar == tl.bfloat16:
            source = TensorHandle(_wide(source), tl.float64)
        return cast(builder, source, target)

    return rounded


def forget_programs():
    for module in (paired, all_pairs, logsumexp, routes, merging, listed):
        for cached in vars(module).values():
            getattr(cached, "cache_clear", int)()


def take_cpu_tensors(patch):
    """Makes the engine named "gpu" take CPU tensors, in every module that asks for an engine."""
    find = kernels.pattern_module

    def pattern_module(engine, pattern, device):
        return import_module(f"nearfar.engines.gpu.{pattern}") if engine == "gpu" else find(engine, pattern, device)

    for module in (kernels, library, derivatives, search.library, search.gradients):
        patch(module, "pattern_module", pattern_module)


def install(patch):
    patch.setattr(programs, "card", lambda ordinal: CARD)
    patch.setattr(programs.Program, "run", _run)
    take_cpu_tensors(patch.setattr)
    patch.setattr(libdevice, "fast_log2f", lambda value: tl.log2(value))
    patch.setattr(InterpreterBuilder, "create_dot", _dot)
    patch.setattr(InterpreterBuilder, "create_fma", _fma)
    patch.setattr(InterpreterBuilder, "cast_impl", _with_rounded_bfloat16(InterpreterBuilder.cast_impl))
    # Its checks for integer overflow fire only in debug mode, and cost a third of the time.
    patch.setattr(TritonSemantic, "binary_op_sanitize_overflow_impl", lambda *operands: None)
    # The interpreter patches the language again at every call within a kernel, which is most of its time.
    patch.setattr(interpreter.InterpretedFunction, "__call__", lambda self, *args, **kw: self.rewrite()(*args, **kw))
