"""Hybrid (dynamic-range) layers: each sample of the float input is quantised to its own range for the int8 weights.

One rounding that differs here moves a result by a whole step, so every float operation is in LiteRT's order.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from tflrun.core import fixed_point
from tflrun.core.ir import Operator
from tflrun.kernels.elementwise.narrow import Dequantized, floats
from tflrun.kernels.expr import Value, apply, constant, data_of
from tflrun.kernels.gemm.blockwise.kernel import BlockwiseProducts
from tflrun.kernels.gemm.blockwise.product import BlockwiseProduct, fills_tiles
from tflrun.kernels.gemm.convolution import Convolution
from tflrun.ops.linear.operands import (
    MATRIX_PRODUCTS,
    block_size,
    per_column,
    scales_of,
    stored_scales,
)
from tflrun.ops.linear.product import Product
from tflrun.ops.reduce.axes import reduce_axis
from tflrun.ops.registry import Lowering


def quantize(x: np.ndarray, asymmetric: bool) -> tuple[np.ndarray, np.ndarray]:
    """The rows of `x` as whole numbers with their zero point removed, and a column of their scales."""
    low: np.ndarray
    high: np.ndarray
    low, high = (extreme.reduce(x, axis=1, keepdims=True, initial=0) for extreme in (np.fmin, np.fmax))
    zero: np.ndarray
    scale: np.ndarray
    if asymmetric:
        step = (high - low).astype(np.float64) / 255
        below, above = -low / step, high / step
        zero = np.nan_to_num(fixed_point.round_away(np.where(128 + below < 127 + above, below - 128, 127 - above)))
        zero, scale = zero.astype(np.float32), np.where(low == high, 1, step).astype(np.float32)
        inverse: np.ndarray = 1 / scale
    else:
        extent = np.where(low == high, 127, np.maximum(-low, high))
        zero, scale, inverse = np.zeros_like(extent), extent / 127, 127 / extent
    steps, least = x * inverse, -127 - asymmetric
    whole = np.trunc(steps + np.copysign(np.float32(0.5), steps))
    return np.where(np.isfinite(whole), np.clip(whole + zero, least, 127), least) - zero, scale


def _low_float(pairs: str) -> str:
    """The first of the two floats in each int64 of an expression."""
    return f"AS(VEC(float), CONVERT(VEC(uint), {pairs}))"


def _bits(part: str) -> str:
    """The bits of floats that are above 0, else 0."""
    return f"AS(VEC(int), {part} > 0 ? {part} : 0)"


def _scale_and_zero(extremes: Value) -> Value:
    """Both come as two floats in an int64: the depth below zero and the height above, then the results."""
    low, high = "as_float2(x0).x", "as_float2(x0).y"
    pair = f"(float2)(divide({high} + {low}, 255), (float)zero_point_for({low}, {high}))"
    return apply(f"as_long(x0 ? {pair} : (float2)(1, 0))", np.int64, extremes, cost=150)


@dataclass(frozen=True)
class Ranges:
    """The samples' quantisation ranges on the device. They serve any tensor with the samples one after the other."""

    stored: Value  # [samples, 1]: the largest magnitude, or if asymmetric the scale and the zero point
    asymmetric: bool

    @classmethod
    def of(cls, ctx: Lowering, x: Value, samples: int, asymmetric: bool) -> Self:
        """The ranges of `x`. The reductions compare bits, since floats that are not negative order as their bits do."""
        x = x.reshape((samples, x.size // samples, 1))

        def magnitudes() -> Value:
            largest = reduce_axis(ctx, apply(_bits("fabs(x0)"), np.int32, x, on_vectors=True), "max(a, b)", 0)
            return apply("x0 ? as_float(x0) : 127.0f", np.float32, largest)

        def scales_and_zeros() -> Value:
            pairs = f"CONVERT(VEC(long), {_bits('x0')}) << 32 | CONVERT(VEC(long), {_bits('-x0')})"
            larger = "max(a >> 32, b >> 32) << 32 | max(a & 0xffffffffL, b & 0xffffffffL)"
            return _scale_and_zero(reduce_axis(ctx, apply(pairs, np.int64, x, on_vectors=True), larger, 0))

        return cls(
            ctx.store_once(x, ("ranges", asymmetric), scales_and_zeros if asymmetric else magnitudes), asymmetric
        )

    def store_quantized(self, ctx: Lowering, x: Value, dtype: DTypeLike) -> Value:
        """As int8, or without the zero point as int16 or float32. Layers with the same input share it."""

        def make() -> Value:
            whole = self.quantized(x, centred=dtype != np.int8)
            return whole if whole.dtype == dtype else apply("x0", dtype, whole, on_vectors=True)

        return ctx.store_once(x, (self.stored, np.dtype(dtype)), make)

    def _spread(self, like: Value) -> Value:
        samples = self.stored.size
        return self.stored.broadcast((samples, like.size // samples)).reshape(like.shape)

    def scales(self, like: Value) -> Value:
        expression = _low_float("x0") if self.asymmetric else "VEC(divide)(x0, 127.0f)"
        return apply(expression, np.float32, self._spread(like), on_vectors=True)

    def zero_points(self, like: Value) -> Value:
        return apply(_low_float("x0 >> 32"), np.int32, self._spread(like), on_vectors=True)

    def quantized(self, x: Value, centred: bool = False) -> Value:
        """int8, or if `centred` int16 with the zero point removed. What is not finite becomes the least value."""
        zero, inverse, least = "0", "VEC(divide)(127.0f, x1)", -127 - self.asymmetric
        if self.asymmetric:
            zero, inverse = f"CONVERT(VEC(int), {_low_float('x1 >> 32')})", f"VEC(divide)(1.0f, {_low_float('x1')})"
        steps = f"(x0 * {inverse} + (x0 < 0 ? -0.5f : 0.5f))"
        whole = f"CONVERT(VEC(int), fabs({steps}) < INFINITY ? CLAMP({steps}, -512.0f, 512.0f) : -512.0f)"
        stored = f"clamp({whole} + {zero}, (VEC(int))({least}), (VEC(int))127)"  # Oclgrind needs vector bounds
        expression, dtype = (f"{stored} - {zero}", np.int16) if centred else (stored, np.int8)
        return apply(expression, dtype, x, self._spread(x), cost=12, on_vectors=True)


def is_asymmetric(op: Operator) -> bool:
    x, weights = op.inputs[:2]
    if op.name in MATRIX_PRODUCTS:
        return bool(block_size(weights) or op.options.get("asymmetric_quantize_inputs"))
    return bool(op.name != "CONV_2D" or np.ptp(scales_of(weights)) or x.shape[3] != weights.shape[3])


def channel_first(op: Operator) -> bool:
    """Whether the accumulators are multiplied by the two scales one after the other, and not by their product."""
    return op.name == "CONV_2D" and is_asymmetric(op)


def accumulate(
    op: Operator, multiply: Callable[[np.ndarray, np.ndarray], np.ndarray], x: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    leading = x.shape[:-1] if op.name in MATRIX_PRODUCTS else x.shape[:1]
    whole, steps = quantize(x.reshape(np.prod(leading), -1), is_asymmetric(op))
    steps, scales = steps.reshape(leading + (1,) * (x.ndim - len(leading))), scales_of(op.inputs[1])
    weights = weights.view(np.int8).astype(np.float64)
    if block := block_size(op.inputs[1]):
        weights, scales = weights * scales.repeat(block).reshape(weights.shape), np.ones(1, np.float32)
    sums = multiply(whole.reshape(x.shape).astype(np.float64), weights).astype(np.float32)
    return sums * scales * steps if channel_first(op) else sums * (scales * steps)


def _sums_by_blocks(op: Operator, ctx: Lowering, product: Product, ranges: Ranges) -> Value:
    """The bytes are multiplied with their zero point, whose share is then taken off. A CPU wants them unsigned."""
    x, data = ranges.store_quantized(ctx, product.x, np.int8), product.weights.data
    x, shift = x.reshape((x.size // product.depth, product.depth)), 128 * ctx.target.caps.cpu
    x = apply("AS(VEC(uchar), x0) ^ (uchar)128", np.uint8, x, on_vectors=True) if shift else x
    scales = stored_scales(op.inputs[1]).reshape(product.channels, -1)
    sums: Value = BlockwiseProduct(
        (x.shape[0], len(scales)), np.dtype(np.float32), (x, product.weights, floats(constant(scales)))
    )
    assert data is not None
    totals = (data.reshape(*scales.shape, -1).sum(axis=2, dtype=np.int32) * scales.astype(np.float64)).sum(axis=1)
    expression = f"x0 - CONVERT(VEC(float), x1 + {shift}) * x2"
    sums = apply(expression, np.float32, sums, ranges.zero_points(sums), constant(totals, np.float32), on_vectors=True)
    return sums.reshape((product.x.shape[0], *product.window.output, product.channels))


def accumulated(op: Operator, ctx: Lowering, product: Product, samples: int) -> Value:
    ranges, scales = Ranges.of(ctx, product.x, samples, is_asymmetric(op)), scales_of(op.inputs[1])
    weights, data = product.weights, data_of(product.weights)
    if weights.dtype == np.uint8:
        weights = apply("as_char(x0)", np.int8, weights) if data is None else constant(data.view(np.int8))
    block, rows = block_size(op.inputs[1]), product.x.size // product.depth
    if (
        block
        and weights.is_constant
        and not ctx.plain
        and (BlockwiseProducts.can_run(rows, product.depth, block, ctx.target) or fills_tiles(rows, block, ctx.target))
    ):
        sums, scales = _sums_by_blocks(op, ctx, replace(product, weights=weights), ranges), np.ones(1, np.float32)
    elif block:
        blocks = weights.reshape((len(scales), block))
        weights = Dequantized.of(blocks, stored_scales(op.inputs[1]).reshape(-1, 1), np.zeros(1)).reshape(weights.shape)
        x = ranges.store_quantized(ctx, product.x, np.float32)
        sums, scales = replace(product, x=x, weights=weights).sums(ctx), np.ones(1, np.float32)
    elif ranges.asymmetric and product.kind is Convolution:
        product = replace(product, weights=weights).padded()
        sums = replace(product, x=ranges.store_quantized(ctx, product.x, np.int8)).sums(ctx)
        sums = apply("x0 - x1 * x2", np.int32, sums, ranges.zero_points(sums), product.totals(ctx), on_vectors=True)
    else:
        x = ranges.store_quantized(ctx, product.x, np.int16 if ranges.asymmetric else np.int8)
        sums = replace(product, x=x, weights=weights).sums(ctx)
    expression = "CONVERT(VEC(float), x0) * " + ("x1 * x2" if channel_first(op) else "(x1 * x2)")
    return apply(expression, np.float32, sums, constant(per_column(scales, sums)), ranges.scales(sums), on_vectors=True)
