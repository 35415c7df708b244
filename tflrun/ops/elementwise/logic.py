"""Comparisons, logic, and functions of two elements that need no requantisation."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tflrun.core import fixed_point
from tflrun.core.ir import Operand, Operator, Shape
from tflrun.errors import require
from tflrun.kernels.expr import Value, apply, source
from tflrun.ops import quantized as q
from tflrun.ops.elementwise.arithmetic import equal_shapes, pair_shape, wrapping
from tflrun.ops.elementwise.convert import DOUBLES, calculate
from tflrun.ops.registry import BYTES, FLOAT, NUMBERS, Lowering, define

_ORDERED = (*NUMBERS, "float16")
_WORDS = (*BYTES, "uint16", "int16", "uint32", "int32")
_INTEGERS = (*_WORDS, "uint64", "int64", "bool")
_FLOATS = (*FLOAT, "float16", "float64")
_NEGATIVE_POWER = "an integer cannot be raised to a negative power"


def _binary(
    name: str,
    dtypes: tuple[str, ...],
    function: Callable[..., Any],
    expression: str | Callable[[np.dtype], str],
    cost: float = 2,
    infer: Callable[[Operator], Shape] = pair_shape,
    **details: Any,
) -> None:
    def lower(op: Operator, ctx: Lowering, a: Value, b: Value) -> Value:
        return calculate(expression if isinstance(expression, str) else expression(a.dtype), a.dtype, a, b, cost=cost)

    remark = DOUBLES if "float64" in dtypes else ""
    define(name, dtypes, infer, lambda op, a, b: function(a, b), lower, inputs=(2, 2), remark=remark, **details)


_binary("MAXIMUM", _ORDERED, lambda a, b: np.where(a > b, a, b), "x0 > x1 ? x0 : x1")
_binary("MINIMUM", _ORDERED, lambda a, b: np.where(a < b, a, b), "x0 < x1 ? x0 : x1")
_binary("LOGICAL_AND", ("bool",), np.logical_and, "x0 && x1")
_binary("LOGICAL_OR", ("bool",), np.logical_or, "x0 || x1")
_binary("BITWISE_XOR", _WORDS, np.bitwise_xor, "x0 ^ x1")
_binary(
    "RIGHT_SHIFT",
    _WORDS,
    lambda a, b: a >> np.clip(b, 0, 8 * a.dtype.itemsize - 1),
    # With CLAMP on signed bytes, Mesa's CPU back end crashes.
    lambda dtype: f"x0 >> clamp((long)x1, 0L, {8 * dtype.itemsize - 1}L)",
)
_binary(
    "ATAN2",
    _FLOATS,
    lambda y, x: np.arctan2(y, x, dtype=np.float64).astype(np.promote_types(x.dtype, np.float32)),
    lambda dtype: "(float)atan2((precise)x0, (precise)x1)" if dtype == np.float16 else "atan2(x0, x1)",
    60,
    equal_shapes,
)

for _name, _dtypes, _function, _expression in (
    ("ADD", _FLOATS + _INTEGERS, np.add, lambda dtype: wrapping("|" if dtype.kind == "b" else "+", dtype)),
    ("MULTIPLY", _FLOATS + _INTEGERS, np.multiply, lambda dtype: wrapping("*", dtype)),
    ("MAXIMUM", _FLOATS + _INTEGERS, lambda a, b: np.where(a < b, b, a), "MAX(x0, x1)"),
    ("MINIMUM", _FLOATS + _INTEGERS, lambda a, b: np.where(b < a, b, a), "MIN(x0, x1)"),
    ("AND", _INTEGERS, np.bitwise_and, "x0 & x1"),
):
    _binary(f"STABLEHLO_{_name}", _dtypes, _function, _expression, infer=equal_shapes)


def _shifts_out(count: np.ndarray) -> np.ndarray:
    return (count < 0) | (count >= 8 * count.dtype.itemsize)


_binary(
    "STABLEHLO_SHIFT_LEFT",
    ("int8", "int16", "int32"),
    lambda a, b: np.where(_shifts_out(b), 0, a << b),
    lambda dtype: f"WITHIN(x1, {8 * dtype.itemsize}) ? (uint)x0 << x1 : 0",
    infer=equal_shapes,
)


def _one_exponent(op: Operator) -> bool:
    """Whether POW has one exponent. LiteRT multiplies for a whole one above 0, saturating at the largest float."""
    base, exponent = op.inputs
    return exponent.size == 1 and exponent.shape != base.shape


def _power(op: Operator, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype.kind == "f":
        whole = np.round(b)
        if _one_exponent(op) and whole >= 1 and np.abs(b - whole) < np.float32(1e-5):
            power = np.power(a, whole, dtype=np.float64)
            return q.activate(op, power) if whole > 1 else power
        return np.power(a, b, dtype=np.float64)
    require((b >= 0).all(), _NEGATIVE_POWER)
    return np.power(a, b)


def _lower_power(op: Operator, ctx: Lowering, a: Value, b: Value) -> Value:
    if a.dtype.kind == "f":
        return apply(source("elementwise/float_power") if _one_exponent(op) else "pow(x0, x1)", a.dtype, a, b, cost=60)
    return apply(source("elementwise/power"), a.dtype, a, b, cost=30, flag=ctx.error_flag(_NEGATIVE_POWER))


define("POW", (*FLOAT, "int32"), pair_shape, _power, _lower_power, inputs=(2, 2))


def _multiplier(x: Operand) -> tuple[np.ndarray, np.ndarray]:
    """A quantiser gives an infinite constant an infinite scale, which counts as 0 in LiteRT."""
    return fixed_point.multiplier(0 if x.scale == np.inf else x.scale)


def _comparison(name: str, function: Callable[..., Any], symbol: str) -> None:
    """Quantised values are compared as real numbers with 8 fractional bits, but int16 is ordered as it is stored."""
    equality = symbol in ("==", "!=")

    def scaled(op: Operator) -> bool:
        return (q.is_scaled if equality else q.is_byte)(op.inputs[0])

    def infer(op: Operator) -> Shape:
        if scaled(op):
            q.check_scales(*(x for x in op.inputs if x.scale != np.inf))
        return pair_shape(op)

    def reference(op: Operator, *xs: np.ndarray) -> np.ndarray:
        if not scaled(op):
            return function(*xs)
        return function(*(fixed_point.rescale(q.centred(x, t) << 8, *_multiplier(t)) for x, t in zip(xs, op.inputs)))

    def lower(op: Operator, ctx: Lowering, *xs: Value) -> Value:
        if scaled(op):
            pairs = zip((x.broadcast(op.output.shape) for x in xs), op.inputs)
            xs = tuple(q.rescaled(q.centred_value(x, t, 8), *_multiplier(t)) for x, t in pairs)
        return calculate(f"x0 {symbol} x1", np.bool_, *xs)

    dtypes = (*_ORDERED, "bool") if equality else _ORDERED
    define(name, dtypes, infer, reference, lower, inputs=(2, 2), result_type=lambda op: np.dtype(np.bool_))


_comparison("EQUAL", np.equal, "==")
_comparison("NOT_EQUAL", np.not_equal, "!=")
_comparison("LESS", np.less, "<")
_comparison("LESS_EQUAL", np.less_equal, "<=")
_comparison("GREATER", np.greater, ">")
_comparison("GREATER_EQUAL", np.greater_equal, ">=")
