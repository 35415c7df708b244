"""Activations and other functions of one element, and softmax."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tflrun import quant
from tflrun.errors import require
from tflrun.ir import Operator, Shape
from tflrun.kernels.softmax import Softmax
from tflrun.kernels.values import Value, apply, constant
from tflrun.ops import quantized as q
from tflrun.ops.arithmetic import broadcast_shape, centred_operands
from tflrun.ops.registry import BYTES, FLOAT, Lowering, declared_type, define, long_sums, same_types

Rule = Callable[[Operator, np.ndarray], np.ndarray]


def _infer(op: Operator) -> Shape:
    if q.is_byte(op.output):
        q.check_scales(*op.inputs, op.output)
    return op.inputs[0].shape


def unary(
    name: str,
    function: Rule,
    expression: str | Callable[[Operator, Value], Value],
    rule: Rule,
    cost: float = 25,
    dtypes: Sequence[str] = BYTES,
) -> None:
    """Define an operator by its float form in NumPy and in C, and by its 8-bit `rule`, which becomes a table."""

    def reference(op: Operator, x: np.ndarray) -> np.ndarray:
        return rule(op, x) if q.is_byte(op.output) else function(op, x)

    def lower(op: Operator, ctx: Lowering, x: Value) -> Value:
        if q.is_byte(op.output):
            return q.looked_up(x, rule(op, q.all_bytes(x.dtype)))
        return apply(expression, x.dtype, x, cost=cost) if isinstance(expression, str) else expression(op, x)

    define(name, (*FLOAT, *dtypes), _infer, reference, lower)


def _real(op: Operator, x: np.ndarray) -> np.ndarray:
    return np.float32(op.inputs[0].scale) * q.centred(x, op.inputs[0]).astype(np.float32)


def exp32(x: np.ndarray) -> np.ndarray:
    """Correctly rounded, as the C library's is in effect and NumPy's float32 one is not."""
    return np.exp(x.astype(np.float64)).astype(np.float32)


def _clamp(name: str, expression: str) -> None:
    def rule(op: Operator, x: np.ndarray) -> np.ndarray:
        scaled = quant.rescale(q.centred(x, op.inputs[0]), *quant.multiplier(op.inputs[0].scale / op.output.scale))
        return np.clip(scaled + op.output.zero_point, *q.bounds(op.output, name)).astype(x.dtype)

    unary(name, lambda op, x: np.clip(x, *q.RANGES[name]), expression, rule, 2)


_clamp("RELU", "x0 < 0 ? 0 : x0")
_clamp("RELU6", "CLAMP(x0, 0, 6)")
_clamp("RELU_N1_TO_1", "CLAMP(x0, -1, 1)")
_clamp("RELU_0_TO_1", "CLAMP(x0, 0, 1)")


def tabulated(function: Rule) -> Rule:
    """The 8-bit rule that applies a float function between dequantising and quantising."""

    def rule(op: Operator, x: np.ndarray) -> np.ndarray:
        steps = function(op, _real(op, x)) * (1 / np.float32(op.output.scale))
        return quant.saturate(quant.round_away(steps) + op.output.zero_point, x.dtype)

    return rule


unary(
    "LOGISTIC",
    lambda op, x: np.where(x < -9, exp32(x), 1 / (1 + exp32(-x))),
    "x0 < -9 ? exp(x0) : divide(1, 1 + exp(-x0))",
    tabulated(lambda op, x: 1 / (1 + exp32(-x))),
)


def _alpha(op: Operator) -> np.float32:
    return np.float32(op.options.get("alpha", 0))


def _leaky_rule(op: Operator, x: np.ndarray) -> np.ndarray:
    x, ratio, alpha = q.centred(x, op.inputs[0]), op.inputs[0].scale / op.output.scale, float(_alpha(op))
    below = quant.rescale(x, *quant.multiplier(ratio * abs(alpha))) * (-1 if alpha < 0 else 1)
    return q.activate(op, np.where(x >= 0, quant.rescale(x, *quant.multiplier(ratio)), below) + op.output.zero_point)


unary(
    "LEAKY_RELU",
    lambda op, x: np.where(x > 0, x, x * _alpha(op)),
    lambda op, x: apply("x0 > 0 ? x0 : x0 * alpha", x.dtype, x, alpha=_alpha(op)),
    _leaky_rule,
)


def _hard_swish_rule(op: Operator, x: np.ndarray) -> np.ndarray:
    """In 16-bit fixed point: x on the output's scale, times (x + 3) / 6 clamped to [0, 1]."""

    def multiplier(ratio: float) -> tuple[int, int]:
        m, e = quant.multiplier(ratio)
        return min((int(m) + (1 << 15)) >> 16, 32767), int(e)

    def shifted(value: np.ndarray, bits: int) -> np.ndarray:
        return np.clip(value << min(bits, 31), -32768, 32767)

    fine, fine_scale = q.centred(x, op.inputs[0]) << 7, op.inputs[0].scale / 128
    (m_out, e_out), (m_gate, e_gate) = multiplier(fine_scale / op.output.scale), multiplier(fine_scale / (3 / 32768))
    require(e_out <= 0, f"the input's scale {op.inputs[0].scale} is too large for the output's {op.output.scale}")
    if e_gate > 0:
        gate = shifted(quant.high_mul(shifted(fine, e_gate - 1), m_gate, 15), 1)
    else:
        gate = quant.shift_round(quant.high_mul(fine, m_gate, 15), -e_gate)
    product = ((gate + 32768) >> 1) * quant.high_mul(fine, m_out, 15)
    return quant.saturate(
        quant.shift_round(np.sign(product) * (np.abs(product) >> 15), -e_out) + op.output.zero_point, x.dtype
    )


