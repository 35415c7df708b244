"""Operators that choose elements by data. An index out of range reads nothing and raises."""

import math

import numpy as np

from tflrun.errors import require
from tflrun.ir import Operator, Shape
from tflrun.kernels.gather import Gather
from tflrun.kernels.values import Position, Value, apply, data_of
from tflrun.ops.arithmetic import broadcast_shape
from tflrun.ops.registry import INDICES, MOVABLE, NUMBERS, Lowering, define, normal_axis, same_types

_OUT_OF_RANGE = "an index is out of range"


def check_indices(op: Operator, position: int) -> None:
    name = op.inputs[position].dtype.name
    require(name in ("int16", *INDICES), f"the indices must be signed integers, not {name}")


def _in_range(indices: np.ndarray, lengths: Shape) -> bool:
    return bool(((indices >= 0) & (indices < lengths)).all())


def gathered(ctx: Lowering, x: Value, coordinates: Value, safe: bool) -> Value:
    """For each row of `coordinates`, what they name in the leading axes of `x`."""
    axes = coordinates.columns
    rows, columns = coordinates.size // axes, math.prod(x.shape[axes:])
    inputs = x.reshape((*x.shape[:axes], columns)), coordinates.reshape((rows, axes))
    return Gather((rows, columns), x.dtype, inputs, None if safe else ctx.fault(_OUT_OF_RANGE))


def _surely_within(indices: Value, lengths: Shape) -> bool:
    known = data_of(indices)
    return known is not None and _in_range(known, lengths)


def _infer_gather_nd(op: Operator) -> Shape:
    x, indices = op.inputs
    check_indices(op, 1)
    fits = x.rank and indices.rank and indices.shape[-1] <= x.rank and (x.size or not indices.size)
    require(fits, f"the indices {list(indices.shape)} do not fit the input {list(x.shape)}")
    return indices.shape[:-1] + x.shape[indices.shape[-1] :]


def gather_nd(op: Operator, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    require(_in_range(indices, x.shape[: indices.shape[-1]]), _OUT_OF_RANGE)
    return np.broadcast_to(x[tuple(np.moveaxis(indices, -1, 0))], op.output.shape)


def lower_gather_nd(op: Operator, ctx: Lowering, x: Value, indices: Value) -> Value:
    if indices.columns == 0:
        return x.broadcast(op.output.shape)
    return gathered(ctx, x, indices, _surely_within(indices, x.shape[: indices.columns]))


define("GATHER_ND", MOVABLE, _infer_gather_nd, gather_nd, lower_gather_nd, inputs=(2, 2))


def _gather_axes(op: Operator) -> tuple[int, int]:
    """How many leading axes the input and the indices share, and the axis that is indexed."""
    x, indices = op.inputs
    axis, shared = normal_axis(op.options.get("axis", 0), x.rank), op.options.get("batch_dims", 0)
    shared += indices.rank if shared < 0 else 0
    fits = 0 <= shared <= min(axis, indices.rank) and x.shape[:shared] == indices.shape[:shared] and x.shape[axis]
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
    require(_in_range(indices, (x.shape[axis],)), _OUT_OF_RANGE)
    return np.array([np.take(x[sample], indices[sample], axis - shared) for sample in np.ndindex(x.shape[:shared])])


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


define("GATHER", (*NUMBERS, "bool"), _infer_gather, _gather, _lower_gather, inputs=(2, 2))


def _condition_shape(op: Operator) -> Shape:
    """SELECT lines a vector of conditions up with the first axis; SELECT_V2 broadcasts as usual."""
    condition, x, _ = op.inputs
    return condition.shape + (1,) * (x.rank - condition.rank) if op.name == "SELECT" else condition.shape


def _infer_select(op: Operator) -> Shape:
    condition, x, y = op.inputs
    require(condition.dtype == np.bool_, f"the condition must be bool, not {condition.dtype.name}")
    same_types([x, y])
    if op.name == "SELECT_V2":
        return broadcast_shape(op.inputs)
    fits = x.shape == y.shape and condition.shape in (x.shape, x.shape[:1], ())
    require(fits, f"the shapes {[list(operand.shape) for operand in op.inputs]} do not fit together")
    return x.shape


for _name in ("SELECT", "SELECT_V2"):
    define(
        _name,
        (*NUMBERS, "bool"),
        _infer_select,
        lambda op, condition, x, y: np.where(condition.reshape(_condition_shape(op)), x, y),
        lambda op, ctx, condition, x, y: apply("x0 ? x1 : x2", x.dtype, condition.reshape(_condition_shape(op)), x, y),
        inputs=(3, 3),
        main=1,
    )
