"""Rows combined by the segment or bag that each belongs to."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tflrun.core.ir import Operator, Shape
from tflrun.errors import require
from tflrun.kernels.expr import Value, apply, constant, data_of
from tflrun.kernels.index.gather import as_rows, counting, take
from tflrun.kernels.index.segments import combined, grouped
from tflrun.kernels.index.sort import search
from tflrun.kernels.window.pad import pad
from tflrun.ops.index.combiners import MAXIMUM, MINIMUM, PRODUCT, SUM, Combination
from tflrun.ops.index.gather import OUT_OF_RANGE, gathered, in_range
from tflrun.ops.index.scatter import columns_of, flat_positions, flattened, scatter, scattered
from tflrun.ops.registry import FLOAT, Lowering, define, same_types, single
from tflrun.ops.shape.movement import lengths

_SEGMENT_TYPES = (*FLOAT, "int32")
_BAD_SEGMENTS = "the segment ids must start at 0 and rise in steps of 0 or 1"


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
        return scatter(np.full(op.output.shape, start(x.dtype)), ids.ravel(), x, how)

    def lower(op: Operator, ctx: Lowering, x: Value, ids: Value, _: Value) -> Value:
        count, known = op.output.shape[0], data_of(ids)
        if known is not None and (known < count).all():
            targets = constant(np.maximum(known, -1).ravel())
        else:
            checked = f"x0 >= {count} ? fail(flag) - 1 : max(x0, -1)"
            targets = ctx.store(apply(checked, np.int32, ids.reshape((ids.size,)), flag=ctx.error_flag(OUT_OF_RANGE)))
        return scattered(ctx, constant(start(x.dtype)).broadcast(op.output.shape), targets, x, how)

    define(
        f"UNSORTED_SEGMENT_{name}",
        _SEGMENT_TYPES,
        lambda op: _segment_shape(op, single(op.inputs[2], "number of segments")),
        reference,
        lower,
        inputs=(3, 3),
        host_inputs=(2,),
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
    return [shape if not ids.is_constant else (_segment_count(ids.value), *shape[1:]), ()]


def _segment_sum(op: Operator, x: np.ndarray, ids: np.ndarray) -> list[Any]:
    count = _segment_count(ids)
    return [scatter(np.zeros(op.output.shape, x.dtype), ids, x, SUM), count]


def _lower_segment_sum(op: Operator, ctx: Lowering, x: Value, ids: Value) -> list[Value]:
    base = constant(0, x.dtype).broadcast(op.output.shape)
    if not ids.size:
        return [base, constant(0, np.int32)]
    room, previous = base.shape[0], pad(ids.slice(0, 0, ids.size - 1), [(1, 0)], -1)
    checked = f"x0 < 0 || x0 >= {room} || x0 < x1 || x0 - 1 > x1 ? fail(flag) : x0"
    ids = ctx.store(apply(checked, np.int32, ids, previous, flag=ctx.error_flag(_BAD_SEGMENTS)))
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
    targets = flat_positions(list(indices.T[:-1]), bags, len(ids))

    def sums(rows: np.ndarray) -> np.ndarray:
        return scatter(np.zeros((math.prod(bags), rows.shape[1]), np.float32), targets, rows, SUM)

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
    order, bounds = grouped(flattened(columns_of(indices)[:-1], bags, ids.size), count, ctx.store)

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
