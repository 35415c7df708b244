"""Operators that send rows to places that come from data. Rows that meet are combined in their order."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tflrun.errors import require
from tflrun.ir import Operator, Shape
from tflrun.kernels.gather import as_rows, counting, overlay, take
from tflrun.kernels.pad import pad
from tflrun.kernels.segments import combined, grouped
from tflrun.kernels.sort import search
from tflrun.kernels.strides import row_major
from tflrun.kernels.values import Position, Value, apply, constant, data_of
from tflrun.ops.combining import BODIES, MAXIMUM, MINIMUM, PRODUCT, SUM, Combination, body_of
from tflrun.ops.indexing import OUT_OF_RANGE, check_indices, gathered, in_range
from tflrun.ops.movement import ANY_TYPE, check_scalar, lengths
from tflrun.ops.registry import BYTES, FLOAT, INDICES, Lowering, define, long_sums, same_types, single
from tflrun.ops.slices import Numbering

_SEGMENT_TYPES = (*FLOAT, "int32")
_BAD_SEGMENTS = "the segment ids must start at 0 and rise in steps of 0 or 1"


def _flat(coordinates: Sequence[np.ndarray], shape: Shape, count: int) -> np.ndarray:
    """The row-major position of each of `count` points, given a list for each axis; -1 if it is outside `shape`."""
    points = np.array(coordinates, np.int64).reshape(len(shape), count).T
    return np.where(((points >= 0) & (points < shape)).all(axis=1), points @ np.array(row_major(shape), np.int64), -1)


def _flattened(coordinates: Sequence[Value], shape: Shape, count: int) -> Value:
    known = [data for axis in coordinates if (data := data_of(axis)) is not None]
    if len(known) == len(shape):
        return constant(_flat(known, shape, count), np.int32)
    flat = constant(0, np.int32).broadcast((count,))
    for axis, n in zip(coordinates, shape):
        flat = apply(f"x0 < 0 || x1 < 0 || x1 >= {n} ? -1 : x0 * {n} + (int)x1", np.int32, flat, axis.reshape((count,)))
    return flat


def _targets(points: np.ndarray, shape: Shape) -> np.ndarray:
    """`_flat` for the rows of a matrix, all of which must be inside."""
    require(in_range(points, shape), OUT_OF_RANGE)
    return _flat(list(points.T), shape, len(points))


def _columns(points: Value) -> list[Value]:
    return [points.slice(1, axis, 1) for axis in range(points.columns)]


def _checked_targets(ctx: Lowering, points: Value, shape: Shape) -> Value:
    flat = _flattened(_columns(points), shape, points.shape[0])
    if (known := data_of(flat)) is not None and (known >= 0).all():
        return flat
    return ctx.store(apply("x0 < 0 ? fail(fault) - 1 : x0", np.int32, flat, fault=ctx.fault(OUT_OF_RANGE)))


def _scatter(base: np.ndarray, targets: np.ndarray, rows: np.ndarray, how: Combination | None) -> np.ndarray:
    """`base`, with each of `rows` combined into the row that its target names. Without `how`, the last one stays."""
    result = base.astype(np.float64 if how is SUM and base.dtype.kind == "f" else base.dtype)
    rows, targets = rows.reshape(len(targets), *base.shape[1:])[targets >= 0], targets[targets >= 0]
    if how is None:
        result[targets] = rows
        return result
    how.function.at(result, targets, rows)
    return np.where(np.isnan(base), base, result)


def _scattered(ctx: Lowering, base: Value, targets: Value, rows: Value, how: Combination | None) -> Value:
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
    return _scatter(np.zeros(rows, updates.dtype), _targets(indices.reshape(matrix), named), updates, SUM)


def _lower_scatter_nd(op: Operator, ctx: Lowering, indices: Value, updates: Value, _: Value) -> Value:
    matrix, named, rows = _points(op)
    targets = _checked_targets(ctx, indices.reshape(matrix), named)
    return _scattered(ctx, constant(0, updates.dtype).broadcast(rows), targets, updates, SUM)


define(
    "SCATTER_ND",
    (*FLOAT, *BYTES, *INDICES, "bool"),
    _infer_scatter_nd,
    _scatter_nd,
    _lower_scatter_nd,
    inputs=(3, 3),
    main=1,
    host_inputs=(2,),
    gap=long_sums(_scatter_nd, lambda op: _points(op)[0][0]),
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
    return _scatter(np.full(op.output.size, default.reshape(())), targets, np.broadcast_to(values, targets.shape), None)


def _lower_sparse_to_dense(op: Operator, ctx: Lowering, *inputs: Value) -> Value:
    indices, _, values, default = inputs
    targets = _checked_targets(ctx, indices.reshape(_sparse_matrix(op)), op.output.shape)
    base = default.reshape(()).broadcast((op.output.size,))
    return _scattered(ctx, base, targets, values.broadcast(targets.shape), None)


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


def _segment_shape(op: Operator, count: int) -> Shape:
    x, ids = op.inputs[:2]
    fits = ids.dtype == np.int32 and x.shape[: ids.rank] == ids.shape
    require(fits and count >= 0, f"{count} segments with the ids {ids.describe()} do not fit {list(x.shape)}")
    return (count, *x.shape[ids.rank :])


def _define_unsorted(name: str, how: Combination, empty: Callable[[Any], float]) -> None:
    """`empty` gives the result for no rows, from the limits of the type."""

    def start(dtype: np.dtype) -> np.ndarray:
        return np.array(empty(np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)), dtype)

    def reference(op: Operator, x: np.ndarray, ids: np.ndarray, count: np.ndarray) -> np.ndarray:
        require((ids < count.item()).all(), OUT_OF_RANGE)
        return _scatter(np.full(op.output.shape, start(x.dtype)), ids.ravel(), x, how)

    def lower(op: Operator, ctx: Lowering, x: Value, ids: Value, _: Value) -> Value:
        count, known = op.output.shape[0], data_of(ids)
        if known is not None and (known < count).all():
            targets = constant(np.maximum(known, -1).ravel())
        else:
            checked = f"x0 >= {count} ? fail(fault) - 1 : max(x0, -1)"
            targets = ctx.store(apply(checked, np.int32, ids.reshape((ids.size,)), fault=ctx.fault(OUT_OF_RANGE)))
        return _scattered(ctx, constant(start(x.dtype)).broadcast(op.output.shape), targets, x, how)

    define(
        f"UNSORTED_SEGMENT_{name}",
        _SEGMENT_TYPES,
        lambda op: _segment_shape(op, single(op.inputs[2], "number of segments")),
        reference,
        lower,
        inputs=(3, 3),
        host_inputs=(2,),
        gap=long_sums(reference, lambda op: op.inputs[1].size if how is SUM else 0),
    )


_define_unsorted("SUM", SUM, lambda limits: 0)
_define_unsorted("PROD", PRODUCT, lambda limits: 1)
_define_unsorted("MAX", MAXIMUM, lambda limits: limits.min)
_define_unsorted("MIN", MINIMUM, lambda limits: limits.max)


def _segment_count(ids: np.ndarray) -> int:
    require(np.isin(np.diff(ids.astype(np.int64)), (0, 1)).all() and not ids[:1].any(), _BAD_SEGMENTS)
    return int(ids.max(initial=-1)) + 1


def _infer_segment_sum(op: Operator) -> list[Shape]:
    ids = op.inputs[1]
    require(ids.rank == 1, f"the segment ids must be a list, not {ids.describe()}")
    shape = _segment_shape(op, ids.size)
    return [shape if ids.data is None else (_segment_count(ids.data), *shape[1:]), ()]


def _segment_sum(op: Operator, x: np.ndarray, ids: np.ndarray) -> list[Any]:
    count = _segment_count(ids)
    return [_scatter(np.zeros(op.output.shape, x.dtype), ids, x, SUM), count]


def _lower_segment_sum(op: Operator, ctx: Lowering, x: Value, ids: Value) -> list[Value]:
    base = constant(0, x.dtype).broadcast(op.output.shape)
    if not ids.size:
        return [base, constant(0, np.int32)]
    room, previous = base.shape[0], pad(ids.slice(0, 0, ids.size - 1), [(1, 0)], -1)
    checked = f"x0 < 0 || x0 >= {room} || x0 < x1 || x0 - 1 > x1 ? fail(fault) : x0"
    ids = ctx.store(apply(checked, np.int32, ids, previous, fault=ctx.fault(_BAD_SEGMENTS)))
    if base.size:
        bounds = ctx.store(search(ids, "<", counting(room + 1)))
        base = combined(as_rows(base), as_rows(x), bounds, SUM.expression, 0, ctx.store)
    return [base, apply("x0 + 1", np.int32, ids.slice(0, ids.size - 1, 1))]


define(
    "SEGMENT_SUM",
    _SEGMENT_TYPES,
    _infer_segment_sum,
    _segment_sum,
    _lower_segment_sum,
    inputs=(2, 2),
    counted=(0,),
    result_type=lambda op: [op.inputs[0].dtype, np.dtype(np.int32)],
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


def _rows(op: Operator) -> tuple[Shape, Shape, Shape]:
    """The leading axes of the input and of the updates, before those that move whole; and a start's shape in those."""
    (x, _, updates), numbering = op.inputs, _numbering(op)
    own, other, pairs = x.shape, updates.shape, set(zip(numbering.kept, numbering.inner))
    while (len(own) - 1, len(other) - 1) in pairs and own[-1] == other[-1] and len(own) - 1 not in numbering.indexed:
        own, other = own[:-1], other[:-1]
    return own, other, tuple(n if axis in numbering.outer else 1 for axis, n in enumerate(other))


