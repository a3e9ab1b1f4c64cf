"""All that is used of JAX's experimental and internal interfaces. `tests/jax/test_jax_runtime.py` keeps it so."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive, concrete_or_error
from jax.interpreters import ad, batching, mlir

from nearfar.engines.job import Array
from nearfar.engines.portable.jax_arrays import quiet

Forms = Sequence[jax.ShapeDtypeStruct]


def with_buffers(function: Callable[..., None], forms: Forms, operands: Sequence[Array]) -> list[Array]:
    """Results that `function(results, operands)` writes when the program runs. It gets XLA's own buffers."""
    results: list[Array] = buffer_callback(lambda _, out, *given: function(out, given), list(forms))(*operands)
    return results


def known(value: Array) -> Array | None:
    """The array behind the tracers of derivatives. Under `jit` and `vmap` there is none."""
    try:
        return concrete_or_error(None, value)
    except jax.errors.ConcretizationTypeError:
        return None


def is_zero(tangent: Any) -> bool:
    return type(tangent) is ad.Zero


def zero_tangent(like: Array) -> Any:
    return ad.Zero(jax.typeof(like).to_tangent_aval())


is_linear_operand = ad.is_undefined_primal


def _varying_axes(value: Array) -> frozenset[Any]:
    axes: frozenset[Any] = jax.typeof(value).manual_axis_type.varying
    return axes


def gathered(value: Array) -> Array:
    """Whole on every device, if its type says how it is sharded."""
    sharding = jax.typeof(value).sharding
    return jax.reshard(value, sharding.update(spec=jax.P())) if any(sharding.spec) else value


def of_one_kind(values: Sequence[Array]) -> list[Array]:
    """As a primitive wants its operands: gathered and, inside `shard_map`, varying over the same axes."""
    axes = frozenset[Any]().union(*map(_varying_axes, values))
    return [jax.lax.pcast(gathered(one), tuple(axes - _varying_axes(one)), to="varying") for one in values]


def _abstract(forms: Callable[..., Forms], *operands: Any, **params: Any) -> list[Any]:
    like = max(operands, key=lambda operand: not operand.sharding.mesh.empty)
    whole = like.sharding.update(spec=jax.P())
    return [
        like.update(shape=form.shape, dtype=form.dtype, weak_type=False, sharding=whole)
        for form in forms(*operands, **params)
    ]


@quiet()
def _lowered(compute: Callable[..., Any], is_cpu: bool, context: Any, *operands: Any, **params: Any) -> Any:
    # A callback is no part of a program that is saved.
    has_host = is_cpu and not context.module_context.lowering_parameters.for_export
    plain = [jax.core.ShapedArray(operand.shape, operand.dtype) for operand in context.avals_in]
    return mlir.lower_fun(partial(compute, has_host, **params))(context.replace(avals_in=plain), *operands)


@quiet()
def _batched(rule: Callable[..., Any], operands: Sequence[Array], axes: Sequence[Any], **params: Any) -> Any:
    each = list(zip(operands, axes, strict=True))
    size = next(one.shape[axis] for one, axis in each if axis is not None)
    fronted = (one[None] if axis is None else jax.numpy.moveaxis(gathered(one), axis, 0) for one, axis in each)
    results = rule(size, *fronted, **params)
    return results, [0] * len(results)


def primitive(
    name: str,
    forms: Callable[..., Forms],
    compute: Callable[..., Sequence[Array]],
    mapped: Callable[..., Sequence[Array]],
    jvp: Callable[..., Any] | None = None,
    transpose: Callable[..., Any] | None = None,
) -> Callable[..., list[Array]]:
    """A new primitive with several results and one parameter, `call`, as the function that binds it.

    `forms(*operands)` gives the results' shapes and types. `compute(has_host, *operands)` is traced
    when a program is lowered, and learns whether callbacks can reach its buffers. `mapped(size, *operands)`
    has the mapped axis in front, with length 1 where there is none.
    """
    made = Primitive(name)
    made.multiple_results = True
    bind: Callable[..., list[Array]] = made.bind
    compiled = jax.jit(bind, static_argnames="call")

    def run(*operands: Array, call: Any) -> Any:
        with jax.disable_jit(False):
            return compiled(*operands, call=call)

    made.def_impl(run)
    made.def_abstract_eval(partial(_abstract, forms))
    mlir.register_lowering(made, partial(_lowered, compute, False))
    mlir.register_lowering(made, partial(_lowered, compute, True), platform="cpu")
    batching.primitive_batchers[made] = partial(_batched, mapped)
    if jvp and transpose:
        ad.primitive_jvps[made], ad.primitive_transposes[made] = jvp, transpose
    return lambda *operands, call: bind(*of_one_kind(operands), call=call)
