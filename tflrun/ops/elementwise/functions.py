"""Mathematical functions of one element."""

import numpy as np

from tflrun.core import fixed_point
from tflrun.core.ir import Operator, Shape
from tflrun.errors import require
from tflrun.kernels.expr import Value, apply, constant, source
from tflrun.ops import quantized as q
from tflrun.ops.elementwise.convert import DOUBLES, number
from tflrun.ops.elementwise.unary import FLOATS, Library, called, ratio, real, tabulated, unary, vectorized
from tflrun.ops.registry import FLOAT, INDICES, Lowering, define

_SIGNED = ("int8", "int16")

unary("SQUARE", FLOAT, lambda op, x, f: x * x, "x0 * x0")
unary("FLOOR", FLOATS, lambda op, x, f: np.floor(x), "floor(x0)")
unary("CEIL", FLOAT, lambda op, x, f: np.ceil(x), "ceil(x0)")
unary("ROUND", FLOATS, lambda op, x, f: np.where(x == 0, x, np.rint(x) + 0), "x0 == 0 ? x0 : rint(x0) + 0.0f")
unary("SIGN", (*FLOAT, "float64", "int32"), lambda op, x, f: np.sign(x), "x0 > 0 ? 1 : x0 < 0 ? -1 : x0 == 0 ? 0 : x0")
unary("LOGICAL_NOT", ("bool",), lambda op, x, f: np.logical_not(x), "!x0")
unary("SIN", FLOATS, called("sin"), "sin(x0)", 40)
unary("COS", FLOATS, called("cos"), "cos(x0)", 40)
unary("EXP", FLOAT, called("exp"), vectorized("exponential", 25), scaled=_SIGNED)
unary(
    "NEG",
    FLOATS + _SIGNED + INDICES,
    lambda op, x, f: -x,
    lambda op, x: apply("-x0" if x.dtype.kind == "f" else "-(ulong)x0", x.dtype, x, cost=1),
)
unary(
    "ABS",
    (*FLOAT, "int16", "int32"),
    lambda op, x, f: np.abs(x),
    lambda op, x: apply("fabs(x0)" if x.dtype.kind == "f" else "x0 < 0 ? -(uint)x0 : x0", x.dtype, x, cost=1),
    scaled=_SIGNED,
    rule=lambda op, x: q.requantize(op, np.abs(q.centred(x, op.inputs[0])), *fixed_point.multiplier(ratio(op))),
)


def _bounded_log(op: Operator, x: np.ndarray, f: Library) -> np.ndarray:
    lowest = np.float32(fixed_point.limits(op.output.dtype)[0] - op.output.zero_point) * np.float32(op.output.scale)
    return np.where(x > 0, f("log", x), lowest)


unary("LOG", FLOAT, called("log"), "log(x0)", 25, _SIGNED, tabulated(_bounded_log))


def _sqrt_rule(op: Operator, x: np.ndarray) -> np.ndarray:
    return q.activate(
        op, fixed_point.to_int32(np.sqrt(real(op, x)) / np.float32(op.output.scale)) + op.output.zero_point
    )


def _bounded_rsqrt(op: Operator, x: np.ndarray, f: Library) -> np.ndarray:
    return np.where(x > 0, 1 / np.sqrt(x), 32767 * np.float32(op.output.scale))


def _rsqrt_rule(op: Operator, x: np.ndarray) -> np.ndarray:
    if x.dtype == np.int16:
        return tabulated(_bounded_rsqrt)(op, x)
    x = q.centred(x, op.inputs[0])
    m, e = fixed_point.inverse_root(x)
    m_out, e_out = fixed_point.multiplier(1 / (np.sqrt(op.inputs[0].scale) * op.output.scale))
    return np.where(x == 0, np.int8(127), q.requantize(op, fixed_point.rescale(1, m, e + 20), m_out, e_out - 20))


unary("SQRT", FLOAT, lambda op, x, f: np.sqrt(x), "square_root(x0)", 10, _SIGNED, _sqrt_rule, root=True)
unary(
    "RSQRT", FLOAT, lambda op, x, f: 1 / np.sqrt(x), "divide(1, square_root(x0))", 20, _SIGNED, _rsqrt_rule, root=True
)


def _boundaries(op: Operator) -> np.ndarray:
    return np.array(op.options.get("boundaries", ()), np.float32)


def _infer_bucketize(op: Operator) -> Shape:
    boundaries = _boundaries(op)
    require((boundaries[:-1] <= boundaries[1:]).all() and not np.isnan(boundaries).any(), "the boundaries must rise")
    return op.inputs[0].shape


def _bucketize(op: Operator, x: np.ndarray) -> np.ndarray:
    return np.searchsorted(_boundaries(op), x if x.dtype.kind == "f" else x.astype(np.float32), "right")


def _lower_bucketize(op: Operator, ctx: Lowering, x: Value) -> Value:
    body, count = source("elementwise/bucket").replace("NUMBER", number("x0", x.dtype)), len(_boundaries(op))
    if count == 0:
        return constant(0, np.int32).broadcast(x.shape)
    cost, doubles, boundaries = 8 * count.bit_length(), x.dtype == np.float64, constant(_boundaries(op))
    return apply(body, np.int32, x, cost=cost, doubles=doubles, boundaries=boundaries, count=np.int32(count))


define(
    "BUCKETIZE",
    (*FLOAT, "float64", *INDICES),
    _infer_bucketize,
    _bucketize,
    _lower_bucketize,
    result_type=lambda op: np.dtype(np.int32),
    remark=DOUBLES,
)
