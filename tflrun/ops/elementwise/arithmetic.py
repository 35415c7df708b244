"""Sums and products with broadcasting."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from tflrun.core import fixed_point
from tflrun.core.ir import Operand, Operator, Shape
from tflrun.errors import Invalid, require
from tflrun.kernels.expr import Value, apply
from tflrun.ops import quantized as q
from tflrun.ops.elementwise.convert import calculate
from tflrun.ops.registry import FLOAT, MANY, NUMBERS, Lowering, define, same_types

_LARGEST_HALF = float(np.finfo(np.float16).max)
_SUMMANDS = 12  # the most that one kernel adds, so that its arguments stay few


def broadcast_shape(operands: Sequence[Operand]) -> Shape:
    try:
        return np.broadcast_shapes(*(operand.shape for operand in operands))
    except ValueError:
        raise Invalid(f"the shapes {' and '.join(str(list(x.shape)) for x in operands)} do not broadcast") from None


def pair_shape(op: Operator) -> Shape:
    same_types(op.inputs)
    return broadcast_shape(op.inputs)


def equal_shapes(op: Operator) -> Shape:
    same_types(op.inputs)
    for x in op.inputs:
        require(x.shape == op.inputs[0].shape, f"the shapes {list(op.inputs[0].shape)} and {list(x.shape)} differ")
    return op.inputs[0].shape


def wrapping(symbol: str, dtype: np.dtype) -> str:
    """An operation on x0 and x1 in which integers wrap around, which C promises only for unsigned types."""
    cast = "" if dtype.kind == "f" else "(ulong)" if dtype.itemsize == 8 else "(uint)"
    return f"{cast}x0 {symbol} {cast}x1"


def is_quantized(op: Operator) -> bool:
    return q.is_scaled(op.output) or (op.name in ("SUB", "DIV") and q.is_narrow(op.output))


def scaled_pair_shape(op: Operator) -> Shape:
    if is_quantized(op):
        (q.check_scales if op.name == "DIV" else q.check_symmetric)(*op.inputs, op.output)
    return pair_shape(op)


def _plain_bounds(op: Operator) -> tuple[float, float]:
    low, high = q.fused_bounds(op)
    return (max(low, -_LARGEST_HALF), min(high, _LARGEST_HALF)) if op.output.dtype == np.float16 else (low, high)


def _plain(op: Operator, symbol: str, a: Value, b: Value) -> Value:
    result = calculate(wrapping(symbol, a.dtype), a.dtype, a, b, cost=1, on_vectors=a.dtype == np.float32)
    if a.dtype != np.float16:
        return q.activated(op, result)
    low, high = map(np.float32, _plain_bounds(op))
    return calculate("CLAMP(x0, low, high)", a.dtype, result, low=low, high=high)


def _common_scale(op: Operator) -> float:
    return 2 * max(x.scale for x in op.inputs)


def _aligned(op: Operator, xs: Sequence[np.ndarray], headroom: int) -> list[np.ndarray]:
    """The inputs on their common scale, with `headroom` more fractional bits."""
    return [
        fixed_point.rescale(q.centred(x, t) << headroom, *fixed_point.multiplier(t.scale / _common_scale(op)))
        for x, t in zip(xs, op.inputs)
    ]


def _aligned_values(op: Operator, xs: Sequence[Value], headroom: int) -> list[Value]:
    def aligned(x: Value, operand: Operand) -> Value:
        ratio = operand.scale / _common_scale(op)
        if ratio == 0.5:  # that of the coarser input, which needs no rounding
            return q.centred_value(x, operand, headroom - 1)
        return q.rescaled(q.centred_value(x, operand, headroom), *fixed_point.multiplier(ratio))

    return [aligned(x.broadcast(op.output.shape), operand) for x, operand in zip(xs, op.inputs)]


def _headroom(op: Operator) -> int:
    return 20 if q.is_byte(op.output) else 15


def _sum_multiplier(op: Operator) -> tuple[np.ndarray, np.ndarray]:
    return fixed_point.multiplier(_common_scale(op) / (op.output.scale * 2 ** _headroom(op)))


def _shifts(op: Operator) -> list[int]:
    """For int16 with scales that are all powers of two, how far each summand moves to the right; else nothing."""
    powers = [power for x in (*op.inputs, op.output) if (power := q.power_of_two(x)) is not None]
    if q.is_byte(op.output) or not op.options.get("pot_scale_int16") or len(powers) < 3:
        return []
    shifts = [powers[2] - power for power in powers[:2]]
    fits = min(shifts) == 0 and max(shifts) < 16
    require(fits, "with pot_scale_int16, one input must have the output's scale, and the other be 0 to 15 bits finer")
    return shifts


def _define_sum(name: str, symbol: str, function: Callable[..., Any], dtypes: Sequence[str]) -> None:
    def reference(op: Operator, *xs: np.ndarray) -> np.ndarray:
        if not is_quantized(op):
            return np.clip(function(*xs), *_plain_bounds(op))
        if shifts := _shifts(op):
            return q.activate(op, function(*map(fixed_point.shift_round, xs, shifts)))
        return q.requantize(op, function(*_aligned(op, xs, _headroom(op))), *_sum_multiplier(op))

    def lower(op: Operator, ctx: Lowering, *xs: Value) -> Value:
        if not is_quantized(op):
            return _plain(op, symbol, *xs)
        if shifts := _shifts(op):
            expression = f"shift_round(x0, {shifts[0]}) {symbol} shift_round(x1, {shifts[1]})"
            return q.offset(op, apply(expression, np.int32, *xs, cost=6))
        total = apply(f"x0 {symbol} x1", np.int32, *_aligned_values(op, xs, _headroom(op)), cost=1, on_vectors=True)
        return q.requantized(op, total, *_sum_multiplier(op))

    define(name, dtypes, scaled_pair_shape, reference, lower, inputs=(2, 2))


_define_sum("ADD", "+", np.add, (*NUMBERS, "float16"))
_define_sum("SUB", "-", np.subtract, NUMBERS)


def _add_n(op: Operator, *xs: np.ndarray) -> np.ndarray:
    return reduce(lambda a, b: q.activate(op, a + b), xs)


def _lower_add_n(op: Operator, ctx: Lowering, total: Value, *others: Value) -> Value:
    for count, x in enumerate(others, 1):
        total = apply(wrapping("+", x.dtype), x.dtype, total if count % _SUMMANDS else ctx.store(total), x, cost=1)
        total = q.activated(op, total) if x.dtype.kind == "f" else total
    return total


define("ADD_N", (*FLOAT, "int32"), equal_shapes, _add_n, _lower_add_n, inputs=(2, MANY))


def _square_multiplier(op: Operator) -> tuple[np.ndarray, np.ndarray]:
    return fixed_point.multiplier(_common_scale(op) ** 2 / (op.output.scale * 2**14))


def _squared_difference(op: Operator, *xs: np.ndarray) -> np.ndarray:
    if not is_quantized(op):
        return np.square(np.subtract(*xs))
    return q.requantize(op, np.square(np.subtract(*_aligned(op, xs, 7))), *_square_multiplier(op))


def _lower_squared_difference(op: Operator, ctx: Lowering, *xs: Value) -> Value:
    terms = _aligned_values(op, xs, 7) if is_quantized(op) else xs
    dtype = terms[0].dtype
    square = apply(f"({wrapping('-', dtype)}) * ({wrapping('-', dtype)})", dtype, *terms)
    return q.requantized(op, square, *_square_multiplier(op)) if is_quantized(op) else square


define(
    "SQUARED_DIFFERENCE",
    (*FLOAT, "int8", "int32"),
    scaled_pair_shape,
    _squared_difference,
    _lower_squared_difference,
    inputs=(2, 2),
)


def _product_multiplier(op: Operator) -> tuple[np.ndarray, np.ndarray]:
    return fixed_point.multiplier(op.inputs[0].scale * op.inputs[1].scale / op.output.scale)


def _narrows(op: Operator) -> bool:
    """A product of two Q0.15 numbers in Q0.7, whatever the scales say."""
    return op.inputs[0].dtype == np.int16 and q.is_byte(op.output)


def _product_type(op: Operator) -> np.dtype:
    x, y = op.inputs[0].dtype, op.output.dtype
    require(x == y or _narrows(op), f"its input is {x}, but its output {y}")
    activation = op.activation
    require(x.kind != "c" or activation == "NONE", f"complex numbers have no {activation}")
    return y


def _mul(op: Operator, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if not is_quantized(op):
        return a * b if a.dtype.kind == "c" else np.clip(a * b, *_plain_bounds(op))
    if _narrows(op):
        return q.activate(op, fixed_point.shift_round(fixed_point.high_mul(a, b, 15), 8) + op.output.zero_point)
    return q.requantize(op, q.centred(a, op.inputs[0]) * q.centred(b, op.inputs[1]), *_product_multiplier(op))


def centred_operands(op: Operator, xs: Sequence[Value]) -> list[Value]:
    return [q.centred_value(x.broadcast(op.output.shape), operand) for x, operand in zip(xs, op.inputs)]


def _lower_mul(op: Operator, ctx: Lowering, *xs: Value) -> Value:
    if op.output.dtype.kind == "c":
        return calculate("x0.x * x1 + x0.y * (float2)(-x1.y, x1.x)", op.output.dtype, *xs, cost=6)
    if not is_quantized(op):
        return _plain(op, "*", *xs)
    if _narrows(op):
        return q.offset(op, apply("shift_round(min((x0 * x1 + (1 << 14)) >> 15, 32767), 8)", np.int32, *xs, cost=8))
    return q.requantized(
        op, apply("x0 * x1", np.int32, *centred_operands(op, xs), cost=1, on_vectors=True), *_product_multiplier(op)
    )


define(
    "MUL",
    (*NUMBERS, "float16", "uint32", "complex64"),
    scaled_pair_shape,
    _mul,
    _lower_mul,
    inputs=(2, 2),
    result_type=_product_type,
)