def _stablehlo_scatter(op: Operator, x: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
    numbering, (own, other, spread) = _numbering(op), _rows(op)
    points = np.zeros((len(own), *other), np.int64)
    for axis, start in numbering.arrays(indices).items():
        points[axis] += start.reshape(spread)
    for axis, inner in zip(numbering.kept, numbering.inner):
        if axis < len(own):
            points[axis] += np.indices(other, sparse=True)[inner]
    targets = _flat(list(points), own, math.prod(other))
    return _scatter(x.reshape(math.prod(own), -1), targets, updates, body_of(op, BODIES))


def _lower_stablehlo_scatter(op: Operator, ctx: Lowering, x: Value, indices: Value, updates: Value) -> Value:
    numbering, (own, other, spread) = _numbering(op), _rows(op)
    if not updates.size:
        return x
    points = [constant(0, np.int32).broadcast(other)] * len(own)
    for axis, start in numbering.values(indices).items():
        points[axis] = start.reshape(spread).broadcast(other)
    for axis, inner in zip(numbering.kept, numbering.inner):
        if axis < len(own):
            points[axis] = apply(
                "x0 > INT_MAX ? -1 : (long)x0 + x1", np.int64, points[axis], Position.along(other, inner)
            )
    targets = _flattened(points, own, math.prod(other))
    return _scattered(ctx, as_rows(x, len(own)), targets, updates, body_of(op, BODIES))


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
    gap=long_sums(_stablehlo_scatter, lambda op: math.prod(_rows(op)[1]) if body_of(op, BODIES) is SUM else 0),
    remark="float16 and float64 elements can only be replaced.",
)

