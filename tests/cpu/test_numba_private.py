"""Numba's undocumented parts still mean what nearfar takes them to mean, and are used from one module."""

import re
from pathlib import Path

import numba
import pytest
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

import nearfar
from nearfar.engines.cpu import numba_private


def test_only_one_module_uses_them():
    """`cgutils` appears in Numba's guide to extending it."""
    undocumented = re.compile(r"numba\.(core|misc|cpython|np)\b(?! import cgutils\n)")
    users = [path for path in Path(nearfar.__file__).parent.rglob("*.py") if undocumented.search(path.read_text())]
    assert users == [Path(numba_private.__file__)]


@intrinsic
def _raise_if(_, flag):
    def emit(context, emitter, signature, values):
        with emitter.if_then(values[0]):
            python = context.get_python_api(emitter)
            state = python.gil_ensure()
            emitter.call(cgutils.get_or_insert_function(emitter.module, NO_MEMORY, "PyErr_NoMemory"), [])
            python.gil_release(state)
            numba_private.return_pending_error(context, emitter)
        return context.get_dummy_value()

    return numba.void(flag), emit


NO_MEMORY = ir.FunctionType(cgutils.voidptr_t, [])


def raising_if(flag):
    _raise_if(flag)


def test_a_function_survives_as_bytes_and_passes_on_an_exception():
    with numba_private.compiler_lock:
        compiled = numba_private.compile_function(raising_if, (numba.boolean,))
        loaded = numba_private.from_bytes(numba_private.to_bytes(compiled))
    for one in (compiled, loaded):
        assert one.entry_point(False) is None
        assert numba_private.native_address(one)
        with pytest.raises(MemoryError):
            one.entry_point(True)
