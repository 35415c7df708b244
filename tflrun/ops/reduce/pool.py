"""Pooling. Only pixels inside the input count, and quantised values keep their scale."""

from functools import reduce

import numpy as np

from tflrun.core.ir import Operator, Shape
from tflrun.kernels.expr import Value, apply
from tflrun.kernels.window.geometry import Window
from tflrun.kernels.window.pool import Pool
from tflrun.ops import quantized as q
from tflrun.ops.elementwise.convert import converted
from tflrun.ops.reduce.axes import around, reduce_axis
from tflrun.ops.registry import BYTES, FLOAT, Lowering, define
from tflrun.ops.windows import taps, trimmed, window_of

_DTYPES = (*FLOAT, *BYTES, "int16")


def _window(op: Operator) -> Window:
    return trimmed(window_of(op, (op.options.get("filter_height", 0), op.options.get("filter_width", 0))))


def _infer(op: Operator) -> Shape:
    window, shape = _window(op), op.inputs[0].shape
    q.check_fused_activation(op)
    return (shape[0], *window.output, shape[3])


def _covers_all(window: Window) -> bool:
    return window.output == (1, 1) and min(window.after) >= 0


def global_taps(op: Operator) -> int:
    """The size of a window that covers the whole input, which is summed as a reduction; 0 for any other."""
    window = _window(op)
    return window.taps if _covers_all(window) else 0


def _mean(op: Operator, x: np.ndarray) -> np.ndarray:
    window = _window(op)
    total = np.asarray(sum(taps(x.astype(np.float64 if x.dtype.kind == "f" else np.int64), window)))
    count = np.asarray(sum(taps(np.ones((1, *window.input, 1), np.int64), window)))
    if x.dtype.kind == "f":
        return total / count
    return np.sign(total) * ((np.abs(total) + count // 2) // count)


def _mean_value(op: Operator, ctx: Lowering, x: Value) -> Value:
    window, real = _window(op), x.dtype.kind == "f"
    wide = np.dtype(np.float32 if real else np.int32)
    quotient = "{0} / (float){1}" if real else "({0} > 0 ? {0} + {1} / 2 : {0} - {1} / 2) / {1}"
    if not _covers_all(window):
        return Pool(op.output.shape, wide, (x,), window, wide.type(0), "a + b", quotient.format("result", "count"))
    total = reduce_axis(ctx, converted(around(x, (1, 2)), wide), "a + b", 0)
    return apply(quotient.format("x0", x.shape[1] * x.shape[2]), wide, total, cost=8)


def _average(op: Operator, x: np.ndarray) -> np.ndarray:
    return q.activate(op, _mean(op, x))


def _lower_average(op: Operator, ctx: Lowering, x: Value) -> Value:
    return q.activated(op, _mean_value(op, ctx, x))


def _l2(op: Operator, x: np.ndarray) -> np.ndarray:
    return q.activate(op, np.sqrt(_mean(op, x * x)))


def _lower_l2(op: Operator, ctx: Lowering, x: Value) -> Value:
    mean = _mean_value(op, ctx, apply("x0 * x0", x.dtype, x, cost=1))
    return q.activated(op, apply("square_root(x0)", x.dtype, mean, cost=10))


def _lowest(dtype: np.dtype) -> float:
    return float(np.finfo(np.float32).min) if dtype.kind == "f" else int(np.iinfo(dtype).min)


def _maximum(op: Operator, x: np.ndarray) -> np.ndarray:
    lowest = _lowest(x.dtype)
    return q.activate(op, reduce(np.fmax, taps(x, _window(op), lowest), np.array(lowest, x.dtype)))


def _lower_maximum(op: Operator, ctx: Lowering, x: Value) -> Value:
    window, lowest, larger = _window(op), _lowest(x.dtype), "fmax(a, b)" if x.dtype.kind == "f" else "max(a, b)"
    if _covers_all(window):
        return q.activated(op, reduce_axis(ctx, around(x, (1, 2)), larger, lowest))
    return q.activated(op, Pool(op.output.shape, x.dtype, (x,), window, x.dtype.type(lowest), larger))


define("AVERAGE_POOL_2D", _DTYPES, _infer, _average, _lower_average)
define("MAX_POOL_2D", _DTYPES, _infer, _maximum, _lower_maximum)
define("L2_POOL_2D", FLOAT, _infer, _l2, _lower_l2)
