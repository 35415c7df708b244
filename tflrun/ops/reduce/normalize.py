"""Normalisations along the last axis."""

import numpy as np

from tflrun.core import fixed_point
from tflrun.core.ir import Operator, Shape
from tflrun.errors import require
from tflrun.kernels.expr import Value, apply, source
from tflrun.kernels.window.geometry import Window
from tflrun.kernels.window.pool import Pool
from tflrun.ops import quantized as q
from tflrun.ops.reduce.axes import along_rows
from tflrun.ops.registry import BYTES, FLOAT, Lowering, define
from tflrun.ops.windows import taps

_EPSILON = np.float32(1e-6)


def _infer_l2(op: Operator) -> Shape:
    x, y = op.inputs[0], op.output
    require(x.rank >= 1, "the input must have at least one axis")
    require(op.activation == "NONE", "it cannot have a fused activation")
    if q.is_byte(y):
        q.check_scales(x)
        zero = fixed_point.limits(y.dtype)[0] + 128
        require((y.scale, y.zero_point) == (2**-7, zero), f"the output needs the scale 1/128 and the zero point {zero}")
    return x.shape


def _l2(op: Operator, x: np.ndarray) -> np.ndarray:
    """LiteRT multiplies uint8 by 128 before it scales, and puts that factor into the exponent for int8."""
    if x.dtype.kind == "f":
        return x / np.maximum(np.sqrt(np.square(x).sum(axis=-1, keepdims=True, dtype=np.float64)), _EPSILON)
    x, early = q.centred(x, op.inputs[0]), 7 * (x.dtype == np.uint8)
    m, e = fixed_point.inverse_root(np.square(x).sum(axis=-1, keepdims=True).astype(np.int32))
    return q.requantize(op, x << early, m, e + 7 - early)


def _lower_l2(op: Operator, ctx: Lowering, x: Value) -> Value:
    if x.dtype.kind == "f":
        squares = along_rows(ctx, apply("x0 * x0", x.dtype, x), "a + b", 0)
        return apply("divide(x0, MAX(square_root(x1), least))", x.dtype, x, squares, cost=24, least=_EPSILON)
    x, early = q.centred_value(x, op.inputs[0]), 7 * (x.dtype == np.uint8)
    squares = along_rows(ctx, apply("x0 * x0", x.dtype, x), "a + b", 0)
    inverse = ctx.store(apply(source("elementwise/inverse_root"), np.int64, squares, cost=120))
    scaling = f"rescale(x0 * {1 << early}, (int)x1, (int)(x1 >> 32) + {7 - early})"
    return q.offset(op, apply(scaling, x.dtype, x, inverse, cost=12))


define("L2_NORMALIZATION", FLOAT + BYTES, _infer_l2, _l2, _lower_l2)


def _infer_local(op: Operator) -> Shape:
    x, radius = op.inputs[0], op.options.get("radius", 0)
    require(x.rank == 4, f"the input {list(x.shape)} must have 4 axes")
    require(radius >= 0, f"the radius {radius} must not be negative")
    return x.shape


def _neighbours(op: Operator) -> Window:
    """The channels around each one, with pixels as the height and channels as the width of an image."""
    depth = op.output.shape[-1]
    radius, image = min(op.options.get("radius", 0), depth), (op.output.size // depth, depth)
    return Window(image, image, (1, 2 * radius + 1), before=(0, radius))


def _coefficients(op: Operator) -> list[np.float32]:
    return [np.float32(op.options.get(name, 0)) for name in ("bias", "alpha", "beta")]


def _local(op: Operator, x: np.ndarray) -> np.ndarray:
    window, (bias, alpha, beta) = _neighbours(op), _coefficients(op)
    squares = np.reshape(sum(taps(np.square(x).reshape(1, *window.input, 1), window)), x.shape)
    return x * np.power(bias + alpha * squares, -beta)


def _lower_local(op: Operator, ctx: Lowering, x: Value) -> Value:
    window, (bias, alpha, beta) = _neighbours(op), _coefficients(op)
    image = apply("x0 * x0", x.dtype, x, cost=1).reshape((1, *window.input, 1))
    squares = Pool(image.shape, x.dtype, (image,), window, np.float32(0), "a + b").reshape(x.shape)
    return apply("x0 * pow(bias + alpha * x1, -beta)", x.dtype, x, squares, cost=64, bias=bias, alpha=alpha, beta=beta)


define(
    "LOCAL_RESPONSE_NORMALIZATION",
    FLOAT,
    _infer_local,
    _local,
    _lower_local,
    remark="It follows LiteRT's default kernel.",
)
