"""Reductions over whole axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tflrun import quant
from tflrun.errors import require
from tflrun.ir import Operator, Shape
from tflrun.kernels.reduce import Fold
from tflrun.kernels.sort import key_index, keys
from tflrun.kernels.values import Position, Value, apply, constant
from tflrun.ops import quantized as q
from tflrun.ops.convert import converted
from tflrun.ops.registry import (
    BYTES,
    FLOAT,
    INDICES,
    NUMBERS,
    Lowering,
    define,
    integers,
    long_sums,
    normal_axis,
    single,
)

LARGER = "max(a, b)"
_LONG = 2048  # a reduction of this length with few results is split over many work-groups


def around(x: Value, axes: Sequence[int]) -> Value:
    """`x` as [outer, the given axes, inner]."""
    first = min(axes, default=0)
    rest = [axis for axis in range(first, len(x.shape)) if axis not in axes]
    parts = range(first), sorted(axes), rest
    return x.transpose([axis for part in parts for axis in part]).reshape(
        [math.prod(x.shape[a] for a in part) for part in parts]
    )


def fold(ctx: Lowering, x: Value, combine: str, initial: float) -> Value:
    """Reduce [outer, length, inner] along its middle axis."""
    outer, length, inner = x.shape
    pieces = next((n for n in range(32, 7, -1) if length % n == 0), 1)
    if ctx.plain or length < _LONG or outer * inner > 512 or pieces == 1:
        return Fold.of(x, combine, initial)
    partial = ctx.store(Fold.of(x.reshape((outer * pieces, length // pieces, inner)), combine, initial))
    return Fold.of(partial.reshape((outer, pieces, inner)), combine, initial)


def _axes(op: Operator) -> list[int]:
    rank = op.inputs[0].rank
    return sorted({normal_axis(int(axis), rank) for axis in np.ravel(integers(op.inputs[1], "axes"))}) if rank else []


def _count(op: Operator) -> int:
    return math.prod(op.inputs[0].shape[axis] for axis in _axes(op))


def _infer_scaled(op: Operator) -> Shape:
    if q.is_byte(op.inputs[0]):
        q.check_scales(op.inputs[0], op.output)
    return _infer(op)


def _infer(op: Operator) -> Shape:
    x, axes = op.inputs[0], _axes(op)
    keep = op.options.get("keep_dims", False)
    return tuple(1 if axis in axes else n for axis, n in enumerate(x.shape) if keep or axis not in axes)


def _mean_multiplier(op: Operator) -> tuple[np.ndarray, np.ndarray]:
    m, e = map(int, quant.multiplier(op.inputs[0].scale / op.output.scale))
    shift = min(_count(op).bit_length() - 1, 32, 31 + e)
    return np.array((m << shift) // _count(op)), np.array(e - shift)


def _mean_of_nothing(op: Operator) -> np.ndarray:
    return np.full(op.output.shape, np.nan if op.output.dtype.kind == "f" else 0, op.output.dtype)


def _mean(op: Operator, x: np.ndarray, _: np.ndarray) -> np.ndarray:
    axes, count = tuple(_axes(op)), _count(op)
    if count == 0:
        return _mean_of_nothing(op)
    if x.dtype.kind == "f":
        return x.sum(axes, np.float64).astype(np.float32) / np.float32(count)
    if q.is_byte(op.output):
        return q.requantize(op, q.centred(x, op.inputs[0]).sum(axes), *_mean_multiplier(op))
    total = x.sum(axes, np.int64)
    return (total - np.fmod(total, count)) // count


def _lower_mean(op: Operator, ctx: Lowering, x: Value, _: Value) -> Value:
    count, x = _count(op), around(x, _axes(op))
    if count == 0:
        return constant(_mean_of_nothing(op))
    if x.dtype.kind == "f":
        return apply("divide(x0, count)", x.dtype, fold(ctx, x, "a + b", 0), cost=12, count=np.float32(count))
    if q.is_byte(op.output):
        return q.requantized(op, fold(ctx, q.centred_value(x, op.inputs[0]), "a + b", 0), *_mean_multiplier(op))
    return apply(f"x0 / {count}", x.dtype, fold(ctx, converted(x, np.dtype(np.int64)), "a + b", 0), cost=12)


define(
    "MEAN",
    FLOAT + BYTES + INDICES,
    _infer_scaled,
    _mean,
    _lower_mean,
    inputs=(2, 2),
    host_inputs=(1,),
    gap=long_sums(_mean, _count),
)


def _sum(op: Operator, x: np.ndarray, _: np.ndarray) -> np.ndarray:
    axes = tuple(_axes(op))
    if not q.is_byte(op.output):
        return x.sum(axes, np.float64 if x.dtype.kind == "f" else x.dtype)
    total = q.centred(x, op.inputs[0]).sum(axes)
    return q.requantize(op, total, *quant.multiplier(op.inputs[0].scale / op.output.scale))


def _lower_sum(op: Operator, ctx: Lowering, x: Value, _: Value) -> Value:
    x = around(x, _axes(op))
    if not q.is_byte(op.output):
        return fold(ctx, x, "a + b", 0)
    total = fold(ctx, q.centred_value(x, op.inputs[0]), "a + b", 0)
    return q.requantized(op, total, *quant.multiplier(op.inputs[0].scale / op.output.scale))


define(
    "SUM",
    FLOAT + BYTES + INDICES,
    _infer_scaled,
    _sum,
    _lower_sum,
    inputs=(2, 2),
    host_inputs=(1,),
    gap=long_sums(_sum, _count),
)


def _reduction(
    name: str, dtypes: Sequence[str], function: np.ufunc, combine: str, initial: Callable[[Any], Any]
) -> None:
    """`initial` gives the result for no elements, from the limits of the type."""

    def start(dtype: np.dtype) -> Any:
        return initial(None if dtype.kind == "b" else np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype))

    define(
        name,
        dtypes,
        _infer,
        lambda op, x, _: function.reduce(x, tuple(_axes(op)), x.dtype, initial=start(x.dtype)),
        lambda op, ctx, x, _: fold(ctx, around(x, _axes(op)), combine, start(x.dtype)),
        inputs=(2, 2),
        host_inputs=(1,),
    )


_reduction("REDUCE_MAX", NUMBERS, np.fmax, "b > a ? b : a", lambda limits: limits.min)
_reduction("REDUCE_MIN", NUMBERS, np.fmin, "b < a ? b : a", lambda limits: limits.max)
_reduction("REDUCE_PROD", FLOAT + INDICES, np.multiply, "a * b", lambda limits: 1)
_reduction("REDUCE_ANY", ("bool",), np.logical_or, "a | b", lambda limits: False)
_reduction("REDUCE_ALL", ("bool",), np.logical_and, "a & b", lambda limits: True)


def _axis(op: Operator) -> int:
    return normal_axis(single(op.inputs[1], "axis"), op.inputs[0].rank)


def _infer_arg_max(op: Operator) -> Shape:
    shape, axis = op.inputs[0].shape, _axis(op)
    require(shape[axis] > 0, f"axis {axis} of the input {list(shape)} is empty")
    return shape[:axis] + shape[axis + 1 :]


def _index_type(op: Operator) -> np.dtype:
    name = op.options.get("output_type", op.output.dtype.name).lower()
    require(name in INDICES, f"the output type must be int32 or int64, not {name}")
    return np.dtype(name)


def _arg_max(op: Operator, x: np.ndarray, _: np.ndarray) -> np.ndarray:
    """The first of the largest or smallest elements. NaN loses to every number."""
    best = np.fmax if op.name == "ARG_MAX" else np.fmin
    return np.argmax(x == best.reduce(x, _axis(op), keepdims=True), _axis(op))


def _lower_arg_max(op: Operator, ctx: Lowering, x: Value, _: Value) -> Value:
    x = around(x, [_axis(op)])
    if op.name == "ARG_MIN":
        x = apply("-x0" if x.dtype.kind == "f" else "~x0", x.dtype, x, cost=1)
    if x.dtype.itemsize > 1 or x.shape[1] > 1 << 22:
        return key_index(fold(ctx, keys(x, 1), LARGER, 0), op.output.dtype)
    narrow_keys = apply("x0 * (1 << 22) - x1", np.int32, x, Position.along(x.shape, 1), cost=1)
    return apply("-x0 & ((1 << 22) - 1)", op.output.dtype, fold(ctx, narrow_keys, LARGER, -(2**31)))


for _name in ("ARG_MAX", "ARG_MIN"):
    define(
        _name,
        (*FLOAT, *BYTES, "int32", "bool"),
        _infer_arg_max,
        _arg_max,
        _lower_arg_max,
        inputs=(2, 2),
        host_inputs=(1,),
        result_type=_index_type,
    )
