"""Changes of type and of quantisation."""

import re
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tflrun.core import fixed_point
from tflrun.core.ir import Operand, Operator, Shape, is_bfloat16
from tflrun.errors import require
from tflrun.kernels.codegen.emitter import c_type
from tflrun.kernels.elementwise.narrow import Dequantized, floats
from tflrun.kernels.expr import Value, apply, constant
from tflrun.ops import quantized as q
from tflrun.ops.registry import BYTES, FLOAT, MOVABLE, Lowering, declared_type, define, normal_axis, same_shape

DOUBLES = "float64 needs a device with doubles."
_CASTS = (*MOVABLE, "uint16", "uint32", "float64", "complex64", "bfloat16")
_HELD = {  # types that kernels hold as integers, and how to get from those to numbers and back
    "float16": ("half_to_float({})", "float_to_half({})"),
    "bfloat16": ("as_float((uint){} << 16)", "float_to_bfloat({})"),
    "float64": ("as_double({})", "as_ulong((double)({}))"),
    "complex64": ("as_float2({})", "as_ulong({})"),
}
_VIA_FLOAT32 = ("float16", "bfloat16", "complex64")
_QUANTIZED = {"float32": (*BYTES, "int16"), "int16": ("int8", "int16", "int32"), "int32": ("int8", "int16")}
_QUANTIZED |= dict.fromkeys(BYTES, (*BYTES, "int16"))


def number(name: str, dtype: np.dtype) -> str:
    """The C expression for the number that a variable of this type stands for. A complex one is a float2."""
    return _HELD[dtype.name][0].format(name) if dtype.name in _HELD else name


def calculate(expression: str, dtype: DTypeLike, *inputs: Value, **details: Any) -> Value:
    """`apply` for all types. With float16, the whole expression is computed in float32."""
    expression = re.sub(r"\bx(\d)\b", lambda x: number(x[0], inputs[int(x[1])].dtype), expression)
    if held := _HELD.get(np.dtype(dtype).name):
        expression = held[1].format(expression)
    doubles = np.dtype(np.float64) in (np.dtype(dtype), *(x.dtype for x in inputs))
    return apply(expression, dtype, *inputs, doubles=doubles, **details)


def _pair(op: Operator) -> str:
    return f"{op.inputs[0].dtype.name} to {op.output.dtype.name}"


def _cast(op: Operator, x: np.ndarray) -> np.ndarray:
    """Floats are cut towards zero and saturate, and NaN becomes the largest integer."""
    dtype = op.output.dtype
    x = x if dtype.kind == "c" else x.real
    if dtype == np.float16 or is_bfloat16(dtype) or is_bfloat16(x.dtype):
        x = x.astype(np.float32)
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.astype(dtype)
    (low, high), x = fixed_point.limits(dtype), x.astype(np.float64)
    return np.where(x < high, np.clip(x, low, None).astype(dtype), dtype.type(high))


def converted(x: Value, dtype: np.dtype) -> Value:
    if x.dtype == dtype:
        return x
    if (x.dtype, dtype) == (np.float16, np.float32):
        return floats(x)
    if x.dtype.name in _VIA_FLOAT32:
        return converted(calculate("x0.x" if x.dtype.kind == "c" else "x0", np.float32, x), dtype)
    if dtype.name in _VIA_FLOAT32:
        return calculate("(float2)((float)x0, 0.0f)" if dtype.kind == "c" else "(float)x0", dtype, x)
    if dtype.kind == "b" or x.dtype.kind == "b":
        return calculate("x0 != 0", dtype, x)
    if x.dtype.kind == "f" and dtype.kind != "f":
        high = dtype.type(fixed_point.limits(dtype)[1])
        return calculate(f"isnan(x0) ? high : convert_{c_type(dtype)}_sat(x0)", dtype, x, high=high)
    return calculate("x0" if dtype == np.float64 else f"({c_type(dtype)})x0", dtype, x, cost=1)


