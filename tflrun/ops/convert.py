"""Changes of type and of quantisation."""

import numpy as np

from tflrun import quant
from tflrun.errors import require
from tflrun.ir import Operand, Operator, Shape
from tflrun.kernels.codegen import c_type
from tflrun.kernels.values import Value, apply, constant
from tflrun.ops import quantized as q
from tflrun.ops.registry import BYTES, MOVABLE, Lowering, declared_type, define, normal_axis, same_shape

_CASTS = (*MOVABLE, "uint16", "uint32")
_QUANTIZED = {"float32": (*BYTES, "int16"), "int16": ("int8", "int16", "int32"), "int32": ("int8", "int16")}
_QUANTIZED |= dict.fromkeys(BYTES, (*BYTES, "int16"))


def _pair(op: Operator) -> str:
    return f"{op.inputs[0].dtype.name} to {op.output.dtype.name}"


def _cast(op: Operator, x: np.ndarray) -> np.ndarray:
    """Floats are cut towards zero and saturate, and NaN becomes the largest integer."""
    dtype = op.output.dtype
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.astype(dtype)
    (low, high), x = quant.limits(dtype), x.astype(np.float64)
    return np.where(x < high, np.clip(x, low, None).astype(dtype), dtype.type(high))


def converted(x: Value, dtype: np.dtype) -> Value:
    if x.dtype == dtype:
        return x
    if x.dtype == np.float16:
        return converted(apply("half_to_float(x0)", np.float32, x), dtype)
    if dtype == np.float16:
        return apply("float_to_half((float)x0)", dtype, x)
    if dtype.kind == "b" or x.dtype.kind == "b":
        return apply("x0 != 0", dtype, x)
    if x.dtype.kind == "f":
        return apply(
            f"isnan(x0) ? high : convert_{c_type(dtype)}_sat(x0)", dtype, x, high=dtype.type(quant.limits(dtype)[1])
        )
    return apply(f"({c_type(dtype)})x0", dtype, x, cost=1)


define(
    "CAST",
    _CASTS,
    same_shape,
    _cast,
    lambda op, ctx, x: converted(x, op.output.dtype),
    result_type=declared_type,
    refuses=lambda op: None if op.output.dtype.name in _CASTS else _pair(op),
)


def _parameters(operand: Operand, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """Scales and zero points, shaped to broadcast against the tensor."""
    q.check_scales(operand, per_channel=True)
    found = operand.quantization
    assert found is not None
    spread: Shape = ()
    if len(found.scales) > 1:
        axis = normal_axis(found.axis, len(shape))
        require(len(found.scales) == shape[axis], f"{len(found.scales)} scales do not fit axis {axis} of {list(shape)}")
        spread = (-1,) + (1,) * (len(shape) - axis - 1)
    return found.scales.reshape(spread), found.zero_points.astype(np.int32).reshape(spread)


def _infer_quantize(op: Operator) -> Shape:
    x = op.inputs[0]
    if x.dtype.kind == "f":
        _parameters(op.output, x.shape)
    else:
        q.check_scales(x, op.output)
    return x.shape


def _quantize(op: Operator, x: np.ndarray) -> np.ndarray:
    if x.dtype.kind != "f":
        return q.requantize(op, q.centred(x, op.inputs[0]), *quant.multiplier(op.inputs[0].scale / op.output.scale))
    scales, zeros = _parameters(op.output, x.shape)
    steps = quant.round_away(x / scales)
    whole = np.where(np.abs(steps) < 2**31, steps, -(2**31)).astype(np.int32)  # as x86-64 converts, NaN too
    return quant.saturate(whole + zeros, op.output.dtype)


def _lower_quantize(op: Operator, ctx: Lowering, x: Value) -> Value:
    if x.dtype.kind != "f":
        return q.requantized(
            op, q.centred_value(x, op.inputs[0]), *quant.multiplier(op.inputs[0].scale / op.output.scale)
        )
    scales, zeros = map(constant, _parameters(op.output, x.shape))
    expression = f"convert_{c_type(op.output.dtype)}_sat((int)((uint)round_to_int(divide(x0, x1)) + x2))"
    return apply(expression, op.output.dtype, x, scales, zeros, cost=22)


define(
    "QUANTIZE",
    tuple(_QUANTIZED),
    _infer_quantize,
    _quantize,
    _lower_quantize,
    result_type=declared_type,
    refuses=lambda op: None if op.output.dtype.name in _QUANTIZED[op.inputs[0].dtype.name] else _pair(op),
)


def _infer_dequantize(op: Operator) -> Shape:
    x = op.inputs[0]
    if x.dtype.kind != "f":
        _parameters(x, x.shape)
    return x.shape


def dequantize(operand: Operand, x: np.ndarray) -> np.ndarray:
    if x.dtype.kind == "f":
        return x.astype(np.float32, copy=False)
    scales, zeros = _parameters(operand, x.shape)
    return (x.astype(np.int32) - zeros).astype(np.float32) * scales


def dequantized(operand: Operand, x: Value) -> Value:
    if x.dtype.kind == "f":
        return converted(x, np.dtype(np.float32))
    return apply("(float)(x0 - x2) * x1", np.float32, x, *map(constant, _parameters(operand, x.shape)), cost=3)


define(
    "DEQUANTIZE",
    (*BYTES, "int16", "float16"),
    _infer_dequantize,
    lambda op, x: dequantize(op.inputs[0], x),
    lambda op, ctx, x: dequantized(op.inputs[0], x),
    result_type=lambda op: np.dtype(np.float32),
)
