"""SOFTMAX and LOG_SOFTMAX."""

import math
from functools import cache

import numpy as np

from tflrun.core import fixed_point
from tflrun.core.ir import Operator, Shape
from tflrun.errors import require
from tflrun.kernels.expr import Value, apply, constant, source
from tflrun.kernels.reduce.fold import Chain
from tflrun.kernels.reduce.softmax import Softmax
from tflrun.ops import quantized as q
from tflrun.ops.elementwise.convert import calculate, converted
from tflrun.ops.elementwise.unary import FLOATS, NARROW, interpolate, knots, rounded
from tflrun.ops.reduce.axes import LARGER, along_rows
from tflrun.ops.registry import BYTES, FLOAT, Lowering, declared_type, define

_INT16 = np.dtype(np.int16)
_LONGEST_ROW = 16384  # for one work-group
_UNIT_RANGE = 2 / 65535 * np.array(fixed_point.limits(_INT16))


def _beta(op: Operator) -> float:
    return op.options.get("beta", 0.0) if op.name == "SOFTMAX" else 1.0


def _infer(op: Operator) -> Shape:
    x = op.inputs[0]
    require(x.rank >= 1, "the input must have at least one axis")
    if q.is_narrow(x):
        q.check_symmetric(x)
        require(0 <= _beta(op) < math.inf, f"beta must be finite and not negative, but is {_beta(op)}")
    require(x.dtype != _INT16 or x.shape[-1] <= 65536, f"the sum of a row of {x.shape[-1]} int16 values can overflow")
    return x.shape


def _distances(x: np.ndarray) -> np.ndarray:
    return x.max(axis=-1, keepdims=True).astype(np.int64) - x


def _distance_values(ctx: Lowering, x: Value) -> Value:
    """Each element's distance from the largest of its row, unsigned."""
    return apply(
        "x1 - x0", f"u{x.dtype.itemsize}", x, along_rows(ctx, x, LARGER, fixed_point.limits(x.dtype)[0]), cost=1
    )


def _multiplier(op: Operator) -> tuple[int, int]:
    m, e = fixed_point.multiplier(min(_beta(op) * op.inputs[0].scale * 2**26, fixed_point.INT32_MAX))
    return int(m), int(e)


def _reach(op: Operator) -> int:
    """The largest 8-bit distance that fits Q5.26."""
    return min(math.floor(31 * 2.0 ** (26 - _multiplier(op)[1])), 255)


def _exponents(op: Operator) -> np.ndarray:
    """-beta * scale * d in Q5.26, for d from 0 to 255."""
    return fixed_point.rescale(-np.minimum(np.arange(256), _reach(op)), *_multiplier(op))


def _exponentials(op: Operator) -> np.ndarray:
    """The exponentials of `_exponents` in Q0.31, or 0 beyond `_reach`."""
    return np.where(np.arange(256) <= _reach(op), fixed_point.exp_negative(_exponents(op)), 0)


def _exponentials16(op: Operator) -> np.ndarray:
    """exp(-beta * scale * d) in Q0.15 for d from 0 to 65535, with the exponent kept above -10."""
    factor = op.inputs[0].scale * _beta(op) / (10 / 65535)
    exponents = fixed_point.rescale(-np.arange(65536), *fixed_point.multiplier(factor))
    table = knots(np.exp, np.array([-10.0, 0.0]), _UNIT_RANGE)
    return interpolate(table, fixed_point.saturate((exponents + 32767).astype(np.int32), _INT16))


@cache
def _reciprocals16() -> np.ndarray:
    """1 / (1 + i / 65535) in Q0.15, for i from 0 to 65535."""
    return interpolate(knots(lambda x: 1 / (1 + x), np.array([0.0, 1.0]), _UNIT_RANGE), np.arange(-32768, 32768))


def _softmax16(op: Operator, x: np.ndarray) -> np.ndarray:
    powers = _exponentials16(op)[_distances(x)].astype(np.int64)
    total = powers.sum(axis=-1, keepdims=True)
    shift = np.frexp(total)[1].astype(np.int64) - 1
    inverse = _reciprocals16()[np.minimum(fixed_point.shift_round(total << (30 - shift), 14) - 65536, 65535)]
    return fixed_point.saturate(fixed_point.shift_round(powers * inverse, shift), _INT16)


def _lower_softmax16(op: Operator, ctx: Lowering, x: Value) -> Value:
    powers = ctx.store(q.looked_up(_distance_values(ctx, x), _exponentials16(op)))
    total = along_rows(ctx, converted(powers, np.dtype(np.int32)), "a + b", 0)
    fraction = apply("min(shift_round(x0 << (clz(x0) - 1), 14) - 65536, 65535)", np.uint16, total, cost=8)
    inverse = q.looked_up(fraction, _reciprocals16())
    return apply("min(shift_round(x0 * x1, 31 - clz(x2)), 32767)", _INT16, powers, inverse, total, cost=8)


def _lower_half_softmax(op: Operator, ctx: Lowering, x: Value) -> Value:
    """The last bit of an exponential or of the sum can decide a float16, so both are made as LiteRT makes them."""
    x = converted(x, np.dtype(np.float32))
    top, beta = along_rows(ctx, x, "fmax(a, b)", float(np.finfo(np.float16).min)), np.float32(_beta(op))
    powers = ctx.store(apply("exp((precise)((x0 - x1) * beta))", x.dtype, x, top, cost=60, beta=beta))
    total = ctx.store(Chain.of(powers.reshape((top.size, x.columns, 1)), "a + b")).reshape(top.shape)
    return calculate("divide(x0, x1)", np.float16, converted(powers, np.dtype(np.float16)), total, cost=14)