define(
    "CAST",
    _CASTS,
    same_shape,
    _cast,
    lambda op, ctx, x: converted(x, op.output.dtype),
    result_type=declared_type,
    refuses=lambda op: None if op.output.dtype.name in _CASTS else _pair(op),
    remark=DOUBLES,
)


def _parameters(operand: Operand, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """Scales and zero points, shaped to broadcast against the tensor."""
    q.check_scales(operand, per_channel=True, pruned=True)
    found = operand.quantization
    assert found is not None
    if len(found.scales) > 1:
        axis = normal_axis(found.axis, len(shape))
        require(len(found.scales) == shape[axis], f"{len(found.scales)} scales do not fit axis {axis} of {list(shape)}")
    return found.along_axis(len(shape))


def _infer_quantize(op: Operator) -> Shape:
    x = op.inputs[0]
    if x.dtype.kind == "f":
        q.check_scales(op.output, per_channel=True)
        _parameters(op.output, x.shape)
    else:
        q.check_scales(x, op.output)
    return x.shape


def _quantize(op: Operator, x: np.ndarray) -> np.ndarray:
    if x.dtype.kind != "f":
        return q.requantize(
            op, q.centred(x, op.inputs[0]), *fixed_point.multiplier(op.inputs[0].scale / op.output.scale)
        )
    scales, zeros = _parameters(op.output, x.shape)
    return fixed_point.saturate(fixed_point.to_int32(fixed_point.round_away(x / scales)) + zeros, op.output.dtype)


def _lower_quantize(op: Operator, ctx: Lowering, x: Value) -> Value:
    if x.dtype.kind != "f":
        return q.requantized(
            op, q.centred_value(x, op.inputs[0]), *fixed_point.multiplier(op.inputs[0].scale / op.output.scale)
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


def dequantized(operand: Operand, x: Value) -> Value:
    return floats(x) if x.dtype.kind == "f" else Dequantized.of(x, *_parameters(operand, x.shape))


define(
    "DEQUANTIZE",
    (*BYTES, "int16", "float16"),
    _infer_dequantize,
    lambda op, x: op.inputs[0].dequantize(x),
    lambda op, ctx, x: dequantized(op.inputs[0], x),
    result_type=lambda op: np.dtype(np.float32),
    refuses=lambda op: "blockwise" if (found := op.inputs[0].quantization) and found.block_size else None,
)


def _grid(op: Operator) -> dict[str, np.float32]:
    """The range from `min` to `max`, moved so that 0 is one of its steps."""
    low, high, bits = (op.options.get(name, 0) for name in ("min", "max", "num_bits"))
    require(1 <= bits <= 16, f"the number of bits must be from 1 to 16, not {bits}")
    require(low < high and high - low < 1e38, f"the range from {low} to {high} is empty or endless")
    steps = np.float32(2**bits - 1)
    step = (np.float32(high) - np.float32(low)) / steps
    require(step >= np.finfo(np.float32).tiny, f"the range from {low} to {high} is too narrow")
    zero = np.float32(fixed_point.round_away(np.clip(-np.float32(low) / step, 0, steps)))
    return {"low": -zero * step, "high": (steps - zero) * step, "unit": step, "inverse": 1 / step}


def _infer_fake_quant(op: Operator) -> Shape:
    _grid(op)
    return op.inputs[0].shape


def _fake_quant(op: Operator, x: np.ndarray) -> np.ndarray:
    low, high, unit, inverse = _grid(op).values()
    return fixed_point.round_away((np.fmin(np.fmax(x, low), high) - low) * inverse) * unit + low


define(
    "FAKE_QUANT",
    FLOAT,
    _infer_fake_quant,
    _fake_quant,
    lambda op, ctx, x: calculate(
        "round((fmin(fmax(x0, low), high) - low) * inverse) * unit + low", x.dtype, x, cost=10, **_grid(op)
    ),
    refuses=lambda op: "narrow_range" if op.options.get("narrow_range") else None,
)
