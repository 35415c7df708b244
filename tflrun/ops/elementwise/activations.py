"""Activations."""

import math

import numpy as np

from tflrun.core import fixed_point
from tflrun.core.ir import Operator, Shape
from tflrun.errors import require
from tflrun.kernels.expr import Value, apply
from tflrun.ops import quantized as q
from tflrun.ops.elementwise.arithmetic import broadcast_shape, centred_operands
from tflrun.ops.elementwise.unary import (
    FLOATS,
    NARROW,
    Formula,
    Library,
    Rule,
    called,
    ratio,
    tabulated,
    unary,
    vectorized,
)
from tflrun.ops.registry import BYTES, FLOAT, Lowering, define


def _clamp(name: str, expression: str, dtypes: tuple[str, ...]) -> None:
    def rule(op: Operator, x: np.ndarray) -> np.ndarray:
        scaled = fixed_point.rescale(q.centred(x, op.inputs[0]), *fixed_point.multiplier(ratio(op)))
        return np.clip(scaled + op.output.zero_point, *q.bounds(op.output, name)).astype(x.dtype)

    unary(name, FLOAT, lambda op, x, f: np.clip(x, *q.RANGES[name]), expression, 2, dtypes, rule)


_clamp("RELU", "x0 < 0 ? 0 : x0", NARROW)
_clamp("RELU6", "CLAMP(x0, 0, 6)", NARROW)
_clamp("RELU_N1_TO_1", "CLAMP(x0, -1, 1)", BYTES)
_clamp("RELU_0_TO_1", "CLAMP(x0, 0, 1)", BYTES)


def _sigmoid_steps() -> np.ndarray:
    """The sigmoid in Q0.16 at steps of 1/24, each raised by half of what a straight line to the next would miss."""
    exact = 65536 / (1 + np.exp(-np.arange(511) / 48))
    left, middle, right = exact[:-1:2], exact[1::2], exact[2::2]
    return np.append(np.rint(left + (middle - (left + right) / 2) / 2), 65535).astype(np.int64)


def _sigmoid16(op: Operator, x: np.ndarray) -> np.ndarray:
    """LOGISTIC, or TANH as 2 * sigmoid(2 * x) - 1, of int16, by straight lines between those steps."""
    q.check_symmetric(op.inputs[0], op.output)
    require(q.power_of_two(op.output) == -15, f"the output's scale must be 1/32768, not {op.output.scale}")
    tanh, power = op.name == "TANH", q.power_of_two(op.inputs[0])
    factor, shift = 3 * 4096 * op.inputs[0].scale, 0
    if power == -12 or (tanh and power == -11):
        factor = 3 << (power + 12)
    else:
        while factor <= 32767 / 2 and shift <= 30:
            factor, shift = 2 * factor, shift + 1
    require(1 <= factor < 2**31, f"the input's scale {op.inputs[0].scale} is out of range")
    place = (x.astype(np.int32) * int(factor) + (1 << shift >> 1)).astype(np.int64) >> shift
    bits, steps = 8 if tanh else 9, _sigmoid_steps()
    index, rest = np.divmod(np.abs(place), 1 << bits)
    low, high = steps[np.minimum(index, 254)], steps[np.minimum(index, 254) + 1]
    upper = np.where(index < 255, (low << bits) + rest * (high - low), 0xFFFF << 8 if tanh else 0x7FFF << 10)
    sigmoid = np.where(place >= 0, upper, (65536 << bits) - upper - 1)
    return ((sigmoid - (1 << 23) + 128) >> 8 if tanh else (sigmoid + 512) >> 10).astype(np.int16)


def _squashing(formula: Formula) -> Rule:
    return lambda op, x: _sigmoid16(op, x) if x.dtype == np.int16 else tabulated(formula)(op, x)


def _sigmoid(op: Operator, x: np.ndarray, f: Library) -> np.ndarray:
    return 1 / (1 + f("exp", -x))


def _logistic(op: Operator, x: np.ndarray, f: Library) -> np.ndarray:
    x = x.astype(np.float32)
    return np.where(x < -9, f("exp", x), _sigmoid(op, x, f))


unary("LOGISTIC", FLOATS, _logistic, vectorized("logistic", 25), scaled=NARROW, rule=_squashing(_sigmoid))
unary(
    "TANH", FLOATS, called("tanh"), vectorized("hyperbolic_tangent", 25), scaled=NARROW, rule=_squashing(called("tanh"))
)
unary("ELU", FLOAT, lambda op, x, f: np.where(x < 0, f("expm1", x), x), "x0 < 0 ? expm1(x0) : x0", 25, ("int8",))


def _gelu(op: Operator, x: np.ndarray, f: Library) -> np.ndarray:
    if not op.options.get("approximate"):
        return 0.5 * x * f("erfc", x * -math.sqrt(0.5))
    cubic = 0.044715 * (x * x * x) if x.dtype == np.float16 else 0.044715 * x * x * x
    return 0.5 * x * (1 + f("tanh", math.sqrt(2 / math.pi) * (x + cubic)))


