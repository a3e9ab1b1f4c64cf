"""Runs a metric's preparation on a call's arrays, with the parameter that the caller gave for it."""

from functools import partial
from typing import Any, cast

import numpy as np

from nearfar.engines.job import Array
from nearfar.frameworks import numpy
from nearfar.frameworks.caching import is_compiling, uncompiled
from nearfar.frameworks.dispatch import Framework, framework_of
from nearfar.metrics.catalogue import Measure
from nearfar.metrics.definition import Params
from nearfar.metrics.preparation import Parameter, Preparation, Preparer, RowOps
from nearfar.operators.plans import aligned, broadcast, check_sets
from nearfar.operators.result_types import input_type, resolve_types
from nearfar.operators.row_ops import FrameworkRowOps

_LARGEST = {name: float(np.finfo(name).max) for name in ("float32", "float64")}


def _row_ops(framework: Framework, like: Array, working_type: str) -> RowOps:
    return cast(RowOps, FrameworkRowOps(framework, like, working_type))


def _known(value: Array, name: str) -> Array:
    """As a float64 NumPy array."""
    known = framework_of(value).known_values(value)
    if known is None:
        raise TypeError(f"VI is factorised on the host, so {name} must be neither traced nor differentiated")
    return known


def _is_weight(values: Array, working_type: str) -> Array:
    return (values >= 0.0) & (values <= _LARGEST[working_type])


def _check_values(parameter: Parameter, values: Array, name: str, working_type: str) -> None:
    if parameter.rank == 2:
        expected, is_right = "finite", np.isfinite(values)
    elif parameter.is_positive:
        expected, is_right = "above 0", values > 0
    else:
        expected, is_right = f"at least 0 and finite in {working_type}", _is_weight(values, working_type)
    if not is_right.all():
        place = np.argwhere(~is_right)[0]
        raise ValueError(f"{name} must be {expected}, got {values[tuple(place)]} at {place.tolist()}")


def _estimated(parameter: Parameter, ops: RowOps, sets: tuple[Array, ...]) -> Array:
    name = parameter.name
    if not sets or any(rows.ndim != 2 for rows in sets) or parameter.estimate is None:
        raise TypeError(f"this metric needs {name}, which only cdist and pdist estimate, from input with no batch axes")
    rows = ops.joined([ops.cast(one, ops.widest_type).T for one in sets]).T
    if len(rows) < 2:
        raise ValueError(f"{name} cannot be estimated from {len(rows)} rows: pass {name}")
    if parameter.rank == 1:
        return parameter.estimate(ops, rows)
    rows = _known(rows, "the rows from which it is estimated")
    return parameter.estimate(_row_ops(numpy, rows, "float64"), rows)


def _checked(parameter: Parameter, value: Any, name: str, framework: Framework, ops: RowOps, d: int) -> Array:
    owner = framework_of(value)
    if owner is not framework and owner is not numpy:
        raise TypeError(f"{name} must be a list, a NumPy array or of the rows' framework, got an array of {owner.NAME}")
    if owner is not framework and is_compiling():  # the compiler cannot read a NumPy array's type
        owner, value = framework, ops.adopted(value)
    value = owner.adopt(value, name)
    input_type(owner, value.dtype, name)
    if tuple(value.shape) != (d,) * parameter.rank:
        raise ValueError(f"{name} must have shape {(d,) * parameter.rank} for {d} features, got {tuple(value.shape)}")
    if parameter.rank == 2:
        value = _known(value, name)
        _check_values(parameter, value, name, ops.working_type)
        return value
    # Values that only a wait for a device or a compiler could show are not refused, but give NaN.
    if not is_compiling() and (known := owner.known_values(value, waits=False)) is not None:
        _check_values(parameter, known, name, ops.working_type)
    value = ops.cast(value, ops.widest_type) if owner is framework else ops.adopted(value.astype(np.float64))
    return ops.where(value > 0.0 if parameter.is_positive else _is_weight(value, ops.working_type), value, np.nan)


def _in_blocks(framework: Framework, prepare: Preparer, rows: Array) -> Array:
    """A preparation makes many temporaries, which should stay in the cache."""
    if not framework.is_concrete(rows) or getattr(rows, "requires_grad", False) or 0 in rows.shape:
        return prepare(rows)
    flat, d = rows.reshape((-1, rows.shape[-1])), rows.shape[-1]
    step = max(framework.arrays.tile_size(rows) // d, 1)
    blocks = [prepare(flat[top : top + step]) for top in range(0, len(flat), step)]
    whole = framework.xp.concatenate(blocks) if len(blocks) > 1 else blocks[0]
    return whole.reshape((*rows.shape[:-1], -1))


def _at_once(
    framework: Framework, preparation: Preparation, params: Params, working_type: str, value: Array, rows: Array
) -> Array:
    ops = _row_ops(framework, rows, working_type)
    return preparation.start(ops, value, params)(ops.cast(rows, working_type))


def preparer(
    framework: Framework, measure: Measure, params: dict[str, Any], like: Array, working_type: str, *sets: Array
) -> Preparer:
    """For rows as long as those of `like`, on its device. A missing parameter is estimated from any `sets`."""
    preparation, ops = measure.preparation, _row_ops(framework, like, working_type)
    assert preparation is not None
    parameter, value, quiet = preparation.parameter, None, framework.arrays.quiet
    if parameter and parameter.rank == 2 and is_compiling():
        return uncompiled(preparer)(framework, measure, params, like, working_type, *sets)
    with quiet():
        if parameter:
            value, name = params.get(parameter.name), parameter.name
            if value is None:
                value, name = _estimated(parameter, ops, sets), f"{name}, as estimated from the rows,"
            value = _checked(parameter, value, name, framework, ops, like.shape[-1])
        if framework.sealed and not (parameter and parameter.rank == 2):  # a matrix is factorised on the host
            return partial(framework.sealed(_at_once, framework, preparation, measure.params, working_type), value)
        prepare = preparation.start(ops, value, measure.params)

    def prepared(rows: Array) -> Array:
        with quiet():
            return _in_blocks(framework, lambda block: prepare(ops.cast(block, working_type)), rows)

    return prepared


def prepared_sets(
    framework: Framework,
    measure: Measure,
    params: dict[str, Any],
    x: Array,
    y: Array | None,
    names: tuple[str, str] = ("x", "y"),
    dtype: Any = None,
    estimated_from: tuple[Array, ...] = (),
) -> tuple[Array, Array]:
    """Sets of rows as the engines want them for this measure. A refusal names them as they were given."""
    if measure.preparation is None:
        return x, y
    y_shape, y_dtype = (None, None) if y is None else (tuple(y.shape), y.dtype)
    types = resolve_types(framework, x.dtype, y_dtype, dtype, framework.widest_float(x), names)
    check_sets(x.shape, y_shape, names)
    if y_shape:
        broadcast(*aligned(tuple(x.shape[:-2]), y_shape[:-2]), (tuple(x.shape), y_shape), names)
    prepare = preparer(framework, measure, params, x, types.working, *estimated_from)
    return prepare(x), None if y is None else prepare(y)
