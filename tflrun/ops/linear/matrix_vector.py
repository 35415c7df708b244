"""Matrix products of a few rows with constant weights, which a GPU does in one step however the weights are stored."""

import numpy as np

from tflrun.core.ir import Operator
from tflrun.kernels.elementwise.narrow import Dequantized, Unpacked, Widened
from tflrun.kernels.expr import Value, View, constant
from tflrun.kernels.gemm.gemv.kernel import MOST_ROWS, Format, Gemv, MatrixVector
from tflrun.ops.linear.hybrid import is_asymmetric
from tflrun.ops.linear.operands import MATRIX_PRODUCTS, block_size, is_hybrid, scales_of, stored_scales
from tflrun.ops.linear.product import Product
from tflrun.ops.registry import Lowering

_LEAST_WEIGHTS = 1 << 16  # a smaller product gains nothing, unless it would take further steps to quantise its input


def matrix_vector(op: Operator, ctx: Lowering, product: Product) -> MatrixVector | None:
    """The layer's float sums before the bias, or None if it is not of this kind."""
    x, weights, units, target = product.x, product.weights, product.channels, ctx.target
    if op.name not in MATRIX_PRODUCTS or x.dtype != np.float32 or ctx.plain or target.caps.cpu:
        return None
    rows, depth, hybrid = x.size // x.columns, product.depth, is_hybrid(op)
    if rows * target.batch > MOST_ROWS or x.columns != depth or (weights.size < _LEAST_WEIGHTS and not hybrid):
        return None
    if target.slots == 1 and not hybrid and isinstance(weights, View | Widened):
        return None  # a loop in one work-group has `StepProduct` for these
    block, scales = block_size(op.inputs[1]) if hybrid else 0, None
    if block:
        scales = stored_scales(op.inputs[1])
    elif hybrid:
        scales = np.resize(scales_of(op.inputs[1]), units)
    elif isinstance(weights, Dequantized) and (scales := _row_scales(weights)) is not None:
        weights = weights.inputs[0]
    stored, bits = _memory(weights)
    if stored is None or (bits <= 8) != (scales is not None) or depth * bits % 128 or block * bits % 128:
        return None
    inputs = (x.reshape((rows, depth)), stored, *([] if scales is None else [constant(scales)]))
    form = Format(bits, block, hybrid, hybrid and is_asymmetric(op))
    found = MatrixVector((rows, units), x.dtype, inputs, form)
    return found if Gemv.can_run(found, target) else None


def _row_scales(weights: Dequantized) -> np.ndarray | None:
    """If each row has one scale, and no zero point."""
    factors = weights.inputs[1]
    if len(weights.inputs) > 2 or not isinstance(factors, View) or factors.shape != weights.shape:
        return None
    return None if factors.strides[1] or factors.data is None else np.array(factors.data[:, 0])


def _memory(weights: Value) -> tuple[View | None, int]:
    """The constant that holds the weights in row-major order, if there is one, and the bits of each."""
    nibbles = isinstance(weights, Unpacked) and weights.bits == 4 and weights.dtype == np.int8
    stored = weights.inputs[0] if nibbles or isinstance(weights, Widened) else weights
    if not isinstance(stored, View) or not stored.whole or not stored.is_constant:
        return None, 0
    if nibbles:
        return stored, 4
    return (stored, 8 * stored.dtype.itemsize) if stored.dtype in (np.int8, np.float16, np.float32) else (None, 0)