_MEAN, _ROOT = 1, 2  # the combiners that divide: by the sum of the weights, or the root of that of their squares


def _bags(op: Operator) -> Shape:
    return lengths(op, 2, "dense shape")[:-1]


def _infer_sparse_lookup(op: Operator) -> Shape:
    ids, indices, dense, weights, table = op.inputs
    same_types([ids, indices, dense])
    same_types([weights, table])
    fits = ids.rank == 1 and indices.shape == ids.shape + dense.shape and weights.shape == ids.shape
    require(
        fits and dense.size and table.rank >= 2 and table.size,
        f"{', '.join(x.describe() for x in op.inputs)} are no ids, indices, shape, weights and table",
    )
    return _bags(op) + table.shape[1:]


def _sparse_lookup(op: Operator, *arrays: np.ndarray) -> np.ndarray:
    (ids, indices, _, weights, table), bags, combiner = arrays, _bags(op), op.options.get("combiner")
    require(in_range(ids, table.shape[:1]), OUT_OF_RANGE)
    targets = _flat(list(indices.T[:-1]), bags, len(ids))

    def sums(rows: np.ndarray) -> np.ndarray:
        return _scatter(np.zeros((math.prod(bags), rows.shape[1]), np.float32), targets, rows, SUM)

    weights = weights[:, None]
    total = sums(table.reshape(len(table), -1)[ids] * weights)
    if combiner not in (_MEAN, _ROOT):
        return total
    divisor = sums(weights) if combiner == _MEAN else np.sqrt(sums(weights * weights))
    return np.where(sums(np.ones_like(weights)), total / divisor, 0)


def _lower_sparse_lookup(op: Operator, ctx: Lowering, *inputs: Value) -> Value:
    (ids, indices, _, weights, table), bags, combiner = inputs, _bags(op), op.options.get("combiner")
    count, zero = math.prod(bags), constant(0, np.float32)
    if not ids.size:
        return zero.broadcast(op.output.shape)
    order, bounds = grouped(_flattened(_columns(indices)[:-1], bags, ids.size), count, ctx.store)

    def sums(rows: Value) -> Value:
        base = zero.broadcast((count, rows.columns))
        return ctx.store(combined(base, take(rows, order), bounds, SUM.expression, 0, ctx.store))

    weights = weights.reshape((ids.size, 1))
    rows = ctx.store(gathered(ctx, table, ids.reshape(weights.shape), False))
    total = sums(apply("x0 * x1", np.float32, rows, weights))
    if combiner not in (_MEAN, _ROOT):
        return total
    divisor = sums(weights if combiner == _MEAN else apply("x0 * x0", np.float32, weights))
    begin, end = (bounds.slice(0, start, count).reshape((count, 1)) for start in (0, 1))
    quotient = f"x2 < x3 ? divide(x0, {'x1' if combiner == _MEAN else 'square_root(x1)'}) : 0"
    return apply(quotient, np.float32, total, divisor, begin, end, cost=16)


define(
    "EMBEDDING_LOOKUP_SPARSE",
    FLOAT,
    _infer_sparse_lookup,
    _sparse_lookup,
    _lower_sparse_lookup,
    inputs=(5, 5),
    main=4,
    host_inputs=(2,),
    remark="The indices may come in any order; LiteRT's means need them sorted.",
)
