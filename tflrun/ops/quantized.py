"""What operators share about quantisation and fused activations, each rule in NumPy and as a value."""

import math

import numpy as np
from numpy.typing import ArrayLike

from tflrun.core import fixed_point
from tflrun.core.ir import Operand, Operator
from tflrun.errors import require
from tflrun.kernels.expr import Value, apply, constant

RANGES = {"RELU": (0.0, math.inf), "RELU6": (0.0, 6.0), "RELU_N1_TO_1": (-1.0, 1.0), "RELU_0_TO_1": (0.0, 1.0)}
UNBOUNDED = "UNBOUNDED"  # an activation that keeps infinities, which NONE turns into the largest floats
_LARGEST = float(np.finfo(np.float32).max)


def is_byte(operand: Operand) -> bool:
    return operand.dtype.name in ("uint8", "int8")


def is_scaled(operand: Operand) -> bool:
    """For operators that take int16 both as quantised values and, without a scale, as plain integers."""
    return is_byte(operand) or (operand.dtype == np.int16 and operand.quantization is not None)


def is_narrow(operand: Operand) -> bool:
    """For operators that take 8 and 16-bit integers only as quantised values."""
    return is_byte(operand) or operand.dtype == np.int16


def check_symmetric(*operands: Operand) -> None:
    """`check_scales`, and int16 must have no zero point."""
    check_scales(*operands)
    for x in operands:
        require(x.dtype != np.int16 or x.zero_point == 0, f"the int16 tensor '{x.name}' must have the zero point 0")


def check_scales(*operands: Operand, per_channel: bool = False, pruned: bool = False) -> None:
    """With `pruned` a scale may be 0, which converters give to a channel whose weights are all 0."""
    for operand in operands:
        q = operand.quantization
        require(operand.dtype.kind in "iu", f"tensor '{operand.name}' must hold integers, not {operand.dtype.name}")
        require(q is not None, f"the {operand.dtype.name} tensor '{operand.name}' has no scale")
        assert q is not None
        require(per_channel or len(q.scales) == 1, f"tensor '{operand.name}' must have one scale, not {len(q.scales)}")
        valid = np.isfinite(q.scales) & (q.scales >= 0 if pruned else q.scales > 0)
        require(valid.all(), f"tensor '{operand.name}' has the scale {q.scales[valid.argmin()]}")
        _check_zero_points(operand, q.zero_points)


def _check_zero_points(operand: Operand, zero_points: np.ndarray) -> None:
    low, high = fixed_point.limits(operand.dtype)
    inside = low <= zero_points.min() <= zero_points.max() <= high
    require(inside, f"tensor '{operand.name}' has a zero point outside {operand.dtype.name}")


def check_stored_zero(operand: Operand) -> None:
    if is_narrow(operand):
        _check_zero_points(operand, np.array(operand.zero_point))


def check_fused_activation(op: Operator) -> None:
    """For an operator whose output needs a scale only for the bounds of its activation."""
    y = op.output
    if is_narrow(y) and op.options.get("fused_activation_function") in RANGES:
        require(0 <= y.scale < math.inf, f"tensor '{y.name}' has the scale {y.scale}")
        check_stored_zero(y)


def stored_zero(operand: Operand) -> int:
    """The value that stands for 0, in a tensor that need not be quantised."""
    return operand.zero_point if is_narrow(operand) else 0


def same_quantization(a: Operand, b: Operand) -> bool:
    return (a.scale, a.zero_point) == (b.scale, b.zero_point)


def power_of_two(operand: Operand) -> int | None:
    """The exponent of a scale that LiteRT takes for a power of two."""
    exponent = math.log2(operand.scale)
    return round(exponent) if abs(exponent - round(exponent)) < 1e-3 else None


def centred(x: np.ndarray, operand: Operand) -> np.ndarray:
    return x.astype(np.int64) - operand.zero_point


def bounds(output: Operand, activation: str) -> tuple[float, float]:
    """The smallest and largest stored value that a result with this activation can have."""
    low, high = RANGES.get(activation, (-math.inf, math.inf))
    if output.dtype.kind == "f":
        return (low, high) if activation == UNBOUNDED else (max(low, -_LARGEST), min(high, _LARGEST))
    least, most = fixed_point.limits(output.dtype)
    scale = output.scale or 1 if output.dtype.itemsize <= 2 else 1

    def stored(real: float) -> int:
        return stored_zero(output) + int(
            fixed_point.round_away(np.clip(np.float32(real) / np.float32(scale), -1e9, 1e9))
        )

    return max(least, stored(low)) if low > -math.inf else least, min(most, stored(high)) if high < math.inf else most


