"""Operators that send rows to places that come from data. Rows that meet are combined in their order."""

import math
from collections.abc import Sequence

import numpy as np

from tflrun.core.ir import Operator, Shape
from tflrun.errors import require
from tflrun.kernels.expr import Position, Value, apply, constant, data_of
from tflrun.kernels.index.gather import as_rows, overlay, take
from tflrun.kernels.index.segments import combined, grouped
from tflrun.kernels.strides import row_major
from tflrun.ops.index.combiners import BODIES, SUM, Combination, body_of
from tflrun.ops.index.gather import OUT_OF_RANGE, check_indices, in_range
from tflrun.ops.index.slices import Numbering
from tflrun.ops.registry import BYTES, FLOAT, INDICES, Lowering, define, same_types
from tflrun.ops.shape.movement import ANY_TYPE, check_scalar, lengths


def flat_positions(coordinates: Sequence[np.ndarray], shape: Shape, count: int) -> np.ndarray:
    """The row-major position of each of `count` points, given a list for each axis; -1 if it is outside `shape`."""
    points = np.array(coordinates, np.int64).reshape(len(shape), count).T
    return np.where(((points >= 0) & (points < shape)).all(axis=1), points @ np.array(row_major(shape), np.int64), -1)


def flattened(coordinates: Sequence[Value], shape: Shape, count: int) -> Value:
    known = [data for axis in coordinates if (data := data_of(axis)) is not None]
    if len(known) == len(shape):
        return constant(flat_positions(known, shape, count), np.int32)
    flat = constant(0, np.int32).broadcast((count,))
    for axis, n in zip(coordinates, shape):
        flat = apply(f"x0 < 0 || x1 < 0 || x1 >= {n} ? -1 : x0 * {n} + (int)x1", np.int32, flat, axis.reshape((count,)))
    return flat


def _targets(points: np.ndarray, shape: Shape) -> np.ndarray:
    """`flat_positions` for the rows of a matrix, all of which must be inside."""
    require(in_range(points, shape), OUT_OF_RANGE)
    return flat_positions(list(points.T), shape, len(points))


def columns_of(points: Value) -> list[Value]:
    return [points.slice(1, axis, 1) for axis in range(points.columns)]


def _checked_targets(ctx: Lowering, points: Value, shape: Shape) -> Value:
    flat = flattened(columns_of(points), shape, points.shape[0])
    if (known := data_of(flat)) is not None and (known >= 0).all():
        return flat
    return ctx.store(apply("x0 < 0 ? fail(flag) - 1 : x0", np.int32, flat, flag=ctx.error_flag(OUT_OF_RANGE)))


def scatter(base: np.ndarray, targets: np.ndarray, rows: np.ndarray, how: Combination | None) -> np.ndarray:
    """`base`, with each of `rows` combined into the row that its target names. Without `how`, the last one stays."""
    result = base.astype(np.float64 if how is SUM and base.dtype.kind == "f" else base.dtype)
    rows, targets = rows.reshape(len(targets), *base.shape[1:])[targets >= 0], targets[targets >= 0]
    if how is None:
        result[targets] = rows
        return result
    how.function.at(result, targets, rows)
    return np.where(np.isnan(base), base, result)


def scattered(ctx: Lowering, base: Value, targets: Value, rows: Value, how: Combination | None) -> Value:
    if not targets.size:
        return base
    base = as_rows(base)
    rows, count = rows.reshape((targets.size, base.columns)), base.shape[0]
    order, bounds = grouped(targets, count, ctx.store)
    if how is None:
        begin, end = (bounds.slice(0, start, count) for start in (0, 1))
        last = take(order, apply("max(x0 - 1, 0)", np.int32, end))
        return overlay(base, rows, apply("x0 < x1 ? x2 : -1", np.int32, begin, end, last))
    how = how.on(base.dtype)
    return combined(base, take(rows, order), bounds, how.expression, how.neutral(base.dtype), ctx.store)


def _points(op: Operator) -> tuple[Shape, Shape, Shape]:
    """For SCATTER_ND: the indices as a matrix, the axes that they name, and the output with those as one."""
    *batch, axes = op.inputs[0].shape
    named = op.output.shape[:axes]
    return (math.prod(batch), axes), named, (math.prod(named), *op.output.shape[axes:])


def _infer_scatter_nd(op: Operator) -> Shape:
    (indices, updates, _), shape = op.inputs, lengths(op, 2, "shape")
    check_indices(op, 0)
    fits = indices.rank and indices.shape[-1] <= len(shape)
    require(
        fits and updates.shape == indices.shape[:-1] + shape[indices.shape[-1] :],
        f"the indices {list(indices.shape)} and updates {list(updates.shape)} do not fit the shape {list(shape)}",
    )
    return shape


def _scatter_nd(op: Operator, indices: np.ndarray, updates: np.ndarray, _: np.ndarray) -> np.ndarray:
    matrix, named, rows = _points(op)
    return scatter(np.zeros(rows, updates.dtype), _targets(indices.reshape(matrix), named), updates, SUM)


def _lower_scatter_nd(op: Operator, ctx: Lowering, indices: Value, updates: Value, _: Value) -> Value:
    matrix, named, rows = _points(op)
    targets = _checked_targets(ctx, indices.reshape(matrix), named)
    return scattered(ctx, constant(0, updates.dtype).broadcast(rows), targets, updates, SUM)