def _lower_gelu(op: Operator, x: Value) -> Value:
    return vectorized("tanh_gelu" if op.options.get("approximate") else "gelu", 20)(op, x)


unary("GELU", FLOATS, _gelu, _lower_gelu, scaled=NARROW)


def _alpha(op: Operator) -> np.float32:
    return np.float32(op.options.get("alpha", 0))


def _leaky_rule(op: Operator, x: np.ndarray) -> np.ndarray:
    x, alpha = q.centred(x, op.inputs[0]), float(_alpha(op))
    require(math.isfinite(alpha), f"alpha is {alpha}")
    above = fixed_point.rescale(x, *fixed_point.multiplier(ratio(op)))
    below = fixed_point.rescale(x, *fixed_point.multiplier(ratio(op, abs(alpha)))) * (-1 if alpha < 0 else 1)
    return q.activate(op, np.where(x >= 0, above, below) + op.output.zero_point)


unary(
    "LEAKY_RELU",
    FLOAT,
    lambda op, x, f: np.where(x > 0, x, x * _alpha(op)),
    lambda op, x: apply("x0 > 0 ? x0 : x0 * alpha", x.dtype, x, alpha=_alpha(op)),
    scaled=NARROW,
    rule=_leaky_rule,
)


def _hard_swish_rule(op: Operator, x: np.ndarray) -> np.ndarray:
    """In 16-bit fixed point: x on the output's scale, times (x + 3) / 6 clamped to [0, 1]."""

    def multiplier(factor: float) -> tuple[int, int]:
        m, e = fixed_point.multiplier(factor)
        return min((int(m) + (1 << 15)) >> 16, 32767), int(e)

    def shifted(value: np.ndarray, bits: int) -> np.ndarray:
        return np.clip(value << min(bits, 31), -32768, 32767)

    def halved(value: np.ndarray, bits: int) -> np.ndarray:
        """LiteRT's rounding mask has only 16 bits."""
        return fixed_point.shift_round(value, bits) if bits < 16 else np.where(value < 0, -1, 1)

    fine = q.centred(x, op.inputs[0]) << 7
    (m_out, e_out), (m_gate, e_gate) = multiplier(ratio(op) / 128), multiplier(op.inputs[0].scale * 256 / 3)
    require(e_out <= 0, f"the input's scale {op.inputs[0].scale} is too large for the output's {op.output.scale}")
    if e_gate > 0:
        gate = shifted(fixed_point.high_mul(shifted(fine, e_gate - 1), m_gate, 15), 1)
    else:
        gate = halved(fixed_point.high_mul(fine, m_gate, 15), -e_gate)
    product = ((gate + 32768) >> 1) * fixed_point.high_mul(fine, m_out, 15)
    steps = halved(np.sign(product) * (np.abs(product) >> 15), -e_out)
    return fixed_point.saturate((steps + op.output.zero_point).astype(np.int16), x.dtype)


unary(
    "HARD_SWISH",
    FLOAT,
    lambda op, x, f: x * np.clip(x + 3, 0, 6) / 6,
    "sixth(x0 * CLAMP(x0 + 3, 0, 6))",
    8,
    BYTES,
    _hard_swish_rule,
)


def _infer_prelu(op: Operator) -> Shape:
    x, alpha = op.inputs
    wanted = "int8" if x.dtype == np.int16 else x.dtype.name
    require(alpha.dtype == wanted, f"alpha must be {wanted}, not {alpha.dtype.name}")
    require(
        broadcast_shape(op.inputs) == x.shape, f"alpha {list(alpha.shape)} is larger than the input {list(x.shape)}"
    )
    if q.is_narrow(x):
        q.check_scales(x, alpha, op.output)
    return x.shape


def _prelu_multipliers(op: Operator) -> list[tuple[np.ndarray, np.ndarray]]:
    return [fixed_point.multiplier(ratio(op, factor)) for factor in (1, op.inputs[1].scale)]


def _prelu(op: Operator, x: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    if not q.is_narrow(op.output):
        return np.where(x >= 0, x, x * alpha)
    x, alpha, (above, below) = q.centred(x, op.inputs[0]), q.centred(alpha, op.inputs[1]), _prelu_multipliers(op)
    return np.where(x >= 0, q.requantize(op, x, *above), q.requantize(op, x * alpha, *below))


def _lower_prelu(op: Operator, ctx: Lowering, x: Value, alpha: Value) -> Value:
    if not q.is_narrow(op.output):
        return apply("x0 >= 0 ? x0 : x0 * x1", x.dtype, x, alpha)
    (x, alpha), (above, below) = centred_operands(op, (x, alpha)), _prelu_multipliers(op)
    branches = q.rescaled(x, *above), q.rescaled(apply("x0 * x1", np.int32, x, alpha), *below)
    return q.offset(op, apply("x0 >= 0 ? x1 : x2", np.int32, x, *branches))


define("PRELU", FLOAT + NARROW, _infer_prelu, _prelu, _lower_prelu, inputs=(2, 2))
