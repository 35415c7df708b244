"""Reductions over whole axes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tflrun.core import fixed_point
from tflrun.core.ir import Operator, Shape
from tflrun.errors import require
from tflrun.kernels.expr import Position, Value, apply, constant
from tflrun.kernels.index.sort import key_index, keys
from tflrun.kernels.reduce.fold import Chain, Fold
from tflrun.kernels.window.pad import pad
from tflrun.ops import quantized as q
from tflrun.ops.elementwise.convert import converted
from tflrun.ops.registry import (
    BYTES,
    FLOAT,
    NUMBERS,
    Lowering,
    define,
    index_type,
    integers,
    normal_axis,
    single,
)

LARGER = "max(a, b)"
_LONG = 2048  # a reduction of this length with few results is split over many work-groups
_VERY_LONG = 1 << 16  # and one of this length over more, even if it has to be filled up for that


def around(x: Value, axes: Sequence[int]) -> Value:
    """`x` as [outer, the given axes, inner]."""
    first = min(axes, default=0)
    rest = [axis for axis in range(first, len(x.shape)) if axis not in axes]
    parts = range(first), sorted(axes), rest
    return x.transpose([axis for part in parts for axis in part]).reshape(
        [math.prod(x.shape[a] for a in part) for part in parts]
    )


def reduce_axis(ctx: Lowering, x: Value, combine: str, initial: float) -> Value:
    """Reduce [outer, length, inner] along its middle axis."""
    outer, length, inner = x.shape
    pieces = next((n for n in range(32, 7, -1) if length % n == 0), 1)
    if length >= _VERY_LONG:
        pieces = next((n for n in range(256, 63, -1) if length % n == 0), 128)
    rows_fill_a_gpu = inner == 1 and length < _VERY_LONG and outer * ctx.target.batch >= 64 and not ctx.target.caps.cpu
    if ctx.plain or length < _LONG or outer * inner > 512 or pieces == 1 or rows_fill_a_gpu:
        return Fold.of(x, combine, initial)
    x = pad(x, [(0, 0), (0, -length % pieces), (0, 0)], initial)
    partial = ctx.store(Fold.of(x.reshape((outer * pieces, x.shape[1] // pieces, inner)), combine, initial))
    return Fold.of(partial.reshape((outer, pieces, inner)), combine, initial)


def along_rows(ctx: Lowering, x: Value, combine: str, initial: float) -> Value:
    """Reduce the last axis to length 1, in memory."""
    rows = x.reshape((x.size // x.columns, x.columns, 1))
    return ctx.store(reduce_axis(ctx, rows, combine, initial)).reshape((*x.shape[:-1], 1))


def _axes(op: Operator) -> list[int]:
    rank = op.inputs[0].rank
    return sorted({normal_axis(int(axis), rank) for axis in np.ravel(integers(op.inputs[1], "axes"))}) if rank else []


def _count(op: Operator) -> int:
    return math.prod(op.inputs[0].shape[axis] for axis in _axes(op))


def _infer_scaled(op: Operator) -> Shape:
    if q.is_narrow(op.inputs[0]):
        q.check_symmetric(op.inputs[0], op.output)
    return _infer(op)


def _infer(op: Operator) -> Shape:
    x, axes = op.inputs[0], _axes(op)
    keep = op.options.get("keep_dims", False)
    return tuple(1 if axis in axes else n for axis, n in enumerate(x.shape) if keep or axis not in axes)


def _mean_multiplier(op: Operator) -> tuple[np.ndarray, np.ndarray]:
    m, e = map(int, fixed_point.multiplier(op.inputs[0].scale / op.output.scale))
    shift = min(_count(op).bit_length() - 1, 32, 31 + e)
    return np.array((m << shift) // _count(op)), np.array(e - shift)


def _mean_of_nothing(op: Operator) -> np.ndarray:
    """The mean, and LiteRT's quantised sum, of an empty axis: a stored 0, whatever the zero point."""
    return np.full(op.output.shape, np.nan if op.output.dtype.kind == "f" else 0, op.output.dtype)


def _mean(op: Operator, x: np.ndarray, _: np.ndarray) -> np.ndarray:
    axes, count = tuple(_axes(op)), _count(op)
    if count == 0:
        return _mean_of_nothing(op)
    if x.dtype.kind == "f":
        return x.sum(axes, np.float64).astype(np.float32) / np.float32(count)
    if q.is_narrow(op.output):
        return q.requantize(op, q.centred(x, op.inputs[0]).sum(axes), *_mean_multiplier(op))
    total = x.sum(axes, np.int64)
    return (total - np.fmod(total, count)) // count