define(
    "SCATTER_ND",
    (*FLOAT, *BYTES, *INDICES, "bool"),
    _infer_scatter_nd,
    _scatter_nd,
    _lower_scatter_nd,
    inputs=(3, 3),
    main=1,
    host_inputs=(2,),
)


def _sparse_matrix(op: Operator) -> Shape:
    indices = op.inputs[0]
    return indices.shape if indices.rank >= 2 else (indices.size, 1)


def _infer_sparse_to_dense(op: Operator) -> Shape:
    (indices, _, values, default), shape, matrix = op.inputs, lengths(op, 1, "shape"), _sparse_matrix(op)
    check_indices(op, 0)
    check_scalar(default, values, "default value")
    require(
        matrix[1:] == (len(shape),) and values.shape in ((), matrix[:1]),
        f"the indices {list(indices.shape)} and values {list(values.shape)} do not fit the shape {list(shape)}",
    )
    return shape


def _sparse_to_dense(op: Operator, *arrays: np.ndarray) -> np.ndarray:
    indices, _, values, default = arrays
    targets = _targets(indices.reshape(_sparse_matrix(op)), op.output.shape)
    return scatter(np.full(op.output.size, default.reshape(())), targets, np.broadcast_to(values, targets.shape), None)


def _lower_sparse_to_dense(op: Operator, ctx: Lowering, *inputs: Value) -> Value:
    indices, _, values, default = inputs
    targets = _checked_targets(ctx, indices.reshape(_sparse_matrix(op)), op.output.shape)
    base = default.reshape(()).broadcast((op.output.size,))
    return scattered(ctx, base, targets, values.broadcast(targets.shape), None)


define(
    "SPARSE_TO_DENSE",
    FLOAT + BYTES + INDICES,
    _infer_sparse_to_dense,
    _sparse_to_dense,
    _lower_sparse_to_dense,
    inputs=(4, 4),
    main=2,
    host_inputs=(1,),
)


def _numbering(op: Operator) -> Numbering:
    return Numbering.of(op, "update_window_dims", "inserted_window_dims", "scatter_dims_to_operand_dims")


def _infer_scatter(op: Operator) -> Shape:
    (x, _, updates), numbering = op.inputs, _numbering(op)
    same_types([x, updates])
    fits = updates.rank == len(numbering.order)
    require(
        fits and tuple(updates.shape[axis] for axis in numbering.outer) == numbering.batch,
        f"the updates {list(updates.shape)} do not fit the indices {list(op.inputs[1].shape)}",
    )
    return x.shape


def summed_rows(op: Operator) -> int:
    """How many updates STABLEHLO_SCATTER can add to one element; 0 if it does not add."""
    return math.prod(_rows(op)[1]) if body_of(op, BODIES) is SUM else 0


def _rows(op: Operator) -> tuple[Shape, Shape, Shape]:
    """The leading axes of the input and of the updates, before those that move whole; and a start's shape in those."""
    (x, _, updates), numbering = op.inputs, _numbering(op)
    own, other, pairs = x.shape, updates.shape, set(zip(numbering.window_axes, numbering.inner))
    while (len(own) - 1, len(other) - 1) in pairs and own[-1] == other[-1] and len(own) - 1 not in numbering.indexed:
        own, other = own[:-1], other[:-1]
    return own, other, tuple(n if axis in numbering.outer else 1 for axis, n in enumerate(other))


def _stablehlo_scatter(op: Operator, x: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
    numbering, (own, other, spread) = _numbering(op), _rows(op)
    points = np.zeros((len(own), *other), np.int64)
    for axis, start in numbering.arrays(indices).items():
        points[axis] += start.reshape(spread)
    for axis, inner in zip(numbering.window_axes, numbering.inner):
        if axis < len(own):
            points[axis] += np.indices(other, sparse=True)[inner]
    targets = flat_positions(list(points), own, math.prod(other))
    return scatter(x.reshape(math.prod(own), -1), targets, updates, body_of(op, BODIES))


def _lower_stablehlo_scatter(op: Operator, ctx: Lowering, x: Value, indices: Value, updates: Value) -> Value:
    numbering, (own, other, spread) = _numbering(op), _rows(op)
    if not updates.size:
        return x
    points = [constant(0, np.int32).broadcast(other)] * len(own)
    for axis, start in numbering.values(indices).items():
        points[axis] = start.reshape(spread).broadcast(other)
    for axis, inner in zip(numbering.window_axes, numbering.inner):
        if axis < len(own):
            points[axis] = apply(
                "x0 > INT_MAX ? -1 : (long)x0 + x1", np.int64, points[axis], Position.along(other, inner)
            )
    targets = flattened(points, own, math.prod(other))
    return scattered(ctx, as_rows(x, len(own)), targets, updates, body_of(op, BODIES))


def _refuses_scatter(op: Operator) -> str | None:
    if len(op.graphs) == 1 and not op.graphs[0].operators:
        return None
    if body_of(op, BODIES) is None:
        return "a body that is not one sum, product, maximum or minimum"
    name = op.inputs[0].dtype.name
    return f"arithmetic in {name}" if name in ("float16", "float64") else None


define(
    "STABLEHLO_SCATTER",
    tuple(dtype for dtype in ANY_TYPE if dtype != "complex64"),
    _infer_scatter,
    _stablehlo_scatter,
    _lower_stablehlo_scatter,
    inputs=(3, 3),
    refuses=_refuses_scatter,
    remark="float16 and float64 elements can only be replaced.",
)
