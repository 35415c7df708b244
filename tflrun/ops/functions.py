"""Mathematical functions of one element."""

import math
from collections.abc import Callable

import numpy as np

from tflrun.ir import Operator
from tflrun.kernels.values import Value, apply
from tflrun.ops.activations import tabulated, unary
from tflrun.ops.registry import BYTES, FLOAT, INDICES, define, same_shape

Function = Callable[[np.ndarray], np.ndarray]


def _rounded(function: Function) -> Function:
    """The float32 nearest to the function's value, which is what the C library gives in effect."""
    return lambda x: function(x.astype(np.float64)).astype(np.float32)


def _plain(name: str, dtypes: tuple[str, ...], function: Function, expression: str, cost: float = 1) -> None:
    define(
        name, dtypes, same_shape, lambda op, x: function(x), lambda op, ctx, x: apply(expression, x.dtype, x, cost=cost)
    )


_plain("ABS", FLOAT, np.abs, "fabs(x0)")
_plain("NEG", FLOAT + INDICES, np.negative, "-x0")
_plain("SQUARE", FLOAT, np.square, "x0 * x0")
_plain("RSQRT", FLOAT, lambda x: 1 / np.sqrt(x), "divide(1, square_root(x0))", 20)
_plain("LOG", FLOAT, _rounded(np.log), "log(x0)", 25)
_plain("SIN", FLOAT, _rounded(np.sin), "sin(x0)", 40)
_plain("COS", FLOAT, _rounded(np.cos), "cos(x0)", 40)
_plain("FLOOR", FLOAT, np.floor, "floor(x0)")
_plain("CEIL", FLOAT, np.ceil, "ceil(x0)")
_plain("ROUND", FLOAT, np.rint, "rint(x0)")
_plain("LOGICAL_NOT", ("bool",), np.logical_not, "!x0")


def _table(name: str, function: Function, expression: str, dtypes: tuple[str, ...]) -> None:
    def applied(op: Operator, x: np.ndarray) -> np.ndarray:
        return _rounded(function)(x)

    unary(name, applied, expression, tabulated(applied), dtypes=dtypes)


_table("EXP", np.exp, "exp(x0)", ("int8",))
_table("TANH", np.tanh, "tanh(x0)", BYTES)
_table("ELU", lambda x: np.where(x < 0, np.expm1(x), x), "x0 < 0 ? expm1(x0) : x0", ("int8",))


def _gelu(op: Operator, x: np.ndarray) -> np.ndarray:
    if op.options.get("approximate"):
        return 0.5 * x * (1 + _rounded(np.tanh)(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * _rounded(np.vectorize(math.erfc))(x * -math.sqrt(0.5))


def _lower_gelu(op: Operator, x: Value) -> Value:
    approximate = "(1 + tanh(0.7978845608f * (x0 + 0.044715f * x0 * x0 * x0)))"
    gate = approximate if op.options.get("approximate") else "erfc(x0 * -M_SQRT1_2_F)"
    return apply(f"0.5f * x0 * {gate}", x.dtype, x, cost=40)


unary("GELU", _gelu, _lower_gelu, tabulated(_gelu))