def _lower_mean(op: Operator, ctx: Lowering, x: Value, _: Value) -> Value:
    count, x = _count(op), around(x, _axes(op))
    if count == 0:
        return constant(_mean_of_nothing(op))
    if x.dtype.kind == "f":
        return apply("divide(x0, count)", x.dtype, reduce_axis(ctx, x, "a + b", 0), cost=12, count=np.float32(count))
    if q.is_narrow(op.output):
        return q.requantized(op, reduce_axis(ctx, q.centred_value(x, op.inputs[0]), "a + b", 0), *_mean_multiplier(op))
    return apply(f"x0 / {count}", x.dtype, reduce_axis(ctx, converted(x, np.dtype(np.int64)), "a + b", 0), cost=12)


define(
    "MEAN",
    NUMBERS,
    _infer_scaled,
    _mean,
    _lower_mean,
    inputs=(2, 2),
    host_inputs=(1,),
)


def _sum(op: Operator, x: np.ndarray, _: np.ndarray) -> np.ndarray:
    axes = tuple(_axes(op))
    if not q.is_narrow(op.output):
        return x.sum(axes, np.float64 if x.dtype.kind == "f" else x.dtype)
    if not x.size:
        return _mean_of_nothing(op)
    total = q.centred(x, op.inputs[0]).sum(axes)
    return q.requantize(op, total, *fixed_point.multiplier(op.inputs[0].scale / op.output.scale))


def _lower_sum(op: Operator, ctx: Lowering, x: Value, _: Value) -> Value:
    x = around(x, _axes(op))
    if not q.is_narrow(op.output):
        return reduce_axis(ctx, x, "a | b" if x.dtype.kind == "b" else "a + b", 0)
    if not x.size:
        return constant(_mean_of_nothing(op))
    total = reduce_axis(ctx, q.centred_value(x, op.inputs[0]), "a + b", 0)
    return q.requantized(op, total, *fixed_point.multiplier(op.inputs[0].scale / op.output.scale))


define(
    "SUM",
    (*NUMBERS, "bool"),
    _infer_scaled,
    _sum,
    _lower_sum,
    inputs=(2, 2),
    host_inputs=(1,),
)


def _infer_unscaled(op: Operator) -> Shape:
    x = op.inputs[0]
    require(not q.is_narrow(x) or q.same_quantization(x, op.output), "the input and output must be quantised alike")
    return _infer(op)


def _extremes(dtype: np.dtype) -> tuple[Any, Any]:
    if dtype.kind == "f":
        return np.finfo(dtype).min, np.finfo(dtype).max
    return (False, True) if dtype.kind == "b" else fixed_point.limits(dtype)


def _starts_with_first(op: Operator) -> bool:
    """Over all axes LiteRT starts from the first float, not from a finite limit. If that is NaN, so is the result."""
    x = op.inputs[0]
    return x.dtype.kind == "f" and x.size > 0 and len(_axes(op)) == x.rank


def _extremum(name: str, dtypes: Sequence[str], function: np.ufunc, combine: str, end: int) -> None:
    """Without elements, the result is the lowest value of the type for an `end` of 0, and the highest for 1."""

    def reference(op: Operator, x: np.ndarray, _: np.ndarray) -> np.ndarray:
        if _starts_with_first(op):
            return x.flat[0] if np.isnan(x.flat[0]) else function.reduce(x, None)
        return function.reduce(x, tuple(_axes(op)), x.dtype, initial=_extremes(x.dtype)[end])

    def lower(op: Operator, ctx: Lowering, x: Value, _: Value) -> Value:
        x = around(x, _axes(op))
        if not _starts_with_first(op):
            return reduce_axis(ctx, x, combine, _extremes(x.dtype)[end])
        extreme, first = reduce_axis(ctx, x, combine, (-np.inf, np.inf)[end]), x.slice(1, 0, 1)
        return apply("isnan(x1) ? x1 : x0", x.dtype, extreme, first.reshape(extreme.shape))

    define(name, dtypes, _infer_unscaled, reference, lower, inputs=(2, 2), host_inputs=(1,))


_extremum("REDUCE_MAX", (*NUMBERS, "bool"), np.fmax, "b > a ? b : a", 0)
_extremum("REDUCE_MIN", (*NUMBERS, "bool"), np.fmin, "b < a ? b : a", 1)
_extremum("REDUCE_ANY", ("bool",), np.logical_or, "a | b", 0)
_extremum("REDUCE_ALL", ("bool",), np.logical_and, "a & b", 1)


