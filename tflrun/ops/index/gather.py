"""Operators that choose elements by data. An index out of range reads nothing and raises."""

import math

import numpy as np

from tflrun.core.ir import STRING, Operator, Shape
from tflrun.errors import require
from tflrun.kernels.expr import Position, Value, apply, constant, data_of
from tflrun.kernels.index.gather import Gather, as_rows, counting, overlay, take
from tflrun.kernels.index.sort import search
from tflrun.ops.elementwise.arithmetic import broadcast_shape
from tflrun.ops.registry import BYTES, FLOAT, INDICES, MOVABLE, Lowering, define, normal_axis, same_types, single
from tflrun.ops.shape.movement import ANY_TYPE, check_scalar

OUT_OF_RANGE = "an index is out of range"
_TOO_LONG = "a sequence is longer than its axis"


def check_indices(op: Operator, position: int) -> None:
    name = op.inputs[position].dtype.name
    require(name in ("int16", *INDICES), f"the indices must be signed integers, not {name}")


def in_range(indices: np.ndarray, lengths: Shape) -> bool:
    return bool(((indices >= 0) & (indices < lengths)).all())


def gathered(ctx: Lowering, x: Value, coordinates: Value, safe: bool) -> Value:
    """For each row of `coordinates`, what they name in the leading axes of `x`."""
    axes = coordinates.columns
    rows, columns = coordinates.size // axes, math.prod(x.shape[axes:])
    inputs = x.reshape((*x.shape[:axes], columns)), coordinates.reshape((rows, axes))
    return Gather((rows, columns), x.dtype, inputs, None if safe else ctx.error_flag(OUT_OF_RANGE))


def _surely_within(indices: Value, lengths: Shape) -> bool:
    known = data_of(indices)
    return known is not None and in_range(known, lengths)


def _infer_gather_nd(op: Operator) -> Shape:
    x, indices = op.inputs
    check_indices(op, 1)
    fits = x.rank and indices.rank and indices.shape[-1] <= x.rank and (x.size or not indices.size)
    require(fits, f"the indices {list(indices.shape)} do not fit the input {list(x.shape)}")
    return indices.shape[:-1] + x.shape[indices.shape[-1] :]


