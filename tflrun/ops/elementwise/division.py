"""Quotients and remainders with broadcasting."""

from typing import Any

import numpy as np

from tflrun.core import fixed_point
from tflrun.core.ir import Operator
from tflrun.errors import require
from tflrun.kernels.expr import Value, apply, data_of
from tflrun.ops import quantized as q
from tflrun.ops.elementwise.arithmetic import centred_operands, is_quantized, pair_shape, scaled_pair_shape
from tflrun.ops.registry import BYTES, FLOAT, INDICES, Lowering, define

_ZERO_DIVISOR = "division by zero"


def _guarded(ctx: Lowering, expression: str, a: Value, b: Value, **scalars: Any) -> Value:
    """A division that sets an error flag for a divisor of 0."""
    if (divisor := data_of(b)) is not None and divisor.all():
        return apply(expression, a.dtype, a, b, cost=20, **scalars)
    return apply(
        f"x1 == 0 ? fail(flag) : {expression}", a.dtype, a, b, cost=20, flag=ctx.error_flag(_ZERO_DIVISOR), **scalars
    )


def _quotient_multiplier(op: Operator) -> tuple[np.ndarray, np.ndarray]:
    return fixed_point.multiplier(op.inputs[0].scale / (op.inputs[1].scale * op.output.scale))


def _div(op: Operator, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype.kind == "f":
        return q.activate(op, a / b)
    if not is_quantized(op):
        require(b.all(), _ZERO_DIVISOR)
        return q.activate(op, (a - np.fmod(a, b)) // b)
    a, b = q.centred(a, op.inputs[0]), q.centred(b, op.inputs[1])
    require(b.all(), _ZERO_DIVISOR)
    a, (inverse, exponent), (m, e) = a * np.sign(b), fixed_point.reciprocal(np.abs(b)), _quotient_multiplier(op)
    headroom = 31 - np.frexp(np.where(a < 0, ~a, a))[1]
    scaled, shift = fixed_point.high_mul(fixed_point.high_mul(a << headroom, inverse), m), exponent + headroom - e
    wrapped = (scaled >> (shift & 31)) + (scaled >= 0)  # LiteRT's shift outside 0 to 31, as x86-64 carries it out
    return q.activate(
        op, np.where(shift & 32, wrapped, fixed_point.shift_round(scaled, shift & 31)) + op.output.zero_point
    )


_TRUNCATED = "(x1 == -1 ? (int)(0u - x0) : x0 / x1)"  # the lowest int over -1 would trap


def _lower_div(op: Operator, ctx: Lowering, a: Value, b: Value) -> Value:
    if a.dtype.kind == "f":
        return q.activated(op, apply("divide(x0, x1)", a.dtype, a, b, cost=12))
    if not is_quantized(op):
        return q.activated(op, _guarded(ctx, _TRUNCATED, a, b))
    m, e = (np.int32(part.item()) for part in _quotient_multiplier(op))
    return q.offset(op, _guarded(ctx, "rescale_quotient(x0, x1, m, e)", *centred_operands(op, (a, b)), m=m, e=e))


define("DIV", (*FLOAT, *BYTES, "int16", "int32"), scaled_pair_shape, _div, _lower_div, inputs=(2, 2))


def _floor_div(op: Operator, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    require(b.all(), _ZERO_DIVISOR)
    return np.floor(a.astype(np.float64) / b) if a.dtype.kind == "f" else a // b


def _lower_floor_div(op: Operator, ctx: Lowering, a: Value, b: Value) -> Value:
    if a.dtype.kind == "f":
        return _guarded(ctx, "floor_quotient(x0, x1)", a, b)
    return _guarded(ctx, f"{_TRUNCATED} - (x1 != -1 && x0 % x1 != 0 && (x0 < 0) != (x1 < 0))", a, b)


define("FLOOR_DIV", ("float32", "int8", "int16", "int32"), pair_shape, _floor_div, _lower_floor_div, inputs=(2, 2))


def _floor_mod(op: Operator, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    require(a.dtype.kind == "f" or b.all(), _ZERO_DIVISOR)
    rest = np.fmod(a, b)
    return np.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


def _lower_floor_mod(op: Operator, ctx: Lowering, a: Value, b: Value) -> Value:
    b = b.broadcast(op.output.shape)
    if a.dtype.kind == "f":
        rest: Value = apply("fmod(x0, x1)", a.dtype, a, b, cost=30)
    else:
        rest = _guarded(ctx, "(x1 == -1 ? 0 : x0 % x1)", a, b)
    return apply("x0 != 0 && (x0 < 0) != (x1 < 0) ? x0 + x1 : x0", a.dtype, rest, b)


define("FLOOR_MOD", ("float32", "int8", "int16", *INDICES), pair_shape, _floor_mod, _lower_floor_mod, inputs=(2, 2))
