"""Binary arithmetic with broadcasting."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tflrun import quant
from tflrun.errors import Invalid, require
from tflrun.ir import Operand, Operator, Shape
from tflrun.kernels.codegen import c_type
from tflrun.kernels.values import Value, apply, data_of
from tflrun.ops import quantized as q
from tflrun.ops.registry import BYTES, FLOAT, INDICES, Lowering, define, same_types

_HEADROOM = 20  # bits by which 8-bit summands are shifted up before they are brought to one scale
_ZERO_DIVISOR = "division by zero"


def broadcast_shape(operands: Sequence[Operand]) -> Shape:
    try:
        return np.broadcast_shapes(*(operand.shape for operand in operands))
    except ValueError:
        raise Invalid(f"the shapes {' and '.join(str(list(x.shape)) for x in operands)} do not broadcast") from None


def pair_shape(op: Operator) -> Shape:
    same_types(op.inputs)
    return broadcast_shape(op.inputs)


def _infer_scaled(op: Operator) -> Shape:
    if q.is_byte(op.output):
        q.check_scales(*op.inputs, op.output)
    return pair_shape(op)


def _plain(op: Operator, symbol: str, a: Value, b: Value) -> Value:
    """Integers wrap around, which C promises only for unsigned types."""
    cast = f"(u{c_type(a.dtype)})" if a.dtype.kind == "i" else ""
    return q.activated(op, apply(f"{cast}x0 {symbol} {cast}x1", a.dtype, a, b, cost=1))


def _sum_multipliers(op: Operator) -> list[tuple[np.ndarray, np.ndarray]]:
    a, b = op.inputs
    common = 2 * max(a.scale, b.scale)
    return [
        quant.multiplier(r) for r in (a.scale / common, b.scale / common, common / (op.output.scale * 2**_HEADROOM))
    ]


def _define_sum(name: str, symbol: str, function: Callable[..., Any]) -> None:
    def reference(op: Operator, *xs: np.ndarray) -> np.ndarray:
        if not q.is_byte(op.output):
            return q.activate(op, function(*xs))
        *inner, outer = _sum_multipliers(op)
        terms = [quant.rescale(q.centred(x, t) << _HEADROOM, *m) for x, t, m in zip(xs, op.inputs, inner)]
        return q.requantize(op, function(*terms), *outer)

    def lower(op: Operator, ctx: Lowering, *xs: Value) -> Value:
        if not q.is_byte(op.output):
            return _plain(op, symbol, *xs)
        *inner, outer = _sum_multipliers(op)
        shape = op.output.shape
        terms = [
            q.rescaled(q.centred_value(x.broadcast(shape), t, _HEADROOM), *m) for x, t, m in zip(xs, op.inputs, inner)
        ]
        return q.requantized(op, apply(f"x0 {symbol} x1", np.int32, *terms, cost=1, on_vectors=True), *outer)

    define(name, FLOAT + BYTES + INDICES, _infer_scaled, reference, lower, inputs=(2, 2))


_define_sum("ADD", "+", np.add)
_define_sum("SUB", "-", np.subtract)


def _product_multiplier(op: Operator) -> tuple[np.ndarray, np.ndarray]:
    return quant.multiplier(op.inputs[0].scale * op.inputs[1].scale / op.output.scale)


def _mul(op: Operator, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if not q.is_byte(op.output):
        return q.activate(op, a * b)
    return q.requantize(op, q.centred(a, op.inputs[0]) * q.centred(b, op.inputs[1]), *_product_multiplier(op))


def centred_operands(op: Operator, xs: Sequence[Value]) -> list[Value]:
    return [q.centred_value(x.broadcast(op.output.shape), operand) for x, operand in zip(xs, op.inputs)]


def _lower_mul(op: Operator, ctx: Lowering, *xs: Value) -> Value:
    if not q.is_byte(op.output):
        return _plain(op, "*", *xs)
    return q.requantized(
        op, apply("x0 * x1", np.int32, *centred_operands(op, xs), cost=1, on_vectors=True), *_product_multiplier(op)
    )


define("MUL", FLOAT + BYTES + INDICES, _infer_scaled, _mul, _lower_mul, inputs=(2, 2))


def _guarded(ctx: Lowering, expression: str, a: Value, b: Value, **scalars: Any) -> Value:
    """A division that raises a fault for a divisor of 0."""
    if (divisor := data_of(b)) is not None and divisor.all():
        return apply(expression, a.dtype, a, b, cost=20, **scalars)
    return apply(
        f"x1 == 0 ? fail(fault) : {expression}", a.dtype, a, b, cost=20, fault=ctx.fault(_ZERO_DIVISOR), **scalars
    )


def _quotient_multiplier(op: Operator) -> tuple[np.ndarray, np.ndarray]:
    return quant.multiplier(op.inputs[0].scale / (op.inputs[1].scale * op.output.scale))


def _div(op: Operator, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype.kind == "f":
        return q.activate(op, a / b)
    if not q.is_byte(op.output):
        require(b.all(), _ZERO_DIVISOR)
        return q.activate(op, (a - np.fmod(a, b)) // b)
    a, b = q.centred(a, op.inputs[0]), q.centred(b, op.inputs[1])
    require(b.all(), _ZERO_DIVISOR)
    a, (inverse, exponent), (m, e) = a * np.sign(b), quant.reciprocal(np.abs(b)), _quotient_multiplier(op)
    headroom = 31 - np.frexp(np.where(a < 0, ~a, a))[1]
    scaled, shift = quant.high_mul(quant.high_mul(a << headroom, inverse), m), exponent + headroom - e
    wrapped = (scaled >> (shift & 31)) + (scaled >= 0)  # LiteRT's shift by 32 or more, as x86-64 carries it out
    return q.activate(
        op, np.where(shift > 31, wrapped, quant.shift_round(scaled, np.clip(shift, 0, 31))) + op.output.zero_point
    )


_TRUNCATED = "(x1 == -1 ? (int)(0u - x0) : x0 / x1)"  # the lowest int over -1 would trap


def _lower_div(op: Operator, ctx: Lowering, a: Value, b: Value) -> Value:
    if a.dtype.kind == "f":
        return q.activated(op, apply("divide(x0, x1)", a.dtype, a, b, cost=12))
    if not q.is_byte(op.output):
        return q.activated(op, _guarded(ctx, _TRUNCATED, a, b))
    m, e = (np.int32(part.item()) for part in _quotient_multiplier(op))
    return q.offset(op, _guarded(ctx, "rescale_quotient(x0, x1, m, e)", *centred_operands(op, (a, b)), m=m, e=e))


define("DIV", FLOAT + BYTES + ("int32",), _infer_scaled, _div, _lower_div, inputs=(2, 2))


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