unary("HARD_SWISH", lambda op, x: x * np.clip(x + 3, 0, 6) / 6, "sixth(x0 * CLAMP(x0 + 3, 0, 6))", _hard_swish_rule, 8)

_NEGATIVE_ROOT = "the square root of a negative quantised value is undefined"


def _sqrt(op: Operator, x: np.ndarray) -> np.ndarray:
    if not q.is_byte(op.output):
        return np.sqrt(x)
    require((x >= op.inputs[0].zero_point).all(), _NEGATIVE_ROOT)
    return quant.saturate(np.trunc(np.sqrt(_real(op, x)) / np.float32(op.output.scale)) + op.output.zero_point, x.dtype)


def _lower_sqrt(op: Operator, ctx: Lowering, x: Value) -> Value:
    if not q.is_byte(op.output):
        return apply("square_root(x0)", x.dtype, x, cost=10)
    zero = x.dtype.type(op.inputs[0].zero_point)
    checked = apply("x0 < zero ? fail(fault) : x0", x.dtype, x, zero=zero, fault=ctx.fault(_NEGATIVE_ROOT))
    return q.looked_up(checked, _sqrt(op, np.maximum(q.all_bytes(x.dtype), zero)))


define("SQRT", ("float32", "int8"), _infer, _sqrt, _lower_sqrt)


def _infer_prelu(op: Operator) -> Shape:
    same_types(op.inputs)
    x, alpha = op.inputs
    require(
        broadcast_shape(op.inputs) == x.shape, f"alpha {list(alpha.shape)} is larger than the input {list(x.shape)}"
    )
    return _infer(op)


def _prelu_multipliers(op: Operator) -> list[tuple[np.ndarray, np.ndarray]]:
    x, alpha = op.inputs
    return [quant.multiplier(x.scale * factor / op.output.scale) for factor in (1, alpha.scale)]


def _prelu(op: Operator, x: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    if not q.is_byte(op.output):
        return np.where(x >= 0, x, x * alpha)
    x, alpha, (above, below) = q.centred(x, op.inputs[0]), q.centred(alpha, op.inputs[1]), _prelu_multipliers(op)
    return np.where(x >= 0, q.requantize(op, x, *above), q.requantize(op, x * alpha, *below))


def _lower_prelu(op: Operator, ctx: Lowering, x: Value, alpha: Value) -> Value:
    if not q.is_byte(op.output):
        return apply("x0 >= 0 ? x0 : x0 * x1", x.dtype, x, alpha)
    (x, alpha), (above, below) = centred_operands(op, (x, alpha)), _prelu_multipliers(op)
    branches = q.rescaled(x, *above), q.rescaled(apply("x0 * x1", np.int32, x, alpha), *below)
    return q.offset(op, apply("x0 >= 0 ? x1 : x2", np.int32, x, *branches))


define("PRELU", FLOAT + BYTES, _infer_prelu, _prelu, _lower_prelu, inputs=(2, 2))


def _exponentials(op: Operator) -> np.ndarray:
    """exp(-beta * scale * d) in Q0.31 for d from 0 to 255, or 0 where the argument would not fit Q5.26."""
    m, e = quant.multiplier(min(op.options.get("beta", 0.0) * op.inputs[0].scale * 2**26, quant.INT32_MAX))
    distance = np.arange(256)
    reach = math.floor(31 * 2.0 ** (26 - int(e)))
    return np.where(distance <= reach, quant.exp_negative(quant.rescale(-np.minimum(distance, reach), m, e)), 0)


def _infer_softmax(op: Operator) -> Shape:
    require(op.inputs[0].rank >= 1, "the input must have at least one axis")
    if q.is_byte(op.inputs[0]):
        q.check_scales(op.inputs[0])
        require(op.options.get("beta", 0.0) >= 0, "beta must not be negative")
    return op.inputs[0].shape


def _refuses_softmax(op: Operator) -> str | None:
    x, y = op.inputs[0].dtype.name, op.output.dtype.name
    return None if x == y or (x in BYTES and y == "int16") else f"{x} to {y}"


def _softmax(op: Operator, x: np.ndarray) -> np.ndarray:
    if x.dtype.kind == "f":
        top = np.fmax.reduce(x, axis=-1, keepdims=True, initial=np.finfo(np.float32).min)
        powers = exp32((x - top) * np.float32(op.options.get("beta", 0.0)))
        return powers / powers.sum(axis=-1, keepdims=True, dtype=np.float64).astype(np.float32)
    powers = _exponentials(op)[x.max(axis=-1, keepdims=True).astype(np.int64) - x]
    inverse, exponent = quant.reciprocal(quant.shift_round(powers, 12).sum(axis=-1, keepdims=True))
    shares = quant.shift_round(quant.high_mul(inverse, powers), exponent + 12 - 8 * op.output.dtype.itemsize)
    return quant.saturate(shares + quant.limits(op.output.dtype)[0], op.output.dtype)


def _lower_softmax(op: Operator, ctx: Lowering, x: Value) -> Value:
    table = None if x.dtype.kind == "f" else constant(_exponentials(op), np.int32)
    return Softmax(x.shape, op.output.dtype, (x,), op.options.get("beta", 0.0), table)


define(
    "SOFTMAX",
    FLOAT + BYTES,
    _infer_softmax,
    _softmax,
    _lower_softmax,
    result_type=declared_type,
    refuses=_refuses_softmax,
    gap=long_sums(_softmax, lambda op: op.output.shape[-1]),
)