def fused_bounds(op: Operator) -> tuple[float, float]:
    return bounds(op.output, op.activation)


def activate(op: Operator, x: ArrayLike) -> np.ndarray:
    return np.asarray(np.clip(x, *fused_bounds(op))).astype(op.output.dtype)


def activated(op: Operator, x: Value) -> Value:
    low, high = (x.dtype.type(bound) for bound in fused_bounds(op))
    floats = x.dtype == op.output.dtype == np.float32
    return apply("CLAMP(x0, low, high)", op.output.dtype, x, on_vectors=floats, low=low, high=high)


def requantize(op: Operator, x: ArrayLike, m: ArrayLike, e: ArrayLike) -> np.ndarray:
    """Scale integers by m * 2**(e - 31), add the output's zero point and apply the fused activation."""
    return activate(op, fixed_point.rescale(x, m, e) + op.output.zero_point)


def rescaled(x: Value, m: np.ndarray, e: np.ndarray, rectified: bool = False) -> Value:
    """`fixed_point.rescale` as a value. Vectors of multipliers run along the last axis.

    If it is `rectified` afterwards, a negative result may be one too high.
    """
    e = np.where(m == 0, -1, e)  # so that a pruned channel does not cost its layer the faster function
    shrinks = bool((e < 0).all())
    function, shift, work = ("SHRINK_POSITIVE" if rectified else "SHRINK", -e - 1, 6) if shrinks else ("rescale", e, 9)
    if m.size == 1:
        scalars = np.int32(m.item()), np.int32(shift.item())
        return apply(f"{function}(x0, m, e)", np.int32, x, cost=work, on_vectors=shrinks, m=scalars[0], e=scalars[1])
    vectors = constant(m, np.int32), constant(shift, np.int32)
    return apply(f"{function}(x0, x1, x2)", np.int32, x, *vectors, cost=work, on_vectors=shrinks)


def offset(op: Operator, x: Value, small: bool = False) -> Value:
    """Add the output's zero point to int32 values and apply the fused activation. `small` ones cannot overflow."""
    zero, dtype = op.output.zero_point, op.output.dtype
    if small and dtype.itemsize == 1 and abs(zero) < 256 and fused_bounds(op) == fixed_point.limits(dtype):
        if zero == fixed_point.limits(dtype)[0]:  # as after a ReLU; flipping the sign bits takes a quarter of the work
            flip = "CAT(flip_signs, VN)" if zero else ""
            return apply(f"{flip}(CAT(saturate_uchar, VN)(x0))", dtype, x, cost=2, on_vectors=True)
        expression = f"CAT(saturate_{'uchar' if dtype.kind == 'u' else 'char'}, VN)(x0 + zero)"
        return apply(expression, dtype, x, cost=3, on_vectors=True, zero=np.int32(zero))
    low, high = (np.int32(np.clip(bound - zero, *fixed_point.limits(np.int32))) for bound in fused_bounds(op))
    return apply(
        "min(max(x0, (VEC(int))low), (VEC(int))high) + zero",
        op.output.dtype,
        x,
        cost=3,
        on_vectors=True,
        low=low,
        high=high,
        zero=np.int32(zero),
    )


def requantized(op: Operator, x: Value, m: np.ndarray, e: np.ndarray) -> Value:
    rectified = fused_bounds(op)[0] >= op.output.zero_point
    return offset(op, rescaled(x, m, e, rectified), small=bool((np.where(m == 0, -1, e) < 0).all()))


def centred_value(x: Value, operand: Operand, shift: int = 0) -> Value:
    return apply(
        f"(CONVERT(VEC(int), x0) - zero) * {1 << shift}",
        np.int32,
        x,
        cost=1,
        on_vectors=True,
        zero=np.int32(operand.zero_point),
    )


def every_value(dtype: np.dtype) -> np.ndarray:
    """All values of an 8 or 16-bit type, in the order of their bits."""
    return np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)


def looked_up(x: Value, table: np.ndarray) -> Value:
    """An 8 or 16-bit value through a table made from `every_value`."""
    index = "uchar" if x.dtype.itemsize == 1 else "ushort"
    return apply(f"table[({index})x0]", table.dtype, x, cost=4, table=constant(table))