def _rounds_each_factor(op: Operator) -> bool:
    return q.is_narrow(op.inputs[0]) and op.inputs[0].quantization is not None


def _infer_product(op: Operator) -> Shape:
    if not _rounds_each_factor(op):
        return _infer_unscaled(op)
    require(op.inputs[0].dtype != np.uint8, "a quantised input must be int8 or int16")
    return _infer_scaled(op)


def _product_of_nothing(op: Operator) -> np.ndarray:
    return q.activate(op, np.full(op.output.shape, fixed_point.round_away(1 / op.output.scale) + op.output.zero_point))


def _factor_multiplier(op: Operator) -> tuple[int, int]:
    """Each factor gets an equal share of the change of scale, as a 16-bit multiplier and a shift to the right."""
    m, e = map(int, fixed_point.multiplier(op.inputs[0].scale / op.output.scale ** (1 / _count(op))))
    require(e < 8, f"the input's scale {op.inputs[0].scale} is too large for the output's {op.output.scale}")
    return min((m + (1 << 15)) >> 16, 32767), 15 - e


def _product(op: Operator, x: np.ndarray, _: np.ndarray) -> np.ndarray:
    axes = _axes(op)
    if not _rounds_each_factor(op):
        return np.multiply.reduce(x, tuple(axes), x.dtype)
    if not x.size:
        return _product_of_nothing(op)
    m, shift = _factor_multiplier(op)
    factors = np.moveaxis(q.centred(x, op.inputs[0]), axes, range(len(axes))).reshape(_count(op), -1)
    product = factors[0]
    for factor in (*factors[1:], np.int64(1)):
        product = ((product * factor * m + (1 << (shift - 1))) >> shift).astype(np.int32)
    return q.activate(op, product.astype(np.int64) + op.output.zero_point)


def _lower_product(op: Operator, ctx: Lowering, x: Value, _: Value) -> Value:
    x = around(x, _axes(op))
    if not _rounds_each_factor(op):
        return reduce_axis(ctx, x, "a * b", 1)
    if not x.size:
        return constant(_product_of_nothing(op))
    m, shift = _factor_multiplier(op)
    step = f"(int)(((long){{}} * {m} + (1l << {shift - 1})) >> {shift})"
    product = Chain.of(q.centred_value(x, op.inputs[0]), step.format("a * b"))
    return q.offset(op, apply(step.format("x0"), np.int32, product, cost=6))


define(
    "REDUCE_PROD",
    (*NUMBERS, "bool"),
    _infer_product,
    _product,
    _lower_product,
    inputs=(2, 2),
    host_inputs=(1,),
)


def _axis(op: Operator) -> int:
    return normal_axis(single(op.inputs[1], "axis"), op.inputs[0].rank)


def _infer_arg_max(op: Operator) -> Shape:
    shape, axis = op.inputs[0].shape, _axis(op)
    require(shape[axis] > 0, f"axis {axis} of the input {list(shape)} is empty")
    return shape[:axis] + shape[axis + 1 :]


def _arg_max(op: Operator, x: np.ndarray, _: np.ndarray) -> np.ndarray:
    """The first of the largest or smallest elements. NaN loses to every number."""
    best = np.fmax if op.name == "ARG_MAX" else np.fmin
    return np.argmax(x == best.reduce(x, _axis(op), keepdims=True), _axis(op))


def _lower_arg_max(op: Operator, ctx: Lowering, x: Value, _: Value) -> Value:
    x = around(x, [_axis(op)])
    if op.name == "ARG_MIN":
        x = apply("-x0" if x.dtype.kind == "f" else "~x0", x.dtype, x, cost=1)
    if x.dtype.itemsize > 1 or x.shape[1] > 1 << 22:
        return key_index(reduce_axis(ctx, keys(x, 1), LARGER, 0), op.output.dtype)
    narrow_keys = apply("x0 * (1 << 22) - x1", np.int32, x, Position.along(x.shape, 1), cost=1)
    return apply("-x0 & ((1 << 22) - 1)", op.output.dtype, reduce_axis(ctx, narrow_keys, LARGER, -(2**31)))


for _name in ("ARG_MAX", "ARG_MIN"):
    define(
        _name,
        (*FLOAT, *BYTES, "int32", "bool"),
        _infer_arg_max,
        _arg_max,
        _lower_arg_max,
        inputs=(2, 2),
        host_inputs=(1,),
        result_type=lambda op: index_type(op, "output_type"),
    )
