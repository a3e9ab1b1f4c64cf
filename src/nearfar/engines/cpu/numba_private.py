"""Every part of Numba that nearfar uses and Numba does not document."""

import pickle
from collections.abc import Callable
from typing import Any, TypeAlias

import numba
from llvmlite import ir
from numba.core import cgutils, codegen, compiler, registry
from numba.core.compiler_lock import global_compiler_lock
from numba.misc.appdirs import user_cache_dir

Compiled: TypeAlias = Any  # its `entry_point` is the function, and lives as long as it does

compiler_lock = global_compiler_lock


def target_processor() -> tuple[str, str]:
    """The name and the features of the processor that Numba compiles for, with "" for the host's name."""
    features = numba.config.CPU_FEATURES
    return numba.config.CPU_NAME or "", codegen.get_host_cpu_features() if features is None else features


def user_cache_folder() -> str:
    return str(user_cache_dir("numba", appauthor=False))


def compile_function(function: Callable[..., None], argument_types: tuple[Any, ...]) -> Compiled:
    """Like `njit(nogil=True)`, which under NUMBA_DISABLE_JIT would hand back a function that cannot run."""
    options = {"nopython": True, "nogil": True, "no_cfunc_wrapper": True, "_nrt": False}
    dispatcher = registry.CPUDispatcher(function, targetoptions=options)
    dispatcher.compile(argument_types)
    return dispatcher.overloads[argument_types]


def return_pending_error(context: Any, emitter: Any) -> None:
    """Leave a compiled function with the Python exception that is already set."""
    context.call_conv.return_exc(emitter)


def native_address(compiled: Compiled) -> int:
    """Of the function behind the entry point, for `call_native`."""
    return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name))


def call_native(emitter: Any, address: Any, pointers: list[Any]) -> None:
    """Call such a function, which returns None and raises nothing."""
    outcomes = [cgutils.alloca_once(emitter, cgutils.voidptr_t) for _ in ("result", "exception")]
    signature = ir.FunctionType(ir.IntType(32), [one.type for one in (*outcomes, *pointers)])
    emitter.call(emitter.inttoptr(address, signature.as_pointer()), [*outcomes, *pointers])


def to_bytes(compiled: Compiled) -> bytes:
    return pickle.dumps(compiled._reduce())


def from_bytes(content: bytes) -> Compiled:
    """Numba's own cache would first load every implementation that Numba has, which takes a third of a second."""
    return compiler.CompileResult._rebuild(registry.cpu_target.target_context, *pickle.loads(content))