def gather_nd(op: Operator, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    require(in_range(indices, x.shape[: indices.shape[-1]]), OUT_OF_RANGE)
    return np.broadcast_to(x[tuple(np.moveaxis(indices, -1, 0))], op.output.shape)


def lower_gather_nd(op: Operator, ctx: Lowering, x: Value, indices: Value) -> Value:
    if indices.columns == 0:
        return x.broadcast(op.output.shape)
    return gathered(ctx, x, indices, _surely_within(indices, x.shape[: indices.columns]))


define("GATHER_ND", MOVABLE, _infer_gather_nd, gather_nd, lower_gather_nd, inputs=(2, 2), weights=(0,))


def _gather_axes(op: Operator) -> tuple[int, int]:
    """How many leading axes the input and the indices share, and the axis that is indexed."""
    x, indices = op.inputs
    axis, shared = normal_axis(op.options.get("axis", 0), x.rank), op.options.get("batch_dims", 0)
    shared += indices.rank if shared < 0 else 0
    fits = 0 <= shared <= min(axis, indices.rank) and x.shape[:shared] == indices.shape[:shared]
    fits = fits and (x.shape[axis] or not indices.size)
    require(
        fits, f"the indices {list(indices.shape)} do not fit axis {axis} of {list(x.shape)} with batch_dims {shared}"
    )
    return shared, axis


def _infer_gather(op: Operator) -> Shape:
    check_indices(op, 1)
    (shared, axis), (x, indices) = _gather_axes(op), op.inputs
    return x.shape[:axis] + indices.shape[shared:] + x.shape[axis + 1 :]


def _gather(op: Operator, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    shared, axis = _gather_axes(op)
    require(in_range(indices, (x.shape[axis],)), OUT_OF_RANGE)
    samples = np.ndindex(x.shape[:shared])
    return np.array([np.take(x[sample], indices[sample], axis - shared) for sample in samples], x.dtype)


def _lower_gather(op: Operator, ctx: Lowering, x: Value, indices: Value) -> Value:
    shared, axis = _gather_axes(op)
    samples, outer, length = math.prod(x.shape[:shared]), math.prod(x.shape[:axis]), x.shape[axis]
    count = indices.size // samples
    picks = indices.reshape((samples, 1, count)).broadcast((samples, outer // samples, count)).reshape((outer, count))
    rows = apply(
        f"x0 < 0 || x0 >= {length} ? -1 : x1 * {length} + (int)x0", np.int32, picks, Position.along(picks.shape, 0)
    )
    table = x.reshape((outer * length, x.size // (outer * length)))
    return gathered(ctx, table, rows.reshape((rows.size, 1)), _surely_within(indices, (length,)))


define("GATHER", MOVABLE, _infer_gather, _gather, _lower_gather, inputs=(2, 2), weights=(0,))


def _condition_shape(op: Operator) -> Shape:
    """SELECT lines a vector of conditions up with the first axis; SELECT_V2 broadcasts as usual."""
    condition, x, _ = op.inputs
    return condition.shape + (1,) * (x.rank - condition.rank) if op.name == "SELECT" else condition.shape


def _infer_select(op: Operator) -> Shape:
    condition, x, y = op.inputs
    require(condition.dtype == np.bool_, f"the condition must be bool, not {condition.dtype.name}")
    same_types([x, y])
    if all(operand.size == 1 for operand in (*op.inputs, op.output)):
        return op.output.shape
    if op.name == "SELECT_V2":
        return broadcast_shape(op.inputs)
    fits = x.shape == y.shape and condition.shape in (x.shape, x.shape[:1], ())
    require(fits, f"the shapes {[list(operand.shape) for operand in op.inputs]} do not fit together")
    return x.shape


for _name in ("SELECT", "SELECT_V2"):
    define(
        _name,
        ANY_TYPE,
        _infer_select,
        lambda op, condition, x, y: np.where(condition.reshape(_condition_shape(op)), x, y),
        lambda op, ctx, condition, x, y: apply("x0 ? x1 : x2", x.dtype, condition.reshape(_condition_shape(op)), x, y),
        inputs=(3, 3),
        main=1,
    )


def _hot_axis(op: Operator) -> int:
    axis, rank = op.options.get("axis", 0), op.inputs[0].rank
    require(-1 <= axis <= rank, f"the axis {axis} is out of range for {rank + 1} dimensions")
    return axis % (rank + 1)


def _infer_one_hot(op: Operator) -> Shape:
    indices, depth, on, off = op.inputs
    check_indices(op, 0)
    check_scalar(on, off, "on value")
    check_scalar(off, on, "off value")
    axis, count = _hot_axis(op), single(depth, "depth")
    require(count >= 0, f"the depth {count} must not be negative")
    return (*indices.shape[:axis], count, *indices.shape[axis:])


def _one_hot(op: Operator, indices: np.ndarray, depth: np.ndarray, on: np.ndarray, off: np.ndarray) -> np.ndarray:
    hot = indices.astype(np.int32)[..., None] == np.arange(depth.item())
    return np.where(np.moveaxis(hot, -1, _hot_axis(op)), on.reshape(()), off.reshape(()))


def _lower_one_hot(op: Operator, ctx: Lowering, indices: Value, _: Value, on: Value, off: Value) -> Value:
    axis = _hot_axis(op)
    spread = indices.reshape((*indices.shape[:axis], 1, *indices.shape[axis:]))
    place = Position.along(op.output.shape, axis)
    return apply("(int)x0 == x1 ? x2 : x3", on.dtype, spread, place, on.reshape(()), off.reshape(()))


define(
    "ONE_HOT",
    (*FLOAT, *BYTES, *INDICES, "bool"),
    _infer_one_hot,
    _one_hot,
    _lower_one_hot,
    inputs=(4, 4),
    main=2,
    host_inputs=(1,),
)


def _sequence_axes(op: Operator) -> tuple[int, int]:
    return op.options.get("batch_dim", 0), op.options.get("seq_dim", 0)


def _infer_reverse_sequence(op: Operator) -> Shape:
    (x, counts), (batch, time) = op.inputs, _sequence_axes(op)
    check_indices(op, 1)
    fits = batch != time and in_range(np.array([batch, time]), (x.rank,)) and counts.shape == (x.shape[batch],)
    require(fits, f"batch_dim {batch}, seq_dim {time} and the lengths {counts.describe()} do not fit {x.describe()}")
    return x.shape


def _reverse_sequence(op: Operator, x: np.ndarray, counts: np.ndarray) -> np.ndarray:
    result = np.moveaxis(x, _sequence_axes(op), (0, 1)).copy()
    require((counts <= result.shape[1]).all(), _TOO_LONG)
    for sequence, count in zip(result, np.maximum(counts, 0)):
        sequence[:count] = sequence[:count][::-1]
    return np.moveaxis(result, (0, 1), _sequence_axes(op))


def _lower_reverse_sequence(op: Operator, ctx: Lowering, x: Value, counts: Value) -> Value:
    batch, time = _sequence_axes(op)
    outer = x.shape[: max(batch, time) + 1]
    checked = apply(
        f"x0 > {outer[time]} ? fail(flag) : x0 < 0 ? 0 : x0", np.int32, counts, flag=ctx.error_flag(_TOO_LONG)
    )
    counts = ctx.store(checked).reshape((counts.size, *[1] * (len(outer) - batch - 1)))
    own = counting(math.prod(outer)).reshape(outer)
    mirrored = f"x0 + (x1 < x2 ? (x2 - 1 - x1 - x1) * {math.prod(outer[time + 1 :])} : 0)"
    return take(as_rows(x, len(outer)), apply(mirrored, np.int32, own, Position.along(outer, time), counts))


define(
    "REVERSE_SEQUENCE",
    (*FLOAT, "uint8", "int16", *INDICES),
    _infer_reverse_sequence,
    _reverse_sequence,
    _lower_reverse_sequence,
    inputs=(2, 2),
)


def _infer_hashtable_lookup(op: Operator) -> list[Shape]:
    wanted, keys, values = op.inputs
    fits = wanted.rank == 1 and keys.shape == values.shape[:1] != () and keys.size
    require(
        fits and wanted.dtype == keys.dtype == np.int32,
        f"{wanted.describe()} cannot be looked up in the keys {keys.describe()} of {values.describe()}",
    )
    return [wanted.shape + values.shape[1:], wanted.shape]


def _hashtable_lookup(op: Operator, wanted: np.ndarray, keys: np.ndarray, values: np.ndarray) -> list[np.ndarray]:
    places = keys[:-1].searchsorted(wanted)
    rows, hits = values[places], keys[places] == wanted
    rows[~hits] = b"" if rows.dtype == STRING else 0
    return [rows, hits]


def _lower_hashtable_lookup(op: Operator, ctx: Lowering, wanted: Value, keys: Value, values: Value) -> list[Value]:
    nearest = ctx.store(apply(f"min(x0, {keys.size - 1})", np.int32, search(keys, "<", wanted)))
    places = ctx.store(apply("x0 == x1 ? x2 : -1", np.int32, take(keys, nearest), wanted, nearest))
    zeros = constant(0, values.dtype).broadcast(op.output.shape)
    return [overlay(zeros, as_rows(values), places), apply("x0 >= 0", np.uint8, places)]


define(
    "HASHTABLE_LOOKUP",
    ANY_TYPE,
    _infer_hashtable_lookup,
    _hashtable_lookup,
    _lower_hashtable_lookup,
    inputs=(3, 3),
    main=2,
    result_type=lambda op: [op.inputs[2].dtype, np.dtype(np.uint8)],
    remark="The keys must rise, as in LiteRT.",
)
