"""Floats times weights that are floats or bytes. For bytes, each row of the floats is quantised to its own range."""

from collections.abc import Mapping, Sequence

import numpy as np

from tflrun.core.ir import Operand, Operator
from tflrun.kernels.expr import Value, apply, constant, data_of
from tflrun.kernels.gemm.convolution import Convolution
from tflrun.kernels.window.geometry import Window
from tflrun.ops.linear import hybrid
from tflrun.ops.registry import Lowering

Arrays = Mapping[Operand | None, np.ndarray]
Values = Mapping[Operand | None, Value]


def asymmetric(op: Operator) -> bool:
    return op.options.get("asymmetric_quantize_inputs", False)


def signed(weights: Sequence[Operand]) -> np.ndarray:
    """Constant bytes, one under the other. Old files declare them uint8, but they are signed all the same."""
    return np.concatenate([part.value for part in weights]).view(np.int8)


def dequantized(weights: Operand) -> np.ndarray:
    return signed([weights]) * np.float32(weights.scale)


def product(op: Operator, x: np.ndarray, weights: Operand, arrays: Arrays) -> np.ndarray:
    x = x.reshape(-1, weights.shape[1])
    if weights.dtype.kind == "f":
        return (x.astype(np.float64) @ arrays[weights].T).astype(np.float32)
    whole, scales = hybrid.quantize(x, asymmetric(op))
    return (whole.astype(np.float64) @ signed([weights]).T).astype(np.float32) * (scales * np.float32(weights.scale))


def joined(ctx: Lowering, parts: Sequence[Value], axis: int = 0) -> Value:
    known = [data for part in parts if (data := data_of(part)) is not None]
    if len(parts) == 1:
        return parts[0]
    return constant(np.concatenate(known, axis)) if len(known) == len(parts) else ctx.concatenate(parts, axis)


def stacked(ctx: Lowering, weights: Sequence[Operand], values: Values) -> Value:
    return (
        joined(ctx, [values[part] for part in weights]) if weights[0].dtype.kind == "f" else constant(signed(weights))
    )


def sums(x: Value, matrix: Value, bias: Value | None = None, input_zero: int = 0, weight_zero: int = 0) -> Value:
    """[rows of x, rows of the matrix], in float32 or int32."""
    (units, depth), dtype = matrix.shape, np.dtype(np.float32 if x.dtype.kind == "f" else np.int32)
    rows = x.size // depth
    inputs = x.reshape((rows, 1, 1, depth)), matrix, bias or constant(np.zeros(units, dtype))
    return Convolution((rows, 1, 1, units), dtype, inputs, Window(), input_zero, weight_zero).reshape((rows, units))


def added_products(
    op: Operator, ctx: Lowering, start: Value | None, x: Value, weights: Sequence[Operand], values: Values
) -> Value:
    """`start` plus the `product` with each of `weights`, side by side."""
    matrix = stacked(ctx, weights, values)
    if matrix.dtype.kind == "f":
        if start is None or start.shape == matrix.shape[:1]:
            return sums(x, matrix, start)
        result = sums(x, matrix)
    else:
        ranges = hybrid.Ranges.of(ctx, x, x.size // matrix.columns, asymmetric(op))
        whole = sums(ctx.store(ranges.quantized(x)), matrix)
        if asymmetric(op):
            row_sums = constant(signed(weights).sum(axis=1), np.int32)
            whole = apply("x0 - x1 * x2", np.int32, whole, ranges.zero_points(whole), row_sums)
        scales = constant(np.repeat([part.scale for part in weights], weights[0].shape[0]), np.float32)
        result = apply("(float)x0 * (x1 * x2)", np.float32, whole, ranges.scales(whole), scales)
    return result if start is None else apply("x0 + x1", np.float32, start, result)
