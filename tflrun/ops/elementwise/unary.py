"""How a function of one element becomes an operator. Quantised and float16 forms are lookup tables."""

import ctypes
import math
import os
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from tflrun.core import fixed_point
from tflrun.core.ir import Operator, Shape
from tflrun.errors import require
from tflrun.kernels.expr import Value, apply
from tflrun.ops import quantized as q
from tflrun.ops.elementwise.convert import DOUBLES, calculate
from tflrun.ops.registry import BYTES, FLOAT, Lowering, define

FLOATS = (*FLOAT, "float16")
NARROW = (*BYTES, "int16")

Library = Callable[[str, np.ndarray], np.ndarray]  # applies the function that has this name in C
Formula = Callable[[Operator, np.ndarray, Library], np.ndarray]
Rule = Callable[[Operator, np.ndarray], np.ndarray]  # from quantised values to quantised values

_NEGATIVE = "the square root of a negative quantised value is undefined"


def rounded(name: str, x: np.ndarray) -> np.ndarray:
    """The correctly rounded value, which NumPy's float32 functions do not give."""
    function = np.vectorize(math.erfc, otypes=[float]) if name == "erfc" else getattr(np, name)
    return function(x.astype(np.float64)).astype(x.dtype)


@cache
def _c_function(name: str) -> Any:
    library = ctypes.CDLL("ucrtbase" if os.name == "nt" else None)
    return ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)((f"{name}f", library))


def c_library(name: str, x: np.ndarray) -> np.ndarray:
    """LiteRT fills its tables with the C library's float32 functions, and their last bit can decide an entry."""
    bits, places = np.unique(np.asarray(x, np.float32).view(np.uint32), return_inverse=True)
    return np.array([*map(_c_function(name), bits.view(np.float32).tolist())], x.dtype)[places].reshape(np.shape(x))


def called(name: str) -> Formula:
    return lambda op, x, f: f(name, x)


def vectorized(function: str, cost: float) -> Callable[[Operator, Value], Value]:
    """Lowers to a function of transcendental.cl."""
    return lambda op, x: apply(f"VEC({function})(x0)", x.dtype, x, cost=cost, on_vectors=True)


def ratio(op: Operator, factor: float = 1) -> float:
    """Of the first input's scale, times `factor`, to the output's."""
    return op.inputs[0].scale * factor / op.output.scale


def real(op: Operator, x: np.ndarray) -> np.ndarray:
    return np.float32(op.inputs[0].scale) * q.centred(x, op.inputs[0]).astype(np.float32)


def knots(function: Callable[[np.ndarray], np.ndarray], inputs: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    """513 int16 samples of a function, each moved by half of what a straight line to the next would miss.

    `inputs` and `outputs` have the real numbers that the ends of int16 stand for.
    """
    step, gain = (inputs[1] - inputs[0]) / 512, 65536 / (outputs[1] - outputs[0])
    places = inputs[0] + np.arange(513, dtype=inputs.dtype) * step
    exact, middle = function(places) * gain, fixed_point.round_away(function(places[:-1] + step / 2) * gain)
    samples = fixed_point.round_away(exact[:-1])
    samples -= fixed_point.round_away((fixed_point.round_away((exact[1:] + samples) / 2) - middle) / 2)
    samples = np.append(samples, fixed_point.round_away(function(inputs[1:]) * gain))
    return fixed_point.saturate(np.nan_to_num(samples, nan=0), np.int16)


def interpolate(table: np.ndarray, x: np.ndarray) -> np.ndarray:
    """int16 values through a table of `knots`."""
    index = 256 + (x >> 7)
    slope = (table[index + 1] - table[index]).astype(np.int32)
    return (table[index] + ((slope * (x & 127) + 64) >> 7)).astype(np.int16)


def tabulated(formula: Formula) -> Rule:
    """The rule that applies a float function between dequantising and quantising."""

    def rule(op: Operator, x: np.ndarray) -> np.ndarray:
        if x.dtype == np.int16:
            ends = np.array(fixed_point.limits(np.int16), np.float32)
            inputs, outputs = (np.float32(t.scale) * (ends - t.zero_point) for t in (op.inputs[0], op.output))
            return interpolate(knots(lambda x: formula(op, x, c_library), inputs, outputs), x)
        steps = formula(op, real(op, x), c_library) * (1 / np.float32(op.output.scale))
        return fixed_point.saturate(fixed_point.round_away(steps) + op.output.zero_point, x.dtype)

    return rule


def unary(
    name: str,
    plain: Sequence[str],
    formula: Formula,
    expression: str | Callable[[Operator, Value], Value],
    cost: float = 1,
    scaled: Sequence[str] = (),
    rule: Rule | None = None,
    root: bool = False,
) -> None:
    """The `plain` types follow `formula` in NumPy and `expression` in C, and the `scaled` ones follow `rule`.

    A type that is among both is scaled if the input has a scale. A `root` takes no negative quantised value.
    """
    rule = rule or tabulated(formula)

    def is_scaled(op: Operator) -> bool:
        x = op.inputs[0]
        return x.dtype.name in scaled and (x.dtype.name not in plain or x.quantization is not None)

    def infer(op: Operator) -> Shape:
        if is_scaled(op):
            q.check_scales(op.inputs[0], op.output)
        return op.inputs[0].shape

    def reference(op: Operator, x: np.ndarray) -> np.ndarray:
        if not is_scaled(op):
            return formula(op, x, c_library if x.dtype == np.float16 else rounded).astype(x.dtype)
        require(not root or (x >= op.inputs[0].zero_point).all(), _NEGATIVE)
        return rule(op, x)

    def lower(op: Operator, ctx: Lowering, x: Value) -> Value:
        if not is_scaled(op) and x.dtype != np.float16:
            return calculate(expression, x.dtype, x, cost=cost) if isinstance(expression, str) else expression(op, x)
        values = q.every_value(x.dtype)
        if root:
            zero = x.dtype.type(op.inputs[0].zero_point)
            x = apply("x0 < zero ? fail(flag) : x0", x.dtype, x, zero=zero, flag=ctx.error_flag(_NEGATIVE))
            values = np.maximum(values, zero)
        return q.looked_up(x, reference(op, values))

    dtypes = tuple(dict.fromkeys((*plain, *scaled)))
    define(name, dtypes, infer, reference, lower, remark=DOUBLES if "float64" in dtypes else "")