def _refuses_softmax(op: Operator) -> str | None:
    x, y = op.inputs[0].dtype.name, op.output.dtype.name
    return None if x == y or (x in BYTES and y == "int16") else f"{x} to {y}"


def _softmax(op: Operator, x: np.ndarray) -> np.ndarray:
    if x.dtype.kind == "f":
        top = np.fmax.reduce(x, axis=-1, keepdims=True, initial=np.finfo(x.dtype).min)
        powers = rounded("exp", (x.astype(np.float32) - top) * np.float32(_beta(op)))
        if x.dtype == np.float16:
            return powers.astype(x.dtype) / powers.cumsum(axis=-1)[..., -1:]
        return powers / powers.sum(axis=-1, keepdims=True, dtype=np.float64).astype(np.float32)
    if x.dtype == _INT16:
        return _softmax16(op, x)
    powers = _exponentials(op)[_distances(x)]
    inverse, exponent = fixed_point.reciprocal(fixed_point.shift_round(powers, 12).sum(axis=-1, keepdims=True))
    shares = fixed_point.shift_round(
        fixed_point.high_mul(inverse, powers), exponent + 12 - 8 * op.output.dtype.itemsize
    )
    return fixed_point.saturate(shares + fixed_point.limits(op.output.dtype)[0], op.output.dtype)


def _lower_softmax(op: Operator, ctx: Lowering, x: Value) -> Value:
    if x.dtype.itemsize == 2:
        return (_lower_softmax16 if x.dtype == _INT16 else _lower_half_softmax)(op, ctx, x)
    if x.dtype.kind == "f" and x.columns > _LONGEST_ROW:
        top, beta = along_rows(ctx, x, "fmax(a, b)", float(np.finfo(x.dtype).min)), np.float32(_beta(op))
        powers = ctx.store(
            apply("VEC(exponential)((x0 - x1) * beta)", x.dtype, x, top, cost=20, on_vectors=True, beta=beta)
        )
        return apply("divide(x0, x1)", x.dtype, powers, along_rows(ctx, powers, "a + b", 0), cost=12)
    table = None if x.dtype.kind == "f" else constant(_exponentials(op), np.int32)
    return Softmax(x.shape, op.output.dtype, (x,), _beta(op), table)


define(
    "SOFTMAX",
    FLOATS + NARROW,
    _infer,
    _softmax,
    _lower_softmax,
    result_type=declared_type,
    refuses=_refuses_softmax,
)


def _infer_log_softmax(op: Operator) -> Shape:
    shape = _infer(op)
    if q.is_byte(y := op.output):
        zero = fixed_point.limits(y.dtype)[1]
        require((y.scale, y.zero_point) == (1 / 16, zero), f"the output needs the scale 1/16 and the zero point {zero}")
        require(op.inputs[0].scale > 2**-26, f"the input's scale {op.inputs[0].scale} is too small")
    return shape


def _reverse_multiplier(op: Operator) -> tuple[np.ndarray, np.ndarray]:
    m, e = _multiplier(op)
    return fixed_point.multiplier(2 ** (31 - e) / m)


def _log_softmax(op: Operator, x: np.ndarray) -> np.ndarray:
    if x.dtype.kind == "f":
        shifted = x - np.fmax.reduce(x, axis=-1, keepdims=True)
        return shifted - np.log(np.exp(shifted, dtype=np.float64).sum(axis=-1, keepdims=True))
    distances, (low, high) = _distances(x), fixed_point.limits(x.dtype)
    total = fixed_point.shift_round(_exponentials(op), 12)[distances].sum(axis=-1, keepdims=True)
    logarithm = fixed_point.logarithm(np.minimum(total, fixed_point.INT32_MAX))
    limit = np.minimum(_reach(op) + 1, -fixed_point.rescale(logarithm - 2**31, *_reverse_multiplier(op)))
    steps = fixed_point.shift_round(_exponents(op)[distances] - logarithm, 22)
    return np.where(distances < limit, np.maximum(steps + high, low), low)


def _lower_log_softmax(op: Operator, ctx: Lowering, x: Value) -> Value:
    if x.dtype.kind == "f":
        top = along_rows(ctx, x, "fmax(a, b)", -np.inf)
        powers = apply("VEC(exponential)(x0 - x1)", x.dtype, x, top, cost=20, on_vectors=True)
        total = along_rows(ctx, powers, "a + b", 0)
        return apply("x0 - x1 - x2", x.dtype, x, top, ctx.store(apply("log(x0)", x.dtype, total, cost=25)))
    distances, (low, high) = _distance_values(ctx, x), fixed_point.limits(x.dtype)
    total = along_rows(ctx, q.looked_up(distances, fixed_point.shift_round(_exponentials(op), 12)), "a + b", 0)
    total = apply("convert_int_sat(x0)", np.int32, total)
    logarithm = ctx.store(apply(source("elementwise/logarithm"), np.int32, total, cost=120))
    limit = q.rescaled(apply("x0 + INT_MIN", np.int32, logarithm), *_reverse_multiplier(op))
    return apply(
        f"x0 <= reach && x0 < -x2 ? max(shift_round(sub_sat(exponents[x0], x1), 22) + {high}, {low}) : {low}",
        x.dtype,
        distances,
        logarithm,
        limit,
        cost=14,
        reach=np.int32(_reach(op)),
        exponents=constant(_exponents(op), np.int32),
    )


define(
    "LOG_SOFTMAX",
    FLOAT + BYTES,
    _infer_log_softmax,
    _log_softmax,
    _lower_log_softmax,
)
