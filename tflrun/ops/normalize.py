"""Normalisations along the last axis, put together from reductions."""

import numpy as np

from tflrun.errors import require
from tflrun.ir import Operator, Shape
from tflrun.kernels.values import Value, apply
from tflrun.ops.reduce import fold
from tflrun.ops.registry import FLOAT, Lowering, define

_EPSILON = np.float32(1e-6)


def _infer(op: Operator) -> Shape:
    require(op.inputs[0].rank >= 1, "the input must have at least one axis")
    return op.inputs[0].shape


def _along_rows(ctx: Lowering, x: Value, combine: str, initial: float) -> Value:
    rows = x.reshape((x.size // x.columns, x.columns, 1))
    return ctx.store(fold(ctx, rows, combine, initial)).reshape((*x.shape[:-1], 1))


def _l2(op: Operator, x: np.ndarray) -> np.ndarray:
    return x / np.maximum(np.sqrt(np.square(x).sum(axis=-1, keepdims=True, dtype=np.float64)), _EPSILON)


def _lower_l2(op: Operator, ctx: Lowering, x: Value) -> Value:
    squares = _along_rows(ctx, apply("x0 * x0", x.dtype, x), "a + b", 0)
    return apply("divide(x0, MAX(square_root(x1), least))", x.dtype, x, squares, cost=24, least=_EPSILON)


def _log_softmax(op: Operator, x: np.ndarray) -> np.ndarray:
    shifted = x - np.fmax.reduce(x, axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted, dtype=np.float64).sum(axis=-1, keepdims=True))


def _lower_log_softmax(op: Operator, ctx: Lowering, x: Value) -> Value:
    top = _along_rows(ctx, x, "fmax(a, b)", -np.inf)
    total = _along_rows(ctx, apply("exp(x0 - x1)", x.dtype, x, top, cost=20), "a + b", 0)
    return apply("x0 - x1 - x2", x.dtype, x, top, ctx.store(apply("log(x0)", x.dtype, total, cost=25)))


define("L2_NORMALIZATION", FLOAT, _infer, _l2, _lower_l2)
define("LOG_SOFTMAX", FLOAT, _infer, _log_softmax, _lower_log_softmax)
