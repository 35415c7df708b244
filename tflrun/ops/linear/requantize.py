"""From a quantised layer's accumulators to its output, in each of the three ways in which LiteRT rounds."""

import numpy as np

from tflrun.core import fixed_point
from tflrun.core.ir import Operator
from tflrun.kernels.expr import Value, apply, constant
from tflrun.ops import quantized as q
from tflrun.ops.linear.operands import per_column, scale_ratios

_INT32 = 2  # in the schema's TensorType


def _wide(op: Operator) -> bool:
    """Whether LiteRT accumulates in 64 bits."""
    bias = op.optional(2)
    narrow = bias.dtype == np.int32 if bias else op.options.get("quantized_bias_type") == _INT32
    return op.inputs[0].dtype == np.int16 and (op.inputs[1].dtype == np.int16 or not narrow)


def _in_doubles(op: Operator) -> bool:
    """Whether LiteRT scales the accumulators by a double, and not in fixed point."""
    weights = op.inputs[1]
    special = weights.sparsity or weights.dtype == np.int16 or op.options.get("weights_format")
    return op.name == "FULLY_CONNECTED" and not special


def _short_multiplier(ratios: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The 15-bit multiplier and the one rounding shift that 64-bit accumulators get."""
    m, e = fixed_point.multiplier(ratios)
    return np.minimum((m.astype(np.int64) + (1 << 15)) >> 16, 0x7FFF), 15 - e.astype(np.int64)


def requantize(op: Operator, sums: np.ndarray) -> np.ndarray:
    ratios, sums = scale_ratios(op), sums if _wide(op) else sums.astype(np.int32)
    if _in_doubles(op):
        return q.activate(op, fixed_point.round_away(sums * ratios) + op.output.zero_point)
    if not _wide(op):
        return q.requantize(op, sums, *fixed_point.multiplier(ratios))
    m, shift = _short_multiplier(ratios)
    return q.activate(op, ((sums * m + (1 << (shift - 1))) >> shift).astype(np.int32))


def _rescaled_in_doubles(sums: Value, ratios: np.ndarray) -> Value:
    fractions, exponents = np.frexp(ratios)
    m, e = constant(fractions * 2.0**64, np.uint64), constant(exponents, np.int32)
    if sums.dtype == np.int32:
        return apply("rescale_double(x0, x1, x2)", np.int32, sums, m, e, cost=30)
    zeros = "(int)clz(abs(x0))"
    product, shift = f"(mul_hi(abs(x0) << {zeros}, x1) >> 1)", f"({zeros} - x2 - 2)"
    halves = f"({product} + ({product} >> 62 ? 512 : 256)) >> MAX({shift}, 0)"  # rounded to 53 bits first
    rounded = f"({shift} > 63 ? 0 : (int)min((({halves}) + 1) >> 1, 1ul << 30))"
    return apply(f"(x0 < 0 ? -1 : 1) * {rounded}", np.int32, sums, m, e, cost=35)


def requantized(op: Operator, sums: Value) -> Value:
    ratios = per_column(scale_ratios(op), sums)
    if sums.dtype == np.int64 and not _wide(op):
        sums = apply("(int)x0", np.int32, sums, cost=0)
    if _in_doubles(op):
        return q.offset(op, _rescaled_in_doubles(sums, ratios))
    if not _wide(op):
        return q.requantized(op, sums, *fixed_point.multiplier(ratios))
    m, shift = (constant(part, np.int32) for part in _short_multiplier(ratios))
    return q.offset(op, apply("(int)((x0 * x1 + (1L << (x2 - 1))) >> x2)", np.int32, sums, m, shift, cost=10))
