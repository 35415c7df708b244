"""Comparisons, logic, and functions of two elements that need no requantisation."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tflrun import quant
from tflrun.ir import Operator, Shape
from tflrun.kernels.values import Value, apply
from tflrun.ops import quantized as q
from tflrun.ops.arithmetic import pair_shape
from tflrun.ops.registry import BYTES, FLOAT, INDICES, NUMBERS, Lowering, define


def _binary(name: str, dtypes: tuple[str, ...], function: Callable[..., Any], expression: str, cost: float = 2) -> None:
    define(
        name,
        dtypes,
        pair_shape,
        lambda op, a, b: function(a, b),
        lambda op, ctx, a, b: apply(expression, a.dtype, a, b, cost=cost),
        inputs=(2, 2),
    )


_binary("MAXIMUM", NUMBERS, lambda a, b: np.where(a > b, a, b), "x0 > x1 ? x0 : x1")
_binary("MINIMUM", NUMBERS, lambda a, b: np.where(a < b, a, b), "x0 < x1 ? x0 : x1")
_binary("POW", FLOAT, lambda a, b: np.power(a, b, dtype=np.float64), "pow(x0, x1)", 60)
_binary("SQUARED_DIFFERENCE", (*FLOAT, "int32"), lambda a, b: np.square(a - b), "(x0 - x1) * (x0 - x1)")
_binary("LOGICAL_AND", ("bool",), np.logical_and, "x0 && x1")
_binary("LOGICAL_OR", ("bool",), np.logical_or, "x0 || x1")


def _infer_comparison(op: Operator) -> Shape:
    if q.is_byte(op.inputs[0]):
        q.check_scales(*op.inputs)
    return pair_shape(op)


def _comparison(name: str, function: Callable[..., Any], symbol: str, *more_dtypes: str) -> None:
    """Quantised values are compared as real numbers with 8 fractional bits."""

    def reference(op: Operator, *xs: np.ndarray) -> np.ndarray:
        if not q.is_byte(op.inputs[0]):
            return function(*xs)
        return function(
            *(quant.rescale(q.centred(x, t) << 8, *quant.multiplier(t.scale)) for x, t in zip(xs, op.inputs))
        )

    def lower(op: Operator, ctx: Lowering, *xs: Value) -> Value:
        if q.is_byte(op.inputs[0]):
            pairs = zip((x.broadcast(op.output.shape) for x in xs), op.inputs)
            xs = tuple(q.rescaled(q.centred_value(x, t, 8), *quant.multiplier(t.scale)) for x, t in pairs)
        return apply(f"x0 {symbol} x1", np.bool_, *xs)

    dtypes = FLOAT + BYTES + INDICES + more_dtypes
    define(name, dtypes, _infer_comparison, reference, lower, inputs=(2, 2), result_type=lambda op: np.dtype(np.bool_))


_comparison("EQUAL", np.equal, "==", "bool")
_comparison("NOT_EQUAL", np.not_equal, "!=", "bool")
_comparison("LESS", np.less, "<")
_comparison("LESS_EQUAL", np.less_equal, "<=")
_comparison("GREATER", np.greater, ">")
_comparison("GREATER_EQUAL", np.greater_equal, ">=")
