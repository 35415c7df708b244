"""Operators that follow the order of elements: by place, in running sums, or by value."""

from typing import Any

import numpy as np

from tflrun.core.ir import Operator, Shape
from tflrun.errors import require
from tflrun.kernels.expr import Value, apply, constant
from tflrun.kernels.index.gather import counting, take
from tflrun.kernels.index.sort import along_rows, largest, search
from tflrun.kernels.reduce.scan import running_sums
from tflrun.kernels.strides import row_major
from tflrun.ops.reduce.axes import around
from tflrun.ops.registry import BYTES, FLOAT, INDICES, NUMBERS, Lowering, define, normal_axis, single


def _axis(op: Operator) -> int:
    return normal_axis(single(op.inputs[1], "axis"), op.inputs[0].rank)


def _infer_cumsum(op: Operator) -> Shape:
    _axis(op)
    return op.inputs[0].shape


def _direction(op: Operator) -> int:
    return -1 if op.options.get("reverse") else 1


def _cumsum(op: Operator, x: np.ndarray, _: np.ndarray) -> np.ndarray:
    x = np.moveaxis(x, _axis(op), 0)[:: _direction(op)]
    sums = x.cumsum(0, np.float64 if x.dtype.kind == "f" else x.dtype)
    if op.options.get("exclusive"):
        sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
    return np.moveaxis(sums[:: _direction(op)], 0, _axis(op))


def _lower_cumsum(op: Operator, ctx: Lowering, x: Value, _: Value) -> Value:
    x = around(x, [_axis(op)])
    outer, along, inner = map(range, x.shape)
    turned = outer, along[:: _direction(op)], inner
    return running_sums(x.select(turned), ctx.store, bool(op.options.get("exclusive"))).select(turned)


define(
    "CUMSUM",
    FLOAT + INDICES,
    _infer_cumsum,
    _cumsum,
    _lower_cumsum,
    inputs=(2, 2),
    host_inputs=(1,),
)


def _with_indices(op: Operator, names: tuple[str, ...]) -> list[np.dtype]:
    """The types of an operator that gives some of its input's elements, and indices."""
    require(len(op.outputs) >= 2, "it has no output for the indices")
    index = op.outputs[1].dtype
    require(
        op.output.dtype == op.inputs[0].dtype, f"its input is {op.inputs[0].dtype}, but its output {op.output.dtype}"
    )
    require(index.name in names, f"the indices must be {' or '.join(names)}, not {index.name}")
    return [op.output.dtype, index]


def _infer_top_k(op: Operator) -> list[Shape]:
    x, k = op.inputs[0], max(single(op.inputs[1], "count"), 0)
    require(x.rank and k <= x.shape[-1], f"the last axis of {list(x.shape)} does not have {k} elements")
    index = op.outputs[1].dtype
    require(not k or x.shape[-1] <= np.iinfo(index).max, f"{index} cannot count to {x.shape[-1]}")
    return [(*x.shape[:-1], k)] * 2


def _top_k(op: Operator, x: np.ndarray, _: np.ndarray) -> list[np.ndarray]:
    """Equal elements keep their order, and NaN comes last."""
    order = np.argsort(-x if x.dtype.kind == "f" else ~x, kind="stable")[..., : op.output.shape[-1]]
    return [np.take_along_axis(x, order, -1), order]


def _lower_top_k(op: Operator, ctx: Lowering, x: Value, _: Value) -> list[Value]:
    x = x.reshape((x.size // x.columns, x.columns))
    order = largest(x, op.output.shape[-1], ctx.store)
    return [along_rows(x, order), apply("x0", op.outputs[1].dtype, order)]


define(
    "TOPK_V2",
    NUMBERS,
    _infer_top_k,
    _top_k,
    _lower_top_k,
    inputs=(2, 2),
    host_inputs=(1,),
    result_type=lambda op: _with_indices(op, ("int16", "int32")),
)


def _with_room(rows: np.ndarray, op: Operator) -> np.ndarray:
    result = np.zeros(op.output.shape, op.output.dtype)
    result[: len(rows)] = rows
    return result


def _compacted(ctx: Lowering, x: Value) -> tuple[Value, Value, Value]:
    """Of the elements that are not 0: how many there are up to each place, where they are, and their number."""
    counts = running_sums(apply("x0 != 0", np.int32, x).reshape((1, x.size, 1)), ctx.store).reshape((x.size,))
    places = apply(f"min(x0, {x.size - 1})", np.int32, search(counts, "<=", counting(x.size)))
    return counts, ctx.store(places), counts.slice(0, x.size - 1, 1)


def _infer_where(op: Operator) -> list[Shape]:
    require(op.inputs[0].rank, "the condition must not be a scalar")
    return [(op.inputs[0].size, op.inputs[0].rank), ()]


def _lower_where(op: Operator, ctx: Lowering, x: Value) -> list[Value]:
    if not x.size:
        return [constant(np.empty(op.output.shape, np.int64)), constant(0, np.int32)]
    _, places, count = _compacted(ctx, x)
    units, lengths = (constant(numbers, np.int32) for numbers in (row_major(x.shape), x.shape))
    return [apply("MOD(DIV(x0, x1), x2)", np.int64, places.reshape((x.size, 1)), units, lengths, cost=30), count]


define(
    "WHERE",
    (*FLOAT, *BYTES, *INDICES, "uint32", "bool"),
    _infer_where,
    lambda op, x: [_with_room(np.argwhere(x), op), np.count_nonzero(x)],
    _lower_where,
    result_type=lambda op: [np.dtype(np.int64), np.dtype(np.int32)],
    counted=(0,),
)


def _infer_unique(op: Operator) -> list[Shape]:
    require(op.inputs[0].rank == 1, f"the input must be a list, not {op.inputs[0].describe()}")
    return [op.inputs[0].shape, op.inputs[0].shape, ()]


def _unique(op: Operator, x: np.ndarray) -> list[Any]:
    """The distinct elements in the order in which they first appear."""
    _, firsts, kinds = np.unique(x, return_index=True, return_inverse=True)
    places = np.sort(firsts)
    return [_with_room(x[places], op), places.searchsorted(firsts[kinds]), len(places)]


def _lower_unique(op: Operator, ctx: Lowering, x: Value) -> list[Value]:
    index = op.outputs[1].dtype
    if not x.size:
        return [x, constant([], index), constant(0, np.int32)]
    order = largest(x.reshape((1, x.size)), x.size, ctx.store).reshape(x.shape)
    ranks = apply("isnan(x0) ? 0 : float_rank(x0)", np.uint32, x) if x.dtype.kind == "f" else x
    firsts = ctx.store(take(order, search(ctx.store(take(ranks, order)), ">", ranks)))
    counts, places, count = _compacted(ctx, apply("x0 == x1", np.int32, firsts, counting(x.size)))
    return [take(x, places), apply("x0 - 1", index, take(counts, firsts)), count]


define(
    "UNIQUE",
    NUMBERS,
    _infer_unique,
    _unique,
    _lower_unique,
    result_type=lambda op: [*_with_indices(op, INDICES), np.dtype(np.int32)],
    counted=(0,),
    remark="All NaNs count as one value; LiteRT's result for them is undefined.",
)
